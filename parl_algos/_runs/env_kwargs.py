"""Store an environment's keyword arguments so that it gets the same values again.

JSON makes lists of tuples and strings of keys, so such a value is also kept as a Python literal.
"""

import ast
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from parl_algos._base.spelling import is_command_line, option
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
                f"the run's env_kwargs[{key!r}] was of a class that a file cannot give back; "
                f"pass {option('env_kwargs')} again"
            ) from None
        if as_json(value) == stored[key]:  # Otherwise the user has edited the value.
            values[key] = value
    return values


def stored_arguments(config: Mapping[str, Any], given: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the ``env_kwargs`` of a config's content, under those ``given``.

    Raises:
        InputError: It is that of a policy's file, and an argument that it left out is not given.
    """
    given = given or {}
    lacking = [key for key in config.get("left_out", ()) if key not in given]
    if lacking:
        example = dict.fromkeys(lacking, "...")
        spelled = option("env_kwargs", json.dumps(example) if is_command_line() else example)
        raise InputError(
            f"the policy's file left out the environment's {', '.join(map(repr, lacking))}, as it "
            f"does every argument with text in it. Pass what the run had: {spelled}"
        )
    stored = {k: v for k, v in (config.get("env_kwargs") or {}).items() if k not in given}
    return {**exact_values(stored, config.get("env_literals", {})), **given}
