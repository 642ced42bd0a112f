"""Know that a function is pure, and know when anything that it read has changed.

A trace freezes whatever Python decided while it ran. So the function gets stand-ins for its
objects. They refuse code that is not known to be pure, take no writes, and note each thing that is
read in a :class:`Watch`. Tensors, and public attributes that are floats, become inputs.
"""

import argparse
import dataclasses
import dis
import enum
import functools
import inspect
import random
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn, TypeVar

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.attributes import name_of_code, own_attributes
from parl_algos.errors import InputTypeError
from parl_algos.ops.kernels.native import Native
from parl_algos.ops.private_api import HOOK_TABLES, LAYER_TABLES
from parl_algos.ops.tape.graph import Untraceable

_Code = TypeVar("_Code", bound=Callable[..., Any])

_MARK = "_pure_code"
_ABSENT = object()
_DRAWS = "it draws random numbers; draw them outside, and pass them to it"
_TRUSTED_PACKAGES = ("parl_algos", "paddle")
_LIBRARIES = (*_TRUSTED_PACKAGES, "builtins", "math", "numpy", "typing")
_IMMUTABLE = (type(None), bool, int, float, str, bytes, range, slice, enum.Enum)
_IMMUTABLE += (np.generic, np.dtype, type(paddle.float32))  # type: ignore[assignment]


def pure(code: _Code) -> _Code:
    """Say that a loss, or each method of a network's class, is a pure function.

    It then computes with Paddle alone, from its arguments and the attributes of ``self``, and
    changes nothing. On a CPU it is traced once and replayed natively, which is many times faster
    for small networks. Attributes may still change between calls. Code that a tape cannot run
    stays with Paddle, and gives the same results.

    The mark also vouches for the plain functions that the code calls. It may read globals that are
    numbers or arrays; keep tensors and layers in attributes. A tape knows:

    - arithmetic, comparisons, logic, casts, ``where``, ``masked_fill``, ``clip``, ``maximum``,
      ``minimum``, ``abs``, ``sign``, ``exp``, ``expm1``, ``log``, ``log1p``, ``sqrt``, ``rsqrt``
      and fixed powers;
    - ``relu``, ``tanh``, ``sigmoid``, ``elu``, exact ``gelu``, ``silu``, ``leaky_relu``,
      ``softplus``, ``mse_loss``, ``l1_loss`` and ``smooth_l1_loss``;
    - ``sum``, ``mean``, ``var``, ``std``, ``max``, ``min``, ``argmax``, ``sort`` of rows of up to
      256, ``softmax``, ``log_softmax``, ``logsumexp``, ``layer_norm``, and a product with a matrix;
    - reshaping, ``transpose``, ``expand``, slices without a step, ``concat``, ``stack``, ``split``,
      ``unbind``, ``gather``, ``embedding``, ``one_hot``, ``index_sample`` and ``take_along_axis``.

    For ``x[indices]`` write ``gather``, for ``q[rows, actions]`` ``index_sample``, and for ``x[i] =
    y`` ``where``.

    Raises:
        InputTypeError: ``code`` is neither a function nor a class.
    """
    if isinstance(code, type):
        functions = [function for member in vars(code).values() for function in _layers_of(member)]
    elif not (functions := _layers_of(code)):
        raise InputTypeError(f"pure marks a function or a class, got {code!r:.80}")
    for function in functions:
        if not _is_from(function, _TRUSTED_PACKAGES) or function is code:
            vars(function)[_MARK] = function.__code__
    return code


def is_marked(function: object) -> bool:
    """Say whether :func:`pure` was applied to this very code, and not to some that it wraps."""
    if not isinstance(function, types.FunctionType):
        return False
    return function.__dict__.get(_MARK) is function.__code__


class Constant:
    """The base of objects that hold nothing which could change a trace. They need no stand-in."""


def _layers_of(member: object) -> list[types.FunctionType]:
    """Return the function of a class's member, and all that it wraps."""
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    elif isinstance(member, property):
        member = member.fget
    if not inspect.isfunction(member):
        return []
    return [member, *_layers_of(vars(member).get("__wrapped__"))]


def _is_from(function: types.FunctionType, packages: Collection[str]) -> bool:
    # Not by its `__module__`, which a wrapper copies.
    return str(function.__globals__.get("__name__")).partition(".")[0] in packages


