"""Argument checks, and the limits that they hold sizes to. docs/limits.md lists every limit."""

import difflib
import functools
import importlib
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from parl_algos._base.attributes import module_of, name_of_code
from parl_algos.errors import DamagedFileError, InputError, InputTypeError, MissingPackageError

MOST_COPIES = 2**20
MOST_EPISODES = 10**6
LONGEST_EPISODE = 100_000
MOST_REPEATS = 100_000
"""Of one piece of work inside an update, which no signal interrupts."""


def check_number(
    name: str, value: object, low: float = -math.inf, high: float = math.inf, *, above: bool = False
) -> float:
    """Return ``value`` as a finite float in [low, high], or in (low, high] with ``above``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputTypeError(f"{name} must be a number, got {value!r}")
    try:
        number = float(value)
    except OverflowError:
        raise InputError(f"{name} must be finite, got a whole number beyond 1e308") from None
    if not math.isfinite(number):
        raise InputError(f"{name} must be finite, got {value!r}")
    if number < low or number > high or (above and number == low):
        limits = [f"{'above' if above else 'at least'} {low:g}"] if low > -math.inf else []
        limits += [f"at most {high:g}"] if high < math.inf else []
        raise InputError(f"{name} must be {' and '.join(limits)}, got {value!r}")
    return number


def check_count(name: str, value: object, low: float = 1, high: float = math.inf) -> int:
    """Return ``value`` as an int in [low, high]. Whole floats such as ``1e6`` pass."""
    number = check_number(name, value, low, high)
    if not number.is_integer():
        raise InputError(f"{name} must be a whole number, got {value!r}")
    # A float would round a large integer, such as a seed.
    return int(value) if isinstance(value, numbers.Integral) else int(number)


def check_size(name: str, value: object, limit: int) -> int:
    """Return ``value`` as an int from 1 up to a stated ``limit``."""
    size = check_count(name, value)
    if size > limit:
        raise InputError(f"{name} must be at most {limit:,}, got {value!r}")
    return size


def check_version(what: str, found: object, newest: int) -> None:
    """Refuse ``what``, a file or a state, if a later release wrote it."""
    if isinstance(found, bool) or not isinstance(found, numbers.Real):
        raise DamagedFileError(f"the format version of {what} must be a number, got {found!r:.80}")
    if float(found) > newest:
        raise InputError(
            f"{what} has format version {found}, and this release reads up to {newest}; "
            "upgrade parl-algos"
        )


def has_method(model: object, name: str) -> bool:
    """Say whether ``model`` defines a method. Paddle's base ``forward``, which raises, is none."""
    method = getattr(model, name, None)
    is_paddles = module_of(method).startswith("paddle.")
    is_placeholder = is_paddles and name_of_code(method) == "Layer.forward"
    return callable(method) and not is_placeholder


def check_model_method(model: object, signature: str, needed_by: str) -> None:
    """Refuse a model that lacks the method of ``signature``, such as ``"value(obs)"``."""
    if not has_method(model, signature.partition("(")[0]):
        raise InputTypeError(
            f"{needed_by} needs model.{signature}, which {type(model).__name__} does not define"
        )


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the closest known word, or an empty string."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional package, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingPackageError(
            f"{purpose} needs the package {module!r} ({error}). "
            f'In the parl-algos folder, run: pip install ".[{extra}]"'
        ) from error


def check_same_shapes(expected: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Raise an error that names the first tensor that is missing, extra or of another shape."""
    remedy = "they belong to another architecture"
    for name, tensor in expected.items():
        if name not in given:
            raise InputError(f"the weights lack the tensor {name!r}: {remedy}")
        if list(given[name].shape) != list(tensor.shape):
            raise InputError(
                f"the tensor {name!r} must have shape {list(tensor.shape)}, "
                f"got {list(given[name].shape)}: the weights belong to another architecture"
            )
    for name in given:
        if name not in expected:
            raise InputError(f"the weights hold a tensor {name!r} that the model lacks: {remedy}")


def import_named(what: str, name: str, example: str) -> object:
    """Return the object of ``module:name``, which is the argument ``what``."""
    module, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), *attribute.split(".")]):
        raise InputError(f"{what} must be spelled module:name, such as {example}, got {name!r}")
    try:
        found = importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"the module of {what} {name!r} cannot be imported ({error}); run from its folder, or "
            "add that to PYTHONPATH"
        ) from error
    try:
        return functools.reduce(getattr, attribute.split("."), found)
    except AttributeError:
        raise InputError(f"the module {module!r} has no {attribute!r}; check the {what}") from None


def can_call_with(function: Callable[..., object], *arguments: object, **keywords: object) -> bool:
    """Say whether a function's signature takes these arguments. One without any may."""
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    except ValueError:  # A compiled function may have no signature.
        return True
    return True
