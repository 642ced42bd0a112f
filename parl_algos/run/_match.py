"""Where a run meets an environment: refuse spaces that cannot work, and name other differences."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from parl_algos._base.nest import leaves, named_leaves
from parl_algos._base.spaces import nest_of_space, parts_of
from parl_algos._envs.atari_ids import find_game, lacks_version
from parl_algos._envs.copies import innermost
from parl_algos._envs.source import EnvLike, Source, imports_users_code, resolve
from parl_algos._envs.spaces import space_to_json
from parl_algos._envs.team_spaces import is_team
from parl_algos._runs.code_names import is_code, may_be_same, name_code
from parl_algos.errors import InputError

_log = logging.getLogger(__name__)


class RecordedEnv(NamedTuple):
    """The environment that a run's config names."""

    name: str
    has_run_id: bool

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "RecordedEnv":
        """Read it from the content of a run's config."""
        return cls(str(config.get("env")), "run_id" in config)

    def as_played(self, env: EnvLike) -> EnvLike:
        """Return ``env`` as the run played it.

        In runs without an id, a game's id that lacked its version gave Gymnasium's raw screens.
        """
        if not self.has_run_id and env == self.name and lacks_version(self.name):
            return functools.partial(gymnasium.make, self.name)
        return env


def is_same_environment(first: str, second: str) -> bool:
    """Say whether two recorded names can stand for one environment."""
    if first == second:
        return True
    if _is_users_own(first) or _is_users_own(second):
        return may_be_same(first, second)
    return _identity(first) == _identity(second)


def name_env(env: EnvLike, made: gymnasium.Env | None) -> str:
    """Return how a run records ``env``, of which ``made`` is a copy."""
    inner = None if made is None else innermost(made)
    return name_code(env, getattr(getattr(inner, "spec", None), "id", inner))


def name_made(made: gymnasium.Env) -> str:
    """Return how a run records a lambda that makes this: by its id, or else by its class."""
    return name_env(lambda: made, made)


def check_spaces_match(trained: Sequence[Space], given: Sequence[Space]) -> None:
    """Compare two pairs of an observation space and an action space."""
    if is_team(trained[0]) != is_team(given[0]):
        one, other = ("several agents", "one") if is_team(trained[0]) else ("one agent", "several")
        raise InputError(
            f"the policy is for {one}, and this environment has {other}; use the environment "
            "that it was trained on"
        )
    if is_team(trained[0]):
        names = list(parts_of(trained[1]) or ())
        other_names = list(parts_of(given[1]) or ())
        if names != other_names:
            raise InputError(
                f"the policy is for the agents {names!s:.200}, and this environment has "
                f"{other_names!s:.200}; use the environment that it was trained on"
            )
    for what, first, second in zip(("observations", "actions"), trained, given, strict=True):
        if _layout(first) != _layout(second):
            raise InputError(
                f"the run has other spaces: the agent was built for the {what} {first}, but this "
                f"environment has {second}; use the environment that it was trained on"
            )


def check_can_play(trained: Sequence[Space], given: Sequence[Space]) -> None:
    """As :func:`check_spaces_match`, and refuse bounds that the policy's actions may exceed."""
    check_spaces_match(trained, given)
    parts = [leaves(nest_of_space(actions)) for _, actions in (trained, given)]
    for before, now in zip(*parts, strict=True):
        if not (isinstance(before, spaces.Box) and isinstance(now, spaces.Box)):
            continue
        # In float32, so that the same bounds in another type are the same.
        is_too_low = before.low.astype(np.float32) < now.low.astype(np.float32)
        is_too_high = before.high.astype(np.float32) > now.high.astype(np.float32)
        if is_too_low.any() or is_too_high.any():
            raise InputError(
                f"the policy acts in {before}, and this environment takes only {now}. Use the "
                "bounds that it was trained with, or convert its actions in a wrapper, such as "
                "Gymnasium's RescaleAction."
            )
    if difference := other_bounds(trained, given):
        _log.warning("The agent meets other bounds or types: %s.", difference)


def other_bounds(trained: Sequence[Space], given: Sequence[Space]) -> str | None:
    """Name a difference, such as other bounds, between two such pairs."""
    for what, first, second in zip(("observations", "actions"), trained, given, strict=True):
        if _described(first) != _described(second):
            return f"its {what} were {first}, and these are {second}"
    return None


def _layout(space: Space) -> list[object]:
    """Return what a network and an action head depend on, for each part."""
    layout: list[object] = []
    for name, part in named_leaves(nest_of_space(space)):
        described = space_to_json(part)
        is_choice = isinstance(part, spaces.Discrete | spaces.MultiDiscrete)
        options = [described.get(key) for key in ("n", "nvec", "start")] if is_choice else None
        layout.append((name, part.shape, options))
    return layout


def _described(space: Space) -> list[object]:
    return [(name, space_to_json(part)) for name, part in named_leaves(nest_of_space(space))]


def _is_users_own(name: str) -> bool:
    return is_code(name) or imports_users_code(name)


def _identity(env_id: str) -> object:
    if game := find_game(env_id):
        return game
    try:
        found = resolve(env_id)
    except InputError:
        return env_id
    return found.spec.id if isinstance(found, Source) and found.spec else env_id
