"""A run's replay memory on disk: which parts hold its rows, so that only new rows are written."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from parl_algos._base.types import State
from parl_algos._runs.folder import RunFolder
from parl_algos.memory import ReplayMemory
from parl_algos.memory.parts import MemoryParts, Span

_log = logging.getLogger(__name__)
# Checksums and waits for the disk both release the GIL. Each thread holds one part.
_WRITING_THREADS = 4


class _Part(NamedTuple):
    """A file that holds the rows of ``span``, and the ``stamp`` that it had when it was sound."""

    name: str
    crc32: int
    span: Span
    stamp: tuple[int, int] | None


class StoredMemory:
    """Saves and loads the keys ``memory`` and ``parts`` of the checkpoints in ``folder``."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._parts: list[_Part] = []
        self._source: MemoryParts | None = None  # Whose rows the parts hold.

    def save(self, memory: ReplayMemory, step: int) -> State:
        """Write the rows that no part holds yet, and return what the checkpoint must hold."""
        if not _has_plain_state(memory):
            return {"memory": memory.state_dict()}
        if self._source is None or not self._source.is_current(memory):
            self._source, self._parts = MemoryParts(memory), []
        source, files = self._source, self._folder.parts

        def write(name: str, span: Span) -> _Part:
            crc32 = files.write(name, source.rows(span))
            return _Part(name, crc32, span, files.stamp(name))

        with source.lock, ThreadPoolExecutor(_WRITING_THREADS) as threads:
            kept, new = source.plan([part.span for part in self._parts])
            written = list(threads.map(write, files.free_names(step, len(new)), new))
            summary = source.summary()
        self._parts = [part for part in self._parts if part.span in kept] + written
        listed = [
            {"name": part.name, "crc32": part.crc32, **part.span._asdict()} for part in self._parts
        ]
        return {"memory": summary, "parts": listed}

    def load(self, memory: ReplayMemory, checkpoint: Mapping[str, Any]) -> None:
        """Replace the memory's contents with those of a checkpoint, one part at a time.

        Raises:
            DamagedFileError: A part is unusable. The memory may then hold some of the rows.
        """
        self._source, self._parts = None, []
        if "parts" not in checkpoint:
            memory.load_state_dict(checkpoint["memory"])
            return
        files, parts = self._folder.parts, {}
        for entry in checkpoint["parts"]:
            span = Span(tuple(entry["starts"]), tuple(entry["stops"]))
            parts[span] = _Part(entry["name"], entry["crc32"], span, files.stamp(entry["name"]))

        def read(span: Span) -> State:
            return files.read(parts[span].name, parts[span].crc32)

        source = MemoryParts(memory)
        if source.restore(checkpoint["memory"], list(parts), read):
            self._source, self._parts = source, list(parts.values())

    def forget_lost_parts(self) -> bool:
        """Name the parts that someone has removed or changed, and say whether there are any.

        The next checkpoint writes the rows again, from the oldest such part on.
        """
        files = self._folder.parts
        lost = [part for part in self._parts if files.stamp(part.name) != part.stamp]
        if not lost:
            return False
        _log.warning(
            "%s%s was removed or changed during the run; the next checkpoint is whole again.",
            files.folder / lost[0].name,
            f", like {len(lost) - 1} more," if len(lost) > 1 else "",
        )
        del self._parts[self._parts.index(lost[0]) :]
        return True


def _has_plain_state(memory: ReplayMemory) -> bool:
    """Say whether parts hold all of its state. A user's subclass may keep more."""
    return all(
        getattr(type(memory), name, None) is getattr(ReplayMemory, name)
        for name in ("state_dict", "load_state_dict")
    )
