"""One task, as a single environment and as a batched simulator in each autoreset mode."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

OBSERVATIONS = spaces.Dict(
    place=spaces.Box(-np.inf, np.inf, (2,)), episode=spaces.Discrete(10_000, start=1)
)
SMALL_OBSERVATIONS = spaces.Dict(place=OBSERVATIONS["place"])


def mask_at(position):
    return np.arange(3) != np.asarray(position)[..., None] % 3


class Walk(gymnasium.Env):
    """Add the action to a position. 5 or more terminates, and step 4 is the time limit."""

    observation_space = OBSERVATIONS
    action_space = spaces.Discrete(3)

    def __init__(self, start=0):
        self.start = start
        self.episode = 0

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        self.position = (self.start + self.episode) % 4
        self.steps = 0
        return self.observe(), self.info()

    def step(self, action):
        assert mask_at(self.position)[action]
        self.position += action
        self.steps += 1
        terminated = self.position >= 5
        return self.observe(), 1.0 + action, terminated, self.steps == 4, self.info()

    def observe(self):
        return {"place": np.float32([self.position, self.steps]), "episode": self.episode}

    def info(self):
        cost = {"fuel": 0.5 * self.position}
        return {"action_mask": mask_at(self.position), "is_success": self.position >= 5, "c": cost}


class Walks(VectorEnv):
    """The same on arrays, which it writes to again. Its idle rows hold nonsense."""

    def __init__(self, num_envs=4, mode=AutoresetMode.NEXT_STEP, continuous=False, small=True):
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": mode}
        self.single_observation_space = SMALL_OBSERVATIONS if small else OBSERVATIONS
        self.single_action_space = spaces.Box(0, 2, (1,)) if continuous else spaces.Discrete(3)
        self.continuous = continuous
        self.episode = np.zeros(num_envs, int)
        self.place = np.zeros((num_envs, 2))
        self.ended = np.zeros(num_envs, bool)
        self.real_steps = 0

    def reset(self, *, seed=None, options=None):
        self.begin(options["reset_mask"] if options else np.ones(self.num_envs, bool))
        return self.observe(), self.info()

    def step(self, actions):
        idle = self.ended.copy()
        if not self.continuous:
            assert mask_at(self.place[:, 0])[np.arange(self.num_envs), actions][~idle].all()
        self.real_steps += int((~idle).sum())
        self.place += np.column_stack([actions, np.ones(self.num_envs)])
        reward = np.where(idle, np.nan, 1.0 + np.ravel(actions))
        terminated = (self.place[:, 0] >= 5) & ~idle
        truncated = (self.place[:, 1] == 4) & ~idle
        self.begin(idle)
        self.ended = terminated | truncated
        final = {}
        if self.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP and self.ended.any():
            final_obs = {key: part.copy() for key, part in self.observe().items()}
            final = {"final_obs": final_obs, "final_info": self.info()}
            self.begin(self.ended)
        return self.observe(), reward, terminated, truncated, {**self.info(), **final}

    def begin(self, chosen):
        self.episode += chosen
        self.place[chosen] = 0
        self.place[chosen, 0] = ((np.arange(self.num_envs) + self.episode) % 4)[chosen]
        self.ended = self.ended & ~chosen

    def observe(self):
        obs = {"place": self.place, "episode": self.episode}
        return {key: obs[key] for key in self.single_observation_space}

    def info(self):
        position = self.place[:, 0]
        masks = {} if self.continuous else {"action_mask": mask_at(position)}
        return {
            **masks,
            "is_success": position >= 5,
            "c": {"fuel": 0.5 * position},
            "name": "walks",
        }
