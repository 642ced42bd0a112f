"""Replace a file in one step, so that a reader finds the old one or the whole new one."""

import contextlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

StrPath = str | os.PathLike[str]
_SCRATCH_PREFIX = ".partial-"


@contextlib.contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path of the same name, and move it over ``path`` if the block succeeds."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    # A folder rather than a file: some writers put temporary files of their own beside theirs.
    folder = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=target.parent))
    try:
        scratch = folder / target.name
        scratch.touch()
        mode = scratch.stat().st_mode
        yield scratch
        scratch.chmod(mode)
        _sync(scratch)
        os.replace(scratch, target)
        if os.name == "posix":
            _sync(target.parent)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_partial_files(folder: Path) -> None:
    """Delete what killed writers left in ``folder``. No other process may be writing there."""
    for leftover in folder.glob(f"{_SCRATCH_PREFIX}*"):
        shutil.rmtree(leftover, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def set_aside(path: Path, why: str, *, keep: bool = False) -> str:
    """Rename a file to end in ``.why`` or, with ``keep``, copy it so. No file is overwritten.

    Returns a sentence that says where it is, or nothing if there was no such file.
    """
    if not path.exists():
        return ""
    suffixes = (f".{why}" if n == 1 else f".{why}-{n}" for n in itertools.count(1))
    target = next(each for each in map(path.with_suffix, suffixes) if not each.exists())
    (shutil.copy if keep else os.replace)(path, target)
    return f" What was there is kept as {target.name}."
