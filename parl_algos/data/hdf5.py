"""Data sets in HDF5. Minari's are read without Minari, which would build their environment."""

import contextlib
import io
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from parl_algos._base.checks import require
from parl_algos._base.machine import check_fits_in_ram
from parl_algos._base.nest import map_nest, named_leaves
from parl_algos.data.columns import (
    MASKS,
    checked,
    checked_masks,
    common_length,
    observation_specs,
    require_columns,
    row_specs,
)
from parl_algos.data.experience import Experience
from parl_algos.data.specs import FLAG, SCALAR, count_rows, fit_array, naming
from parl_algos.errors import DamagedFileError, InputError, UserError

if TYPE_CHECKING:
    from h5py import Dataset, File, Group

Unread: TypeAlias = "Dataset | tuple[Unread, ...] | dict[str, Unread]"
"""An array that is still in the file, or a nest of them."""

_DEEPEST_NEST = 32
_SIGNATURE = b"\x89HDF\r\n\x1a\n"

_COLUMNS = ("observations", "actions", "rewards", "terminations", "truncations")
_MAIN_FILE = "main_data.hdf5"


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


def find_arrays(group: "Group", name: str, depth: int = 0) -> Unread:
    """Return an unread array, or a dict or tuple of them for a group."""
    node = member(group, name)
    if not isinstance(node, Mapping):
        return node
    if depth > _DEEPEST_NEST:
        raise DamagedFileError(f"{name} is nested without end")
    parts = {key: find_arrays(node, key, depth + 1) for key in node}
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


def read_arrays(nest: Unread) -> Any:
    """Read every array of a nest."""
    return map_nest(_read_array, nest)


def _read_array(node: "Dataset") -> np.ndarray:
    try:
        return np.asarray(node[()])
    except OSError as error:
        raise DamagedFileError(f"{node.name[1:]} is damaged ({error}); use another copy") from error


def main_file(folder: Path) -> Path:
    """Return the HDF5 file of a data set's folder, or of the ``data`` folder in that."""
    for candidate in (folder / "data", folder):
        if (candidate / _MAIN_FILE).is_file():
            return candidate / _MAIN_FILE
        if (found := _metadata(candidate).get("data_format", "hdf5")) != "hdf5":
            raise InputError(
                f"this Minari data set is stored as {found}; write it with data_format='hdf5'"
            )
    raise InputError(f"a Minari folder holds data/{_MAIN_FILE}, and this one does not")


def episode_names(file: "File") -> list[str]:
    """Return the episodes' groups by number, since ``episode_10`` sorts before ``episode_2``."""
    names = [name for name in file if re.fullmatch(r"episode_[0-9]+", name)]
    return sorted(names, key=lambda name: int(name.removeprefix("episode_")))


def read_minari(file: "File", folder: Path) -> Experience:
    """Read all episodes of an open file; ``folder`` may hold its ``metadata.json``."""
    metadata = {**file.attrs, **_metadata(folder)}  # Older releases keep it in the attributes.
    spaces = {f"{key}s": metadata.get(f"{key}_space") for key in ("observation", "action")}
    spaces = {key: json.loads(text) for key, text in spaces.items() if isinstance(text, str)}
    names = episode_names(file)
    if metadata.get("total_episodes", 0) > len(names):
        raise DamagedFileError(
            f"{metadata['total_episodes']} episodes are declared, and {len(names)} are there"
        )

    def unread(name: str) -> dict[str, Any]:
        group = member(file, name)
        require_columns(group if isinstance(group, Mapping) else {}, _COLUMNS, name)
        columns = {key: _with_images(find_arrays(group, key), spaces.get(key)) for key in _COLUMNS}
        return {**columns, **_unread_masks(group)}

    # Each episode is looked up twice, as HDF5 needs a lot of RAM for arrays that are left open.
    sizes: dict[str, int] = {}
    for name in names:
        for path, size in declared_sizes(unread(name)).items():
            sizes[path] = sizes.get(path, 0) + size
    check_declared(sizes, copies=3)

    episodes: list[Experience] = []
    for name in names:
        with naming(name):
            episodes.append(_episode(read_arrays(unread(name)), episodes[0] if episodes else None))
    return map_nest(lambda *parts: np.concatenate(parts), *episodes)


