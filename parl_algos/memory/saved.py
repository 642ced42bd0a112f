"""A memory's rows as a state, and back into a memory of any size. The state is:

``observation``, ``action``
    For each leaf of the nest, its ``name`` and ``shape``. Extras that have a successor follow the
    observation's leaves, and the others the action's, as ``extras.NAME``.
``lanes``
    For each writer: ``capacity``; ``appended``, the rows that it ever took; ``pools``, for each
    observation leaf its ``frames`` and the ``offset`` at which pointers to them start; and
    ``parts``, whose rows, end to end, go from oldest to newest. A part has ``obs`` and
    ``next_obs`` (for each leaf, ``[rows, frames]`` pointers), ``action`` (for each leaf, a
    column), ``reward``, ``discount``, ``first``, ``last`` and, with priorities, ``priority``.
``priorities``
    None, or the ``exponent`` that the priorities have been raised to, and the ``highest``.
"""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from parl_algos._base.checks import check_count, check_number, check_version
from parl_algos._base.files import StrPath, is_npz, read_npz
from parl_algos._base.state_files import load_state
from parl_algos.data import Experience
from parl_algos.data.actions import MASK
from parl_algos.data.migrations import unpacked_names
from parl_algos.data.specs import (
    FLAG,
    SCALAR,
    ArraySpec,
    count_rows,
    fit_array,
    fit_discount,
    naming,
)
from parl_algos.errors import DamagedFileError, InputError, UserError
from parl_algos.memory.priorities import Priorities, bounded_power
from parl_algos.memory.storage import Storage, cut_rows, same_bits

State = dict[str, Any]
_MASK_LEAF = f"extras.{MASK}"
DOUBLE = ArraySpec((), np.float64)

COLUMNS = ("obs", "action", "reward", "terminal", "next_obs", "other")

KIND = "memory"
VERSION = 2
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class SavedRows(NamedTuple):
    """Rows that have been checked. Their observations point into ``pools``."""

    pools: list[np.ndarray]
    columns: Experience
    first: np.ndarray


class SavedLane(NamedTuple):
    """One writer's rows, oldest first."""

    capacity: int
    appended: int
    rows: SavedRows
    priority: np.ndarray | None = None


class Extent(NamedTuple):
    """Which rows a saved lane holds: the newest ``size`` of the ``appended``."""

    capacity: int
    appended: int
    size: int


class Share(NamedTuple):
    """The rows ``start:stop`` of those that the saved lane ``source`` holds go to ``target``."""

    target: int
    source: int
    start: int
    stop: int


def describe(storage: Storage, priorities: Priorities | None, *, copy: bool) -> State:
    """Return the state of the rows, whose arrays are views of the storage unless ``copy``."""

    def cut(array: np.ndarray, span: slice) -> np.ndarray:
        view = array[span].copy() if copy else array[span]
        view.flags.writeable = copy
        return view

    def part(span: slice) -> State:
        columns = dict(storage.scalars)
        if priorities is not None:
            columns["priority"] = priorities.values
        return {
            "obs": [cut(frames.obs, span) for frames in storage.frames],
            "next_obs": [cut(frames.next_obs, span) for frames in storage.frames],
            "action": [cut(column, span) for column in storage.columns],
            **{name: cut(column, span) for name, column in columns.items()},
        }

    def lane(index: int) -> State:
        used = [(frames.pool, frames.used(index)) for frames in storage.frames]
        return {
            "capacity": storage.ring.capacities.item(index),
            "appended": storage.ring.heads.item(index),
            "pools": [{"frames": cut(pool, span), "offset": span.start} for pool, span in used],
            "parts": [part(span) for span in storage.ring.spans(index)],
        }

    scale = describe_scale(priorities)
    lanes = [lane(index) for index in range(storage.ring.lanes)]
    return {**describe_layout(storage), "lanes": lanes, "priorities": scale}


def describe_layout(storage: Storage) -> State:
    """Return the name and shape of each leaf of the observation and the action."""
    nests = {"observation": storage.layout.frames, "action": storage.layout.columns}
    return {
        key: [{"name": name, "shape": list(spec.shape)} for name, spec in named]
        for key, named in nests.items()
    }


