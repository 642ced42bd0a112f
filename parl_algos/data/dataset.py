"""Offline data: reading the common formats, and writing our own.

Ours is an ``.npz`` of ``column_<i>`` arrays, and JSON that says where each belongs.

The JSON is the string array ``parl_algos_dataset``. It has ``version``, and ``fields``: for each
field of ``Experience``, an array's name, or a list (for a tuple) or an object of such.
"""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from parl_algos._base.checks import check_count, check_number, check_version
from parl_algos._base.files import StrPath, atomic_path, is_npz, read_npz
from parl_algos._base.nest import Nest, leaves, map_nest, named_leaves, pack
from parl_algos.data.columns import (
    EPISODE_DICT,
    KNOWN,
    checked,
    common_length,
    from_columns,
    require_columns,
    row_specs,
)
from parl_algos.data.convert import DataContext
from parl_algos.data.experience import Experience, Trajectory, Transition, time_step_spec
from parl_algos.data.hdf5 import (
    check_declared,
    declared_sizes,
    episode_names,
    find_arrays,
    is_hdf5,
    main_file,
    open_hdf5,
    read_arrays,
    read_minari,
)
from parl_algos.data.specs import (
    FLAG,
    SCALAR,
    BoundedArraySpec,
    fit_array,
    fit_discount,
    naming,
    select,
)
from parl_algos.errors import DamagedFileError, InputError, InputTypeError, UserError

HEADER = "parl_algos_dataset"
_VERSION = 2

DatasetLike: TypeAlias = StrPath | Mapping[str, Any] | Experience
"""What :func:`load_dataset` takes, or what it or ``read_table`` returns."""


def is_own_column(name: str) -> bool:
    """Say whether a file of this format could need the array of this name."""
    return name == HEADER or (name.startswith("column_") and name[7:].isdigit())


def encode_own_format(experience: Experience) -> dict[str, Any]:
    """Return the arrays of the file."""
    arrays: dict[str, Any] = {}

    def store(nest: Nest) -> object:
        if isinstance(nest, tuple):
            return [store(part) for part in nest]
        if isinstance(nest, Mapping):
            if not all(isinstance(key, str) for key in nest):
                raise InputTypeError(f"a data set's dict keys must be strings, got {list(nest)}")
            return {key: store(part) for key, part in nest.items()}
        name = f"column_{len(arrays)}"
        arrays[name] = nest
        return name

    fields = store(_checked_rows(experience._asdict())._asdict())
    return {HEADER: np.array(json.dumps({"version": _VERSION, "fields": fields})), **arrays}


def decode_own_format(arrays: Mapping[str, Any]) -> Experience:
    """Undo ``encode``."""

    def fetch(node: str | list | dict) -> Nest:
        if isinstance(node, list):
            return tuple(fetch(part) for part in node)
        if isinstance(node, dict):
            return {key: fetch(part) for key, part in node.items()}
        return arrays[node]

    field = HEADER
    try:
        header = json.loads(np.asarray(arrays[HEADER]).item())
        check_version("it", int(header["version"]), _VERSION)
        columns = {}
        for field in Experience._fields:
            columns[field] = fetch(header["fields"][field])
    except InputError:
        raise
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise DamagedFileError(
            f"the column {field!r} is missing or damaged ({error!r}); use another copy"
        ) from error
    return _checked_rows(columns)


def _checked_rows(columns: dict[str, Any]) -> Experience:
    length = common_length(columns, list(columns))

    def as_given(name: str, like: str) -> Any:
        return checked(name, columns[name], length, row_specs(like, columns[like], narrow=False))

    return Experience(
        as_given("obs", "obs"),
        as_given("action", "action"),
        fit_array("reward", columns["reward"], SCALAR, (length,)),
        fit_discount("discount", columns["discount"], (length,)),
        as_given("next_obs", "obs"),
        fit_array("last", columns["last"], FLAG, (length,)),
        as_given("extras", "extras") if leaves(columns["extras"]) else (),
    )


