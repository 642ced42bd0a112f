"""A run's folder: who may write to it, its checkpoints, and the parts of its memory."""

import contextlib
import functools
import itertools
import logging
import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from parl_algos._base.files import (
    StrPath,
    put_off_if_in_use,
    remove_partial_files,
    remove_unless_in_use,
    replace,
    set_aside,
)
from parl_algos._base.messages import option, warn
from parl_algos._base.nest import State
from parl_algos._base.state_files import (
    CHECKPOINT_KIND,
    CHECKPOINT_VERSION,
    load_checkpoint,
    load_state,
    read_header,
    save_state,
)
from parl_algos.errors import DamagedFileError, FileInUseError, InputError
from parl_algos.run.store.config import read_json

_KIND, _VERSION = "memory-part", 1
_NAME = re.compile(r"rows-(?P<step>\d+)-\d+\.safetensors")

_log = logging.getLogger(__name__)
_KEEP = 2


class PartFiles:
    """The parts that the run ``run_id`` keeps in ``folder``.

    ``name_stranger`` is called with each part there that the run did not write under that name.
    """

    def __init__(
        self, folder: Path, run_id: str | None, name_stranger: Callable[[Path], None]
    ) -> None:
        self.folder, self._run_id, self._name_stranger = folder, run_id, name_stranger

    def free_names(self, step: int, count: int) -> list[str]:
        """Return names for the parts that the checkpoint of ``step`` adds. No file has them."""
        names = (f"rows-{step:012d}-{index:04d}.safetensors" for index in itertools.count())
        free = (name for name in names if not (self.folder / name).exists())
        return list(itertools.islice(free, count))

    def write(self, name: str, rows: State) -> int:
        """Write a part atomically, and return its checksum."""
        notes = {"run_id": self._run_id, "name": name}
        return save_state(self.folder / name, rows, kind=_KIND, version=_VERSION, notes=notes)

    def read(self, name: str, crc32: int) -> State:
        """Read the part that was written with that name and checksum.

        Raises:
            DamagedFileError: It is missing, damaged or another one. The message names it.
        """
        path = self.folder / name
        label = f"its part {self.folder.name}/{name}"
        if not (_NAME.fullmatch(name) and path.is_file()):
            raise DamagedFileError(f"{label} is missing")
        if self._is_stranger(path):
            raise DamagedFileError(f"{label} is from another run, or was renamed")
        header = read_header(path)
        if header is None or header.crc32 != str(crc32):
            raise DamagedFileError(f"{label} is damaged")
        try:
            return load_state(path, kind=_KIND, version=_VERSION)
        except DamagedFileError as error:
            raise DamagedFileError(f"{label} is damaged") from error

    def stamp(self, name: str) -> tuple[int, int] | None:
        """Return a part's size and time of last change, or None if it is not there."""
        try:
            status = (self.folder / name).stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns

    def remove_all_but(self, needed: Collection[str]) -> None:
        """Remove the run's own parts that are not named, and no other file."""
        for path in self._steps():
            if path.name not in needed and not self._is_stranger(path) and self._is_own(path):
                remove_unless_in_use(path)

    def set_aside_after(self, step: int) -> None:
        """Rename the parts that the checkpoints after ``step`` wrote."""
        for path, written_at in self._steps().items():
            if written_at > step and not self._is_stranger(path):
                set_aside(path, "damaged")

    def _steps(self) -> dict[Path, int]:
        """Return the files that are named as parts, with the step of each."""
        matches = {path: _NAME.fullmatch(path.name) for path in self.folder.glob("rows-*")}
        return {path: int(match["step"]) for path, match in matches.items() if match}

    def _is_own(self, path: Path) -> bool:
        header = read_header(path)
        if header is None or header.kind != _KIND:
            return False
        return header.notes.get("run_id") == self._run_id and header.notes.get("name") == path.name

    def _is_stranger(self, path: Path) -> bool:
        """Say whether someone else put a sound file there."""
        if read_header(path) is None or self._is_own(path):
            return False
        self._name_stranger(path)
        return True


