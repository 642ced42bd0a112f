"""Turn settings into a run, and use what a run leaves behind."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parl_algos.run._evaluate import evaluate
    from parl_algos.run._export import export
    from parl_algos.run._load import load
    from parl_algos.run._loop import Callback, Run
    from parl_algos.run._plot import plot
    from parl_algos.run._recipe import Recipe, register_recipe, setting
    from parl_algos.run._recipes import OffPolicyRecipe
    from parl_algos.run._train import train

__all__ = [
    "Callback",
    "OffPolicyRecipe",
    "Recipe",
    "Run",
    "evaluate",
    "export",
    "load",
    "plot",
    "register_recipe",
    "setting",
    "train",
]

# Names load on first use, so that the command line can list the settings without Paddle.
_HOMES = {
    **{name: f"_{name}" for name in ("evaluate", "export", "load", "plot", "train")},
    **dict.fromkeys(("Callback", "Run"), "_loop"),
    **dict.fromkeys(("Recipe", "register_recipe", "setting"), "_recipe"),
    "OffPolicyRecipe": "_recipes",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
