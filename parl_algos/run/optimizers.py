"""Give any algorithm's optimisers the rule and the schedule that a run's settings name."""

from parl_algos.core import SGD, AdamW, Optimizer, RMSProp
from parl_algos.core.state import Held, held_by
from parl_algos.errors import InputError
from parl_algos.run.loop import Callback, Run
from parl_algos.run.recipes.base import Recipe
from parl_algos.run.recipes.values import Schedule, schedule_of

_OTHER_THAN_ADAM: dict[str, type[Optimizer]] = {"adamw": AdamW, "rmsprop": RMSProp, "sgd": SGD}


def replace_optimizers(algorithm: object, recipe: Recipe) -> None:
    """Put the recipe's kind of optimiser in the place of each of the algorithm's."""
    name = recipe.optimizer
    if name == "adam":
        return
    if name not in _OTHER_THAN_ADAM:
        raise InputError(
            f"optimizer must be adam, {', '.join(_OTHER_THAN_ADAM)}, got {name!r}: every run "
            f"has that setting, so give {type(recipe).__name__}'s own another name"
        )
    options = {"weight_decay": recipe.weight_decay} if name == "adamw" else {}
    replacements: dict[Optimizer, Optimizer] = {}
    for _, old, container, key in _optimizers(algorithm, "optimizer"):
        if isinstance(container, tuple):
            raise InputError("optimizer cannot replace one that lies in a tuple; use a list")
        if old not in replacements:
            replacements[old] = _OTHER_THAN_ADAM[name].like(old, **options)
        container[key] = replacements[old]


class RateSchedule(Callback):
    """Sets each optimiser's ``lr_factor`` for the coming update."""

    def __init__(self, algorithm: object, schedule: str | Schedule) -> None:
        self._schedule = schedule_of(schedule)
        _optimizers(algorithm, "lr_schedule")

    def on_start(self, run: Run) -> None:
        run._changes.ignored.add("lr_factor")
        self.on_update(run)

    def on_update(self, run: Run) -> None:
        factor = self._schedule(min(run.step / run.settings.steps, 1.0))
        # A callback may have replaced an optimiser.
        for held in _optimizers(run.agent.alg, "lr_schedule"):
            held.value.lr_factor = factor


def _optimizers(algorithm: object, setting: str) -> list[Held]:
    found = held_by(algorithm, Optimizer)
    if not found:
        raise InputError(
            f"{setting} needs an algorithm that keeps a parl_algos.core optimiser, such as Adam, "
            f"in an attribute; {type(algorithm).__name__} has none"
        )
    return found
