"""PARL's preprocessing of one Atari game. ``make_env`` does the like for many, and faster."""

import time
from collections.abc import Iterator
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers
from PIL import Image

from parl_algos._base.checks import check_count
from parl_algos._base.nest import NestLike
from parl_algos.env.compat_wrappers import CompatWrapper
from parl_algos.env.infos import EitherEnv, Info, Options
from parl_algos.env.legacy_gym import ForwardingWrapper, as_gymnasium, core_of, is_game, layers
from parl_algos.errors import InputError

__all__ = ["MonitorEnv", "get_wrapper_by_cls", "wrap_deepmind"]

_NOOP, _FIRE, _MAX_NOOPS, _SKIP, _STACK = 0, 1, 30, 4, 4


def wrap_deepmind(
    env: Any,
    dim: int = 84,
    framestack: bool = True,
    obs_format: str = "NHWC",
    test: bool = False,
    test_episodes: int = 3,
) -> CompatWrapper:
    """Prepare an Atari game as Mnih et al. (2015) did, with the interface of ``CompatWrapper``.

    A game starts with up to 30 no-ops, and each life with FIRE if the game has it. An action lasts
    four frames, unless the game skips frames itself. A lost life is ``done``, rewards are clipped
    to their sign, and a :class:`MonitorEnv` inside keeps the true scores of whole games.

    Args:
        env: The game, such as ``gym.make("PongNoFrameskip-v4")``.
        dim: The height and width of the grey uint8 frames.
        framestack: Observe the last four frames, not one ``[dim, dim]``.
        obs_format: ``"NHWC"`` for ``[dim, dim, 4]``, or ``"NCHW"`` for ``[4, dim, dim]``.
        test: Add ``get_real_done()``, which is true after the ``reset`` that follows each
            ``test_episodes`` whole games, and ``get_eval_rewards()``, which then has their scores.
        test_episodes: The games in one evaluation.

    Raises:
        InputError: ``env`` is not an Atari game with colour screens, or an argument is wrong.
    """
    dim, test_episodes = check_count("dim", dim), check_count("test_episodes", test_episodes)
    if obs_format not in ("NHWC", "NCHW"):
        raise InputError(f"obs_format must be 'NHWC' or 'NCHW', got {obs_format!r}")
    game = core_of(env)
    if not is_game(env) or env.observation_space.shape[2:] != (3,):
        raise InputError(
            f"env must be an Atari game with colour screens, such as "
            f"gym.make('PongNoFrameskip-v4'), got {env}"
        )
    env = _NoopStart(MonitorEnv(as_gymnasium(env)))
    if getattr(game, "_frameskip", None) == 1:
        env = wrappers.MaxAndSkipObservation(env, _SKIP)
    env = wrappers.TransformReward(_GreyFrames(_Lives(env, game), dim), _sign)
    if framestack:
        env = wrappers.FrameStackObservation(env, _STACK)
    if framestack and obs_format == "NHWC":
        space = spaces.Box(0, 255, (dim, dim, _STACK), np.uint8)
        env = wrappers.TransformObservation(env, lambda obs: np.stack(obs, axis=-1), space)
    return _Evaluation(env, test_episodes) if test else CompatWrapper(env)


def get_wrapper_by_cls(env: EitherEnv, cls: type) -> Any:
    """Return the outermost wrapper of ``env`` that is a ``cls``, or ``None``."""
    return next((layer for layer in layers(env) if isinstance(layer, cls)), None)