def describe_scale(priorities: Priorities | None) -> State | None:
    """Give the newest rows their priorities, and return the exponent and the highest."""
    if priorities is None:
        return None
    priorities.catch_up()
    return {"exponent": priorities.exponent, "highest": priorities.highest}


class Order(NamedTuple):
    """For each of a storage's frames, and each of its columns, the saved leaf that holds it.

    Saved leaves are counted through the observation's, and then the action's.
    """

    frames: list[int]
    columns: list[int]


def match_layout(state: Mapping[str, Any], storage: Storage) -> Order:
    """Refuse a state whose rows do not fit ``storage``, which gains any masks that they have."""
    wanted = [name for name, _ in storage.layout.frames]
    names = unpacked_names([leaf["name"] for leaf in state["observation"]], wanted)
    names += [leaf["name"] for leaf in state["action"]]
    shapes = [tuple(leaf["shape"]) for leaf in [*state["observation"], *state["action"]]]
    saved = list(zip(names, shapes, strict=True))

    def own(named: list[tuple[str, ArraySpec]]) -> list[tuple[str, tuple[int, ...]]]:
        return [(name, spec.shape) for name, spec in named]

    held = own(storage.layout.frames + storage.layout.columns)
    new_masks = [leaf for leaf in saved if leaf[0] == _MASK_LEAF and _MASK_LEAF not in wanted]
    if sorted(saved) != sorted(held + new_masks):
        raise InputError(
            f"the saved memory holds {_spell(saved)}, but this one holds {_spell(held)}; make it "
            "with the same obs_dim, act_dim and extras"
        )
    for _, (size,) in new_masks:
        storage.add_masks(check_count("a mask's size", size))
    return Order(
        [saved.index(leaf) for leaf in own(storage.layout.frames)],
        [saved.index(leaf) for leaf in own(storage.layout.columns)],
    )


def check_lanes(state: Mapping[str, Any], storage: Storage) -> list[SavedLane]:
    """Return the rows of a state, having made sure that ``storage`` can take all of them."""
    order = match_layout(state, storage)
    is_prioritised = state["priorities"] is not None
    return [_check_lane(lane, storage, order, is_prioritised) for lane in state["lanes"]]


def check_scale(state: Mapping[str, Any]) -> tuple[float, float] | None:
    """Return the exponent of a state's priorities and their highest value, if it has any."""
    if state["priorities"] is None:
        return None
    exponent, highest = (
        check_number(key, state["priorities"][key], 0, above=True)
        for key in ("exponent", "highest")
    )
    return exponent, highest


def refill(
    storage: Storage,
    priorities: Priorities | None,
    saved: list[SavedLane],
    scale: tuple[float, float] | None = None,
) -> None:
    """Replace the storage's rows with the newest saved ones that fit in it."""
    extents = [Extent(lane.capacity, lane.appended, len(lane.rows.first)) for lane in saved]
    shares = make_room(storage, extents)
    for share in shares:
        append_rows(storage, share.target, saved[share.source].rows, share.start, share.stop)
    if priorities is not None:
        restore_priorities(storage, priorities, shares, [lane.priority for lane in saved], scale)


def is_same_ring(storage: Storage, saved: Sequence[Extent]) -> bool:
    """Say whether saved rows keep their lanes and numbers in ``storage``."""
    return [lane.capacity for lane in saved] == storage.ring.capacities.tolist()


def make_room(storage: Storage, saved: Sequence[Extent]) -> list[Share]:
    """Empty the storage, and return which saved rows go where, in the order to append them."""
    if is_same_ring(storage, saved):
        storage.clear([lane.appended - lane.size for lane in saved])
    else:
        storage.clear([0] * storage.ring.lanes)
    sizes = np.array([lane.size for lane in saved], np.int64)
    return list(_shares(sizes, storage.ring.capacities))


