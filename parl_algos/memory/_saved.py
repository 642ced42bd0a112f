"""A memory's rows as a state, and back into a memory of any size. Version 1 of the state is:

``observation``, ``action``
    For each leaf of the nest, its ``name`` and ``shape``.
``lanes``
    For each writer: ``capacity``; ``appended``, the rows that it ever took; ``pools``, for each
    observation leaf its ``frames`` and the ``offset`` at which pointers to them start; and
    ``parts``, whose rows, end to end, go from oldest to newest. A part has ``obs`` and
    ``next_obs`` (for each leaf, ``[rows, frames]`` pointers), ``action`` (for each leaf, a
    column), ``reward``, ``discount``, ``first``, ``last`` and, with priorities, ``priority``.
``priorities``
    None, or the ``exponent`` that the priorities have been raised to, and the ``highest``.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from parl_algos._base.checks import check_count, check_number
from parl_algos._base.fit import FLAG, SCALAR, fit_array, fit_discount
from parl_algos._base.nest import named_leaves
from parl_algos.data import ArraySpec, Experience
from parl_algos.errors import DamagedFileError, InputError
from parl_algos.memory._priorities import Priorities, bounded_power
from parl_algos.memory._storage import Storage, cut_rows

State = dict[str, Any]
DOUBLE = ArraySpec((), np.float64)


class SavedLane(NamedTuple):
    """One writer's rows, checked and oldest first. Their observations point into ``pools``."""

    capacity: int
    appended: int
    pools: list[np.ndarray]
    rows: Experience
    first: np.ndarray
    priority: np.ndarray | None = None


def describe(storage: Storage, priorities: Priorities | None, *, copy: bool) -> State:
    """Return the state of the rows, whose arrays are views of the storage unless ``copy``."""

    def cut(array: np.ndarray, span: slice) -> np.ndarray:
        view = array[span].copy() if copy else array[span]
        view.flags.writeable = copy
        return view

    def part(span: slice) -> State:
        columns = {name: getattr(storage, name) for name in ("reward", "discount", "first", "last")}
        if priorities is not None:
            columns["priority"] = priorities.values
        return {
            "obs": [cut(frames.obs, span) for frames in storage.frames],
            "next_obs": [cut(frames.next_obs, span) for frames in storage.frames],
            "action": [cut(column, span) for column in storage.actions],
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

    scale = None
    if priorities is not None:
        priorities.catch_up()
        scale = {"exponent": priorities.exponent, "highest": priorities.highest}
    lanes = [lane(index) for index in range(storage.ring.lanes)]
    return {**_layout(storage), "lanes": lanes, "priorities": scale}


def check_lanes(state: Mapping[str, Any], storage: Storage) -> list[SavedLane]:
    """Return the rows of a state, having made sure that ``storage`` can take all of them."""
    for key, layout in _layout(storage).items():
        if state[key] != layout:
            raise InputError(
                f"the saved memory holds {_spell(state[key])}, but this one holds "
                f"{_spell(layout)}; make it with the same obs_dim and act_dim"
            )
    return [_check_lane(lane, storage, state["priorities"] is not None) for lane in state["lanes"]]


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
    ring, specs = storage.ring, [frames.spec for frames in storage.frames]
    same_ring = [lane.capacity for lane in saved] == ring.capacities.tolist()
    storage.clear([s.appended - len(s.first) for s in saved] if same_ring else [0] * ring.lanes)
    slots: list[np.ndarray] = [np.zeros(0, np.int64)]
    values: list[np.ndarray] = [np.zeros(0)]
    for target, lane, start, stop in _shares(saved, ring.capacities):
        if priorities is not None:
            slots.append(ring.slots(target, ring.heads[target] + np.arange(stop - start)))
            kept = lane.priority
            values.append(np.ones(stop - start) if kept is None else kept[start:stop])
        for begin in range(start, stop, storage.block_rows):
            block = slice(begin, min(begin + storage.block_rows, stop))
            rows = cut_rows(lane.rows, block)
            obs, next_obs = (
                [
                    pool.take(pointers, axis=0).reshape(len(pointers), *spec.shape)
                    for pool, pointers, spec in zip(lane.pools, side, specs, strict=True)
                ]
                for side in (rows.obs, rows.next_obs)
            )
            storage.write_rows(target, rows._replace(obs=obs, next_obs=next_obs), lane.first[block])
    if priorities is not None:
        exponent, highest = scale or (priorities.exponent, 1.0)
        powers = bounded_power(np.concatenate([*values, [highest]]), priorities.exponent / exponent)
        priorities.restore(np.concatenate(slots), powers[:-1], powers[-1])


def _shares(
    saved: list[SavedLane], capacities: np.ndarray
) -> Iterator[tuple[int, SavedLane, int, int]]:
    """Yield a lane to fill, a saved lane, and the range of its rows that go there."""
    sizes = np.array([len(lane.first) for lane in saved], np.int64)
    if len(saved) == len(capacities):
        for target, lane in enumerate(saved):
            yield target, lane, max(sizes[target] - capacities[target], 0), sizes[target]
        return
    # Another number of writers: each keeps its share of the rows, and they are laid end to end.
    total = min(sizes.sum(), capacities.sum())
    kept, free = (
        np.diff(part.cumsum() * total // max(part.sum(), 1), prepend=0)
        for part in (sizes, capacities)
    )
    target = 0
    for lane, start, stop in zip(saved, sizes - kept, sizes, strict=True):
        while start < stop:
            count = min(free[target], stop - start)
            yield target, lane, start, start + count
            start, free[target] = start + count, free[target] - count
            target += int(free[target] == 0)


def _check_lane(lane: Mapping[str, Any], storage: Storage, prioritised: bool) -> SavedLane:
    def column(key: str, leaf: int | None = None) -> np.ndarray:
        return np.concatenate([p[key] if leaf is None else p[key][leaf] for p in lane["parts"]])

    outer = (len(column("reward")),)
    pools: list[np.ndarray] = []
    pointers: dict[str, list[np.ndarray]] = {"obs": [], "next_obs": []}
    for leaf, (name, spec) in enumerate(named_leaves(storage.obs_spec, "obs")):
        pool, offset = lane["pools"][leaf]["frames"], lane["pools"][leaf]["offset"]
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
            fit_array(name, column("action", leaf), spec, outer)
            for leaf, (name, spec) in enumerate(named_leaves(storage.action_spec, "action"))
        ],
        reward=fit_array("reward", column("reward"), SCALAR, outer),
        discount=fit_discount("discount", column("discount"), outer),
        next_obs=pointers["next_obs"],
        last=fit_array("last", column("last"), FLAG, outer),
    )
    return SavedLane(
        check_count("capacity", lane["capacity"], max(outer[0], 1)),
        check_count("appended", lane["appended"], outer[0], 2**53),
        pools,
        rows,
        fit_array("first", column("first"), FLAG, outer),
        abs(fit_array("priority", column("priority"), DOUBLE, outer)) if prioritised else None,
    )


def _layout(storage: Storage) -> State:
    nests = {"observation": storage.obs_spec, "action": storage.action_spec}
    return {
        key: [{"name": name, "shape": list(spec.shape)} for name, spec in named_leaves(nest, key)]
        for key, nest in nests.items()
    }


def _spell(layout: list[State]) -> str:
    return " and ".join(f"{leaf['name']} of shape {tuple(leaf['shape'])}" for leaf in layout)
