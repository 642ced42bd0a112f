"""Turn settings into a run, and use what a run leaves behind."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parl_algos.run.device_check import DeviceCheck, check_device
    from parl_algos.run.estimation import estimate
    from parl_algos.run.evaluation import evaluate
    from parl_algos.run.experiments.compare import Group, compare
    from parl_algos.run.experiments.plot import plot
    from parl_algos.run.experiments.tune import Tuned, tune
    from parl_algos.run.learner import Decision, Learner
    from parl_algos.run.loading import export, load
    from parl_algos.run.loop import Callback, Run
    from parl_algos.run.recipes.base import Recipe, setting
    from parl_algos.run.recipes.dqn import DQNRecipe, QRDQNRecipe
    from parl_algos.run.recipes.needs import Setup
    from parl_algos.run.recipes.offline import BCRecipe, IQLRecipe
    from parl_algos.run.recipes.policy_gradient import A2CRecipe, IMPALARecipe, ReinforceRecipe
    from parl_algos.run.recipes.ppo import PPORecipe
    from parl_algos.run.recipes.registry import register_recipe
    from parl_algos.run.recipes.replay import OffPolicyRecipe, ReplayRecipe
    from parl_algos.run.recipes.rollout import RolloutRecipe
    from parl_algos.run.recipes.sac import CQLRecipe, CrossQRecipe, OACRecipe, SACRecipe, TQCRecipe
    from parl_algos.run.recipes.td3 import DDPGRecipe, TD3Recipe, TD7Recipe
    from parl_algos.run.recipes.team import (
        MADDPGRecipe,
        MAPPORecipe,
        QMIXRecipe,
        TeamReplayRecipe,
        TeamRolloutRecipe,
    )
    from parl_algos.run.training import train

__all__ = [
    "A2CRecipe",
    "BCRecipe",
    "CQLRecipe",
    "Callback",
    "CrossQRecipe",
    "DDPGRecipe",
    "DQNRecipe",
    "Decision",
    "DeviceCheck",
    "Group",
    "IMPALARecipe",
    "IQLRecipe",
    "Learner",
    "MADDPGRecipe",
    "MAPPORecipe",
    "OACRecipe",
    "OffPolicyRecipe",
    "PPORecipe",
    "QMIXRecipe",
    "QRDQNRecipe",
    "Recipe",
    "ReinforceRecipe",
    "ReplayRecipe",
    "RolloutRecipe",
    "Run",
    "SACRecipe",
    "Setup",
    "TD3Recipe",
    "TD7Recipe",
    "TQCRecipe",
    "TeamReplayRecipe",
    "TeamRolloutRecipe",
    "Tuned",
    "check_device",
    "compare",
    "estimate",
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
    "A2CRecipe": "run.recipes.policy_gradient",
    "BCRecipe": "run.recipes.offline",
    "CQLRecipe": "run.recipes.sac",
    "Callback": "run.loop",
    "CrossQRecipe": "run.recipes.sac",
    "DDPGRecipe": "run.recipes.td3",
    "DQNRecipe": "run.recipes.dqn",
    "Decision": "run.learner",
    "DeviceCheck": "run.device_check",
    "Group": "run.experiments.compare",
    "IMPALARecipe": "run.recipes.policy_gradient",
    "IQLRecipe": "run.recipes.offline",
    "Learner": "run.learner",
    "MADDPGRecipe": "run.recipes.team",
    "MAPPORecipe": "run.recipes.team",
    "OACRecipe": "run.recipes.sac",
    "OffPolicyRecipe": "run.recipes.replay",
    "PPORecipe": "run.recipes.ppo",
    "QMIXRecipe": "run.recipes.team",
    "QRDQNRecipe": "run.recipes.dqn",
    "Recipe": "run.recipes.base",
    "ReinforceRecipe": "run.recipes.policy_gradient",
    "ReplayRecipe": "run.recipes.replay",
    "RolloutRecipe": "run.recipes.rollout",
    "Run": "run.loop",
    "SACRecipe": "run.recipes.sac",
    "Setup": "run.recipes.needs",
    "TD3Recipe": "run.recipes.td3",
    "TD7Recipe": "run.recipes.td3",
    "TQCRecipe": "run.recipes.sac",
    "TeamReplayRecipe": "run.recipes.team",
    "TeamRolloutRecipe": "run.recipes.team",
    "Tuned": "run.experiments.tune",
    "check_device": "run.device_check",
    "compare": "run.experiments.compare",
    "estimate": "run.estimation",
    "evaluate": "run.evaluation",
    "export": "run.loading",
    "load": "run.loading",
    "plot": "run.experiments.plot",
    "register_recipe": "run.recipes.registry",
    "setting": "run.recipes.base",
    "train": "run.training",
    "tune": "run.experiments.tune",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"parl_algos.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