def load_dataset(
    source: StrPath | Mapping[str, Any],
    reward_shift: float = 0.0,
    action_clipping: tuple[ArrayLike, ArrayLike] | None = None,
    *,
    max_episode_steps: int | None = None,
) -> Experience:
    """Read a data set as consecutive steps. No code in it is run, and it is not modified.

    The contents tell the format. HDF5 needs the ``data`` extra.

    - An episode dict has ``states``, ``actions``, ``rewards``, ``discounts`` and
      ``episode_start_index``.
    - D4RL has ``observations``, ``actions``, ``rewards`` and ``terminals``, and perhaps
      ``timeouts`` and ``next_observations``.
    - Either may have an ``action_mask``. Minari's folders must be in its HDF5 form.

    Where the final observation is missing, a terminated episode keeps its last row, from which
    nothing bootstraps. One that timed out loses it. With ``next_observations`` and no ``timeouts``,
    an episode also ends wherever the next row does not follow. A file that declares more than a
    third of the available RAM is refused.

    Args:
        source: A dict, ``.npz`` or HDF5 file with the columns of an episode dict or of D4RL; a
            Minari folder; or a file from :func:`save_dataset`.
        reward_shift: Added to every reward.
        action_clipping: ``(low, high)``: numbers, or arrays with a bound for each dimension.
        max_episode_steps: The environment's time limit. It tells where episodes end in a D4RL set
            that has neither ``timeouts`` nor ``next_observations``, and is otherwise ignored.

    Returns:
        New arrays of ``[N, ...]``: ``reward`` and ``discount`` float32 ``[N]``, ``last`` bool.
        Floats become float32, but for observations whose changes that would blur; a file from
        :func:`save_dataset` keeps its dtypes. Action masks are in ``extras``.

    Raises:
        InputError: The file is absent, damaged or too large for RAM, or a column is missing, of
            another length or not finite. The message names the file and the column. Or the
            observations show a time limit that nothing marks.
        InputTypeError: A column does not hold numbers.
        MissingPackageError: HDF5 needs ``h5py``.
    """
    shift = check_number("reward_shift", reward_shift)
    if max_episode_steps is not None:
        max_episode_steps = check_count("max_episode_steps", max_episode_steps)
    if isinstance(source, Mapping):
        with naming("the data set"):
            rows = _from_arrays(source, max_episode_steps)
        rows = map_nest(lambda leaf: leaf.copy(), rows)  # Some are still the caller's arrays.
    elif isinstance(source, str | os.PathLike):
        with naming(os.fspath(source)):
            rows = _from_path(Path(source).expanduser(), max_episode_steps)
    else:
        raise InputTypeError(f"source must be a path or a dict, got {type(source).__name__}")
    if shift:
        shifted = rows.reward.astype(np.float64) + shift
        rows = rows._replace(
            reward=fit_array("reward + reward_shift", shifted, SCALAR, shifted.shape)
        )
    if action_clipping is not None:
        rows = rows._replace(action=map_nest(lambda a: _clip(a, action_clipping), rows.action))
    return rows


def as_dataset(source: object, name: str = "dataset") -> Experience:
    """Return checked rows, from a :data:`DatasetLike` that was given as the argument ``name``."""
    if isinstance(source, Experience):
        with naming(name):
            return _checked_rows(source._asdict())
    if not isinstance(source, str | os.PathLike | Mapping):
        raise InputTypeError(
            f"{name} must be a path, or what read_table returns, got {type(source).__name__}"
        )
    return load_dataset(source)


def save_dataset(path: StrPath, experience: Experience) -> None:
    """Write consecutive steps ``[N, ...]``, atomically, as an ``.npz`` at exactly ``path``.

    :func:`load_dataset` gives the same rows back, with their nests and ``extras``.

    Raises:
        InputError: The fields differ in length or are not finite. Nothing is written.
        InputTypeError: ``experience`` is not an :class:`Experience` of numbers.
    """
    if not isinstance(experience, Experience):
        raise InputTypeError(f"experience must be an Experience, got {type(experience).__name__}")
    arrays = encode_own_format(experience)
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)


def spec_from_dataset(
    episodes: Mapping[str, Any], as_transition: bool = False
) -> Trajectory | Transition:
    """Describe an episode dict, keeping its dtypes and shapes: ``[N, 1]`` has the spec ``[1]``.

    Args:
        episodes: A dict with ``states``, ``actions``, ``rewards`` and ``discounts``.
        as_transition: Whether to return a :class:`Transition` of specs, not a :class:`Trajectory`.

    Raises:
        InputError: A column is missing, or the columns differ in length.
    """
    if not isinstance(episodes, Mapping):
        raise InputTypeError(f"episodes must be a dict, got {type(episodes).__name__}")
    names = EPISODE_DICT[:4]
    require_columns(episodes, names, "an episode dict")
    common_length(episodes, list(names))
    obs, action, reward, discount = (
        row_specs(name, episodes[name], narrow=False) for name in names
    )
    context = DataContext(time_step_spec(obs)._replace(reward=reward, discount=discount), action)
    return context.transition_spec if as_transition else context.trajectory_spec


