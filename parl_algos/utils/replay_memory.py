"""PARL's import path of :class:`parl_algos.memory.ReplayMemory`."""

from parl_algos.memory import ReplayMemory

__all__ = ["ReplayMemory"]
