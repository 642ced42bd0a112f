"""Messages to the user: how an option is spelled, warnings that come once, and safe streams."""

import contextlib
import logging
import os
import shlex
import subprocess
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TextIO

# In the environment, so that the processes of seeds, trials and collectors inherit it.
_ON_COMMAND_LINE = "PARL_ALGOS_SPELLS_FLAGS"
_IRREGULAR_FLAGS = {"wrappers": "wrapper", "labels": "label"}
_NO_VALUE = object()

_log = logging.getLogger("parl_algos")
_logged: ContextVar[set[str] | None] = ContextVar("logged", default=None)
_held: ContextVar[dict[str, str] | None] = ContextVar("held", default=None)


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
    return f"--{name} {'none' if value is None else command_line([str(value)])}"


def command_line(words: Sequence[str]) -> str:
    """Return the words as the user can type them. Windows takes no single quotes."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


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


class _ForgivingStream:
    """A text stream that drops what it cannot write."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError, ValueError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def forgiving_streams() -> Iterator[None]:
    """Let nothing that is printed inside the block raise, whoever prints it."""
    _fill_closed_descriptors()
    with contextlib.ExitStack() as stack:
        for stream, redirect in (
            (sys.stdout, contextlib.redirect_stdout),
            (sys.stderr, contextlib.redirect_stderr),
        ):
            if stream is None or getattr(stream, "closed", False):
                stream = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
            stack.callback(_discard_if_broken, stream)
            stack.enter_context(redirect(_ForgivingStream(stream)))  # type: ignore[type-var]
        yield


def _fill_closed_descriptors() -> None:
    """Or the next file to be opened takes a stream's number, and native code prints into it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _discard_if_broken(stream: TextIO) -> None:
    """Or Python fails to flush the stream as it exits, and changes the exit code."""
    try:
        stream.flush()
    except (OSError, ValueError):
        with contextlib.suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def lacking(name: str) -> str:
    """Return the message for a dotted name, such as ``parl.utils.kill_process``."""
    return (
        f'parl-algos does not provide {name}. The manual\'s page "Coming from PARL" lists the '
        "PARL names that it has."
    )


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Drop Paddle's advice, from Python and from C++, to those who call it directly."""
    sys.stderr.flush()
    with contextlib.ExitStack() as stack:
        nowhere, kept = stack.enter_context(open(os.devnull, "w")), os.dup(2)
        stack.callback(os.close, kept)
        stack.callback(os.dup2, kept, 2)
        os.dup2(nowhere.fileno(), 2)
        stack.enter_context(contextlib.redirect_stderr(nowhere))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield
