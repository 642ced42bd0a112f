"""How a run names an environment, a wrapper, a model or a schedule that is a Python object.

Such a name is only compared and shown. It is never imported, and holds none of the user's values.
"""

import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any

from parl_algos._base.attributes import module_of, name_of_code

_PREFIX = "<code"
NO_ENV = "<none>"
"""How a run that has only a data set records its environment."""


def name_code(code: object, made: object = None) -> str:
    """Return ``<code module:name>`` for a class, a function or an object.

    A lambda's name says nothing, so it takes that of what it ``made``: an id, or an object. The
    name of a ``functools.partial`` ends in ``(...)``.
    """
    return code if isinstance(code, str) else f"{_PREFIX} {_describe(code, made)}>"


def names_in(config: Mapping[str, Any]) -> dict[str, str]:
    """Return the names of all the code in a config, by the keys that ``code_values`` has."""
    names = {key: value for key, value in config.items() if is_code(str(value))}
    names |= {key: config[key] for key in ("env", "eval_env", "model") if config.get(key)}
    names |= {f"wrappers.{i}": name for i, name in enumerate(config.get("wrappers", ()))}
    return {key: str(name) for key, name in names.items()}


def is_code(name: str) -> bool:
    """Say whether a recorded name stands for a Python object. Older runs have just ``<code>``."""
    return name.startswith(_PREFIX)


def bare_name(name: str) -> str:
    """Return a recorded name without its module."""
    return _split(name)[1]


def may_be_same(first: str, second: str) -> bool:
    """Say whether two names can stand for the same code, as ``train`` or a command took it."""
    if f"{_PREFIX}>" in (first, second):
        return True
    first_module, first_name = _split(without_arguments(first))
    second_module, second_name = _split(without_arguments(second))
    if first_name.endswith("<lambda>") and second_name.endswith("<lambda>"):
        return True  # Where a lambda was written says nothing about it.
    modules = {first_module, second_module}
    # A script's classes get another module's name once something imports it.
    return first_name == second_name and (len(modules) == 1 or bool(modules & {"", "__main__"}))


def as_argument(word: str) -> str:
    """Spell recorded code as a command takes it, or as a blank where no command can import it."""
    if not is_code(word):
        return word
    module, attribute = _split(word)
    is_importable = attribute.isidentifier() and module not in ("", "__main__")
    if module in sys.modules:  # A class that is made at run time may name any module.
        is_importable &= attribute in vars(sys.modules[module])
    return f"{module}:{attribute}" if is_importable else "MODULE:NAME"


def already_imported(name: str) -> object:
    """Return what a recorded name stands for, if its module is imported; otherwise None.

    A script's names give None too, since the script of now may be another.
    """
    module_name, attribute = _split(name)
    module = None if module_name == "__main__" else sys.modules.get(module_name)
    return None if module is None else vars(module).get(attribute)


def without_arguments(name: str) -> str:
    """Return a name without the arguments of a ``partial``, which version 1 spelled out."""
    head, bracket, _ = name.partition("(")
    return f"{head}(...)>" if bracket and is_code(name) else name


def fits_version_1(code: object, name: str, values: str | None) -> bool:
    """Say whether ``code`` has the plain values that a config of version 1 holds.

    They are in the ``name`` of a ``partial``, and in the ``values`` of a lambda or inner function.
    """
    if isinstance(code, functools.partial) and without_arguments(name) != name:
        arguments = [_spell(value) for value in code.args]
        arguments += [f"{key}={_spell(value)}" for key, value in code.keywords.items()]
        return name.endswith(f"({', '.join(arguments)})>")
    if values is None:
        return True
    if not inspect.isfunction(code):
        return False
    outer = inspect.getclosurevars(code)
    used = [*code.__code__.co_consts, *(code.__defaults__ or ())]
    used += [*outer.nonlocals.values(), *outer.globals.values()]
    plain = [_spell(value) for value in used if isinstance(value, str | int | float)]
    # Some releases of Python give the globals in the order of a set.
    return sorted(", ".join(plain).split(", ")) == sorted(values.split(", "))


def _split(name: str) -> tuple[str, str]:
    bare = name.removeprefix(f"{_PREFIX} ").removesuffix(">") if is_code(name) else name
    module, colon, rest = bare.partition(":")
    return (module, rest) if colon else ("", bare)


def _describe(code: object, made: object) -> str:
    if isinstance(code, functools.partial):
        return f"{_describe(code.func, made)}(...)"
    name = name_of_code(code)
    if name.endswith("<lambda>") and made is not None:
        return made if isinstance(made, str) else _describe(type(made), None)
    return f"{module_of(code)}:{name}"


def _spell(value: object) -> str:
    return f"{value!r:.40}" if isinstance(value, str | int | float | None) else "..."
