"""Import what the user has named as ``module:name``. A file's word is never enough for that."""

import functools
import importlib

from parl_algos.errors import InputError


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
