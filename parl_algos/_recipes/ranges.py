"""A search space: for some settings, the values that ``tune`` may try."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from parl_algos._base.spelling import option
from parl_algos._recipes.base import offered_settings
from parl_algos._recipes.registry import find_recipe, read_settings
from parl_algos._recipes.values import flag
from parl_algos.errors import InputError, UserError

_EXAMPLE = '{"low": 1e-5, "high": 1e-2, "log": true}'
# With these, trials would be scored in different ways, or win by luck.
_NOT_TUNABLE = ("seed", "eval_seed", "eval_episodes", "maximize", "minimize")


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


def landmarks(space: SearchSpace) -> dict[str, list[Any]]:
    """Return each setting's listed values, or the two ends of its range."""
    return {
        name: values if isinstance(values, list) else [values["low"], values["high"]]
        for name, values in space.items()
    }


def is_inside(space: SearchSpace, settings: Mapping[str, Any]) -> bool:
    """Say whether ``settings`` has one of the space's values for each of its settings."""

    def holds(values: Range | list[Any], value: Any) -> bool:
        if isinstance(values, list):
            return value in values
        return isinstance(value, int | float) and values["low"] <= value <= values["high"]

    return all(name in settings and holds(values, settings[name]) for name, values in space.items())


def _read_values(algo: str, name: str, values: object) -> Range | list[Any]:
    fields = {field.name: field for field in dataclasses.fields(find_recipe(algo))}
    if name not in fields:
        read_settings(algo, {name: None})  # Raises, with the name that was probably meant.
    if name in _NOT_TUNABLE or fields[name].metadata["resumable"]:
        raise InputError(f"{name} cannot be tuned; give it one value, as {option(name)}")
    if isinstance(values, Mapping):
        return _read_range(algo, name, values)
    if not isinstance(values, list | tuple) or not values:
        raise InputError(
            f"{name} must have a list of one or more values, or a range such as {_EXAMPLE}, "
            f"got {values!r:.80}"
        )
    _check_is_unambiguous(algo, name, values)
    choices = [_read_value(algo, name, value) for value in values]
    return [choice for i, choice in enumerate(choices) if choice not in choices[:i]]


def _check_is_unambiguous(algo: str, name: str, values: Sequence[object]) -> None:
    """Refuse a list that may be the values to choose from, or one value that is itself a list."""
    if len(values) == 1 or any(isinstance(value, list | tuple) for value in values):
        return
    try:
        as_one = _read_value(algo, name, values)
        as_several = [_read_value(algo, name, value) for value in values]
    except UserError:
        return  # At most one of the two readings is possible.
    if isinstance(as_one, list) and all(isinstance(each, list) for each in as_several):
        raise InputError(
            f"{json.dumps(as_one)} is ambiguous, since each value of {name} is a list. Write "
            f"{json.dumps([as_one])} for that one value, or {json.dumps(as_several)} to choose "
            "among several."
        )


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
