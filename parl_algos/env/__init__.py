"""Environments: one way to make them, check them and resume them. Nothing here imports Paddle."""

from parl_algos.env._make import is_atari, make_env

__all__ = ["is_atari", "make_env"]
