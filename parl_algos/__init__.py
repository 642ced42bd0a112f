"""Reinforcement learning for PaddlePaddle, in PARL's Model / Algorithm / Agent layers."""

__version__ = "0.1.0"
