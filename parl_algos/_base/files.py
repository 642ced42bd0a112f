"""Safe files: atomic writes, CSV that no spreadsheet runs, and ``.npz`` without pickle."""

import contextlib
import csv
import itertools
import lzma
import math
import os
import re
import shutil
import sys
import tempfile
import time
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from parl_algos._base.machine import check_fits_in_ram
from parl_algos._base.messages import warn
from parl_algos.errors import (
    DamagedFileError,
    FileInUseError,
    InputError,
    InputTypeError,
    UserError,
)

StrPath = str | os.PathLike[str]
_SCRATCH_PREFIX = ".partial-"
# Virus scanners and indexers open each new file for a moment.
_WAITS_FOR_A_READER = (0.01, 0.04, 0.15, 0.3, 0.5)

_FORMULA_STARTS = ("=", "+", "-", "@")
_NUMBER = re.compile(r"[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|-inf")

_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    tokenize.TokenError,
    EOFError,
    OSError,
    RuntimeError,
    SyntaxError,
    ValueError,
)


@contextlib.contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path of the same name, and move it over ``path`` if the block succeeds.

    Raises:
        FileInUseError: As from :func:`replace`.
    """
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
        replace(scratch, target)
        if os.name == "posix":
            _sync(target.parent)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def replace(source: Path, target: Path) -> None:
    """Rename a file in one step, over any that is there.

    Raises:
        FileInUseError: On Windows, another program keeps one of the two open.
    """
    in_use = target if target.exists() else source
    for seconds in _WAITS_FOR_A_READER:
        with contextlib.suppress(FileInUseError), naming_use_of(in_use):
            return os.replace(source, target)
        time.sleep(seconds)
    with naming_use_of(in_use):
        os.replace(source, target)


def remove_unless_in_use(path: Path) -> None:
    """Delete a file that is no longer needed. On Windows, one that is open has to stay."""
    with contextlib.suppress(FileInUseError), naming_use_of(path):
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def naming_use_of(path: Path) -> Iterator[None]:
    """Turn Windows' refusal of access, which names no cause, into a ``FileInUseError``."""
    try:
        yield
    except PermissionError as error:
        if sys.platform != "win32":
            raise
        raise FileInUseError(
            f"{path} is open in another program, or read-only; close it there"
        ) from error


@contextlib.contextmanager
def put_off_if_in_use() -> Iterator[None]:
    """Give up, with a warning, on a file that is written again later in any case."""
    try:
        yield
    except FileInUseError as error:
        warn(str(error), f"{error}. Until then it is not brought up to date.")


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
    (shutil.copy if keep else replace)(path, target)
    return f" What was there is kept as {target.name}."


def check_output(name: str, path: StrPath, suffixes: tuple[str, ...] = ()) -> Path:
    """Return ``path`` if a file can be written there, and it ends in one of any ``suffixes``."""
    if not isinstance(path, str | os.PathLike):
        raise InputTypeError(f"{name} must be a path, got {type(path).__name__}")
    target = Path(path).expanduser()
    if os.path.isdir(target) or os.fspath(path).endswith(("/", os.sep)):
        raise InputError(
            f"{name} must name a file, but {os.fspath(path)!r} is a folder; add a file name"
        )
    if suffixes and target.suffix.lower() not in suffixes:
        raise InputError(f"{name} must end in {' or '.join(suffixes)}, got {target}")
    folder = next(parent for parent in target.absolute().parents if os.path.exists(parent))
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        fault = "may not be written to" if folder.is_dir() else "is a file"
        raise InputError(f"cannot write {target}, since {folder} {fault}; choose another path")
    return target


def as_cell(value: object) -> object:
    """Return ``value``, behind an apostrophe if its text would be taken for a formula."""
    text = str(value)
    is_formula = text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula and not _NUMBER.fullmatch(text) else value


def from_cell(cell: str) -> str:
    """Undo :func:`as_cell`."""
    return cell[1:] if as_cell(cell[1:]) == cell and cell else cell


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """Write a whole table atomically, with no cell that is taken for a formula."""
    with (
        atomic_path(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file, lineterminator="\n").writerows(map(as_cell, row) for row in rows)


def is_npz(path: Path) -> bool:
    """Tell by the first bytes, so that a cut-off or renamed file is still recognised."""
    with path.open("rb") as file:
        return file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")


def read_npz(
    path: Path, wanted: Callable[[str], bool], copies: int = 1
) -> dict[str, np.ndarray | None]:
    """Map each name to its array if it is ``wanted``, and to None without reading it if not.

    ``copies`` says how many times over the caller will hold the data.
    """
    where = ""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
            chosen = {name: info for name, info in members.items() if wanted(name)}
            total = 0
            for name, info in chosen.items():
                where = f" at {name!r}"
                size = _declared_size(name, archive, info)
                total += copies * size
                check_fits_in_ram(f"the data, with the column {name!r},", total, "use a part of it")
                if size > info.file_size:
                    raise EOFError(f"{size} bytes declared, {info.file_size} present")
            arrays: dict[str, np.ndarray | None] = dict.fromkeys(members)
            for name, info in chosen.items():
                where = f" at {name!r}"
                with archive.open(info) as file:
                    arrays[name] = np.lib.format.read_array(file, allow_pickle=False)
            return arrays
    except UserError:
        raise
    except _DAMAGE as error:
        raise DamagedFileError(
            f"the file is cut off or damaged{where} ({error}); use another copy"
        ) from error


def _declared_size(name: str, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> int:
    with archive.open(info) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise InputError(
            f"{name} holds pickled Python objects, which could run code when read; "
            "save it as an array of numbers"
        )
    return math.prod(shape) * dtype.itemsize
