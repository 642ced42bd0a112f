"""Make ``import parl`` give this package, and ``import gym`` Gymnasium.

The way in is two folders on ``sys.path``, each with a module that replaces itself. Spawned
processes inherit ``sys.path``, so the program's own workers get the same imports.
"""

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from parl_algos._base.messages import lacking, option
from parl_algos.errors import MissingPackageError

PARL_FOLDER = str(Path(__file__).with_name("_as_parl"))
GYM_FOLDER = str(Path(__file__).with_name("_as_gym"))


def is_parl_alias() -> bool:
    """Say whether ``import parl`` gives this package in this process."""
    return PARL_FOLDER in sys.path


def become_parl() -> None:
    """Stand in for the module ``parl``, which is being imported."""
    sys.meta_path.insert(0, _Finder("parl", "parl_algos"))
    sys.modules["parl"] = _AliasModule("parl", importlib.import_module("parl_algos"))
    # Only now, as with PARL itself: the program may first set variables that Paddle reads.
    old_paddle = importlib.import_module("parl_algos.compat.old_paddle")
    old_paddle.accept_old_scalars()
    old_paddle.accept_old_loader()
    # Again here, for the program's workers, which never pass through run_script.
    importlib.import_module("parl_algos.compat.old_numpy").accept_old_numpy()


def become_gym() -> None:
    """Stand in for the module ``gym``, which is being imported."""
    sys.meta_path.insert(0, _Finder("gym", "gymnasium"))
    importlib.import_module("parl_algos.compat.old_gym").accept_old_habits()
    sys.modules["gym"] = sys.modules["gymnasium"]


class _AliasModule(ModuleType):
    """A module of ours under PARL's name.

    It poses as a package, so that ``from parl.x import unknown`` reaches the finder, whose error
    Python lets through; it would replace an ``AttributeError`` with words of its own.
    """

    def __init__(self, name: str, target: ModuleType) -> None:
        super().__init__(name, target.__doc__)
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        vars(self).update(__path__=[], __spec__=spec, __package__=name, _target=target)

    def __getattr__(self, name: str) -> Any:
        try:
            return getattr(self._target, name)
        except AttributeError:
            raise AttributeError(lacking(f"{self.__name__}.{name}")) from None

    def __dir__(self) -> list[str]:
        return dir(self._target)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves the submodules of ``alias`` from those of ``package``."""

    def __init__(self, alias: str, package: str) -> None:
        self._alias, self._package = alias, package

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> Any:
        if not name.startswith(f"{self._alias}."):
            return None
        real = self._package + name.removeprefix(self._alias)
        try:
            module = importlib.import_module(real)
        except ModuleNotFoundError as error:
            if error.name != real:
                raise
            if self._alias == "parl":
                raise MissingPackageError(lacking(name)) from None
            raise MissingPackageError(
                f"Gymnasium, which stands in for gym here, has no {real!r}; to use the real gym, "
                f"pass {option('legacy_gym', True)}"
            ) from None
        return importlib.machinery.ModuleSpec(name, self, loader_state=module)

    def exec_module(self, module: ModuleType) -> None:
        # Python returns what is in sys.modules afterwards, and leaves the real module untouched.
        real = vars(module)["__spec__"].loader_state
        sys.modules[module.__name__] = (
            _AliasModule(module.__name__, real) if self._alias == "parl" else real
        )
