"""How a run records an environment or a model that it was given as a Python object.

Such a name is only compared and shown. It is never imported.
"""

import functools
import inspect
from collections.abc import Mapping

_PREFIX = "<code"


def name_code(code: object, made: object = None) -> str:
    """Return ``<code module:name>`` for a class, a function or an object.

    A lambda's name says nothing, so it takes that of what it ``made``: an id, or an object.
    """
    return code if isinstance(code, str) else f"{_PREFIX} {_describe(code, made)}>"


def values_inside(named: Mapping[str, object]) -> dict[str, str]:
    """Return, for each lambda or inner function, the plain values that it holds or refers to.

    Its name does not tell ``lambda: Maze(9)`` from ``lambda: Maze(size)`` with another size.
    """
    found = {}
    for key, code in named.items():
        if inspect.isfunction(code) and "<" in code.__qualname__:
            outer = inspect.getclosurevars(code)
            values = [*code.__code__.co_consts, *(code.__defaults__ or ())]
            values += [*outer.nonlocals.values(), *outer.globals.values()]
            plain = [_spell(value) for value in values if isinstance(value, str | int | float)]
            found[key] = ", ".join(plain)
    return {key: text for key, text in found.items() if text}


def is_code(name: str) -> bool:
    """Say whether a recorded name stands for a Python object. Older runs have just ``<code>``."""
    return name.startswith(_PREFIX)


def may_be_same(first: str, second: str) -> bool:
    """Say whether two names can stand for the same code, as ``train`` or a command took it."""
    if f"{_PREFIX}>" in (first, second):
        return True
    (first_module, first_name), (second_module, second_name) = _split(first), _split(second)
    modules = {first_module, second_module}
    # A script's classes get another module's name once something imports it.
    return first_name == second_name and (len(modules) == 1 or bool(modules & {"", "__main__"}))


def as_argument(word: str) -> str:
    """Spell recorded code as a command takes it, or as a blank where no command can import it."""
    if not is_code(word):
        return word
    module, attribute = _split(word)
    is_importable = attribute.isidentifier() and module not in ("", "__main__")
    return f"{module}:{attribute}" if is_importable else "MODULE:NAME"


def _split(name: str) -> tuple[str, str]:
    bare = name.removeprefix(f"{_PREFIX} ").removesuffix(">") if is_code(name) else name
    module, colon, rest = bare.partition(":")
    return (module, rest) if colon else ("", bare)


def _describe(code: object, made: object) -> str:
    if isinstance(code, functools.partial):
        arguments = [_spell(value) for value in code.args]
        arguments += [f"{key}={_spell(value)}" for key, value in code.keywords.items()]
        return f"{_describe(code.func, made)}({', '.join(arguments)})"
    name = getattr(code, "__qualname__", None) or type(code).__qualname__
    if name.endswith("<lambda>") and made is not None:
        return made if isinstance(made, str) else _describe(type(made), None)
    return f"{getattr(code, '__module__', None) or type(code).__module__}:{name}"


def _spell(value: object) -> str:
    """Spell plain values only: the text of any other object may differ from run to run."""
    return f"{value!r:.40}" if isinstance(value, str | int | float | None) else "..."