def _episode(columns: dict[str, Any], model: Experience | None) -> Experience:
    length = common_length(columns, list(_COLUMNS[1:]))
    for path, leaf in named_leaves(columns["observations"], "observations"):
        if count_rows(path, leaf) != length + 1:
            raise InputError(
                f"{path} has {len(leaf)} rows, expected {length + 1} for {length} steps"
            )
    if model is None:
        obs_specs = observation_specs("observations", columns["observations"])
    else:
        obs_specs = row_specs("", model.obs, narrow=False)
    action_specs = None if model is None else row_specs("", model.action)
    seen = checked("observations", columns["observations"], length + 1, obs_specs)
    extras: Any = ()
    if "action_mask" in columns:
        masks = checked_masks("action_mask", columns["action_mask"], length + 1)
        extras = {"action_mask": masks[:-1], "next_action_mask": masks[1:]}
    if model is not None and bool(extras) != bool(model.extras):
        raise InputError("only some episodes have an action mask in their infos")
    terminated = fit_array("terminations", columns["terminations"], FLAG, (length,))
    last = terminated | fit_array("truncations", columns["truncations"], FLAG, (length,))
    last[-1] = True
    return Experience(
        map_nest(lambda leaf: leaf[:-1], seen),
        checked("actions", columns["actions"], length, action_specs),
        fit_array("rewards", columns["rewards"], SCALAR, (length,)),
        (~terminated).astype(np.float32),
        map_nest(lambda leaf: leaf[1:], seen),
        last,
        extras,
    )


def _unread_masks(episode: "Group") -> dict[str, Unread]:
    """Return the masks in an episode's infos, if there is one for each observation."""
    infos: Any = member(episode, "infos") if "infos" in episode else None
    for name in MASKS if isinstance(infos, Mapping) else ():
        if name in infos and len(member(infos, name)) == len(member(episode, "rewards")) + 1:
            return {"action_mask": member(infos, name)}
    return {}


def _metadata(folder: Path) -> dict[str, Any]:
    path = folder / "metadata.json"
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (RecursionError, TypeError, ValueError) as error:
        raise DamagedFileError(f"metadata.json is damaged ({error}); use another copy") from error


def _with_images(nest: Unread, space: object) -> Any:
    """Wrap the arrays that hold JPEG files in place of the images that their space declares."""
    space = space if isinstance(space, Mapping) else {}
    parts = space.get("subspaces") or {}
    parts = parts if isinstance(parts, Mapping) else dict(enumerate(parts))
    if isinstance(nest, dict):
        return {key: _with_images(part, parts.get(key)) for key, part in nest.items()}
    if isinstance(nest, tuple):
        return tuple(_with_images(part, parts.get(i)) for i, part in enumerate(nest))
    shape = tuple(space.get("shape", ()))
    is_image = space.get("dtype") == "uint8" and len(shape) in (2, 3)
    return _Images(nest, shape) if is_image and nest.ndim in (1, 2) else nest


class _Images:
    """Looks like an unread array of images, and decodes them when it is read."""

    def __init__(self, node: "Dataset", shape: tuple[int, ...]) -> None:
        self._node, self.name = node, node.name
        self.shape, self.dtype = (len(node), *shape), np.dtype(np.uint8)

    def __getitem__(self, _: tuple[()]) -> np.ndarray:
        from PIL import Image

        # Row by row: the files' declared size has not been checked, only that of the images.
        check_declared({self.name: math.prod(self._node.shape[1:])}, copies=2)
        images = np.empty(self.shape, self.dtype)
        for row, image in enumerate(images):
            try:
                with Image.open(io.BytesIO(self._node[row].tobytes()), formats=["JPEG"]) as file:
                    if file.size[::-1] != image.shape[:2]:
                        raise OSError(f"row {row} is {file.size[::-1]}, not {image.shape[:2]}")
                    image[...] = np.asarray(file).reshape(image.shape)
            except (ValueError, Image.DecompressionBombError) as error:
                raise OSError(f"row {row}: {error}") from error
        return images
