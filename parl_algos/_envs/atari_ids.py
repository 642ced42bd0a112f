"""The names of Atari games: bare ones, and Gymnasium's ids with or without their version."""

import logging
import re
from typing import TypeVar

import ale_py  # noqa: F401  (it registers the games)
import gymnasium
from gymnasium.envs.registration import EnvSpec

_log = logging.getLogger(__name__)
_EnvLike = TypeVar("_EnvLike")
_ID_OPTIONS = {
    "frameskip",
    "full_action_space",
    "game",
    "max_num_frames_per_episode",
    "repeat_action_probability",
}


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
