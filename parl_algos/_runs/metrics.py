"""A run's curves: tables and TensorBoard scalars that a resumed run cuts back to its checkpoint."""

import contextlib
import os
import struct
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from parl_algos._base.atomic import atomic_path


class _Log:
    """A file of records that each belong to a step."""

    def __init__(self, path: Path, step: int, head: bytes) -> None:
        kept = b"".join(self._records_until(path.read_bytes(), step)) if path.exists() else b""
        with atomic_path(path) as scratch:
            scratch.write_bytes(kept or head)
        self._file = path.open("ab")

    def sync(self) -> None:
        """Make sure that what was written outlives a power cut."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        """Close the file. Every write was flushed, so any error here has been raised before."""
        with contextlib.suppress(OSError):
            self._file.close()

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()

    def _records_until(self, data: bytes, step: int) -> Iterator[bytes]:
        raise NotImplementedError


class Table(_Log):
    """A CSV file whose first column is the step. Opening it drops the rows after ``step``."""

    def __init__(self, path: Path, step: int, columns: tuple[str, ...]) -> None:
        super().__init__(path, step, ",".join(columns).encode() + b"\n")

    def add(self, rows: Iterable[Iterable[object]]) -> None:
        """Append rows of numbers."""
        self._write("".join(",".join(map(str, row)) + "\n" for row in rows).encode())

    def _records_until(self, data: bytes, step: int) -> Iterator[bytes]:
        for line in data.splitlines(keepends=True):
            first, comma, _ = line.partition(b",")
            whole = line.endswith(b"\n")
            if first.isdigit() and comma:
                if int(first) <= step:
                    yield line if whole else line + b"\n"
            elif whole and line.strip(b"\0\r\n"):  # The header, or something that the user added.
                yield line


class Scalars(_Log):
    """A TensorBoard event file. Opening it drops the events after ``step``.

    tensorboardX's own writer cannot append, and on a full disk it fails unseen in a thread.
    """

    def __init__(self, path: Path, step: int) -> None:
        super().__init__(
            path, step, _record(Event(wall_time=time.time(), file_version="brain.Event:2"))
        )

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        """Append named numbers."""
        event = Event(wall_time=time.time(), step=step)
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._write(_record(event))

    def _records_until(self, data: bytes, step: int) -> Iterator[bytes]:
        return (record for event, record in read_events(data) if event.step <= step)


def read_events(data: bytes) -> Iterator[tuple[Event, bytes]]:
    """Yield each event of a file, and its bytes, up to the first that is torn."""
    start = 0
    while len(data) - start >= 16:
        end = start + 16 + struct.unpack_from("<Q", data, start)[0]
        payload = data[start + 12 : end - 4]
        if data[start:end] != _frame(payload):
            return
        yield Event.FromString(payload), data[start:end]
        start = end


def _record(event: Event) -> bytes:
    return _frame(event.SerializeToString())


def _frame(payload: bytes) -> bytes:
    parts = (struct.pack("<Q", len(payload)), payload)
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
