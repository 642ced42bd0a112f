"""Put the user's wrappers around each copy of an environment."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import cast

import gymnasium

from parl_algos._base.importing import import_named
from parl_algos._envs.atari_ids import with_fixed_frameskip
from parl_algos._envs.one_game import OneGame
from parl_algos._envs.source import EnvLike, Source, resolve
from parl_algos.errors import InputTypeError

WrapperLike = str | Callable[[gymnasium.Env], gymnasium.Env]
"""A class or function that takes an environment and returns one, or its ``module:name``."""


def check_wrappers(wrappers: object) -> list[WrapperLike]:
    """Return ``wrappers`` as a list. None is no wrapper, and a single one needs no list."""
    if wrappers is None:
        return []
    listed = list(wrappers) if isinstance(wrappers, list | tuple) else [wrappers]
    for wrapper in listed:
        if not (isinstance(wrapper, str) or callable(wrapper)):
            raise InputTypeError(
                "each of wrappers must be a class or function that takes an environment, or its "
                f"'module:name', got {wrapper!r:.80}"
            )
    return cast(list[WrapperLike], listed)


def wrap(env: EnvLike, wrappers: Sequence[WrapperLike]) -> EnvLike:
    """Return what makes ``env`` inside ``wrappers``, of which the first is the innermost."""
    env = with_fixed_frameskip(env)
    if not wrappers:
        return env
    source = resolve(env)
    if not isinstance(source, Source):
        source = Source(str(env), functools.partial(OneGame, source))
    return dataclasses.replace(source, wrappers=(*source.wrappers, *map(_imported, wrappers)))


def as_resumed(env: EnvLike) -> EnvLike:
    """Return ``env`` for a stored run, which may have begun with wrappers that are now refused."""
    source = resolve(env)
    return dataclasses.replace(source, is_resumed=True) if isinstance(source, Source) else env


def _imported(wrapper: WrapperLike) -> Callable[[gymnasium.Env], object]:
    found = import_named("wrapper", wrapper, "mine:Shaped") if isinstance(wrapper, str) else wrapper
    if not callable(found):
        raise InputTypeError(
            f"the wrapper {wrapper} must be a class or a function, got {found!r:.80}"
        )
    return found
