"""Import Paddle: checked, tuned and quietly. Packages that use Paddle import this first."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import io
import logging
import os
import signal
import sys
import threading
import warnings
from typing import Any

from parl_algos._base.machine import tune_process
from parl_algos.errors import MissingPackageError


def _installed(distribution: str) -> bool:
    try:
        importlib.metadata.distribution(distribution)
    except importlib.metadata.PackageNotFoundError:
        return False
    return True


def _check_wheels() -> None:
    if _installed("paddlepaddle") and _installed("paddlepaddle-gpu"):
        raise MissingPackageError(
            "paddlepaddle and paddlepaddle-gpu are both installed, and overwrite each other. Run: "
            "pip uninstall -y paddlepaddle paddlepaddle-gpu && pip install paddlepaddle "
            "(or paddlepaddle-gpu)"
        )
    if importlib.util.find_spec("paddle") is None:
        raise MissingPackageError(
            "PaddlePaddle is not installed. Run: pip install paddlepaddle "
            "(or, for a GPU: pip install paddlepaddle-gpu)"
        )


def _import_paddle() -> None:
    if sys.platform == "win32":  # There, Paddle's C++ has streams of its own, which none can mute.
        os.environ.setdefault("GLOG_minloglevel", "2")
    handler = signal.getsignal(signal.SIGTERM)
    root_handlers, root_level = logging.root.handlers[:], logging.root.level
    chatter = io.StringIO()  # Advice on ccache and OMP_NUM_THREADS, which does not apply here.
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(chatter):
            warnings.simplefilter("ignore")
            importlib.import_module("paddle")
    except BaseException:
        sys.stderr.write(chatter.getvalue())
        raise
    # Paddle takes over the root logger, and its own loggers now hold the stand-in for stderr.
    logging.root.handlers[:] = root_handlers
    logging.root.setLevel(root_level)
    for logger in list(logging.root.manager.loggerDict.values()):
        for each in logger.handlers if isinstance(logger, logging.Logger) else ():
            if isinstance(each, logging.StreamHandler) and each.stream is chatter:
                each.setStream(sys.stderr)
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Paddle installs a crash report in its place.


_check_wheels()
tune_process()
if "paddle" not in sys.modules:
    _import_paddle()
paddle: Any = sys.modules["paddle"]
"""For a module that may be the first to need Paddle."""
