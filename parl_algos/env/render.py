"""Frames on a machine that has no display, and MuJoCo's warnings without a log file."""

import contextlib
import ctypes
import functools
import importlib.util
import logging
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from parl_algos.errors import InputError, MissingPackageError

_PROBE = """
import mujoco
context = mujoco.GLContext(8, 8)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 100).free()
context.free()
"""

_LIBRARY_NAMES = ("libmujoco.*", "mujoco.dll")


def prepare_rendering(env: gymnasium.Env) -> None:
    """Make ``env.render()`` give RGB frames."""
    # pygame greets on standard output, and complains where there is no sound card.
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if _headless():
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if env.render_mode != "rgb_array":
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise InputError(
                f"{env.unwrapped} cannot be rendered: it needs a render() method, and "
                "'rgb_array' in metadata['render_modes']"
            )
        env.unwrapped.render_mode = "rgb_array"
    if hasattr(env.unwrapped, "mujoco_renderer"):
        _choose_opengl()


def check_frame(env: gymnasium.Env) -> None:
    """Draw one frame, so that what is missing shows before any work is done. Resets ``env``."""
    env.reset(seed=0)
    try:
        frame: Any = env.render()
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise MissingPackageError(
            f"rendering {env.unwrapped} needs a package that is missing "
            f'({error.__cause__ or error}). In the parl-algos folder, run: pip install ".[video]"'
        ) from error
    if np.shape(frame)[2:] != (3,):
        raise InputError(
            f"render() of {env.unwrapped} must give an array [height, width, 3], got "
            f"{type(frame).__name__} {np.shape(frame)}; make it with render_mode='rgb_array'"
        )


def _headless() -> bool:
    return sys.platform == "linux" and not any(map(os.getenv, ("DISPLAY", "WAYLAND_DISPLAY")))


def _choose_opengl() -> None:
    if sys.platform != "linux":
        return
    chosen = os.environ.get("MUJOCO_GL")
    candidates = [chosen] if chosen else ["egl", "osmesa"] + ([] if _headless() else ["glfw"])
    for backend in candidates:
        if _works(backend):
            os.environ["MUJOCO_GL"] = backend
            return
    raise MissingPackageError(
        f"MuJoCo cannot render with MUJOCO_GL={' or '.join(candidates)}. "
        f"{'Unset it, or install' if chosen else 'Install'} an OpenGL library; on Debian or "
        "Ubuntu, run: sudo apt-get install libosmesa6"
    )


@functools.cache
def _works(backend: str) -> bool:
    # In another process: a broken driver aborts, and PyOpenGL keeps the first backend it tries.
    try:
        probe = subprocess.run(
            [sys.executable, "-c", _PROBE],
            env={**os.environ, "MUJOCO_GL": backend},
            capture_output=True,
            timeout=60,
        )
    except subprocess.TimeoutExpired:
        return False
    return probe.returncode == 0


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
