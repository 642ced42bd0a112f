"""Give any algorithm's optimisers the rule and the schedule that a run's settings name."""

from collections.abc import Iterator, MutableMapping
from typing import Any

from parl_algos.core import SGD, AdamW, Optimizer, RMSProp
from parl_algos.errors import InputError
from parl_algos.run.loop import Callback, Run
from parl_algos.run.recipes.base import Recipe, common_setting
from parl_algos.run.recipes.values import Schedule, schedule_of

_OTHER_THAN_ADAM: dict[str, type[Optimizer]] = {"adamw": AdamW, "rmsprop": RMSProp, "sgd": SGD}
_DEEPEST_NESTING = 4


def replace_optimizers(algorithm: object, recipe: Recipe) -> None:
    """Put the recipe's kind of optimiser in the place of each of the algorithm's."""
    name = common_setting(recipe, "optimizer")
    if name == "adam":
        return
    options = {"weight_decay": recipe.weight_decay} if name == "adamw" else {}
    replacements: dict[Optimizer, Optimizer] = {}
    for holder, key in _places(algorithm, "optimizer"):
        if isinstance(holder, tuple):
            raise InputError("optimizer cannot replace one that lies in a tuple; use a list")
        old = holder[key]
        if old not in replacements:
            replacements[old] = _OTHER_THAN_ADAM[name].like(old, **options)
        holder[key] = replacements[old]


class RateSchedule(Callback):
    """Sets each optimiser's ``lr_factor`` for the coming update."""

    def __init__(self, algorithm: object, schedule: str | Schedule) -> None:
        self._schedule = schedule_of(schedule)
        _places(algorithm, "lr_schedule")

    def on_start(self, run: Run) -> None:
        run._changes.ignored.add("lr_factor")
        self.on_update(run)

    def on_update(self, run: Run) -> None:
        factor = self._schedule(min(run.step / run.settings.steps, 1.0))
        # A callback may have replaced an optimiser.
        for holder, key in _places(run.agent.alg, "lr_schedule"):
            holder[key].lr_factor = factor


def _places(algorithm: object, setting: str) -> list[tuple[Any, Any]]:
    """Return the container and the key of each optimiser."""
    places = list(_search(vars(algorithm), 0))
    if not places:
        raise InputError(
            f"{setting} needs an algorithm that keeps a parl_algos.core optimiser, such as Adam, "
            f"in an attribute; {type(algorithm).__name__} has none"
        )
    return places


def _search(holder: MutableMapping | list | tuple, depth: int) -> Iterator[tuple[Any, Any]]:
    for key, value in holder.items() if isinstance(holder, MutableMapping) else enumerate(holder):
        if isinstance(value, Optimizer):
            yield holder, key
        elif isinstance(value, dict | list | tuple) and depth < _DEEPEST_NESTING:
            yield from _search(value, depth + 1)
