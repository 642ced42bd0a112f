"""Turn settings into a run, and use what a run leaves behind."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parl_algos._recipes.a2c import A2CRecipe
    from parl_algos._recipes.base import Recipe, setting
    from parl_algos._recipes.cql import CQLRecipe
    from parl_algos._recipes.ddpg import DDPGRecipe
    from parl_algos._recipes.dqn import DQNRecipe
    from parl_algos._recipes.impala import IMPALARecipe
    from parl_algos._recipes.maddpg import MADDPGRecipe
    from parl_algos._recipes.mappo import MAPPORecipe
    from parl_algos._recipes.needs import Setup
    from parl_algos._recipes.oac import OACRecipe
    from parl_algos._recipes.ppo import PPORecipe
    from parl_algos._recipes.qmix import QMIXRecipe
    from parl_algos._recipes.registry import register_recipe
    from parl_algos._recipes.reinforce import ReinforceRecipe
    from parl_algos._recipes.replay import OffPolicyRecipe, ReplayRecipe
    from parl_algos._recipes.rollout import RolloutRecipe
    from parl_algos._recipes.sac import SACRecipe
    from parl_algos._recipes.td3 import TD3Recipe
    from parl_algos._recipes.td7 import TD7Recipe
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
    "A2CRecipe",
    "CQLRecipe",
    "Callback",
    "DDPGRecipe",
    "DQNRecipe",
    "DeviceCheck",
    "Group",
    "IMPALARecipe",
    "MADDPGRecipe",
    "MAPPORecipe",
    "OACRecipe",
    "OffPolicyRecipe",
    "PPORecipe",
    "QMIXRecipe",
    "Recipe",
    "ReinforceRecipe",
    "ReplayRecipe",
    "RolloutRecipe",
    "Run",
    "SACRecipe",
    "Setup",
    "TD3Recipe",
    "TD7Recipe",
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
    "A2CRecipe": "_recipes.a2c",
    "CQLRecipe": "_recipes.cql",
    "Callback": "run._loop",
    "DDPGRecipe": "_recipes.ddpg",
    "DQNRecipe": "_recipes.dqn",
    "DeviceCheck": "run._device_check",
    "Group": "_tools.compare",
    "IMPALARecipe": "_recipes.impala",
    "MADDPGRecipe": "_recipes.maddpg",
    "MAPPORecipe": "_recipes.mappo",
    "OACRecipe": "_recipes.oac",
    "OffPolicyRecipe": "_recipes.replay",
    "PPORecipe": "_recipes.ppo",
    "QMIXRecipe": "_recipes.qmix",
    "Recipe": "_recipes.base",
    "ReinforceRecipe": "_recipes.reinforce",
    "ReplayRecipe": "_recipes.replay",
    "RolloutRecipe": "_recipes.rollout",
    "Run": "run._loop",
    "SACRecipe": "_recipes.sac",
    "Setup": "_recipes.needs",
    "TD3Recipe": "_recipes.td3",
    "TD7Recipe": "_recipes.td7",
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
