"""Read from a user's object, which has no base class of ours, what it may or may not have."""

from typing import Any, TypeVar

_Record = TypeVar("_Record", bound=tuple)


def declared(owner: object, record: type[_Record]) -> _Record:
    """Return a named tuple of ``owner``'s attributes, with its default for each that is absent."""
    defaults = vars(record)["_field_defaults"]
    return record(**{name: getattr(owner, name, default) for name, default in defaults.items()})


def own_attributes(owner: object) -> dict[str, Any]:
    """Return ``vars(owner)``, or nothing if it has none. No property or proxy is asked."""
    return getattr(owner, "__dict__", {})


def name_of_code(code: object) -> str:
    """Return the qualified name of a class or a function, or else that of an object's class."""
    return getattr(code, "__qualname__", None) or type(code).__qualname__


def module_of(code: object) -> str:
    """Return the name of the module that defines a class, a function or an object's class."""
    return getattr(code, "__module__", None) or type(code).__module__


def close_if_possible(owner: Any) -> None:
    """Call ``owner.close()``, if there is such a method."""
    if hasattr(owner, "close"):
        owner.close()
