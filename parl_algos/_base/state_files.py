"""State files: one safetensors file whose header holds a JSON tree that points at the arrays."""

import json
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from parl_algos._base.checks import check_version
from parl_algos._base.files import StrPath, atomic_path
from parl_algos._base.nest import State
from parl_algos.errors import DamagedFileError, InputError, InputTypeError

_ARRAY = "__array__"
CHECKPOINT_KIND = "checkpoint"
CHECKPOINT_VERSION = 3

_OPTIONAL_KEYS = {
    "demos",
    *("trained_with_masks", "recurrent_state", "has_episode"),
    *("waiting", "running", "finished"),
}
"""The keys that an agent's state has only at times, or had only in earlier releases."""


def save_state(
    path: StrPath,
    state: Mapping[str, Any],
    *,
    kind: str,
    version: int,
    notes: Mapping[str, object] | None = None,
) -> int:
    """Write a tree of dicts, lists, arrays and JSON values atomically. Tuples become lists.

    ``notes`` are JSON values about the file, which ``read_header`` gives without reading the rest.

    Returns:
        The tree's checksum, which covers those of the arrays.

    Raises:
        OSError: The file could not be written; whatever was at ``path`` is still there.
    """
    arrays: dict[str, np.ndarray] = {}
    tree = json.dumps(_encode(state, "", arrays))
    checksum = zlib.crc32(tree.encode())
    header = {
        "format": f"parl-algos/{kind}",
        "version": str(version),
        "tree": tree,
        "crc32": str(checksum),
    }
    if notes:
        header["notes"] = json.dumps(notes)
    with atomic_path(path) as scratch:
        try:
            save_file(arrays, str(scratch), header)
        except SafetensorError as error:
            raise OSError(f"could not write {path}: {error}") from error
    return checksum


def load_state(
    path: StrPath, *, kind: str, version: int, only: Collection[str] | None = None
) -> State:
    """Read what ``save_state`` wrote, or ``only`` some top-level keys, and verify the checksums.

    ``version`` is the newest that the caller understands.

    Raises:
        DamagedFileError: The file is cut off, altered or not a state file.
        InputError: It is absent, of another kind, or of a later version.
    """
    if not Path(path).is_file():
        raise InputError(f"there is no {kind} file at {path}; check the path")
    try:
        with safe_open(str(path), framework="np") as file:
            header = file.metadata() or {}
            if zlib.crc32(header["tree"].encode()) != int(header["crc32"]):
                raise ValueError("the header fails its checksum")
            if header["format"] != f"parl-algos/{kind}":
                raise DamagedFileError(
                    f"{path} holds {header['format']!r}, expected 'parl-algos/{kind}'"
                )
            check_version(str(path), int(header["version"]), version)
            tree = json.loads(header["tree"])
            return {key: _decode(tree[key], file) for key in tree if only is None or key in only}
    except InputError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise DamagedFileError(
            f"{path} is damaged, or is not a parl-algos {kind} file ({error}); use another copy"
        ) from error


def load_checkpoint(path: StrPath, only: Collection[str] | None = None) -> State:
    """Read a run's checkpoint, as ``load_state`` does."""
    return load_state(path, kind=CHECKPOINT_KIND, version=CHECKPOINT_VERSION, only=only)


class Header(NamedTuple):
    """What a state file says about itself."""

    kind: str
    notes: dict[str, Any]
    crc32: str | None


def read_header(path: StrPath) -> Header | None:
    """Return a state file's header, or None for any other file. Nothing is verified."""
    try:
        with safe_open(str(path), framework="np") as file:
            header = file.metadata() or {}
        notes = dict(json.loads(header.get("notes", "{}")))
        return Header(header["format"].removeprefix("parl-algos/"), notes, header.get("crc32"))
    except (SafetensorError, OSError, KeyError, TypeError, ValueError):
        return None


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def _encode(node: object, path: str, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(node, np.ndarray):
        name = path[1:]
        while name in arrays:  # Keys that hold a slash can spell one path twice.
            name += "'"
        array = arrays[name] = np.asarray(node, order="C")
        described = {"dtype": array.dtype.name, "shape": array.shape, "crc32": _checksum(array)}
        return {_ARRAY: name, **described}
    if isinstance(node, Mapping) and all(isinstance(key, str) for key in node):
        return {key: _encode(value, f"{path}/{key}", arrays) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_encode(value, f"{path}/{i}", arrays) for i, value in enumerate(node)]
    if isinstance(node, np.generic):
        return node.item()
    if node is None or isinstance(node, str | int | float):
        return node
    raise InputTypeError(
        f"state{path} must be an array, a JSON value or a dict with string keys, "
        f"got {type(node).__name__}"
    )


def _decode(node: object, file: safe_open) -> Any:
    if isinstance(node, list):
        return [_decode(value, file) for value in node]
    if not isinstance(node, dict):
        return node
    if _ARRAY not in node:
        return {key: _decode(value, file) for key, value in node.items()}
    array = file.get_tensor(node[_ARRAY])
    found = (array.dtype.name, list(array.shape), _checksum(array))
    if found != (node["dtype"], node["shape"], node["crc32"]):
        raise ValueError(f"the array {node[_ARRAY]!r} fails its checksum")
    return array


@runtime_checkable
class Stateful(Protocol):
    """Anything that can be saved and restored."""

    def state_dict(self) -> State:
        """Return the state."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore it."""


def load_all_or_nothing(agent: Stateful, state: Mapping[str, Any], source: object) -> None:
    """Load ``state``, which came from ``source``. After an error the agent is as it was."""
    before = agent.state_dict()
    if set(before) - _OPTIONAL_KEYS != set(state) - _OPTIONAL_KEYS:
        raise InputError(
            f"{source} holds {sorted(state)}, but {type(agent).__name__} keeps {sorted(before)}; "
            "pass model= to take only the weights"
        )
    try:
        agent.load_state_dict(state)
    except BaseException:
        agent.load_state_dict(before)
        raise
