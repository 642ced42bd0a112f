"""Atari games: their names, many on ALE's threaded stepper, and one that wrappers can take."""

import inspect
import logging
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import ale_py  # It also registers the games.
import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from parl_algos._base.checks import check_count, check_number, suggestion
from parl_algos._base.machine import check_fits_in_ram, default_threads
from parl_algos.env.infos import Info, Options
from parl_algos.env.vector import ResumableVectorEnv
from parl_algos.errors import InputError, InputTypeError

_log = logging.getLogger(__name__)
_EnvLike = TypeVar("_EnvLike")
_ID_OPTIONS = {
    "frameskip",
    "full_action_space",
    "game",
    "max_num_frames_per_episode",
    "repeat_action_probability",
}

# The stepper's own options that would break what make_env promises.
_FIXED = {
    "autoreset_mode": "copies always reset in the step that ends their game",
    "batch_size": "all copies step together",
    "episodic_life": "games are whole; find lost lives in info['lives']",
    "life_loss_info": "games are whole; find lost lives in info['lives']",
    "reward_clipping": "rewards are true scores; clip them where you learn",
}
_LOWEST = {"noop_max": 0, "num_threads": 0, "thread_affinity_offset": -1}
_BYTES_PER_EMULATOR = 500_000
_SCREEN: dict[str, Any] = {"grayscale": False, "img_height": 210, "img_width": 160, "stack_num": 1}


def find_game(name: str) -> tuple[str, float] | None:
    """Return the ROM and the chance of a sticky action for a game's name, else ``None``."""
    if name in gymnasium.registry and not _is_game(gymnasium.registry[name]):
        return None
    wanted = _plain(name)
    # ALE has retired the Deterministic ids. They skipped four frames, as every game here does.
    wanted = re.sub(r"deterministic(?=(v\d)?$)", "noframeskip", wanted)
    newest_first = sorted(_games(), key=lambda spec: -(spec.version or 0))
    for spec in newest_first:
        if wanted == _plain(spec.kwargs["game"]):
            return spec.kwargs["game"], 0.0
    for spec in newest_first:
        if wanted in (_plain(spec.id), _plain(spec.id.rpartition("-")[0])):
            return spec.kwargs["game"], spec.kwargs["repeat_action_probability"]
    return None


def game_names() -> list[str]:
    """Return the bare name of every game, such as ``SpaceInvaders``."""
    return [spec.name for spec in _games() if spec.namespace == "ALE"]


def lacks_version(name: str) -> bool:
    """Say whether ``name`` is such as ``ALE/Pong`` or ``PongNoFrameskip``."""
    is_id = name.startswith("ALE/") or name.endswith("NoFrameskip")
    return is_id and any(name == spec.id.rpartition("-")[0] for spec in _games())


def with_fixed_frameskip(env: _EnvLike) -> _EnvLike | str:
    """Return ``env`` or, for an id whose frame skip is random, the id that is played, aloud."""
    wanted = _plain(env.rpartition(":")[2]) if isinstance(env, str) else None
    for spec in _games() if wanted else ():
        if isinstance(spec.kwargs["frameskip"], tuple) and wanted == _plain(spec.id):
            played = f"{spec.name}NoFrameskip-v{spec.version}"
            _log.warning(
                "%s has a random frame skip in Gymnasium. Here it is played as %s, with a fixed "
                "frame skip of 4 unless env_kwargs give another.",
                spec.id,
                played,
            )
            return played
    return env


def _games() -> list[EnvSpec]:
    return [spec for spec in gymnasium.registry.values() if _is_game(spec)]


def _is_game(spec: EnvSpec) -> bool:
    return spec.entry_point == "ale_py.env:AtariEnv" and spec.kwargs.keys() == _ID_OPTIONS


