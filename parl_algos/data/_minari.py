"""Minari's HDF5 data sets, read without Minari, which would build the environment they name."""

import io
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from parl_algos._base.fit import FLAG, SCALAR, count_rows, fit_array, naming
from parl_algos._base.nest import map_nest, named_leaves
from parl_algos.data import _hdf5
from parl_algos.data._columns import (
    MASKS,
    checked,
    checked_masks,
    common_length,
    observation_specs,
    require_columns,
    row_specs,
)
from parl_algos.data.experience import Experience
from parl_algos.errors import DamagedFileError, InputError

if TYPE_CHECKING:
    from h5py import Dataset, File, Group

_COLUMNS = ("observations", "actions", "rewards", "terminations", "truncations")
_MAIN_FILE = "main_data.hdf5"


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
        group = _hdf5.member(file, name)
        require_columns(group if hasattr(group, "keys") else {}, _COLUMNS, name)
        columns = {key: _with_images(_hdf5.find(group, key), spaces.get(key)) for key in _COLUMNS}
        return {**columns, **_unread_masks(group)}

    # Each episode is looked up twice, as HDF5 needs a lot of RAM for arrays that are left open.
    sizes: dict[str, int] = {}
    for name in names:
        for path, size in _hdf5.declared_sizes(unread(name)).items():
            sizes[path] = sizes.get(path, 0) + size
    _hdf5.check_declared(sizes, copies=3)

    episodes: list[Experience] = []
    for name in names:
        with naming(name):
            episodes.append(_episode(_hdf5.read(unread(name)), episodes[0] if episodes else None))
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


def _unread_masks(episode: "Group") -> dict[str, _hdf5.Unread]:
    """Return the masks in an episode's infos, if there is one for each observation."""
    infos: Any = _hdf5.member(episode, "infos") if "infos" in episode else None
    for name in MASKS if hasattr(infos, "keys") else ():
        if (
            name in infos
            and len(_hdf5.member(infos, name)) == len(_hdf5.member(episode, "rewards")) + 1
        ):
            return {"action_mask": _hdf5.member(infos, name)}
    return {}


def _metadata(folder: Path) -> dict[str, Any]:
    path = folder / "metadata.json"
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (RecursionError, TypeError, ValueError) as error:
        raise DamagedFileError(f"metadata.json is damaged ({error}); use another copy") from error


def _with_images(nest: _hdf5.Unread, space: object) -> Any:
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
        _hdf5.check_declared({self.name: math.prod(self._node.shape[1:])}, copies=2)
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