def append_rows(storage: Storage, target: int, saved: SavedRows, start: int, stop: int) -> None:
    """Add the saved rows ``start:stop`` to a lane, with only a block's observations at a time."""
    specs = [frames.spec for frames in storage.frames]
    for begin in range(start, stop, storage.block_rows):
        block = slice(begin, min(begin + storage.block_rows, stop))
        rows = cut_rows(saved.columns, block)
        obs, next_obs = (
            [
                pool.take(pointers, axis=0).reshape(len(pointers), *spec.shape)
                for pool, pointers, spec in zip(saved.pools, side, specs, strict=True)
            ]
            for side in (rows.obs, rows.next_obs)
        )
        storage.write_rows(target, rows._replace(obs=obs, next_obs=next_obs), saved.first[block])


def restore_priorities(
    storage: Storage,
    priorities: Priorities,
    shares: Sequence[Share],
    saved: Sequence[np.ndarray | None],
    scale: tuple[float, float] | None,
) -> None:
    """Give the rows of ``shares``, once they are appended, the priorities of their saved lanes."""
    ring = storage.ring
    numbers = ring.tails()
    slots: list[np.ndarray] = [np.zeros(0, np.int64)]
    values: list[np.ndarray] = [np.zeros(0)]
    for target, source, start, stop in shares:
        slots.append(ring.slots(target, numbers[target] + np.arange(stop - start)))
        numbers[target] += stop - start
        kept = saved[source]
        values.append(np.ones(stop - start) if kept is None else kept[start:stop])
    exponent, highest = scale or (priorities.exponent, 1.0)
    powers = bounded_power(np.concatenate([*values, [highest]]), priorities.exponent / exponent)
    priorities.restore(np.concatenate(slots), powers[:-1], powers[-1])


