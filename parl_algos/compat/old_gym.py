"""Let a program treat Gymnasium as it treated gym, wherever the two do not contradict."""

import functools
import sys
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, get_env_id, parse_env_id
from gymnasium.utils import seeding

from parl_algos.compat.script import note_reset
from parl_algos.env.atari import silence_ale
from parl_algos.env.compat_wrappers import CompatWrapper
from parl_algos.env.legacy_gym import ForwardingWrapper
from parl_algos.env.registry import is_placeholder
from parl_algos.env.render import log_mujoco_warnings


def accept_old_habits() -> None:
    """Register the Atari ids, and bring back retired ids, ``seed`` and attribute forwarding."""
    silence_ale()
    make = gymnasium.make

    @functools.wraps(make)
    def make_as_gym_did(id: str | EnvSpec, *args: Any, **kwargs: Any) -> gymnasium.Env:
        log_mujoco_warnings()
        return _EitherStyle(make(_successor(id), *args, **kwargs))

    gymnasium.make = make_as_gym_did  # type: ignore[assignment]
    gymnasium.Env.seed = _seed  # type: ignore[attr-defined]
    for method in ("seed", "__getattr__", "set_wrapper_attr"):
        setattr(gymnasium.Wrapper, method, getattr(ForwardingWrapper, method))
    _count_choices_by_int()


def _count_choices_by_int() -> None:
    """Make ``Discrete.n`` an ``int`` again, which programs assert."""
    initialise = gymnasium.spaces.Discrete.__init__

    @functools.wraps(initialise)
    def initialise_as_gym_did(space: Any, *args: Any, **kwargs: Any) -> None:
        initialise(space, *args, **kwargs)
        space.n = int(space.n)

    gymnasium.spaces.Discrete.__init__ = initialise_as_gym_did  # type: ignore[assignment]


class _EitherStyle(ForwardingWrapper):
    """Gymnasium's interface, until the program calls ``seed``.

    gym dropped that method when ``step`` got its fifth value, so whoever calls it expects four.
    """

    def seed(self, seed: int | None = None) -> list[int | None]:
        if not isinstance(self.env, CompatWrapper):
            self.env = CompatWrapper(self.env)
        return self.env.seed(seed)

    def reset(self, **kwargs: object) -> Any:
        result = super().reset(**kwargs)
        if not isinstance(self.env, CompatWrapper):
            note_reset(result)
        return result


def _seed(env: gymnasium.Env, seed: int | None = None) -> list[int | None]:
    env.np_random, _ = seeding.np_random(seed)
    return [seed]


def _successor(env_id: str | EnvSpec) -> str | EnvSpec:
    """Return ``env_id``, or for a version that Gymnasium has retired, the next that it has."""
    if not isinstance(env_id, str) or ":" in env_id:
        return env_id
    namespace, name, version = parse_env_id(env_id)
    usable = [
        spec.version
        for spec in gymnasium.registry.values()
        if (spec.namespace, spec.name) == (namespace, name) and not is_placeholder(spec)
    ]
    later = [v for v in usable if v is not None and version is not None and v > version]
    if version in usable or not later:
        return env_id
    successor = get_env_id(namespace, name, min(later))
    print(f"parl-algos: Gymnasium has no {env_id}; using {successor}", file=sys.stderr)
    return successor
