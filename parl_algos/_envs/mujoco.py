"""Keep MuJoCo from writing MUJOCO_LOG.TXT into the working folder."""

import contextlib
import ctypes
import importlib.util
import logging
from pathlib import Path

_LIBRARY_NAMES = ("libmujoco.*", "mujoco.dll")


def log_mujoco_warnings() -> None:
    """Send MuJoCo's warnings to ``logging``, unless it is absent or the program has a handler.

    It warns as soon as a model is compiled, so this must come before an environment is made. The
    handler is set in the C library, which loads in a millisecond. Importing the Python package
    would fix its OpenGL backend before a factory could choose one.
    """
    with contextlib.suppress(OSError, ValueError):  # Importing MuJoCo will say what is wrong.
        library = _find_library()
        if library is not None:
            handler = ctypes.c_void_p.in_dll(ctypes.CDLL(str(library)), "mju_user_warning")
            if handler.value is None:
                handler.value = ctypes.cast(_log, ctypes.c_void_p).value


def _find_library() -> Path | None:
    package = importlib.util.find_spec("mujoco")
    if package is None or package.origin is None:
        return None
    folder = Path(package.origin).parent
    return next((file for name in _LIBRARY_NAMES for file in folder.glob(name)), None)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _log(encoded: bytes) -> None:
    message = encoded.decode(errors="replace")
    # Gymnasium's own models use deprecated attributes, which no user can mend.
    level = logging.DEBUG if "is deprecated" in message else logging.WARNING
    logging.getLogger("mujoco").log(level, "MuJoCo: %s", message)
