"""What each worker of a ``SubprocessVectorEnv`` holds."""

from collections.abc import Callable
from typing import NamedTuple, SupportsFloat

import gymnasium

from parl_algos._base.types import Nest, NestLike
from parl_algos._envs.infos import sendable
from parl_algos._envs.registry import Registration, register_missing
from parl_algos._envs.shared_batch import SharedBatch
from parl_algos._envs.types import Info, Options
from parl_algos._envs.vector import step_and_reset

Factory = Callable[[], gymnasium.Env]


class Description(NamedTuple):
    """What the vector environment must know of a copy."""

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    metadata: Info
    render_mode: str | None


class HostedCopy:
    """One copy of the environment. It resets in the step that ends an episode."""

    def __init__(self, factory: Factory, ids: list[Registration]) -> None:
        register_missing(ids)
        self._env = factory()
        self._shared: SharedBatch | None = None
        self._row = 0

    def describe(self) -> Description:
        env = self._env
        return Description(env.observation_space, env.action_space, env.metadata, env.render_mode)

    def share_observations(self, file: int, count: int, row: int) -> None:
        self._shared = SharedBatch(file, self._env.observation_space, count)
        self._row = row

    def reset(self, seed: int | None, options: Options) -> "tuple[Nest | None, Info]":
        obs, info = self._env.reset(seed=seed, options=options)
        return self._hand_over(obs), sendable(info)

    def skip(self) -> None:
        """Sit out a reset of other copies."""

    def step(self, action: NestLike) -> "tuple[Nest | None, SupportsFloat, bool, bool, Info]":
        obs, reward, terminated, truncated, info = step_and_reset(self._env, action)
        return self._hand_over(obs), reward, terminated, truncated, sendable(info)

    def call(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        found = self._env.get_wrapper_attr(name)
        return found(*args, **kwargs) if callable(found) else found

    def set_attr(self, name: str, value: object) -> None:
        self._env.set_wrapper_attr(name, value)

    def close(self) -> None:
        self._env.close()

    def _hand_over(self, obs: Nest) -> "Nest | None":
        """Put ``obs`` into shared memory, or else return it for the reply."""
        if self._shared is None:
            return obs
        self._shared.write(self._row, obs)
        return None