def _from_arrays(arrays: Mapping[str, Any], step_limit: int | None) -> Experience:
    if HEADER in arrays:
        return decode_own_format(arrays)
    return from_columns(arrays, step_limit)


def _from_path(path: Path, step_limit: int | None) -> Experience:
    if path.is_dir():
        path = main_file(path)
    if not path.is_file():
        raise InputError("there is no such file or folder; check the path")
    # Besides what is read, there are the converted columns and the successors.
    if is_npz(path):
        return _from_arrays(read_npz(path, _is_column, copies=3), step_limit)
    if not is_hdf5(path):
        raise DamagedFileError(
            "it is not an .npz or HDF5 file, or is cut off; save the columns with numpy.savez. "
            "For a CSV log, use `parl-algos dataset` or read_table"
        )
    with open_hdf5(path) as file:
        if episode_names(file):
            return read_minari(file, path.parent)
        unread = {name: find_arrays(file, name) for name in file if name in KNOWN}
        check_declared(declared_sizes(unread), copies=3)
        columns = {**dict.fromkeys(file), **read_arrays(unread)}
    return from_columns(columns, step_limit)


def _is_column(name: str) -> bool:
    return name in KNOWN or is_own_column(name)


def _clip(action: np.ndarray, limits: tuple[ArrayLike, ArrayLike]) -> np.ndarray:
    try:
        low, high = limits
        bounds = BoundedArraySpec(action.shape[1:], action.dtype, low, high)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"action_clipping must be (low, high) for {action.dtype} actions of shape "
            f"{action.shape[1:]}, got {limits!r} ({error})"
        ) from error
    return np.clip(action, bounds.minimum, bounds.maximum)


def check_fits(
    experience: Experience,
    observation_spec: Any,
    action_spec: Any,
    source_name: Any,
    owner: str = "the environment",
) -> Experience:
    """Return the ``[N, ...]`` rows in the specs' shapes and dtypes. Bounds are not checked.

    Raises:
        InputError: A column does not fit. The message names it, ``source_name``, and the
            ``owner`` of the specs.
    """
    outer = np.shape(experience.reward)

    def fit(name: str, column: Any, spec: Any) -> Any:
        parts = named_leaves(select(name, column, spec, prune=False), name)
        arrays = []
        for (path, part), leaf in zip(parts, leaves(spec), strict=True):
            row = np.shape(part)[1:]
            if row != leaf.shape and {row, leaf.shape} != {(), (1,)}:
                raise InputError(f"{path} have shape {row}, and {owner}'s {leaf.shape}")
            arrays.append(fit_array(path, part, leaf, outer))
        return pack(spec, arrays)

    try:
        return experience._replace(
            obs=fit("observations", experience.obs, observation_spec),
            action=fit("actions", experience.action, action_spec),
            next_obs=fit("next_observations", experience.next_obs, observation_spec),
        )
    except UserError as error:
        remedy = "; name the environment that it was recorded in" * (owner == "the environment")
        raise InputError(f"{source_name} does not fit {owner}: {error}{remedy}") from error


def checksum_of(experience: Experience) -> int:
    """Return a number by which a resumed run can tell whether its rows are the same."""
    checksum = 0
    for column in leaves(experience):
        checksum = zlib.crc32(np.ascontiguousarray(column).view(np.uint8).data, checksum)
    return checksum


def former_checksum_of(experience: Experience) -> int:
    """Return the checksum of runs that read no mask column, and every float as float32."""

    def narrowed(leaf: np.ndarray) -> np.ndarray:
        return leaf.astype(np.float32).astype(leaf.dtype) if leaf.dtype == np.float64 else leaf

    obs, next_obs = map_nest(narrowed, (experience.obs, experience.next_obs))
    return checksum_of(experience._replace(obs=obs, next_obs=next_obs, extras=()))
