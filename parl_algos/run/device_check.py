"""Train each kind of network for a few updates on a device and on the CPU, and compare."""

import contextlib
import functools
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import gymnasium
import numpy as np
from gymnasium import spaces

from parl_algos._base.messages import once_each
from parl_algos.agents import PolicyAgent
from parl_algos.algorithms import ReplayAlgorithm
from parl_algos.core import kernel_status, use_kernels
from parl_algos.env import make_env
from parl_algos.ops.device import resolve_device, training_modes, use_device
from parl_algos.run.build import build_agent, generator
from parl_algos.run.recipes.base import Recipe, with_defaults
from parl_algos.run.recipes.registry import find_recipe

_TIMED_UPDATES = 4
_EPISODE_STEPS = 7
# Adam's step hardly depends on a gradient's size, so rounding reverses those that are near zero,
# and the more so under a GPU's TF32. A wrong kernel gives a difference of 1 or more.
_TOLERANCE = 0.25

_VECTOR = spaces.Box(-1, 1, (17,))
_FRAMES = spaces.Box(0, 255, (4, 84, 84), np.uint8)
_CHOICE = spaces.Discrete(6)
_FORCES = spaces.Box(-1, 1, (6,))


class _Case(NamedTuple):
    algo: str
    observation_space: spaces.Box
    action_space: spaces.Space
    settings: Mapping[str, Any]


_CASES = {
    "MLP (PPO)": _Case("ppo", _VECTOR, _FORCES, {"rollout_steps": 16, "epochs": 2}),
    "CNN (A2C)": _Case("a2c", _FRAMES, _CHOICE, {"center_frames": True}),
    "LSTM (A2C)": _Case("a2c", _VECTOR, _CHOICE, {"recurrent": True, "rollout_steps": 16}),
    "Q network (DQN)": _Case("dqn", _VECTOR, _CHOICE, {"warmup_steps": 0, "target_every": 2}),
    "twin critics (TD3)": _Case("td3", _VECTOR, _FORCES, {"warmup_steps": 0}),
    "squashed normal (SAC)": _Case("sac", _VECTOR, _FORCES, {"warmup_steps": 0}),
}


class DeviceCheck(NamedTuple):
    """How one kind of network fared."""

    network: str
    device: str
    reference: str
    """What the device was compared with: ``cpu`` or, for the CPU's kernels, ``plain Paddle``."""
    speed: float
    """The device's updates a second, acting included."""
    reference_speed: float
    difference: float
    """The distance between the two results, as a share of how far the weights moved.

    It is the larger of the model's and any target network's.
    """

    @property
    def agrees(self) -> bool:
        """Whether rounding explains the difference."""
        return self.difference <= _TOLERANCE


def check_device(device: str = "auto") -> Iterator[DeviceCheck]:
    """Train each kind of built-in network on ``device`` and on the CPU, from the same seed.

    On the CPU itself, the kernels are compared with plain Paddle. Without the kernels there is
    nothing to compare, and nothing is yielded.

    Raises:
        InputError: The device is not there, or fails to compute.
    """
    device = resolve_device(device)
    checks_kernels = device == "cpu"
    if checks_kernels and not kernel_status().startswith("native"):
        return
    for network, case in _CASES.items():
        recipe = with_defaults(find_recipe(case.algo), ["any"], case.settings)
        found, speed = _train(recipe, case, device)
        with mock.patch.dict(os.environ, {"PARL_ALGOS_TUNE": "0"} if checks_kernels else {}):
            expected, reference_speed = _train(recipe, case, "cpu")
        distances = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
        reference = "plain Paddle" if checks_kernels else "cpu"
        yield DeviceCheck(
            network, device, reference, speed, reference_speed, float(distances.max())
        )


def _train(recipe: Recipe, case: _Case, device: str) -> tuple[np.ndarray, float]:
    """Return how the weights changed, a row for each network, and the updates in a second."""
    with training_modes(), once_each(), use_device(device), contextlib.ExitStack() as stack:
        env = stack.enter_context(make_env(functools.partial(_Noise, case), recipe.num_envs))
        agent = build_agent(recipe, None, case.observation_space, case.action_space)
        feed = recipe.build_feed(agent, env, generator(recipe.seed, "feed"))
        stack.enter_context(use_kernels(agent.alg.model))
        before = _parameters(agent)
        updates, started = 0, time.perf_counter()
        while updates <= _TIMED_UPDATES:
            _, losses = feed.advance(0.0)
            updates += bool(losses)
            if updates == 1:  # The first one loads libraries, and tunes a device's kernels.
                started = time.perf_counter()
        speed = _TIMED_UPDATES / (time.perf_counter() - started)
        return _parameters(agent) - before, speed


def _parameters(agent: PolicyAgent) -> np.ndarray:
    networks = [agent.alg.model]
    if isinstance(agent.alg, ReplayAlgorithm):
        networks.append(agent.alg.target_model)
    return np.stack(
        [np.concatenate([p.numpy().ravel() for p in each.parameters()]) for each in networks]
    )


class _Noise(gymnasium.Env):
    """Nothing here depends on the action, so that one which rounds otherwise changes little."""

    def __init__(self, case: _Case) -> None:
        self.observation_space: spaces.Box = case.observation_space
        self.action_space = case.action_space
        self._steps = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        return self._observe(), {}

    def step(self, action: object) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        return self._observe(), self.np_random.normal(), self._steps == _EPISODE_STEPS, False, {}

    def _observe(self) -> np.ndarray:
        space = self.observation_space
        low, high = space.low.astype(float), space.high.astype(float)
        return self.np_random.uniform(low, high).astype(space.dtype)
