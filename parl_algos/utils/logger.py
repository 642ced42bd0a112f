"""A log on standard output and, once a folder is set, in its ``log.log``.

``debug``, ``info``, ``warning`` (or ``warn``), ``error``, ``exception`` and ``critical`` are those
of a :class:`logging.Logger`. Unlike PARL's, this log never deletes a folder or a file.
"""

import logging
import os
import sys
import time
from logging import CRITICAL, DEBUG, ERROR, INFO, WARNING
from pathlib import Path
from typing import NoReturn

from parl_algos._base.messages import lacking as _lacking

__all__ = [
    "CRITICAL",
    "DEBUG",
    "ERROR",
    "INFO",
    "WARNING",
    "auto_set_dir",
    "critical",
    "debug",
    "error",
    "exception",
    "get_dir",
    "info",
    "setLevel",
    "set_dir",
    "set_level",
    "warn",
    "warning",
]

_FORMAT = logging.Formatter(
    "%(asctime)s %(levelname)s %(filename)s:%(lineno)d %(message)s", "%m-%d %H:%M:%S"
)


class _Console(logging.StreamHandler):
    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stdout  # Looked up each time, since programs redirect it.
        super().emit(record)

    def flush(self) -> None:
        self.stream = sys.stdout
        super().flush()


_console = _Console()
_console.setFormatter(_FORMAT)
_log = logging.getLogger(__name__)
_log.propagate = False
_log.setLevel(DEBUG)
_log.addHandler(_console)
_file: logging.FileHandler | None = None
_folder: str | None = None

debug, info, warning, warn = _log.debug, _log.info, _log.warning, _log.warning
error, exception, critical, setLevel = _log.error, _log.exception, _log.critical, _log.setLevel


def set_level(level: int | str) -> None:
    """Drop messages below ``level``, such as ``logger.INFO``."""
    _log.setLevel(level)


def set_dir(dirname: str | os.PathLike[str]) -> None:
    """Append the log to ``dirname/log.log`` from now on; ``summary`` writes beside it."""
    global _file, _folder
    Path(dirname).mkdir(parents=True, exist_ok=True)
    file = logging.FileHandler(Path(dirname, "log.log"), encoding="utf-8")
    file.setFormatter(_FORMAT)
    if _file is not None:
        _log.removeHandler(_file)
        _file.close()
    _log.addHandler(file)
    _file, _folder = file, os.fspath(dirname)


def auto_set_dir(action: str | None = None) -> str:
    """Log to ``train_log/<the script's name>``, and return that folder.

    If it holds files already, ``action="k"`` adds to them. Any other action, PARL's ``"d"`` too,
    leaves them alone and takes a new folder, with the time in its name.
    """
    script = vars(sys.modules["__main__"]).get("__file__") or "main"
    folder = base = Path("train_log", Path(script).stem)
    attempt = 0
    while action != "k" and folder.is_dir() and any(folder.iterdir()):
        attempt += 1
        folder = Path(f"{base}-{time.strftime('%m%d-%H%M%S')}-{attempt}")
    set_dir(folder)
    return str(folder)


def get_dir() -> str | None:
    """Return the log's folder, or ``None`` if none was set."""
    return _folder


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(_lacking(f"parl.utils.logger.{name}"))
