"""Spell an option as the user gave it: a keyword in Python, and a flag on the command line."""

import contextlib
import os
import shlex
from collections.abc import Iterator

# In the environment, so that the processes of seeds, trials and collectors inherit it.
_ON_COMMAND_LINE = "PARL_ALGOS_SPELLS_FLAGS"
_IRREGULAR_FLAGS = {"wrappers": "wrapper", "labels": "label"}
_NO_VALUE = object()


@contextlib.contextmanager
def spelled_as_flags() -> Iterator[None]:
    """Have :func:`option` give flags inside the block, and in the processes that it starts."""
    was_set = is_command_line()
    os.environ[_ON_COMMAND_LINE] = "1"
    try:
        yield
    finally:
        if not was_set:
            del os.environ[_ON_COMMAND_LINE]


def is_command_line() -> bool:
    """Say whether the user came through the ``parl-algos`` command."""
    return _ON_COMMAND_LINE in os.environ


def option(keyword: str, value: object = _NO_VALUE) -> str:
    """Return an option for a message: ``eval_every=0`` in Python, ``--eval-every 0`` otherwise."""
    if not is_command_line():
        return keyword if value is _NO_VALUE else f"{keyword}={value!r}"
    name = _IRREGULAR_FLAGS.get(keyword, keyword).replace("_", "-")
    if value is _NO_VALUE or value is True:
        return f"--{name}"
    if value is False:
        return f"--no-{name}"
    if isinstance(value, list | tuple):
        if keyword in _IRREGULAR_FLAGS:  # Those flags are repeated for each value.
            return " ".join(option(keyword, each) for each in value)
        value = ",".join(map(str, value))
    return f"--{name} {'none' if value is None else shlex.quote(str(value))}"