class Watch:
    """All that a trace took for granted. The kernels check it, since that is done at each call."""

    def __init__(self, native: Native) -> None:
        self._are_unchanged = native.are_unchanged
        self._seen: set[tuple[int, object]] = set()
        # Each holds threes: where to look, what for, and what was there.
        self._entries: list[object] = []
        self._attributes: list[object] = []
        self._contents: list[object] = []
        self._arrays: list[tuple[np.ndarray, tuple[int, ...], bytes]] = []

    def entry(self, table: dict[str, Any], key: str) -> Any:
        """Return ``table[key]``, or ``_ABSENT``."""
        value = table.get(key, _ABSENT)
        if self._is_new(table, key):
            self._entries += table, key, value
        return value

    def attribute(self, owner: object, name: str) -> Any:
        """Return an attribute. It must be the same object at each reading."""
        value = getattr(owner, name)
        if self._is_new(owner, name):
            self._attributes += owner, name, value
        return value

    def class_of(self, owner: object) -> type:
        """Return an object's class, which can be assigned to."""
        if self._is_new(owner, type):
            self._attributes += owner, None, type(owner)
        return type(owner)

    def contents(self, container: list[Any] | dict[Any, Any]) -> None:
        """Watch all items, and their order."""
        if self._is_new(container, None):
            self._contents += container, None, tuple(container)
            for key in container if isinstance(container, dict) else ():
                self._entries += container, key, container[key]

    def array(self, array: np.ndarray) -> None:
        """Watch the numbers."""
        self._arrays.append((array, array.shape, array.tobytes()))

    def holds(self) -> bool:
        """Say whether everything is as it was."""
        if not self._are_unchanged(self._entries, self._attributes, self._contents, _ABSENT):
            return False
        for array, shape, content in self._arrays:
            if array.shape != shape or array.tobytes() != content:
                return False
        return True

    def _is_new(self, owner: object, key: object) -> bool:
        is_new = (id(owner), key) not in self._seen
        self._seen.add((id(owner), key))
        return is_new


