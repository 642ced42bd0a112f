"""A recipe's defaults for a task: the built-in ones, with each subclass's laid over them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from parl_algos._base.checks import suggestion
from parl_algos.errors import InputError

if TYPE_CHECKING:
    from parl_algos._recipes.base import Recipe

TASK_KINDS = (
    *("any", "discrete", "continuous", "classic", "box2d", "mujoco", "atari", "benchmark"),
    *("recurrent", "hindsight", "dataset", "init_from"),
)


def default_settings(kind: type[Recipe], tasks: Sequence[str]) -> dict[str, Any]:
    """Return every setting's default on a task of these kinds."""
    declared = {field.name: field.default for field in dataclasses.fields(kind)}
    settings = dict(declared)
    # A built-in table is complete: MAPPO, for one, must not get PPO's.
    built_in: type[Recipe] = next(each for each in kind.__mro__ if _is_built_in(each))
    for task in tasks:
        settings.update(built_in.defaults.get(task, {}))
    for subclass in reversed(_users_classes(kind)):
        declared_again = declared.keys() & vars(subclass).keys()
        settings.update({name: declared[name] for name in declared_again})
        for task in tasks:
            settings.update(vars(subclass).get("defaults", {}).get(task, {}))
    return settings


def check_defaults(kind: type[Recipe]) -> None:
    """Refuse a default of a user's recipe that no run would get."""
    declared = {field.name: field.default for field in dataclasses.fields(kind)}
    for subclass in _users_classes(kind):
        own_fields = vars(subclass).get("__dataclass_fields__", {})
        for name in declared.keys() & vars(subclass).keys():
            value = vars(subclass)[name]
            if name not in own_fields or own_fields[name].default is not value:
                raise InputError(
                    f"{subclass.__name__}.{name} = {value!r} changes no setting. Write "
                    f'defaults = {{"any": {{"{name}": {value!r}}}}}'
                )
        where = f"{subclass.__name__}.defaults"
        for task, table in vars(subclass).get("defaults", {}).items():
            if task not in TASK_KINDS:
                raise InputError(
                    f"the keys of {where} are kinds of task ({', '.join(TASK_KINDS)}), got "
                    f'{task!r}. For every task, write {{"any": {{"lr": 1e-4}}}}'
                )
            for name in table.keys() - declared.keys():
                hint = suggestion(name, declared)
                raise InputError(f"{where} has {name!r}, which is none of its settings.{hint}")


def _is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("parl_algos.")


def _users_classes(kind: type[Recipe]) -> list[type]:
    return [each for each in kind.__mro__ if not _is_built_in(each)]
