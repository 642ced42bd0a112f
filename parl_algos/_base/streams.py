"""Keep a closed pipe, a full disk or a lost terminal on the standard streams from ending work."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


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
                stream = stack.enter_context(open(os.devnull, "w"))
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
