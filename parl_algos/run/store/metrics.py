"""A run's curves: tables and TensorBoard scalars that a resumed run cuts back to its checkpoint."""

import contextlib
import csv
import io
import logging
import math
import os
import re
import struct
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from parl_algos._base.files import (
    as_cell,
    atomic_path,
    from_cell,
    naming_use_of,
    remove_unless_in_use,
    set_aside,
)
from parl_algos.errors import FileInUseError

_log = logging.getLogger(__name__)

_EMPTY_LAST_CELLS = re.compile(rb",+(?=\n)")

Marks = Mapping[str, Sequence[int]]
"""The size and the checksum that each file had at a checkpoint, by name."""


class _Log:
    """A file of records that each belong to a step."""

    def __init__(self, path: Path, step: int, head: bytes, marks: Marks) -> None:
        self.name = path.name
        found = _bytes_of(path)
        if not self._is_as_marked(found, marks):
            spare = _bytes_of(_spare_of(path))
            if self._is_as_marked(spare, marks):
                found = spare
            else:
                copy = set_aside(path, f"{path.suffix[1:]}-changed", keep=True)
                _log.warning("%s was removed or changed since the checkpoint.%s", path, copy)
        self._start(path, b"".join(self._records_until(found, step)) or head)
        remove_unless_in_use(_spare_of(path))

    def sync(self) -> tuple[int, int]:
        """Make sure that what was written outlives a power cut; return its size and checksum."""
        os.fsync(self._file.fileno())
        return self._marked_size, self._checksum

    def repair(self, folder: Path) -> None:
        """Write the file again if it was removed, or replaced as an editor does on saving."""
        path, ours = folder / self.name, os.fstat(self._file.fileno())
        is_in_place = path.exists() and os.path.samestat(path.stat(), ours)
        if is_in_place and ours.st_size == self._size:
            return
        if is_in_place:
            _log.warning("%s was changed during the run, which goes on writing to it.", path)
        else:
            moved = set_aside(path, f"{path.suffix[1:]}-changed")
            _log.warning("%s was removed or replaced, and is written again.%s", path, moved)
        self._start(path, self._read())

    def close(self) -> None:
        """Close the file. Every write was flushed, so any error here has been raised before."""
        with contextlib.suppress(OSError):
            self._file.close()

    def _is_as_marked(self, content: bytes, marks: Marks) -> bool:
        """Say whether ``content`` begins with all that the file had at the checkpoint."""
        size, checksum = marks.get(self.name, (0, 0))
        return zlib.crc32(self._essence(content, is_whole_file=True)[:size]) == checksum

    def _start(self, path: Path, content: bytes) -> None:
        with naming_use_of(path):
            if not path.exists() or path.read_bytes() != content:
                _write_whole(path, content)
            self._file = path.open("a+b")
        essence = self._essence(content, is_whole_file=True)
        self._path, self._size = path, len(content)
        self._marked_size, self._checksum = len(essence), zlib.crc32(essence)

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()
        self._size += len(data)
        essence = self._essence(data, is_whole_file=False)
        self._marked_size += len(essence)
        self._checksum = zlib.crc32(essence, self._checksum)

    def _read(self) -> bytes:
        """Return the whole file, and close it. An open file outlives its name."""
        self._file.seek(0)
        content = self._file.read()
        self.close()
        return content

    def _essence(self, data: bytes, is_whole_file: bool) -> bytes:
        """Return what marks measure: that of ``data`` which the run itself never changes."""
        return data

    def _records_until(self, data: bytes, step: int) -> Iterator[bytes]:
        raise NotImplementedError