class MonitorEnv(ForwardingWrapper):
    """Record the return and length of each finished episode of any environment.

    The last step's info gets ``"episode"``: the return ``"r"``, the length ``"l"``, and the seconds
    ``"t"`` since the wrapper was made. Inside :func:`wrap_deepmind`, lengths are in the game's own
    steps, which for a ``NoFrameskip`` game are frames.
    """

    def __init__(self, env: EitherEnv) -> None:
        super().__init__(env)
        self._began = time.monotonic()
        self._returns: list[float] = []
        self._lengths: list[int] = []
        self._return, self._length = 0.0, 0
        self._steps = self._reported = 0

    def reset(self, **kwargs: object) -> Any:
        """Start an episode. One that was left unfinished is not recorded."""
        self._return, self._length = 0.0, 0
        return super().reset(**kwargs)

    def step(self, action: NestLike) -> Any:
        """Step, and return what the wrapped environment does."""
        obs, reward, *ended, info = self.env.step(action)
        self._return += float(reward)
        self._length += 1
        self._steps += 1
        if any(ended):
            self._returns.append(self._return)
            self._lengths.append(self._length)
            seconds = time.monotonic() - self._began
            info = {**info, "episode": {"r": self._return, "l": self._length, "t": seconds}}
        return obs, reward, *ended, info

    def get_episode_rewards(self) -> list[float]:
        """Return the return of each finished episode."""
        return self._returns

    def get_episode_lengths(self) -> list[int]:
        """Return the length of each finished episode."""
        return self._lengths

    def get_total_steps(self) -> int:
        """Return the steps taken in all, the present episode included."""
        return self._steps

    def next_episode_results(self) -> Iterator[tuple[float, int]]:
        """Yield ``(return, length)`` of each finished episode that was not yielded before."""
        while self._reported < len(self._returns):
            self._reported += 1
            yield self._returns[self._reported - 1], self._lengths[self._reported - 1]


class _NoopStart(gymnasium.Wrapper):
    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[np.ndarray, Info]:
        obs, info = self.env.reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(_MAX_NOOPS) + 1):
            obs, _, *ended, info = self.env.step(_NOOP)
            if any(ended):
                return self.env.reset()
        return obs, info


class _Lives(gymnasium.Wrapper):
    """Each life is an episode, and only the end of the game, or a seed, restarts it."""

    def __init__(self, env: gymnasium.Env, game: Any) -> None:
        super().__init__(env)
        self._ale = game.ale
        # Some games wait for FIRE, and some for a move after it.
        self._opening = [_FIRE, _FIRE + 1] if game.get_action_meanings()[_FIRE] == "FIRE" else []
        self._game_over = True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        actions = [_NOOP, *self._opening]
        if self._game_over or seed is not None:
            obs, info = self.env.reset(seed=seed, options=options)
            actions = self._opening
        for action in actions:
            obs, _, *ended, info = self.env.step(action)
            if any(ended):
                obs, info = self.env.reset()
        self._game_over = False
        return obs, info

    def step(self, action: int) -> tuple[np.ndarray, SupportsFloat, bool, bool, Info]:
        lives = self._ale.lives()
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._game_over = terminated or truncated
        # The last life is left to the game, which may take some frames to declare itself over.
        return obs, reward, terminated or 0 < self._ale.lives() < lives, truncated, info


class _GreyFrames(gymnasium.ObservationWrapper):
    """Shrink by exact areas, as OpenCV does, so that networks trained with PARL see the same."""

    def __init__(self, env: gymnasium.Env, dim: int) -> None:
        super().__init__(env)
        height, width, _ = env.observation_space.shape or ()
        self._rows, self._columns = _overlaps(height, dim), _overlaps(width, dim).T
        self.observation_space = spaces.Box(0, 255, (dim, dim), np.uint8)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        grey = np.asarray(Image.fromarray(observation).convert("L"), np.float32)
        return np.rint(self._rows @ grey @ self._columns).astype(np.uint8)


def _sign(reward: SupportsFloat) -> float:
    return float(np.sign(float(reward)))


def _overlaps(size: int, dim: int) -> np.ndarray:
    """Return ``[dim, size]``: the share that each old pixel has in each new one."""
    edges, pixels = np.linspace(0, size, dim + 1)[:, None], np.arange(size)
    covered = np.clip(edges - pixels, 0, 1)
    return (np.diff(covered, axis=0) * dim / size).astype(np.float32)


class _Evaluation(CompatWrapper):
    def __init__(self, env: EitherEnv, games: int) -> None:
        super().__init__(env)
        self._all_scores = get_wrapper_by_cls(env, MonitorEnv).get_episode_rewards()
        self._games, self._counted = games, 0
        self._scores: list[float] | None = None

    def reset(self, **kwargs: Any) -> Any:
        obs = super().reset(**kwargs)
        self._scores = None
        if len(self._all_scores) >= self._counted + self._games:
            self._scores, self._counted = self._all_scores[-self._games :], len(self._all_scores)
        return obs

    def get_real_done(self) -> bool:
        return self._scores is not None

    def get_eval_rewards(self) -> list[float] | None:
        return self._scores
