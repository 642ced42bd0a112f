"""Store an environment's keyword arguments so that it gets the same values again.

JSON makes lists of tuples and strings of keys, so such a value is also kept as a Python literal.
"""

import ast
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from parl_algos.errors import InputError, InputTypeError

_DEEPEST_NESTING = 32


def without_numpy(value: Any, depth: int = 0) -> Any:
    """Return ``value`` with Python's numbers in the place of NumPy's."""
    if depth > _DEEPEST_NESTING:
        raise InputError(f"env_kwargs may be nested at most {_DEEPEST_NESTING} deep")
    if isinstance(value, np.number | np.bool_ | np.str_):
        return value.item()
    if type(value) is dict:
        return {without_numpy(k): without_numpy(v, depth + 1) for k, v in value.items()}
    if type(value) in (list, tuple):
        return type(value)(without_numpy(item, depth + 1) for item in value)
    return value


def as_json(value: object) -> Any:
    """Return ``value`` as it comes back from a JSON file."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise InputTypeError(
            f"env_kwargs must hold only JSON values, so that the run can store them ({error}); "
            "give other objects to the environment in a factory"
        ) from error


def literals_of(env_kwargs: Mapping[str, Any]) -> dict[str, str]:
    """Return Python's spelling of each value that JSON would change."""
    changed = {key for key, value in env_kwargs.items() if repr(as_json(value)) != repr(value)}
    return {key: repr(value) for key, value in env_kwargs.items() if key in changed}


def exact_values(stored: Mapping[str, Any], literals: Mapping[str, str]) -> dict[str, Any]:
    """Return the values that the run was given.

    Raises:
        InputError: One was of a class, such as a named tuple, that no literal spells.
    """
    values = dict(stored)
    for key in stored.keys() & literals.keys():
        try:
            value = ast.literal_eval(literals[key])
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise InputError(
                f"the run's env_kwargs[{key!r}] was {literals[key]!s:.80}, which a file cannot "
                "give back; pass env_kwargs again"
            ) from None
        if as_json(value) == stored[key]:  # Otherwise the user has edited the value.
            values[key] = value
    return values
