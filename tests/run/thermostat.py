"""One small task, in any units, for one agent or for two."""

from typing import ClassVar, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

TEAMS = ("mappo", "maddpg", "qmix")
CONTINUOUS = ("ddpg", "td3", "td7", "sac", "tqc", "crossq", "oac", "bc", "iql", "cql")


class Units(NamedTuple):
    shift: tuple = (0.0, 0.0)
    scale: tuple = (1.0, 1.0)
    pay: float = 1.0
    bounds: tuple = (-1.0, 1.0)


LARGE = Units((50_000, 48_000), (300, 900), 5000, (200, 3000))
SMALL = Units((0.02, 0.03), (1e-5, 2e-4), 1e-4, (0, 0.001))


class Thermostat(gymnasium.Env):
    """Pays 1 for heating if and only if the room is colder than the set point; chance gets 0.5."""

    STEPS = 5

    def __init__(self, units=None, continuous=False, dtype="float32"):
        self.units = Units(*units or ())
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.dtype(dtype))
        self.continuous = continuous
        box = spaces.Box(*np.float32(self.units.bounds), (1,))
        self.action_space = box if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.read(), {}

    def step(self, action):
        heat = action
        if self.continuous:
            low, high = self.units.bounds
            heat = (float(action[0]) - low) / (high - low)
        reward = heat if self.room < self.set_point else 1 - heat
        self.steps += 1
        return self.read(), self.units.pay * reward, False, self.steps == self.STEPS, {}

    def read(self):
        self.room, self.set_point = plain = self.np_random.uniform(-1, 1, 2)
        return (plain * self.units.scale + self.units.shift).astype(self.observation_space.dtype)


class TwoRooms:
    """Two agents, each with a thermostat of its own."""

    metadata: ClassVar = {}
    possible_agents = ("hall", "kitchen")

    def __init__(self, units=None, dtype="float32"):
        self.rooms = {agent: Thermostat(units, dtype=dtype) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.rooms[agent].observation_space

    def action_space(self, agent):
        return self.rooms[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        seeds = [None, None] if seed is None else [2 * seed, 2 * seed + 1]
        results = [room.reset(seed=s) for room, s in zip(self.rooms.values(), seeds, strict=True)]
        return self.by_agent(results)

    def step(self, actions):
        results = [room.step(actions[agent]) for agent, room in self.rooms.items()]
        if results[0][3]:
            self.agents = []
        return self.by_agent(results)

    def by_agent(self, results):
        columns = zip(*results, strict=True)
        return tuple(dict(zip(self.rooms, column, strict=True)) for column in columns)


def task_for(algo, units, folder, dtype="float32", logged_steps=60):
    """Return the arguments of ``train`` that name the task."""
    env_kwargs = {"units": tuple(units), "dtype": dtype}
    if algo in TEAMS:
        return {"env": TwoRooms, "env_kwargs": env_kwargs}
    env_kwargs["continuous"] = algo in CONTINUOUS
    task = {"env": Thermostat, "env_kwargs": env_kwargs}
    if algo in ("bc", "iql", "cql"):
        task["dataset"] = random_play(Thermostat(**env_kwargs), logged_steps, folder / "log.npz")
    return task


def random_play(env, steps, path):
    low, high = env.units.bounds
    actions = low + (high - low) * np.random.default_rng(0).random((steps, 1))
    rows = []
    obs, _ = env.reset(seed=0)
    for action in actions:
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, next_obs, terminated, truncated))
        obs = env.reset()[0] if truncated else next_obs
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    path.parent.mkdir(exist_ok=True)
    np.savez(path, **dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)))
    return path
