"""Turn a vector environment's steps into Experience."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from parl_algos._base.nest import map_nest, named_leaves
from parl_algos.collect.feed import Episode
from parl_algos.data import Experience
from parl_algos.errors import NonFiniteError

_log = logging.getLogger(__name__)


class Collector:
    """A :class:`Feed` that steps a vector environment with an agent, in this process.

    Args:
        env: From :func:`~parl_algos.env.make_env`. It is reset on the first step.
        agent: A :class:`~parl_algos.agents.PolicyAgent`; :meth:`step` needs only its ``act`` and
            ``to_env``.
        seed: Seeds the environment. None leaves that to ``make_env``.
        clip_rewards: Whether the agent gets only the sign of each reward.
        life_ends_return: Whether a fall in ``info["lives"]`` is terminal for the agent. The game
            goes on, and ``extras["episode_over"]`` marks its true end.

    Attributes:
        env: The environment.
        steps: The steps taken, over all copies.
    """

    def __init__(
        self,
        env: Any,
        agent: Any,
        *,
        seed: int | None = None,
        clip_rewards: bool = False,
        life_ends_return: bool = False,
    ) -> None:
        self.env, self.steps = env, 0
        self._agent, self._seed = agent, seed
        self._clip_rewards, self._life_ends_return = clip_rewards, life_ends_return
        self._obs: Any = None
        self._returns, self._lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, np.int64)
        self._lives = np.zeros(env.num_envs, np.int64)

    def step(self) -> tuple[Experience, list[Episode]]:
        """Step every copy once; return ``[N, ...]``, with the policy's actions, and what ended.

        Raises:
            NonFiniteError: An observation, an action or a reward is NaN or infinite.
        """
        if self._obs is None:
            self._reset()
        obs, action = self._obs, self._agent.act(self._obs)
        _check_finite("the policy's action", action)
        self._obs, reward, terminated, truncated, info = self.env.step(self._agent.to_env(action))
        first, self.steps = self.steps + 1, self.steps + len(reward)
        _check_finite("the environment's reward", reward)
        _check_finite("the environment's observation", self._obs)
        self._returns += reward
        self._lengths += 1

        over, next_obs, episodes = terminated | truncated, self._obs, []
        if over.any():
            next_obs = map_nest(np.array, next_obs)
            for i in np.flatnonzero(over).tolist():
                _put_row(next_obs, i, info["final_obs"][i])
                episodes.append(
                    Episode(first + i, float(self._returns[i]), int(self._lengths[i]), i)
                )
            _check_finite("the environment's final observation", next_obs)
            self._returns[over], self._lengths[over] = 0, 0

        extras: Any = ()
        if self._life_ends_return and "lives" in info:
            # Where the game is over, the count is that of the next game.
            terminated = terminated | ((info["lives"] < self._lives) & ~over)
            self._lives, extras = np.array(info["lives"], np.int64), {"episode_over": over}
        reward = (np.sign(reward) if self._clip_rewards else reward).astype(np.float32)
        discount, last = (~terminated).astype(np.float32), terminated | over
        return Experience(obs, action, reward, discount, next_obs, last, extras), episodes

    def advance(self, progress: float) -> tuple[list[Episode], dict[str, float]]:
        """Play one rollout and have the agent learn; return finished episodes and the losses."""
        episodes = []
        for _ in range(self._agent.rollout_steps):
            step, ended = self.step()
            self._agent.observe(step)
            episodes += ended
        return episodes, self._agent.update(progress)

    def state_dict(self) -> dict[str, Any]:
        """Return each copy's place in its episode, and its score so far."""
        return {
            "steps": self.steps,
            "env": None if self._obs is None else self.env.state_dict(),
            "returns": self._returns.copy(),
            "lengths": self._lengths.copy(),
            "lives": self._lives.copy(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to that place or, where the environment cannot, start new episodes."""
        self.steps = state["steps"]
        self._obs = None if state["env"] is None else self.env.load_state_dict(state["env"])
        self._returns, self._lengths, self._lives = (
            np.array(state[name]) for name in ("returns", "lengths", "lives")
        )
        if self._obs is None and self.steps:
            _log.warning("This environment's state cannot be restored, so its episodes start anew.")
            self._agent.restart()

    def close(self) -> None:
        """Close the environment."""
        self.env.close()

    def _reset(self) -> None:
        seed = self._seed
        if seed is not None and self.steps:  # A resumed run must not replay its first games.
            seed = int(np.random.SeedSequence([seed, self.steps]).generate_state(1)[0])
        obs, info = self.env.reset(seed=seed)
        _check_finite("the environment's first observation", obs)
        self._obs, self._returns[:], self._lengths[:] = obs, 0, 0
        if self._life_ends_return:
            self._lives[:] = info.get("lives", 0)


def _put_row(batch: Any, index: int, row: Any) -> None:
    map_nest(lambda part, value: part.__setitem__(index, value), batch, row)


def _check_finite(what: str, nest: Any) -> None:
    for path, array in [("", nest)] if isinstance(nest, np.ndarray) else named_leaves(nest):
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            place = tuple(np.argwhere(~np.isfinite(array))[0])
            raise NonFiniteError(
                f"{what}{f' {path!r}' if path else ''} is {array[place]} in copy {place[0]}"
            )
