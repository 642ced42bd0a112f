"""Readers of settings. Each takes a value as Python, JSON or a command line spells it."""

import math
import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from parl_algos._base.checks import check_count, check_number, check_size, suggestion
from parl_algos.errors import InputError, InputTypeError

Reader = Callable[[str, object], Any]
_MOST_LAYERS = 1024

Schedule = Callable[[float], float]
_READY: dict[str, Schedule] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def _numeric(value: object) -> object:
    if isinstance(value, str):
        for kind in (int, float):
            try:
                return kind(value)
            except ValueError:
                continue
    return value


def count(low: int = 1, high: float = math.inf) -> Reader:
    """Read a whole number in [low, high], such as ``1e6`` or ``1_000_000``."""
    return lambda name, value: check_count(name, _numeric(value), low, high)


def size(limit: int) -> Reader:
    """Read a whole number from 1 up to a stated ``limit``."""
    return lambda name, value: check_size(name, _numeric(value), limit)


def number(low: float = -math.inf, high: float = math.inf, *, above: bool = False) -> Reader:
    """Read a finite number in [low, high], or in (low, high] with ``above``."""
    return lambda name, value: check_number(name, _numeric(value), low, high, above=above)


def flag(name: str, value: object) -> bool:
    """Read true or false."""
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    if not isinstance(value, bool | np.bool_):
        raise InputTypeError(f"{name} must be true or false, got {value!r}")
    return bool(value)


def text(name: str, value: object) -> str:
    """Read a string or a path."""
    if not isinstance(value, str | os.PathLike) or not str(value):
        raise InputTypeError(f"{name} must be a name or a path, got {value!r:.80}")
    return str(value)


def code_or_name(name: str, value: object) -> object:
    """Read a class or a function, or its name. Nothing is imported: a file may have given it."""
    if not (callable(value) or isinstance(value, str)):
        raise InputTypeError(
            f"{name} must be a class or a function, or its 'module:name', got {value!r:.80}"
        )
    return value


def choice(*words: str) -> Reader:
    """Read one of some words."""

    def read(name: str, value: object) -> str:
        if isinstance(value, str) and value not in words:
            value = value.strip().lower()
        if value not in words:
            hint = suggestion(str(value), words)
            raise InputError(f"{name} must be one of {', '.join(words)}, got {value!r}.{hint}")
        return str(value)

    return read


def sizes(name: str, value: object) -> tuple[int, ...]:
    """Read layer widths: a list, one number, or ``256,256``."""
    if isinstance(value, str):
        value = re.findall(r"[^\s,()\[\]]+", value)
    values = value if isinstance(value, list | tuple) else [value]
    if len(values) > _MOST_LAYERS:
        raise InputError(f"{name} may list at most {_MOST_LAYERS} layers, got {len(values)}")
    return tuple(count()(f"each of {name}", item) for item in values)


def names(name: str, value: object) -> tuple[str, ...]:
    """Read names: a list, or ``a,b``."""
    listed = value.split(",") if isinstance(value, str) else value or ()
    if not isinstance(listed, list | tuple) or not all(isinstance(each, str) for each in listed):
        raise InputTypeError(f"{name} must be a list of names, or a,b, got {value!r:.80}")
    return tuple(dict.fromkeys(" ".join(each.split()) for each in listed if each.strip()))


def flag_or_names(name: str, value: object) -> bool | tuple[str, ...]:
    """Read true or false, or else names. No names are false."""
    is_word = isinstance(value, str) and value.lower() in ("true", "false")
    if is_word or isinstance(value, bool | np.bool_):
        return flag(name, value)
    if not isinstance(value, str | list | tuple):
        raise InputTypeError(f"{name} must be true or false, or a list of keys, got {value!r:.80}")
    return names(name, value) or False


def optional(read: Reader, word: str = "none") -> Reader:
    """Also let None, or ``word``, through as None."""
    return lambda name, value: (
        None if value is None or str(value).lower() == word else read(name, value)
    )


POSITIVE, NOT_NEGATIVE, SHARE = number(0, above=True), number(0), number(0, 1)
LEARNING_RATES = {"low": 1e-5, "high": 1e-2, "log": True}
ENTROPY_WEIGHTS = (0.0, -0.001, -0.01, -0.05)
TRACE_DECAYS = (0.8, 0.9, 0.95, 0.98, 1.0)
"""What ``tune`` tries for the settings that several recipes have."""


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
