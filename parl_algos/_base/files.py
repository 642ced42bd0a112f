"""Safe files: atomic writes, CSV that no spreadsheet runs, and ``.npz`` without pickle."""

import contextlib
import csv
import itertools
import lzma
import math
import os
import re
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from parl_algos._base.machine import check_fits_in_ram
from parl_algos.errors import DamagedFileError, InputError, InputTypeError, UserError

StrPath = str | os.PathLike[str]
_SCRATCH_PREFIX = ".partial-"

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