class RunFolder:
    """The paths of one run. Creating this object touches nothing."""

    def __init__(self, path: StrPath) -> None:
        self._locks = contextlib.ExitStack()
        self._named_strangers: set[Path] = set()
        self._point_at(Path(path).expanduser())

    def _point_at(self, path: Path) -> None:
        self.path = path
        self.root = path.absolute()  # An environment or a callback may change the working folder.
        self.config = self.root / "config.json"
        self.metrics = self.root / "metrics.csv"
        self.evaluations = self.root / "evaluations.csv"
        self.logged = self.root / "logged.csv"
        self.events = self.root / "events.out.tfevents.parl-algos"
        self.checkpoints = self.root / "checkpoints"
        self._usual_best = self.checkpoints / "best.safetensors"
        self._waiting_best = self.checkpoints / "newer" / "best.safetensors"
        self.memory = self.checkpoints / "memory"
        self._lock_file = self.root / ".lock"

    @property
    def best(self) -> Path:
        """The best policy. While Windows lets it not replace the one before, it waits next door."""
        return self._waiting_best if self._waiting_best.exists() else self._usual_best

    @property
    def parts(self) -> PartFiles:
        """The files that hold the rows of the replay memory."""
        return PartFiles(self.memory, self.run_id, self._name_stranger)

    @classmethod
    def fresh(cls, name: str) -> "RunFolder":
        """Create a folder of its own under ``runs/``."""
        stem = re.sub(r"[^\w.]+", "-", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
        return cls(_create_unique(Path("runs", stem)))

    @functools.cached_property
    def run_id(self) -> str | None:
        """What the config and each checkpoint of this run carry. The oldest runs have none."""
        return self._id_in_config()

    def check_holds_run(self) -> None:
        """Refuse a folder that no run was started in."""
        if self.config.is_file():
            return
        if seeds := self.seeds():
            example = self.path / f"seed-{seeds[0]}"
            raise InputError(f"{self.path} holds a run for each seed; name one, such as {example}")
        raise InputError(f"{self.path} holds no run: it has no config.json. Check the path.")

    def seeds(self) -> list[int]:
        """Return the seeds that have a folder in this one."""
        names = [path.name.removeprefix("seed-") for path in self.root.glob("seed-*/")]
        return sorted(int(name) for name in names if name.isdecimal() and str(int(name)) == name)

    def check_is_free(self) -> None:
        """Refuse a folder in which a new run would overwrite something."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{option('run_dir')} must be a folder, but {self.path} is a file")
        curves = self.metrics, self.evaluations, self.logged, self.events
        for path in (self.config, *curves, self.checkpoints):
            if path.exists():
                raise InputError(
                    f"{self.path} already holds a run ({path.name}). Pass {option('resume', True)} "
                    f"to go on with it, or choose another {option('run_dir')}."
                )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The system frees the lock however the process ends."""
        with self._locks:
            if not self._lock():
                raise InputError(
                    f"another process is training in {self.path}. "
                    f"Stop it, or choose another {option('run_dir')}."
                )
            remove_partial_files(self.root)
            remove_partial_files(self.checkpoints)
            remove_partial_files(self.memory)
            yield

    def wait_until_free(self, seconds: float) -> None:
        """Give a writer that is about to end some time to do so."""
        if self._lock_file.exists():
            with contextlib.suppress(filelock.Timeout), filelock.FileLock(self._lock_file, seconds):
                pass

    def keep_or_move(self) -> None:
        """Take the lock again if it was removed. If another run has come since, move next door."""
        if self._lock_file.exists() and os.path.samestat(self._lock_file.stat(), self._lock_stat):
            return
        taken = self.config.is_file() and self._id_in_config() != self.run_id
        if not taken and self._lock():
            _log.warning("%s was removed during the run, and is made again.", self._lock_file)
            return
        old = self.path
        self._point_at(_create_unique(self.root.with_name(f"{self.root.name}-rescued")))
        self._lock()
        _log.warning("Another run has taken %s, so this one goes on in %s.", old, self.path)

    def numbered(self) -> dict[int, Path]:
        """Return the files that are named as checkpoints, by step, the newest first."""
        paths = self.checkpoints.glob("step-*.safetensors")
        found = {int(p.stem[5:]): p for p in paths if p.stem[5:].isdecimal()}
        return dict(sorted(found.items(), reverse=True))

    def checkpoint_path(self, step: int) -> Path:
        """Return where the checkpoint of ``step`` belongs."""
        return self.checkpoints / f"step-{step:012d}.safetensors"

    def has_checkpoint(self, step: int) -> bool:
        """Say whether this run's own checkpoint of ``step`` is there."""
        return self._is_own(self.checkpoint_path(step))

    def has_best(self) -> bool:
        """Say whether this run's own best policy is there."""
        return self._is_own(self.best)

    def notes_of(self, step: int) -> dict[str, Any]:
        """Return what was saved beside the state of ``step``."""
        header = read_header(self.numbered()[step])
        return header.notes if header else {}

    def save(self, state: State, notes: Mapping[str, object]) -> None:
        """Add a checkpoint, and only then remove all but it and the one before."""
        path = self.checkpoint_path(state["step"])
        # A step that is saved again has its first checkpoint to fall back on.
        with put_off_if_in_use() if self._is_own(path) else contextlib.nullcontext():
            self._write(path, state, notes)
        self.prune()

    def save_best(self, state: State) -> None:
        """Replace the best policy."""
        try:
            self._write(self.best, state, {})
        except FileInUseError as error:
            warn(str(error), f"{error}. Until then the best policy is {self._waiting_best}.")
            with put_off_if_in_use():
                self._write(self._waiting_best, state, {})

    def prune(self) -> None:
        """Remove this run's own checkpoints but the two newest, and the parts that neither needs.

        No other file is removed. A best policy that waits takes its place, if that is free now.
        """
        if self._waiting_best.exists():
            with contextlib.suppress(OSError):
                replace(self._waiting_best, self._usual_best)
                self._waiting_best.parent.rmdir()
        paths = [path for path in self.numbered().values() if not self._is_stranger(path)]
        own = [path for path in paths if self._is_own(path)]
        for old in own[_KEEP:]:
            remove_unless_in_use(old)
        # While a kept checkpoint cannot say which parts it needs, all of them stay.
        with contextlib.suppress(InputError):
            lists = [load_checkpoint(path, ["parts"]).get("parts", ()) for path in own[:_KEEP]]
            self.parts.remove_all_but({part["name"] for parts in lists for part in parts})

    def load_best(self, only: Collection[str] | None = None) -> State:
        """Read the best policy."""
        if not self.best.exists():
            raise InputError(
                f"{self.path} has no best checkpoint, since it has not been evaluated yet; "
                f"use {option('checkpoint', 'latest')}"
            )
        if read_header(self.best) and not self.has_best():
            raise InputError(f"{self.best} is from another run, or was renamed")
        return load_checkpoint(self.best, only)

    def load_latest(
        self, only: Collection[str] | None = None, use: Callable[[State], None] | None = None
    ) -> State:
        """Read this run's newest checkpoint that is whole, and say which were not.

        ``use`` gets the state first, and raises ``DamagedFileError`` if a part of it is unusable.
        """
        found = self.numbered().values()
        damaged: list[str] = []
        for path in [path for path in found if not self._is_stranger(path)]:
            try:
                state = load_checkpoint(path, only)
            except DamagedFileError:
                damaged.append(path.name)
                continue
            try:
                if use is not None:
                    use(state)
            except DamagedFileError as error:
                damaged.append(f"{path.name} ({error})")
                continue
            if damaged:
                _log.warning("Checkpoint %s is damaged; falling back to %s.", damaged[0], path)
            return state
        if damaged:
            raise DamagedFileError(
                f"every checkpoint in {self.checkpoints} is damaged: {', '.join(damaged)}. "
                "Restore a copy, or start a new run."
            )
        if found:
            raise InputError(
                f"{', '.join(path.name for path in found)} in {self.checkpoints} belong to another "
                f"run than config.json does, whose run_id is {self.run_id}; put back the run's own"
            )
        raise InputError(f"{self.path} has no checkpoint yet; train it first")

    def set_aside_after(self, step: int) -> None:
        """Rename the damaged checkpoints after ``step``, so that they do not count as kept.

        The parts that they wrote are renamed too, or they would be removed as unneeded.
        """
        later = [path for number, path in self.numbered().items() if number > step]
        damaged = [path for path in later if not self._is_stranger(path)]
        if damaged:
            self.parts.set_aside_after(step)
        for path in damaged:
            set_aside(path, "damaged")

    def _lock(self) -> bool:
        _create(self.root, exist_ok=True)
        try:
            self._locks.enter_context(filelock.FileLock(self._lock_file).acquire(timeout=0))
        except filelock.Timeout:
            return False
        self._lock_stat = self._lock_file.stat()
        return True

    def _id_in_config(self) -> str | None:
        return read_json(self.config).get("run_id") if self.config.is_file() else None

    def _write(self, path: Path, state: State, notes: Mapping[str, object]) -> None:
        if path.exists() and not self._is_own(path):
            moved = set_aside(path, "foreign")
            _log.warning("%s is not this run's, and is in the way.%s", path, moved)
        notes = {**notes, "run_id": self.run_id, "name": path.name}
        save_state(path, state, kind=CHECKPOINT_KIND, version=CHECKPOINT_VERSION, notes=notes)

    def _is_own(self, path: Path) -> bool:
        """Say whether this run wrote the file, under this name."""
        header = read_header(path)
        if header is None or header.kind != CHECKPOINT_KIND:
            return False
        is_renamed = header.notes.get("name", path.name) != path.name
        return header.notes.get("run_id") == self.run_id and not is_renamed

    def _is_stranger(self, path: Path) -> bool:
        """Say whether someone else put a sound file there, and name it the first time."""
        if read_header(path) is None or self._is_own(path):
            return False
        self._name_stranger(path)
        return True

    def _name_stranger(self, path: Path) -> None:
        if path not in self._named_strangers:
            self._named_strangers.add(path)
            _log.warning("%s is from another run, or was renamed; it is not used.", path)


def _create_unique(wanted: Path) -> Path:
    """Create a folder at ``wanted`` or, if that is taken, with a number after its name."""
    for attempt in itertools.count(1):
        path = wanted if attempt == 1 else wanted.with_name(f"{wanted.name}-{attempt}")
        if not path.exists():
            with contextlib.suppress(FileExistsError):
                _create(path, exist_ok=False)
                break
    return path


def _create(path: Path, *, exist_ok: bool) -> None:
    try:
        path.mkdir(parents=True, exist_ok=exist_ok)
    except OSError as error:
        if isinstance(error, FileExistsError) and path.is_dir():
            raise
        raise InputError(
            f"cannot create {path} ({error.strerror}); choose another {option('run_dir')}"
        ) from error
