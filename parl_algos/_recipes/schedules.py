"""Schedules: from a run's progress, 0 to 1, to a factor on its learning rates."""

import math
from collections.abc import Callable

from parl_algos._base.checks import check_number
from parl_algos._recipes.values import choice
from parl_algos.errors import InputError

Schedule = Callable[[float], float]
_READY: dict[str, Schedule] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def read_schedule(name: str, value: object) -> str | Schedule:
    """Read a schedule's name, a function, or what a config file recorded in a function's place."""
    if callable(value):
        return value
    if isinstance(value, str) and value.startswith("<code"):
        return value
    return choice(*_READY)(name, value)


def schedule_of(setting: str | Schedule) -> Schedule:
    """Return the function of a setting. A user's own has each of its results checked."""
    if isinstance(setting, str):
        if setting not in _READY:
            raise InputError(
                f"the run's lr_schedule was {setting}, and nothing is imported because a file "
                "says so. Pass it again, as lr_schedule= in Python."
            )
        return _READY[setting]

    def checked(progress: float) -> float:
        return check_number(f"lr_schedule({progress:.3g})", setting(progress), 0)

    checked(0.0)
    return checked
