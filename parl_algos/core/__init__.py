"""The three base classes, and the optimiser and target-network state that algorithms keep."""

import parl_algos._backend  # noqa: F401
from parl_algos.core.agent import Agent
from parl_algos.core.algorithm import Algorithm
from parl_algos.core.kernels import kernel_status, use_kernels
from parl_algos.core.model import Model
from parl_algos.core.optimizer import Adam, Optimizer
from parl_algos.core.optimizer_rules import SGD, AdamW, RMSProp
from parl_algos.core.target import TargetNetwork

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Agent",
    "Algorithm",
    "Model",
    "Optimizer",
    "RMSProp",
    "TargetNetwork",
    "kernel_status",
    "use_kernels",
]
