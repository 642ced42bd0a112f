"""Tell code from other code of the same name, by the values that it uses, without keeping them.

``lambda: Maze(**config)`` is another task for each ``config``, and ``lambda: Sim(PASSWORD)`` holds
a secret. A digest of such values stays in memory; a run stores only a slow hash of the digest.
"""

import copyreg
import dis
import functools
import hashlib
import inspect
import os
import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from parl_algos._base.attributes import own_attributes
from parl_algos.core import Agent
from parl_algos.ops.backend import paddle

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
# What these hold changes with every use, or with every process.
_STATEFUL = (
    Iterator,
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    paddle.Tensor,
    paddle.nn.Layer,
    Agent,
)
_LOGGING_METHODS = ("append", "extend", "add", "insert")
_DEEPEST = 60
_PICKLE_PROTOCOL = 4
_SCRYPT_COST = {"n": 2**14, "r": 8, "p": 1}  # 16 MB, and about a twentieth of a second.

_DIGESTS_BEFORE_USE: dict[str, str] = {}
"""By each digest that running some code has led to, the one that it had before."""


def digest_of(code: object) -> str | None:
    """Return a digest of the values that ``code`` uses, or None if its name says all.

    It is the same in every process, whatever the variables are called. It is quick to compute,
    so a secret could be guessed from it: store only its :func:`slow_hash`.
    """
    if _is_known_by_name(code) or isinstance(code, paddle.nn.Layer):
        return None
    if callable(code) and isinstance(inspect.getattr_static(type(code), "__call__"), FunctionType):
        code = code.__call__  # Of a callable object, only what the call reads counts.
    digest = _Speller().spell(code)
    return _DIGESTS_BEFORE_USE.get(digest, digest)


def ignore_own_changes(code: object, digest_before: str | None) -> None:
    """Let ``code`` keep the digest that it had before it was run: it may count calls, or log."""
    digest = digest_of(code)
    if digest and digest_before and digest != digest_before:
        _DIGESTS_BEFORE_USE[digest] = digest_before


def only_calls_a_class(code: object) -> bool:
    """Say whether ``code`` is like ``lambda: Maze()``, for which the class's name says all."""
    if not isinstance(code, FunctionType) or code.__name__ != "<lambda>":
        return False
    first, *others = [*_uses(code, {})] or [None]
    return not others and isinstance(first, type) and _is_known_by_name(first)


@functools.lru_cache(maxsize=256)
def slow_hash(digest: str, salt: str) -> str:
    """Return what a file may hold of a digest: each guess at a value behind it takes long."""
    hashed = hashlib.scrypt(digest.encode(), salt=salt.encode(), dklen=16, **_SCRYPT_COST)
    return f"scrypt:{hashed.hex()}"


