"""Turn settings into a run, and use what a run leaves behind."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parl_algos._recipes.base import Recipe, setting
    from parl_algos._recipes.registry import register_recipe
    from parl_algos._recipes.replay import OffPolicyRecipe, ReplayRecipe
    from parl_algos._recipes.rollout import RolloutRecipe
    from parl_algos._tools.compare import Group, compare
    from parl_algos._tools.export import export
    from parl_algos._tools.plot import plot
    from parl_algos.run._device_check import DeviceCheck, check_device
    from parl_algos.run._evaluate import evaluate
    from parl_algos.run._load import load
    from parl_algos.run._loop import Callback, Run
    from parl_algos.run._train import train
    from parl_algos.run._tune import Tuned, tune

__all__ = [
    "Callback",
    "DeviceCheck",
    "Group",
    "OffPolicyRecipe",
    "Recipe",
    "ReplayRecipe",
    "RolloutRecipe",
    "Run",
    "Tuned",
    "check_device",
    "compare",
    "evaluate",
    "export",
    "load",
    "plot",
    "register_recipe",
    "setting",
    "train",
    "tune",
]

# Names load on first use, so that the command line can list the settings without Paddle.
_HOMES = {
    "Callback": "run._loop",
    "DeviceCheck": "run._device_check",
    "Group": "_tools.compare",
    "OffPolicyRecipe": "_recipes.replay",
    "Recipe": "_recipes.base",
    "ReplayRecipe": "_recipes.replay",
    "RolloutRecipe": "_recipes.rollout",
    "Run": "run._loop",
    "Tuned": "run._tune",
    "check_device": "run._device_check",
    "compare": "_tools.compare",
    "evaluate": "run._evaluate",
    "export": "_tools.export",
    "load": "run._load",
    "plot": "_tools.plot",
    "register_recipe": "_recipes.registry",
    "setting": "_recipes.base",
    "train": "run._train",
    "tune": "run._tune",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"parl_algos.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
