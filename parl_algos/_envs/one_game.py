"""One Atari game as an ordinary environment, which a user's wrappers can take."""

from typing import Any

import gymnasium
import numpy as np

from parl_algos._envs.atari import AtariGames
from parl_algos._envs.types import Info, Options


class OneGame(gymnasium.Env):
    """Has the frames and options of ``AtariGames``, but not its threads."""

    def __init__(
        self, game: tuple[str, float], /, render_mode: str | None = None, **options: Any
    ) -> None:
        self._games = AtariGames(game, 1, None, options, 1, render_mode == "rgb_array")
        self.observation_space = self._games.single_observation_space
        self.action_space = self._games.single_action_space
        self.metadata = dict(self._games.metadata)
        self.render_mode = self._games.render_mode
        self.ale = None  # By this name a game is known.
        self._next_start: tuple[np.ndarray, Info] | None = None

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        start, self._next_start = self._next_start, None
        if start is not None and seed is None:
            return start
        obs, info = self._games.reset(seed=seed)
        return obs[0], {"lives": int(info["lives"][0])}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, Info]:
        obs, reward, terminated, truncated, infos = self._games.step(np.asarray(action)[None])
        info = {"lives": int(infos["lives"][0])}
        if terminated[0] or truncated[0]:  # The stepper has begun the next game already.
            self._next_start = obs[0], info
            obs, info = infos["final_obs"], {"lives": 0}
        return obs[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), info

    def render(self) -> Any:
        return self._games.render()[0]

    def close(self) -> None:
        self._games.close()
