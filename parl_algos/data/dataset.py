"""Offline data: reading the common formats, and writing our own."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from parl_algos._base.atomic import StrPath, atomic_path
from parl_algos._base.checks import check_count, check_number
from parl_algos._base.fit import SCALAR, fit_array, naming
from parl_algos._base.nest import map_nest
from parl_algos._base.npz import is_npz, read_npz
from parl_algos.data import _columns, _hdf5, _minari, _own_format
from parl_algos.data.convert import DataContext
from parl_algos.data.experience import Experience
from parl_algos.data.specs import BoundedArraySpec
from parl_algos.data.timestep import Trajectory, Transition, time_step_spec
from parl_algos.errors import DamagedFileError, InputError, InputTypeError

__all__ = ["load_dataset", "save_dataset", "spec_from_dataset"]


def load_dataset(
    source: StrPath | Mapping[str, Any],
    reward_shift: float = 0.0,
    action_clipping: tuple[ArrayLike, ArrayLike] | None = None,
    *,
    max_episode_steps: int | None = None,
) -> Experience:
    """Read a data set as consecutive steps. No code in it is run, and it is not modified.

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


def save_dataset(path: StrPath, experience: Experience) -> None:
    """Write consecutive steps ``[N, ...]``, atomically, as an ``.npz`` at exactly ``path``.

    :func:`load_dataset` gives the same rows back, with their nests and ``extras``.

    Raises:
        InputError: The fields differ in length or are not finite. Nothing is written.
        InputTypeError: ``experience`` is not an :class:`Experience` of numbers.
    """
    if not isinstance(experience, Experience):
        raise InputTypeError(f"experience must be an Experience, got {type(experience).__name__}")
    arrays = _own_format.encode(experience)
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
    names = _columns.EPISODE_DICT[:4]
    _columns.require_columns(episodes, names, "an episode dict")
    _columns.common_length(episodes, list(names))
    obs, action, reward, discount = (
        _columns.row_specs(name, episodes[name], narrow=False) for name in names
    )
    context = DataContext(time_step_spec(obs)._replace(reward=reward, discount=discount), action)
    return context.transition_spec if as_transition else context.trajectory_spec


def _from_arrays(arrays: Mapping[str, Any], step_limit: int | None) -> Experience:
    if _own_format.HEADER in arrays:
        return _own_format.decode(arrays)
    return _columns.from_columns(arrays, step_limit)


def _from_path(path: Path, step_limit: int | None) -> Experience:
    if path.is_dir():
        path = _minari.main_file(path)
    if not path.is_file():
        raise InputError("there is no such file or folder; check the path")
    # Besides what is read, there are the converted columns and the successors.
    if is_npz(path):
        return _from_arrays(read_npz(path, _is_column, copies=3), step_limit)
    if not _hdf5.is_hdf5(path):
        raise DamagedFileError(
            "it is not an .npz or HDF5 file, or is cut off; save the columns with numpy.savez"
        )
    with _hdf5.open_hdf5(path) as file:
        if _minari.episode_names(file):
            return _minari.read_minari(file, path.parent)
        unread = {name: _hdf5.find(file, name) for name in file if name in _columns.KNOWN}
        _hdf5.check_declared(_hdf5.declared_sizes(unread), copies=3)
        columns = {**dict.fromkeys(file), **_hdf5.read(unread)}
    return _columns.from_columns(columns, step_limit)


def _is_column(name: str) -> bool:
    return name in _columns.KNOWN or _own_format.is_own(name)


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
