"""The clock and the scoring of a race to a score. Both sides use it, each in its own venv."""

import json
import time
from collections.abc import Callable
from typing import NamedTuple

import gymnasium
import numpy as np

EPISODES = 10
FIRST_SEED = 10_000
"""Of the scored episodes: the same starts for every run, and none that training has seen."""

Policy = Callable[[np.ndarray], np.ndarray]
"""From a batch of observations to a batch of actions."""


class Race(NamedTuple):
    """One algorithm on one task."""

    env: str
    goal: float
    """The mean return that ends the race."""
    score_every: int
    """Steps between scorings: whole rollouts of either side."""


RACES = {
    "ppo": Race("LunarLander-v3", goal=200, score_every=32_768),
    "td3": Race("Pendulum-v1", goal=-200, score_every=500),
}


class Referee:
    """Times a run from now on, and stops the clock while it scores the policy."""

    def __init__(self, race: Race) -> None:
        self.race = race
        self.envs = gymnasium.make_vec(race.env, EPISODES, vectorization_mode="sync")
        self.step = 0
        self.seconds = 0.0
        self.score = float("-inf")
        self.running_since = time.perf_counter()

    def has_arrived(self, step: int, policy: Policy) -> bool:
        """Score the policy if that is due; return whether the latest score is the goal or more."""
        if step >= self.step + self.race.score_every:
            self.seconds += time.perf_counter() - self.running_since
            self.step = step
            self.score = self._mean_return(policy)
            self.running_since = time.perf_counter()
        return self.score >= self.race.goal

    def verdict(self) -> str:
        """Return the step, the seconds and the score of the latest scoring, as JSON."""
        return json.dumps({"step": self.step, "seconds": self.seconds, "score": self.score})

    def _mean_return(self, policy: Policy) -> float:
        obs, _ = self.envs.reset(seed=FIRST_SEED)
        returns = np.zeros(EPISODES)
        playing = np.ones(EPISODES, bool)
        while playing.any():
            obs, reward, terminated, truncated, _ = self.envs.step(policy(obs))
            returns += reward * playing
            playing &= ~(terminated | truncated)
        return float(returns.mean())