def _plain(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


def silence_ale() -> None:
    """Turn off the banner that ALE prints for each emulator."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


class _Camera(ale_py.AtariVectorEnv):
    metadata = {}  # noqa: RUF012  (or ALE writes to the dict that all vector environments share)


class AtariGames(ResumableVectorEnv, ale_py.AtariVectorEnv):  # type: ignore[misc]
    """Whole games at true scores, with the usual preprocessing of frames."""

    def __init__(
        self,
        game: tuple[str, float],
        num_envs: int,
        seed: int | None,
        env_kwargs: Mapping[str, Any],
        threads: int | None,
        render: bool,
    ) -> None:
        rom, sticky = game
        options: dict[str, Any] = {
            "num_threads": min(num_envs, threads or default_threads()),
            "repeat_action_probability": sticky,
            **_checked_options(env_kwargs),
            "autoreset_mode": AutoresetMode.SAME_STEP,
            "reward_clipping": False,
        }
        _check_games_fit(num_envs, options)
        silence_ale()
        # Set first, because ALE writes to the dict that all vector environments share.
        self.metadata = {
            "render_modes": ["rgb_array"],
            "render_fps": 60 / options.get("frameskip", 4),
        }
        super().__init__(rom, num_envs, **options)
        # The stepper cannot show its screens. A second one, given the same seeds and actions,
        # plays the same games in colour, and the observations stay exactly those of training.
        self._camera = _Camera(rom, num_envs, **options | _SCREEN) if render else None
        self._screens: np.ndarray | None = None
        self.render_mode = "rgb_array" if render else None
        self._close_at_exit()
        self._start(seed)

    def _reset(self, seeds: Any, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        self._check_open()
        if seeds is not None:
            seeds = np.array([seed % 2**31 for seed in seeds])
            if options and "reset_mask" in options:
                seeds = seeds[options["reset_mask"]]
        if self._camera is not None:
            self._screens = self._camera.reset(seed=seeds, options=options)[0]
        return super()._reset(seeds, options)

    def step(self, actions: Any) -> Any:
        self._check_open()
        if self._first_seed is not None:
            raise gymnasium.error.ResetNeeded("call reset() before step()")
        actions = self._checked_actions(np.asarray(actions))
        if self._camera is not None:
            self._screens = self._camera.step(actions)[0]
        obs, reward, terminated, truncated, info = super().step(actions)
        if "final_obs" in info:
            info["_final_obs"] = terminated | truncated
        return obs, reward.astype(np.float64), terminated, truncated, info

    def render(self) -> Any:
        if self._screens is None:
            raise InputError("there is nothing to show: pass render=True, then call reset()")
        return tuple(self._screens[:, 0].copy())

    def close_extras(self, **_: Any) -> None:
        # Dropping a stepper is the only way to end its threads.
        self.ale = self._camera = None  # type: ignore[assignment]

    def _journals(self) -> list[Any]:
        return [None] * self.num_envs

    def _check_open(self) -> None:
        if self.closed:
            raise gymnasium.error.ClosedEnvironmentError("the environment was closed")

    def _checked_actions(self, actions: np.ndarray) -> np.ndarray:
        """Refuse what would make the stepper wait for ever."""
        space: Any = self.single_action_space
        if actions.shape == self.action_space.shape:
            if self.continuous and np.isfinite(actions).all():
                return np.clip(actions, space.low, space.high).astype(np.float32)
            if actions.dtype.kind in "iu" and actions.min() >= 0 and actions.max() < space.n:
                return actions.astype(np.int64, copy=False)
        raise InputError(
            f"actions must be {self.num_envs} values from {space}, one for each copy, got {actions}"
        )


def _check_games_fit(num_envs: int, options: Mapping[str, Any]) -> None:
    frame = options.get("img_height", 84) * options.get("img_width", 84)
    stack = frame * options.get("stack_num", 4) * (1 if options.get("grayscale", True) else 3)
    check_fits_in_ram(
        f"playing num_envs={num_envs} games with stacks of {stack:,} bytes",
        num_envs * (_BYTES_PER_EMULATOR + 4 * stack),
        "use fewer games, or smaller frames",
    )


def _checked_options(env_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Check options here, since the C++ behind them crashes on some wrong values."""
    parameters = inspect.signature(ale_py.AtariVectorEnv).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    defaults["max_episode_steps"] = 1
    options: dict[str, Any] = {}
    for key, value in env_kwargs.items():
        name = f"env_kwargs[{key!r}]"
        if key in _FIXED:
            if value:
                raise InputError(f"{name} cannot be set: {_FIXED[key]}")
        elif key not in defaults:
            known = sorted(defaults.keys() - _FIXED.keys())
            hint = suggestion(key, known) or f" They take: {', '.join(known)}."
            raise InputError(f"{name} is not an option of Atari games.{hint}")
        elif isinstance(defaults[key], bool):
            if not isinstance(value, bool | np.bool_):
                raise InputTypeError(f"{name} must be true or false, got {value!r}")
            options[key] = bool(value)
        elif isinstance(defaults[key], float):
            options[key] = check_number(name, value, 0, 1)
        else:
            options[key] = check_count(name, value, _LOWEST.get(key, 1), 2**31 - 1)
    if "max_episode_steps" in options:
        frames = options.pop("max_episode_steps") * options.get("frameskip", 4)
        options["max_num_frames_per_episode"] = min(frames, 2**31 - 1)
    return options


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