def _bytes_of(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _spare_of(path: Path) -> Path:
    return path.with_suffix(f"{path.suffix}-spare")


def _write_whole(path: Path, content: bytes) -> None:
    try:
        _replace_content(path, content)
    except FileInUseError:
        # A reader such as TensorBoard lets no one replace the file, but it allows writing.
        # A kill can tear that, so a resumed run finds a whole copy beside it.
        with path.open("r+b") as file:
            _replace_content(_spare_of(path), content)
            file.write(content)
            file.truncate()
            os.fsync(file.fileno())
        remove_unless_in_use(_spare_of(path))


def _replace_content(path: Path, content: bytes) -> None:
    with atomic_path(path) as scratch:
        scratch.write_bytes(content)


class Table(_Log):
    """A CSV file whose first column is the step. Opening it drops the rows after ``step``.

    It starts with ``columns``, and gains any others that come.

    Attributes:
        columns: Their names now.
        last_row: The last row that opening kept, by column; empty if there is none.
    """

    def __init__(self, path: Path, step: int, columns: tuple[str, ...], marks: Marks) -> None:
        self.columns = list(columns)
        self.last_row: dict[str, str] = {}
        self._first_header = _line(columns)
        self._size_at_checkpoint = marks[path.name][0] if path.name in marks else math.inf
        super().__init__(path, step, self._first_header, marks)

    @property
    def last_step(self) -> int | None:
        """The step of ``last_row``."""
        return int(self.last_row["step"]) if self.last_row else None

    def add(self, rows: Sequence[Mapping[str, object]]) -> None:
        """Append rows of numbers and texts. A cell that is absent or None stays empty."""
        self.add_columns(name for row in rows for name in row)
        self._write(b"".join(_line([row.get(name) for name in self.columns]) for row in rows))

    def add_by_column(self, columns: Mapping[str, Sequence[object]]) -> None:
        """As :meth:`add`, for many rows: a sequence of cells under each name."""
        self.add_columns(columns)
        empty = [None] * len(columns["step"])
        self._write(_lines([columns.get(name, empty) for name in self.columns]))

    def add_columns(self, names: Iterable[str]) -> None:
        """Add those that are new, and leave them empty in the rows so far."""
        new = [name for name in dict.fromkeys(names) if name not in self.columns]
        if not new:
            return
        self.columns += new
        self.repair(self._path.parent)
        rows = [line for line in self._read().splitlines() if line[:1].isdigit()]
        padding = b"," * len(new) + b"\n"
        self._start(self._path, _line(self.columns) + b"".join(row + padding for row in rows))

    def _essence(self, data: bytes, is_whole_file: bool) -> bytes:
        if is_whole_file and data:
            data = self._first_header + data.partition(b"\n")[2]
        return _EMPTY_LAST_CELLS.sub(b"", data) if b",\n" in data else data

    def _records_until(self, data: bytes, step: int) -> Iterator[bytes]:
        # Up to the checkpoint's mark, only an editor can have dropped the last line's ending.
        may_be_torn = len(self._essence(data, is_whole_file=True)) > self._size_at_checkpoint
        header, last = b"", b""
        for line in data.splitlines(keepends=True):
            first, comma, _ = line.partition(b",")
            whole = line.endswith(b"\n")
            if first.isdigit() and comma:
                if int(first) <= step and (whole or not may_be_torn):
                    last = line
                    yield line if whole else line + b"\n"
            elif whole and line.strip(b"\0\r\n"):  # The header, or something that the user added.
                header = header or line
                yield line
        if _cells(header)[: len(self.columns)] == self.columns:
            self.columns = _cells(header)
        self.last_row = dict(zip(self.columns, _cells(last), strict=False))


def _lines(columns: Iterable[Sequence[object]]) -> bytes:
    """Return one line for each row, whatever the cells hold: a resumed run cuts by lines."""
    text = io.StringIO()
    rows = zip(*map(_with_plain_texts, columns), strict=True)
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")


def _line(cells: Iterable[object]) -> bytes:
    return _lines([cell] for cell in cells)


def _with_plain_texts(cells: Sequence[object]) -> Sequence[object]:
    if not any(issubclass(kind, str) for kind in set(map(type, cells))):
        return cells
    return [_as_one_line(cell) if isinstance(cell, str) else cell for cell in cells]


def _as_one_line(text: str) -> object:
    return as_cell(" ".join(text.splitlines()))


def _cells(line: bytes) -> list[str]:
    """Undo ``_line``."""
    cells = next(csv.reader([line.decode("utf-8-sig", errors="replace").strip()]), [])
    return [from_cell(cell) for cell in cells]


class Scalars(_Log):
    """A TensorBoard event file. Opening it drops the events after ``step``.

    tensorboardX's own writer cannot append, and on a full disk it fails unseen in a thread.
    """

    def __init__(self, path: Path, step: int, marks: Marks) -> None:
        self._at_step: set[tuple[int, str]] = set()
        head = Event(wall_time=time.time(), file_version="brain.Event:2")
        super().__init__(path, step, _record(head), marks)

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        """Append named numbers, unless they were written just before a kill."""
        if all((step, tag) in self._at_step for tag in scalars):
            return
        event = Event(wall_time=time.time(), step=step)
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._write(_record(event))

    def _records_until(self, data: bytes, step: int) -> Iterator[bytes]:
        for event, record in read_events(data):
            if event.step == step:
                self._at_step |= {(step, value.tag) for value in event.summary.value}
            if event.step <= step:
                yield record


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
