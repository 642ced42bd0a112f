"""The three base classes, and the optimiser and target-network state that algorithms keep."""

import parl_algos.ops.backend  # noqa: F401
from parl_algos.core.agent import Agent
from parl_algos.core.algorithm import Algorithm
from parl_algos.core.kernels import kernel_status, use_kernels
from parl_algos.core.model import Model
from parl_algos.core.optimizer import SGD, Adam, AdamW, Loss, Optimizer, RMSProp
from parl_algos.core.weights import TargetNetwork
from parl_algos.ops.tape.purity import pure

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Agent",
    "Algorithm",
    "Loss",
    "Model",
    "Optimizer",
    "RMSProp",
    "TargetNetwork",
    "kernel_status",
    "pure",
    "use_kernels",
]