def _shares(sizes: np.ndarray, capacities: np.ndarray) -> Iterator[Share]:
    if len(sizes) == len(capacities):
        for lane, size in enumerate(sizes):
            yield Share(lane, lane, max(size - capacities[lane], 0), size)
        return
    # Another number of writers: each keeps its share of the rows, and they are laid end to end.
    total = min(sizes.sum(), capacities.sum())
    kept, free = (
        np.diff(part.cumsum() * total // max(part.sum(), 1), prepend=0)
        for part in (sizes, capacities)
    )
    target = 0
    for source, (start, stop) in enumerate(zip(sizes - kept, sizes, strict=True)):
        while start < stop:
            count = min(free[target], stop - start)
            yield Share(target, source, start, start + count)
            start, free[target] = start + count, free[target] - count
            target += int(free[target] == 0)


def _check_lane(
    lane: Mapping[str, Any], storage: Storage, order: Order, prioritised: bool
) -> SavedLane:
    rows = check_saved_rows(lane["pools"], lane["parts"], storage, order)
    size, priority = len(rows.first), None
    if prioritised:
        priority = check_priority(np.concatenate([p["priority"] for p in lane["parts"]]), size)
    capacity = check_count("capacity", lane["capacity"], max(size, 1))
    appended = check_count("appended", lane["appended"], size, 2**53)
    return SavedLane(capacity, appended, rows, priority)


def check_priority(values: object, size: int) -> np.ndarray:
    """Return the saved priorities of ``size`` rows."""
    return abs(fit_array("priority", values, DOUBLE, (size,)))


def check_saved_rows(
    saved_pools: Sequence[Mapping[str, Any]],
    parts: Sequence[Mapping[str, Any]],
    storage: Storage,
    order: Order,
) -> SavedRows:
    """Return the rows of ``parts``, end to end, having made sure that they fit ``storage``."""

    def column(key: str, leaf: int | None = None) -> np.ndarray:
        return np.concatenate([p[key] if leaf is None else p[key][leaf] for p in parts])

    def plain_column(leaf: int) -> np.ndarray:
        if leaf >= len(saved_pools):
            return column("action", leaf - len(saved_pools))
        # A team's rewards and endings, from when they were packed into the next observation.
        pool = saved_pools[leaf]
        return pool["frames"][column("next_obs", leaf)[:, 0] - pool["offset"]]

    outer = (len(column("reward")),)
    pools: list[np.ndarray] = []
    pointers: dict[str, list[np.ndarray]] = {"obs": [], "next_obs": []}
    for leaf, (name, spec) in zip(order.frames, storage.layout.frames, strict=True):
        pool, offset = saved_pools[leaf]["frames"], saved_pools[leaf]["offset"]
        pool = fit_array(name, pool, ArraySpec(pool.shape[1:], spec.dtype), pool.shape[:1])
        pools.append(pool.copy() if storage.arena.owns(pool) else pool)
        for side, found in pointers.items():
            found.append(column(side, leaf) - offset)
            shape = found[-1].shape + pool.shape[1:]
            if (
                found[-1].dtype.kind != "i"
                or shape not in (outer + spec.shape, (*outer, 1, *spec.shape))
                or ((found[-1] < 0) | (found[-1] >= len(pool))).any()
            ):
                raise DamagedFileError(f"the rows' {side} do not match the frames of {name}")
    rows = Experience(
        obs=pointers["obs"],
        action=[
            fit_array(name, plain_column(leaf), spec, outer)
            for leaf, (name, spec) in zip(order.columns, storage.layout.columns, strict=True)
        ],
        reward=fit_array("reward", column("reward"), SCALAR, outer),
        discount=fit_discount("discount", column("discount"), outer),
        next_obs=pointers["next_obs"],
        last=fit_array("last", column("last"), FLAG, outer),
    )
    return SavedRows(pools, rows, fit_array("first", column("first"), FLAG, outer))


def _spell(layout: list[tuple[str, tuple[int, ...]]]) -> str:
    return " and ".join(f"{name} of shape {shape}" for name, shape in layout)


def check_parl_lane(arrays: dict[str, Any], storage: Storage) -> SavedLane:
    """Return the filled rows, oldest first.

    PARL saves its whole ring as it lies, unused rows included. ``other`` holds how many are
    filled and where the next would go, which in a full ring is where the oldest is.
    """
    for name in COLUMNS:
        if name not in arrays:
            raise DamagedFileError(
                f"the column {name!r} is missing, so PARL's memory did not save it; "
                "for a data set, use memory.extend(load_dataset(path))"
            )
    obs_spec = storage.layout.obs
    action_spec = storage.layout.action
    if storage.layout.extras:
        raise InputError(f"PARL's memory lacks this one's columns {list(storage.layout.extras)}")
    if not isinstance(obs_spec, ArraySpec) or not isinstance(action_spec, ArraySpec):
        raise InputError("PARL's memory holds plain arrays, but this one holds tuples or dicts")
    size, position = fit_array("other", arrays["other"], ArraySpec(2, np.int64)).tolist()
    if size < 0 or position < 0:
        raise DamagedFileError(f"other must hold a size and a position, got {[size, position]}")

    def column(name: str, spec: ArraySpec) -> np.ndarray:
        if count_rows(name, arrays[name]) < size:
            raise DamagedFileError(f"{name} has {len(arrays[name])} rows, expected {size}")
        return fit_array(name, arrays[name][:size], spec, (size,))

    position = position if position < size else 0
    order = np.roll(np.arange(size), -position)
    pool = np.concatenate([column("obs", obs_spec), column("next_obs", obs_spec)])
    terminal = column("terminal", FLAG)[order]
    rows = Experience(
        obs=[order],
        action=[column("action", action_spec)[order]],
        reward=column("reward", SCALAR)[order],
        discount=(~terminal).astype(np.float32),
        next_obs=[order + size],
        last=terminal,
    )
    capacity = len(arrays["obs"])
    first = np.full(size, size < capacity)  # A full ring may have lost its first episode's start.
    differs = ~same_bits(pool[order[1:]], pool[order[:-1] + size])
    first[1:] = terminal[:-1] | differs
    return SavedLane(capacity, size + position, SavedRows([pool], rows, first))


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
        lanes, scale = check_lanes(state, storage), check_scale(state)
        bits = check_generator(state["generator"])
    with storage.arena.lock:
        refill(storage, priorities, lanes, scale)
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
        arrays = read_npz(file, COLUMNS.__contains__, copies=2)
        lane = check_parl_lane(arrays, storage)
    with storage.arena.lock:
        refill(storage, priorities, [lane])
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