class _Speller:
    """Spells a value so that equal values give equal texts, in any process."""

    def __init__(self) -> None:
        # The value is kept beside its text, or another could get its id.
        self._seen: dict[int, tuple[object, str]] = {}
        self._depth = 0
        self._handles = 0

    def spell(self, value: object) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if isinstance(value, np.number | np.bool_ | np.str_):
            return repr(value.item())
        if isinstance(value, _STATEFUL) or self._depth > _DEEPEST:
            return "None"  # As it is in an object that has not made its generator yet.
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "itself"
            self._depth += 1
            text = "\n".join(self._words(value))
            self._depth -= 1
            self._seen[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()
        return self._seen[id(value)][1]

    def _words(self, value: Any) -> list[str]:
        if isinstance(value, ModuleType):
            return [value.__name__]
        if _is_known_by_name(value):
            return [value.__qualname__]  # A script's module is renamed once it is imported.
        if isinstance(value, type):
            return [value.__name__, *self._each([value.__bases__, _values_of_class(value)])]
        if isinstance(value, FunctionType):
            return [value.__name__, *self._each(_uses(value, {}))]
        if isinstance(value, MethodType) and _is_users_function(value.__func__):
            own = dict.fromkeys(value.__code__.co_varnames[:1], value.__self__)
            return [value.__qualname__, *self._each(_uses(value.__func__, own))]
        if isinstance(value, functools.partial):
            return ["partial", *self._each([value.func, value.args, value.keywords])]
        if isinstance(value, dict | MappingProxyType):
            return ["dict", *sorted(" ".join(self._each(pair)) for pair in value.items())]
        if isinstance(value, set | frozenset):
            return ["set", *sorted(self._each(value))]
        if isinstance(value, list | tuple):
            return ["list", *self._each(value)]
        if isinstance(value, np.ndarray):
            return [str(value.dtype), str(value.shape), self._spell_items(value)]
        wrapped = inspect.getattr_static(value, "__wrapped__", None)
        if isinstance(wrapped, FunctionType):  # As under functools.cache.
            return self._each([wrapped])
        return self._words_of_object(value)

    def _each(self, values: Iterable[object]) -> list[str]:
        return [self.spell(value) for value in values]

    def _spell_items(self, array: np.ndarray) -> str:
        if isinstance(array, np.memmap) and array.filename:  # It may be larger than the RAM.
            ends = array.flat[:1000], array.flat[-1000:]
            return self.spell([str(array.filename), *(end.tobytes() for end in ends)])
        if array.dtype.hasobject:
            return self.spell(array.tolist())
        return hashlib.sha256(array.tobytes()).hexdigest()

    def _words_of_object(self, value: object) -> list[str]:
        """Go by what the object says that a copy of it needs, as ``copy`` and ``pickle`` do."""
        handles_before = self._handles
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(_PICKLE_PROTOCOL)
            parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
        except Exception:  # A lock, a socket or an open file, each with an error of its own.
            self._handles += 1
            return ["handle"]
        words = self._each(parts)
        if self._handles > handles_before and _is_library(type(value).__module__):
            return ["handle"]  # A client or a writer, whose ids and times are never the same.
        return words


class _Known(NamedTuple):
    """A value that an instruction loads."""

    value: Any
    path: str | None = None
    """Such as ``args.size``, if it comes from a default or from an enclosing function."""

    def part(self, value: object, step: str) -> "_Known":
        """Return an attribute or an item of this value."""
        return _Known(value, self.path and self.path + step)


def _uses(function: FunctionType, given: Mapping[str, object]) -> Iterator[object]:
    """Yield the values, attributes' names and operators that ``function`` uses, in their order.

    ``args.size`` and ``config["size"]`` yield that one value: the rest, such as ``args.steps``,
    has no part in the task.
    """
    for entry in _trace(function, given):
        if entry is not None:
            yield entry.value if isinstance(entry, _Known) else entry


def _trace(function: FunctionType, given: Mapping[str, object]) -> list[_Known | str | None]:
    """Return what each of the function's instructions loads or does."""
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    variables = {**defaults, **(function.__kwdefaults__ or {}), **_closure(function), **given}
    assigned = _assigned_outside(code)
    # None stands for the result of any other instruction.
    trace: list[_Known | str | None] = [None, None]
    for owner, instruction in _instructions(code):
        name, argument = instruction.opname, instruction.argval
        if instruction.opcode in dis.hasconst or name == "LOAD_SMALL_INT":
            constant = argument if name == "LOAD_SMALL_INT" else owner.co_consts[instruction.arg]
            if not isinstance(constant, CodeType):
                _load(trace, constant)
        elif name in ("LOAD_GLOBAL", "LOAD_NAME"):
            is_fixed = argument in function.__globals__ and argument not in assigned
            if is_fixed and not argument.startswith("__"):
                _load(trace, function.__globals__[argument])
            else:
                trace.append(argument)
        elif name == "LOAD_DEREF" or name.startswith("LOAD_FAST"):
            for variable in argument if isinstance(argument, tuple) else [argument]:
                if variable in variables and variable not in assigned:
                    _load(trace, variables[variable], variable)
                else:
                    trace.append(None)
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            _take_attribute(trace, argument)
        elif name == "BINARY_SUBSCR" or (name, instruction.argrepr) == ("BINARY_OP", "[]"):
            _take_item(trace)
        elif name.startswith(("BINARY_", "UNARY_", "COMPARE_", "IMPORT_", "STORE_ATTR")):
            trace.append(instruction.argrepr or name)
        elif name != "EXTENDED_ARG":
            trace.append(None)
    return trace


def _load(trace: list[_Known | str | None], value: object, path: str | None = None) -> None:
    """Add a value. After ``config.get`` or ``os.getenv``, it is the key of the one that counts."""
    latest = trace[-1]
    if isinstance(value, str) and isinstance(latest, _Known) and inspect.isroutine(latest.value):
        getter = latest.value
        mapping = getattr(getter, "__self__", None) if getter.__name__ == "get" else None
        if getter is os.getenv or mapping is os.environ:
            trace[-1] = _Known(os.getenv(value))
        elif isinstance(mapping, Mapping) and value in mapping:
            trace[-1] = latest.part(mapping[value], f"({value!r})")
    trace.append(_Known(value, path))


def _take_attribute(trace: list[_Known | str | None], name: str) -> None:
    owner = trace[-1]
    if not isinstance(owner, _Known):
        trace.append(name)
    elif name in _LOGGING_METHODS and isinstance(owner.value, list | set):
        trace[-1] = name  # What the function writes to is no input of it.
    else:
        try:
            trace[-1] = owner.part(getattr(owner.value, name), f".{name}")
        except Exception:  # The function may never come to this line.
            trace.append(name)


def _take_item(trace: list[_Known | str | None]) -> None:
    container, key = trace[-2:]
    if isinstance(container, _Known) and isinstance(key, _Known) and type(key.value) in _PLAIN:
        items = container.value
        is_key = isinstance(items, Mapping) and key.value in items
        is_index = isinstance(items, list | tuple) and key.value in range(-len(items), len(items))
        if is_key or (is_index and isinstance(key.value, int)):
            trace[-2:] = [container.part(items[key.value], f"[{key.value!r}]")]
            return
    trace.append("[]")


def _instructions(code: CodeType) -> Iterator[tuple[CodeType, Any]]:
    """Yield those of ``code`` and of the functions inside it, each with its owner."""
    for instruction in dis.get_instructions(code):
        yield code, instruction
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _assigned_outside(code: CodeType) -> set[str]:
    """Return the global and nonlocal variables that ``code`` assigns to: counters and caches."""
    return {
        instruction.argval
        for _, instruction in _instructions(code)
        if instruction.opname == "STORE_GLOBAL"
        or (instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars)
    }


def _closure(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    return values


def _values_of_class(kind: type) -> dict[str, object]:
    """Return what a class that was made in a function got from that function.

    Its methods' code does not count, so that a run can go on after a bug in them is mended.
    """
    values: dict[str, object] = {}
    for name, member in vars(kind).items():
        if isinstance(member, property):
            member = member.fget
        elif isinstance(member, staticmethod | classmethod):
            member = member.__func__
        if isinstance(member, FunctionType):
            loaded = [entry for entry in _trace(member, {}) if isinstance(entry, _Known)]
            values |= {f"{name}: {entry.path}": entry.value for entry in loaded if entry.path}
        elif not name.startswith("__"):
            values[name] = member
    return values


def _is_known_by_name(code: object) -> bool:
    """Say whether ``code`` is a module's class, or a function of an installed package."""
    if isinstance(code, type):
        if "<locals>" in code.__qualname__:
            return False
        if code.__module__ == "__main__" or _is_library(code.__module__):
            return True
        # A class that ``type`` made in a function does not say so in its name.
        module = sys.modules.get(code.__module__)
        return module is not None and code.__qualname__.partition(".")[0] in vars(module)
    return isinstance(code, FunctionType) and not _is_users_function(code)


def _is_users_function(code: object) -> TypeGuard[FunctionType]:
    if not isinstance(code, FunctionType):
        return False
    is_made_at_run_time = "<" in code.__qualname__ or code.__closure__ is not None
    return is_made_at_run_time or not _is_library(code.__globals__.get("__name__", "__main__"))


def _is_library(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    if package == "__main__":
        return False
    path = PurePath(own_attributes(sys.modules.get(module_name)).get("__file__") or "")
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or package == "parl_algos" or package in sys.stdlib_module_names