class StandIns:
    """Makes the stand-ins of one trace.

    Args:
        native: The kernels.
        tensor_input: Returns the trace's input for a tensor that an object holds.
        number_input: Likewise for a float, by its table and key. None takes floats as constants.
        in_eval_mode: Whether the caller always puts the layers in eval mode, so that their own
            mode is not to be watched.

    Attributes:
        watch: What has been read through them.
    """

    def __init__(
        self,
        native: Native,
        tensor_input: Callable[[Tensor], object],
        number_input: Callable[[dict[str, Any], str], object] | None,
        in_eval_mode: bool,
    ) -> None:
        self.watch = Watch(native)
        self._tensor_input = tensor_input
        self._number_input = number_input
        self._in_eval_mode = in_eval_mode
        self._made: dict[int, tuple[object, Any]] = {}
        self._copies = Watch(native)
        self._checked: set[types.FunctionType] = set()

    def of(self, value: Any) -> Any:
        """Return what the trace gets in the place of ``value``.

        Raises:
            Untraceable: It could change, or change something, unnoticed.
        """
        if isinstance(value, (*_IMMUTABLE, Constant)):
            return value
        if id(value) not in self._made:
            self._made[id(value)] = value, self._make(value)
        return self._made[id(value)][1]

    def check_nothing_changed(self) -> None:
        """Raise :class:`Untraceable` if the traced code has written to what it read."""
        if not (self._copies.holds() and self.watch.holds()):
            raise Untraceable("it changes a list, a dict, an array or a global")

    def check_code(self, member: object) -> None:
        """Refuse a function, or a class's member, that is not known to be pure."""
        for function in _layers_of(member):
            if _is_from(function, _TRUSTED_PACKAGES):
                continue
            if not is_marked(function):
                raise Untraceable(f"{name_of_code(function)} is not marked @pure")
            self._watch_globals(function)

    def _make(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._tensor_input(value)
        if isinstance(value, tuple):
            items = map(self.of, value)
            return tuple(items) if type(value) is tuple else tuple.__new__(type(value), items)
        if isinstance(value, list | dict):
            self.watch.contents(value)
            copy = _map_container(self.of, value)
            self._copies.contents(copy)
            return copy
        if isinstance(value, np.ndarray):
            self.watch.array(value)
            array = value.copy()
            self._copies.array(array)
            return array
        if _draws(value, set()):
            raise Untraceable(_DRAWS)
        if inspect.ismethod(value):
            return types.MethodType(self.of(value.__func__), self.of(value.__self__))
        if inspect.isfunction(value):
            self.check_code(value)
            return value
        if _is_of_a_library(value):
            return value
        is_opaque = isinstance(value, type | types.ModuleType | functools.partial)
        if is_opaque or not hasattr(value, "__dict__"):
            raise Untraceable(f"it uses a {type(value).__name__}, which may change unnoticed")
        return _StandIn(value, self)

    def read(self, stand_in: "_StandIn", real: object, name: str) -> Any:
        """Look up an attribute as Python and Paddle do, and return its stand-in."""
        kind = self.watch.class_of(real)
        if name == "__class__":
            return kind
        is_layer = isinstance(real, paddle.nn.Layer)
        if name == "training" and is_layer and self._in_eval_mode:
            return False
        member = self._class_member(kind, name)
        if isinstance(member, property):
            return member.__get__(stand_in)
        attributes = self.watch.attribute(real, "__dict__")
        if name in attributes:
            return self._instance_attribute(attributes, name)
        self.watch.entry(attributes, name)
        if _layers_of(member):
            return member.__get__(stand_in, kind)
        if member is not _ABSENT:
            return self.of(member)
        for table in LAYER_TABLES if is_layer else ():
            value = self.watch.entry(self.watch.entry(attributes, table), name)
            if value is not _ABSENT:
                return self.of(value)
        if self._class_member(kind, "__getattr__") is not _ABSENT and not is_layer:
            raise Untraceable(f"{kind.__name__} makes up its attribute {name}")
        raise AttributeError(f"{kind.__name__} has no attribute {name}")

    def call(self, stand_in: Any, real: object, *arguments: object, **keywords: object) -> Any:
        """Call an object."""
        member = self.special_method(real, "__call__")
        if not (isinstance(real, paddle.nn.Layer) and _is_from(member, _TRUSTED_PACKAGES)):
            return member(stand_in, *arguments, **keywords)
        for table in HOOK_TABLES:
            hooks = self.watch.entry(vars(real), table)
            self.watch.contents(hooks)
            if hooks:
                raise Untraceable(f"a {type(real).__name__} of the network has a hook")
        return stand_in.forward(*arguments, **keywords)

    def special_method(self, real: object, name: str) -> Any:
        """Return a method such as ``__len__``, which Python looks up in the class alone."""
        member = self._class_member(self.watch.class_of(real), name)
        if not inspect.isfunction(member):
            raise TypeError(f"{type(real).__name__} has no method {name}")
        return member

    def _class_member(self, kind: type, name: str) -> Any:
        """Return a member as its class holds it. One that names itself may call its bases' too."""
        definitions = [(base, vars(base)[name]) for base in kind.__mro__ if name in vars(base)]
        if not definitions:
            return _ABSENT
        for base, member in [(kind, definitions[0][1]), *definitions[1:]]:
            if not isinstance(member, classmethod):  # That is bound anew at each reading.
                self.watch.attribute(base, name)
            self.check_code(member)
            if not any(name in _names_in(function.__code__) for function in _layers_of(member)):
                break
        return definitions[0][1]

    def _instance_attribute(self, attributes: dict[str, Any], name: str) -> Any:
        if self._number_input and isinstance(attributes[name], float) and name[0] != "_":
            return self._number_input(attributes, name)
        return self.of(self.watch.entry(attributes, name))

    def _watch_globals(self, function: types.FunctionType) -> None:
        """Watch what a user's function reads besides its arguments. That has no stand-ins."""
        if function in self._checked:
            return
        self._checked.add(function)
        names = set(_names_in(function.__code__))
        for instruction in _instructions_of(function.__code__):
            name = instruction.argval
            if instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                raise Untraceable(f"it sets the global {name}")
            if (instruction.opname, name) in (("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__")):
                raise Untraceable("it asks for an object's class; read a constant as self.NAME")
            if instruction.opname == "LOAD_GLOBAL" and name in function.__globals__:
                self._watch_global(name, self.watch.entry(function.__globals__, name), names)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            if name != "__class__":
                self._watch_global(name, self.watch.attribute(cell, "cell_contents"), names)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._watch_global("default argument", default, names)

    def _watch_global(self, name: str, value: object, names: set[str]) -> None:
        if _draws(value, names):
            raise Untraceable(_DRAWS)
        if isinstance(value, _IMMUTABLE) or _is_of_a_library(value):
            return
        if isinstance(value, tuple | list | dict):
            if not isinstance(value, tuple):
                self.watch.contents(value)
            for item in value.values() if isinstance(value, dict) else value:
                self._watch_global(name, item, names)
        elif _is_record(value):
            self._watch_global(name, self.watch.class_of(value), names)
            for inner in names:
                if self.watch.entry(vars(value), inner) is not _ABSENT:
                    self._watch_global(inner, vars(value)[inner], names)
        elif isinstance(value, np.ndarray):
            self.watch.array(value)
        elif _layers_of(value):
            for function in _layers_of(value):
                if not _is_from(function, _LIBRARIES):
                    self._watch_globals(function)
        elif isinstance(value, type | types.ModuleType):
            for inner in names & vars(value).keys():
                if not isinstance(vars(value)[inner], classmethod):
                    self.watch.attribute(value, inner)
                if vars(value)[inner] is not value:
                    self._watch_global(inner, vars(value)[inner], names - {inner})
        else:
            raise Untraceable(
                f"it reads the global {name}, a {type(value).__name__}; make that an attribute"
            )


def _draws(value: object, names: set[str]) -> bool:
    """Say whether ``value`` is a global generator, or a way to one for code with these names."""
    if isinstance(value, types.ModuleType):
        return value in (random, np.random) or (value is np and "random" in names)
    owner = (
        value.__self__ if isinstance(value, types.BuiltinMethodType | types.MethodType) else value
    )
    return isinstance(owner, random.Random | np.random.RandomState | np.random.Generator)


def _is_record(value: object) -> bool:
    """Say whether ``value`` is an object of plain settings."""
    is_dataclass = dataclasses.is_dataclass(type(value)) and bool(own_attributes(value))
    return is_dataclass or isinstance(value, argparse.Namespace | types.SimpleNamespace)


def _is_of_a_library(value: object) -> bool:
    """Say whether ``value`` is a module, a class or a compiled function that we know."""
    if isinstance(value, types.ModuleType):
        module = value.__name__
    elif isinstance(value, type | types.BuiltinFunctionType):
        module = value.__module__ or ""
    else:
        return isinstance(value, np.ufunc)
    return module.partition(".")[0] in _LIBRARIES


def _instructions_of(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions_of(inner)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)


def _map_container(function: Callable[[Any], Any], container: list[Any] | dict[Any, Any]) -> Any:
    if isinstance(container, list):
        return [function(item) for item in container]
    return {key: function(item) for key, item in container.items()}


def _parts(stand_in: "_StandIn") -> tuple[object, StandIns]:
    return object.__getattribute__(stand_in, "_parts")


def _forwarded(name: str) -> Callable[..., Any]:
    def method(stand_in: "_StandIn", *arguments: object) -> Any:
        real, stand_ins = _parts(stand_in)
        return stand_ins.special_method(real, name)(stand_in, *arguments)

    return method


class _StandIn:
    """Acts as an object does, by running that object's code on itself."""

    def __init__(self, real: object, stand_ins: StandIns) -> None:
        object.__setattr__(self, "_parts", (real, stand_ins))

    def __getattribute__(self, name: str) -> Any:
        real, stand_ins = _parts(self)
        return stand_ins.read(self, real, name)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise Untraceable(f"it sets {type(_parts(self)[0]).__name__}.{name}")

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        real, stand_ins = _parts(self)
        return stand_ins.call(self, real, *arguments, **keywords)

    def __bool__(self) -> bool:
        real, _ = _parts(self)
        return len(self) > 0 if isinstance(real, Collection) or "__len__" in dir(real) else True

    def __iter__(self) -> Iterator[Any]:
        if "__iter__" in dir(_parts(self)[0]):
            return _forwarded("__iter__")(self)
        return (self[index] for index in range(len(self)))

    __len__ = _forwarded("__len__")
    __getitem__ = _forwarded("__getitem__")
    __contains__ = _forwarded("__contains__")
