"""Read chosen arrays of an HDF5 file: only from that file, and never more than RAM holds."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from parl_algos._base.checks import require
from parl_algos._base.nest import map_nest, named_leaves
from parl_algos._base.ram import check_fits_in_ram
from parl_algos.errors import DamagedFileError, InputError, UserError

if TYPE_CHECKING:
    from h5py import Dataset, File, Group

Unread: TypeAlias = "Dataset | tuple[Unread, ...] | dict[str, Unread]"
"""An array that is still in the file, or a nest of them."""

_DEEPEST_NEST = 32
_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def is_hdf5(path: Path) -> bool:
    """Tell by the first bytes, or by the name, since a file may start with a block of its own."""
    with path.open("rb") as file:
        return file.read(8) == _SIGNATURE or path.suffix.lower() in (".h5", ".hdf5")


@contextlib.contextmanager
def open_hdf5(path: Path) -> Iterator["File"]:
    """Open for reading, and report what the library cannot read as damage."""
    h5py = require("h5py", "data", "reading HDF5")
    try:
        with h5py.File(path, "r") as file:
            yield file
    except UserError:
        raise
    except (AttributeError, OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise DamagedFileError(
            f"the file is cut off, damaged or still being written ({error}); use another copy"
        ) from error


def member(group: "Group", name: str) -> "Group | Dataset":
    """Return a group's member, unless its data lies in other files."""
    h5py = require("h5py", "data", "reading HDF5")
    if isinstance(group.get(name, getlink=True), h5py.HardLink):
        node = group[name]
        if not (isinstance(node, h5py.Dataset) and (node.is_virtual or node.external)):
            return node
    raise InputError(f"{name} is a link, which could lead to any file; store the data itself")


def find(group: "Group", name: str, depth: int = 0) -> Unread:
    """Return an unread array, or a dict or tuple of them for a group."""
    node = member(group, name)
    if not hasattr(node, "keys"):
        return node
    if depth > _DEEPEST_NEST:
        raise DamagedFileError(f"{name} is nested without end")
    parts = {key: find(node, key, depth + 1) for key in node}
    positions = [f"_index_{i}" for i in range(len(parts))]  # How Minari spells a tuple.
    return tuple(parts[key] for key in positions) if set(parts) == set(positions) else parts


def check_declared(sizes: dict[str, int], copies: int) -> None:
    """Refuse columns that, held ``copies`` times over, would not fit."""
    largest = max(sizes, key=sizes.__getitem__, default="")
    what = f"the data, whose largest column is {largest},"
    check_fits_in_ram(what, copies * sum(sizes.values()), "use a part of it")


def declared_sizes(nest: Unread) -> dict[str, int]:
    """Return the bytes that each unread array says it has."""
    return {
        path: math.prod(getattr(node, "shape", None) or ()) * node.dtype.itemsize
        for path, node in named_leaves(nest)
    }


def read(nest: Unread) -> Any:
    """Read every array of a nest."""
    return map_nest(_read_array, nest)


def _read_array(node: "Dataset") -> np.ndarray:
    try:
        return np.asarray(node[()])
    except OSError as error:
        raise DamagedFileError(f"{node.name[1:]} is damaged ({error}); use another copy") from error
