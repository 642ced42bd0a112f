"""A run's folder: who may write to it, and its checkpoints."""

import contextlib
import itertools
import logging
import re
import time
from collections.abc import Collection, Iterator
from pathlib import Path

import filelock

from parl_algos._base.atomic import StrPath, remove_partial_files
from parl_algos._base.state_files import State, load_state, save_state
from parl_algos.errors import DamagedFileError, InputError

_log = logging.getLogger(__name__)
_KIND, _VERSION, _KEEP = "checkpoint", 1, 2


class RunFolder:
    """The paths of one run. Creating this object touches nothing."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.csv"
        self.evaluations = self.path / "evaluations.csv"
        self.events = self.path / "events.out.tfevents.parl-algos"
        self.checkpoints = self.path / "checkpoints"
        self.best = self.checkpoints / "best.safetensors"

    @classmethod
    def fresh(cls, name: str) -> "RunFolder":
        """Create a folder of its own under ``runs/``."""
        stem = re.sub(r"[^\w.]+", "-", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
        for attempt in itertools.count(1):
            path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
            if not path.exists():
                with contextlib.suppress(FileExistsError):
                    _create(path, exist_ok=False)
                    break
        return cls(path)

    def check_holds_run(self) -> None:
        """Refuse a folder that no run was started in."""
        if not self.config.is_file():
            raise InputError(f"{self.path} holds no run: it has no config.json. Check the path.")

    def check_is_free(self) -> None:
        """Refuse a folder in which a new run would overwrite something."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"run_dir must be a folder, but {self.path} is a file")
        for path in (self.config, self.metrics, self.evaluations, self.events, self.checkpoints):
            if path.exists():
                raise InputError(
                    f"{self.path} already holds a run ({path.name}). Pass --resume to go on with "
                    "it, or choose another --run-dir."
                )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The system frees the lock however the process ends."""
        _create(self.path, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(
                f"another process is training in {self.path}. Stop it, or choose another --run-dir."
            ) from None
        try:
            remove_partial_files(self.path)
            remove_partial_files(self.checkpoints)
            yield
        finally:
            lock.release()

    def numbered(self) -> dict[int, Path]:
        """Return the checkpoints by step, the newest first."""
        paths = self.checkpoints.glob("step-*.safetensors")
        found = {int(p.stem[5:]): p for p in paths if p.stem[5:].isdigit()}
        return dict(sorted(found.items(), reverse=True))

    def save(self, state: State) -> None:
        """Add a checkpoint, and only then remove all but it and the one before."""
        path = self.checkpoints / f"step-{state['step']:012d}.safetensors"
        save_state(path, state, kind=_KIND, version=_VERSION)
        for old in list(self.numbered().values())[_KEEP:]:
            old.unlink()

    def save_best(self, state: State) -> None:
        """Replace the best policy."""
        save_state(self.best, state, kind=_KIND, version=_VERSION)

    def load_best(self, only: Collection[str] | None = None) -> State:
        """Read the best policy."""
        if not self.best.exists():
            raise InputError(
                f"{self.path} has no best checkpoint, since it has not been evaluated yet; "
                "use --checkpoint latest"
            )
        return load_state(self.best, kind=_KIND, version=_VERSION, only=only)

    def load_latest(self, only: Collection[str] | None = None) -> State:
        """Read the newest checkpoint that is whole, and say which were not."""
        damaged = []
        for path in self.numbered().values():
            try:
                state = load_state(path, kind=_KIND, version=_VERSION, only=only)
            except DamagedFileError:
                damaged.append(path.name)
                continue
            if damaged:
                _log.warning("Checkpoint %s is damaged; falling back to %s.", damaged[0], path)
            return state
        if damaged:
            raise DamagedFileError(
                f"every checkpoint in {self.checkpoints} is damaged ({', '.join(damaged)}). "
                "Restore a copy, or start a new run."
            )
        raise InputError(f"{self.path} has no checkpoint yet; train it first")

    def set_aside_after(self, step: int) -> None:
        """Rename the damaged checkpoints after ``step``, so that they do not count as kept."""
        for later, path in self.numbered().items():
            if later > step:
                path.replace(path.with_suffix(".damaged"))


def _create(path: Path, *, exist_ok: bool) -> None:
    try:
        path.mkdir(parents=True, exist_ok=exist_ok)
    except OSError as error:
        if isinstance(error, FileExistsError) and path.is_dir():
            raise
        raise InputError(
            f"cannot create {path} ({error.strerror}); choose another --run-dir"
        ) from error
