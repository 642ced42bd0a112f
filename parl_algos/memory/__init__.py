"""The replay memory: one storage, with windows, priorities and sharing composed over it."""

from parl_algos.memory.hindsight import Hindsight
from parl_algos.memory.replay import ReplayMemory

__all__ = ["Hindsight", "ReplayMemory"]
