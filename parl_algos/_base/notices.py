"""Warnings that a user gets once, however many copies and processes come upon their cause."""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar

_log = logging.getLogger("parl_algos")
_logged: ContextVar[set[str] | None] = ContextVar("logged", default=None)
_held: ContextVar[dict[str, str] | None] = ContextVar("held", default=None)


def warn(topic: str, message: str) -> None:
    """Log ``message``, unless this is inside :func:`once_each` and ``topic`` has come before."""
    held, logged = _held.get(), _logged.get()
    if held is not None:
        held.setdefault(topic, message)
    elif logged is None:
        _log.warning(message)
    elif topic not in logged:
        logged.add(topic)
        _log.warning(message)


@contextlib.contextmanager
def once_each() -> Iterator[None]:
    """Log only the first warning on each topic, until the outermost such block ends."""
    outer = _logged.get()
    token = _logged.set(set() if outer is None else outer)
    try:
        yield
    finally:
        _logged.reset(token)


@contextlib.contextmanager
def held_back() -> Iterator[dict[str, str]]:
    """Gather the block's warnings by topic, for a worker to send to the process that logs them."""
    held: dict[str, str] = {}
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)
