"""Messages through an unbuffered pipe: each is its length, and then its bytes."""

import contextlib
import sys
from typing import IO

if sys.platform == "linux":
    import fcntl

_HEADER_BYTES = 8
_WIDE_PIPE_BYTES = 1 << 20  # The most that Linux grants by default.


def widen(pipe: IO[bytes]) -> None:
    """Let a message as large as an image pass in one piece, where the system allows it."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _WIDE_PIPE_BYTES)


def write_message(pipe: IO[bytes], message: bytes) -> None:
    """Write all of ``message``."""
    unsent = memoryview(len(message).to_bytes(_HEADER_BYTES, "little") + message)
    while unsent:
        written = pipe.write(unsent)
        unsent = unsent[written:]


def read_message(pipe: IO[bytes]) -> bytes | None:
    """Wait for the next message. Return ``None`` if the pipe ends first."""
    header = _read_exactly(pipe, _HEADER_BYTES)
    if header is None:
        return None
    return _read_exactly(pipe, int.from_bytes(header, "little"))


def _read_exactly(pipe: IO[bytes], size: int) -> bytes | None:
    pieces = []
    while size:
        piece = pipe.read(min(size, _WIDE_PIPE_BYTES))
        if not piece:
            return None
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)
