"""PARL's names: its keywords beside ours, and the error for one that this package lacks."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from parl_algos.errors import InputTypeError

_Function = TypeVar("_Function", bound=Callable[..., Any])


def also_named(**ours_by_theirs: str) -> Callable[[_Function], _Function]:
    """Return a decorator. ``also_named(pathname="path")`` reads ``pathname=`` as ``path=``."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def call(*args: object, **kwargs: object) -> object:
            for theirs in kwargs.keys() & ours_by_theirs.keys():
                ours = ours_by_theirs[theirs]
                if ours in kwargs:
                    raise InputTypeError(f"{theirs} is another name for {ours}; give only one")
                kwargs[ours] = kwargs.pop(theirs)
            return function(*args, **kwargs)

        vars(call)["other_names"] = ours_by_theirs
        return cast(_Function, call)

    return decorate


def lacking(name: str) -> str:
    """Return the message for a dotted name, such as ``parl.utils.kill_process``."""
    return (
        f'parl-algos does not provide {name}. The manual\'s page "Coming from PARL" lists the '
        "PARL names that it has."
    )
