"""A search space: for some settings, the values that ``tune`` may try."""

import dataclasses
import json
import logging
from collections.abc import Mapping
from typing import Any, TypedDict

from parl_algos._recipes.base import offered_settings
from parl_algos._recipes.registry import find_recipe, read_settings
from parl_algos._recipes.values import flag
from parl_algos.errors import InputError, UserError

_log = logging.getLogger(__name__)
_EXAMPLE = '{"low": 1e-5, "high": 1e-2, "log": true}'
# With these, trials would be scored in different ways, or win by luck.
_NOT_TUNABLE = ("seed", "eval_episodes")


class Range(TypedDict):
    """All numbers from ``low`` to ``high``; the whole ones, if the bounds are ints."""

    low: float
    high: float
    log: bool


SearchSpace = dict[str, Range | list[Any]]
"""In JSON values. A list holds the values to choose from."""


def declared_space(algo: str) -> dict[str, object]:
    """Return what a recipe's settings declare as their ``search``."""
    fields = offered_settings(find_recipe(algo))
    return {field.name: field.metadata["search"] for field in fields if field.metadata["search"]}


def read_space(algo: str, space: Mapping[str, object], where: str) -> SearchSpace:
    """Check a space, which came from ``where``, and convert each value as its setting would."""
    if not space:
        raise InputError(f'{where} names no setting to tune; give one, as in "lr": {_EXAMPLE}')
    try:
        return {name: _read_values(algo, name, values) for name, values in space.items()}
    except UserError as error:
        raise InputError(f"{where}: {error}") from error


def warn_of_pairs(space: SearchSpace) -> None:
    """Say how a list of two floats is read, since it looks like a range."""
    for name, values in space.items():
        if isinstance(values, list) and [type(value) for value in values] == [float, float]:
            as_range = json.dumps({"low": min(values), "high": max(values)})
            _log.warning(
                "%s gets just these two values. For all between, write %s.", name, as_range
            )


def _read_values(algo: str, name: str, values: object) -> Range | list[Any]:
    fields = {field.name: field for field in dataclasses.fields(find_recipe(algo))}
    if name not in fields:
        read_settings(algo, {name: None})  # Raises, with the name that was probably meant.
    if name in _NOT_TUNABLE or fields[name].metadata["resumable"]:
        raise InputError(f"{name} cannot be tuned; give it as a flag")
    if isinstance(values, Mapping):
        return _read_range(algo, name, values)
    if not isinstance(values, list | tuple) or not values:
        raise InputError(
            f"{name} must have a list of one or more values, or a range such as {_EXAMPLE}, "
            f"got {values!r:.80}"
        )
    choices = [_read_value(algo, name, value) for value in values]
    return [choice for i, choice in enumerate(choices) if choice not in choices[:i]]


def _read_range(algo: str, name: str, given: Mapping[str, object]) -> Range:
    given = {str(key).strip().lower(): value for key, value in given.items()}
    if given.keys() - {"log"} != {"low", "high"}:
        raise InputError(
            f"the range of {name} must have low and high, and may have log, as in {_EXAMPLE}; "
            f"got {list(given)}"
        )
    low, high = (_read_value(algo, name, given[bound]) for bound in ("low", "high"))
    is_log = flag(f"log of {name}", given.get("log", False))
    if not {type(low), type(high)} <= {int, float}:
        raise InputError(f"{name} is not a number, so it needs a list of values, not a range")
    if low >= high:
        raise InputError(f"the range of {name} is empty: low must be below high, got {low}, {high}")
    if is_log and low <= 0:
        raise InputError(f"the range of {name} has log, so low must be above 0, got {low}")
    return Range(low=low, high=high, log=is_log)


def _read_value(algo: str, name: str, value: object) -> Any:
    value = read_settings(algo, {name: value})[name]
    try:
        return json.loads(json.dumps(value))
    except TypeError:
        raise InputError(f"each {name} must be a value that JSON holds, got {value!r}") from None
