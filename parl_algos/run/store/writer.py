"""All that a run under way writes, and its watch over what others do to its folder."""

import contextlib
import copy
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from parl_algos._base.files import put_off_if_in_use, set_aside
from parl_algos._base.nest import State
from parl_algos.errors import InputError
from parl_algos.memory import ReplayMemory
from parl_algos.memory.parts import MemoryParts, Span
from parl_algos.run.store.config import Config
from parl_algos.run.store.folder import RunFolder
from parl_algos.run.store.metrics import Marks, Scalars, Table

_log = logging.getLogger(__name__)
# Checksums and waits for the disk both release the GIL. Each thread holds one part.
_WRITING_THREADS = 4

_EPISODE_COLUMNS = ("step", "seconds", "episode_return", "episode_length")
_EVALUATION_COLUMNS = ("step", "seconds", "mean_return", "std_return")
_EVALUATION_SETTINGS = ("eval_episodes", "eval_seed")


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
    kind = type(memory)
    saves_plainly = kind.state_dict is ReplayMemory.state_dict
    return saves_plainly and kind.load_state_dict is ReplayMemory.load_state_dict


class RunWriter(contextlib.ExitStack):
    """Writes to a locked ``folder`` that has its config, and cuts the curves back to ``step``.

    ``notes`` are those of the checkpoint that the run resumes from, and ``stored_memory`` has
    loaded its replay memory.

    Attributes:
        episodes: ``metrics.csv``.
        evaluations: ``evaluations.csv``.
        scalars: The TensorBoard file.
        best: What ``best.safetensors`` holds, or None. Its ``scores`` are its row of
            ``evaluations.csv``, and ``played_with`` are the settings of that evaluation.
        played_with: The settings that decide the episodes of this run's evaluations.
    """

    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        step: int,
        notes: Mapping[str, Any],
        stored_memory: StoredMemory | None = None,
    ) -> None:
        super().__init__()
        self.folder, self._config = folder, config
        folder.run_id = config.run_id
        self._stored_memory = stored_memory or StoredMemory(folder)
        self._config_bytes = folder.config.read_bytes()
        marks = notes.get("curves", {})
        self.episodes = Table(folder.metrics, step, _EPISODE_COLUMNS, marks)
        self.evaluations = Table(folder.evaluations, step, _EVALUATION_COLUMNS, marks)
        self.scalars = Scalars(folder.events, step, marks)
        self._curves: list[Table | Scalars] = [self.episodes, self.evaluations, self.scalars]
        for curve in self._curves:
            self.callback(curve.close)
        self._logged: Table | None = None
        if folder.logged.exists() or folder.logged.name in marks:
            self._open_logged(step, marks)
        self._saved_step = step if folder.has_checkpoint(step) else None
        self.played_with = _evaluation_settings(config.fixed_settings())
        self.best = self._stored_best(notes)
        folder.prune()  # A kill may have come between a checkpoint and this.

    def logged(self) -> Table:
        """Return ``logged.csv``, which a run has only once something was logged."""
        return self._logged or self._open_logged(0, {})

    def has_saved(self, step: int) -> bool:
        """Say whether the checkpoint of ``step`` is on disk."""
        return step == self._saved_step and self.folder.has_checkpoint(step)

    def save_checkpoint(self, state: State, memory: ReplayMemory | None) -> None:
        """Put the curves and the memory's new rows on disk, and only then ``state``."""
        marks = {curve.name: curve.sync() for curve in self._curves}
        if memory is not None:
            state = {**state, **self._stored_memory.save(memory, state["step"])}
        self.folder.save(state, {"curves": marks, "settings": self._config.fixed_settings()})
        self._saved_step = state["step"]

    def save_best(self, state: State, scores: Mapping[str, float]) -> None:
        """Keep a policy as the best, with its row of ``evaluations.csv``."""
        best = {
            **state,
            "mean_return": scores["mean_return"],
            "scores": dict(scores),
            "played_with": self.played_with,
        }
        self.folder.save_best(best)
        self.best = copy.deepcopy(best)  # An algorithm's own state may share its arrays.

    def repair(self) -> None:
        """Name each file that someone has removed or changed, and write again what can be."""
        folder = self.folder
        folder.keep_or_move()
        if not folder.config.is_file() or folder.config.read_bytes() != self._config_bytes:
            with put_off_if_in_use():
                self._write_config_again()
        for curve in self._curves:
            curve.repair(folder.root)
        if self._saved_step is not None and not folder.has_checkpoint(self._saved_step):
            path = folder.checkpoint_path(self._saved_step)
            _log.warning("%s was removed or replaced during the run.", path)
            self._saved_step = None
        if self._stored_memory.forget_lost_parts():
            self._saved_step = None
        if self.best is not None and not folder.has_best():
            _log.warning("%s was removed or replaced, and is written again.", folder.best)
            folder.save_best(self.best)

    def _write_config_again(self) -> None:
        path = self.folder.config
        kept = set_aside(path, "changed")
        _log.warning(
            "%s was removed or changed during the run, and is written again.%s", path, kept
        )
        self._config.write(path)
        self._config_bytes = path.read_bytes()

    def _open_logged(self, step: int, marks: Marks) -> Table:
        self._logged = Table(self.folder.logged, step, ("step", "seconds"), marks)
        self._curves.append(self._logged)
        self.callback(self._logged.close)
        return self._logged

    def _stored_best(self, notes: Mapping[str, Any]) -> State | None:
        if not self.folder.best.exists():
            if self.evaluations.last_step is not None:
                _log.warning("%s is gone; the next evaluation replaces it.", self.folder.best)
            return None
        try:
            best = self.folder.load_best()
        except InputError as error:
            kept = set_aside(self.folder.best, "unusable")
            _log.warning("%s. The next evaluation replaces it.%s", error, kept)
            return None
        # Before version 3 the file had only the return, and only checkpoints had the settings.
        best.setdefault("scores", {"step": best["step"], "mean_return": best["mean_return"]})
        best.setdefault(
            "played_with", _evaluation_settings(notes.get("settings", self.played_with))
        )
        return best


def _evaluation_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: settings.get(name) for name in _EVALUATION_SETTINGS}
