"""Read chosen arrays of an ``.npz`` file, never with pickle and never more than RAM holds."""

import lzma
import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from parl_algos._base.ram import check_fits_in_ram
from parl_algos.errors import DamagedFileError, InputError, UserError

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
