"""Saving and loading a whole memory: its rows, priorities and generator."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from parl_algos._base.atomic import StrPath
from parl_algos._base.checks import check_version
from parl_algos._base.fit import naming
from parl_algos._base.npz import is_npz, read_npz
from parl_algos._base.state_files import load_state
from parl_algos.errors import DamagedFileError, InputError, UserError
from parl_algos.memory import _parl_file, _saved
from parl_algos.memory._priorities import Priorities
from parl_algos.memory._storage import Storage

KIND, VERSION = "memory", 1
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def restore(
    storage: Storage,
    priorities: Priorities | None,
    rng: np.random.Generator,
    state: Mapping[str, Any],
    source: str = "the memory's state",
) -> np.random.Generator:
    """Check all of ``state``, then load it. Return the generator to go on with."""
    with naming(source), as_damage():
        check_version("it", state["version"], VERSION)
        lanes, scale = _saved.check_lanes(state, storage), _saved.check_scale(state)
        bits = check_generator(state["generator"])
    with storage.arena.lock:
        _saved.refill(storage, priorities, lanes, scale)
    return adopt_generator(rng, bits)


def check_generator(state: Mapping[str, Any]) -> np.random.BitGenerator:
    """Return a bit generator that is in the saved ``state``."""
    name = state["bit_generator"]
    if name not in _BIT_GENERATORS:
        raise InputError(f"its generator must be one of {_BIT_GENERATORS}, got {name!r}")
    bits = getattr(np.random, name)()
    bits.state = copy.deepcopy(state)
    return bits


def adopt_generator(rng: np.random.Generator, bits: np.random.BitGenerator) -> np.random.Generator:
    """Return a generator that goes on as ``bits`` would: ``rng`` itself, if it is of that kind."""
    if type(rng.bit_generator) is not type(bits):
        return np.random.Generator(bits)
    rng.bit_generator.state = bits.state  # In place: the caller may have passed it in as `seed`.
    return rng


def restore_file(
    storage: Storage, priorities: Priorities | None, rng: np.random.Generator, path: StrPath
) -> np.random.Generator:
    """Do what ``restore`` does with a file, ours or PARL's."""
    # PARL's save adds ".npz" to a name that lacks it, so its users load under either name.
    names = [str(path), f"{path}.npz", str(path).removesuffix(".npz")]
    file = Path(next((name for name in names if Path(name).is_file()), path))
    if not (file.is_file() and is_npz(file)):
        state = load_state(file, kind=KIND, version=VERSION)
        return restore(storage, priorities, rng, state, str(file))
    with naming(str(file)):
        arrays = read_npz(file, _parl_file.COLUMNS.__contains__, copies=2)
        lane = _parl_file.check_parl_lane(arrays, storage)
    with storage.arena.lock:
        _saved.refill(storage, priorities, [lane])
    return rng


@contextlib.contextmanager
def as_damage() -> Iterator[None]:
    """Report a state that lacks a key, or has a value of the wrong kind, as damaged."""
    try:
        yield
    except UserError:
        raise
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise DamagedFileError(
            f"it is not what a ReplayMemory saves ({error!r}); use another copy"
        ) from error
