"""Keep MuJoCo from writing MUJOCO_LOG.TXT into the working folder."""

import contextlib
import importlib.machinery
import logging
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def mujoco_warnings_logged() -> Iterator[None]:
    """Send MuJoCo's warnings to ``logging`` from now on, if it is loaded or the block loads it.

    It warns as soon as a model is compiled. Importing it ahead of every environment would cost
    time, and would fix its OpenGL backend before a factory could choose one.
    """
    if sys.modules.get("mujoco") is not None:
        _redirect(sys.modules["mujoco"])
    finder = _Finder()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "mujoco" else None
        if spec is None or type(spec.loader) is not importlib.machinery.SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        _redirect(module)


def _redirect(mujoco: Any) -> None:
    if hasattr(mujoco, "get_mju_user_warning") and mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(_log)


def _log(message: str) -> None:
    # Gymnasium's own models use deprecated attributes, which no user can mend.
    level = logging.DEBUG if "is deprecated" in message else logging.WARNING
    logging.getLogger("mujoco").log(level, "MuJoCo: %s", message)
