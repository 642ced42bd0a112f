"""The replay memory."""

import functools
import os
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from parl_algos._base.checks import check_count, check_number
from parl_algos._base.files import StrPath
from parl_algos._base.machine import check_fits_in_ram
from parl_algos._base.nest import NestLike, Seed, State, TensorLike, leaves, take_rows
from parl_algos._base.state_files import save_state
from parl_algos.data import Experience, load_dataset
from parl_algos.data.actions import MASK
from parl_algos.data.convert import check_gamma
from parl_algos.data.experience import RECURRENT_STATE
from parl_algos.data.spaces import is_space
from parl_algos.data.specs import (
    FLAG,
    SCALAR,
    ArraySpec,
    Shape,
    SpecNest,
    check_specs,
    count_rows,
    fit_array,
    fit_discount,
    fit_leaves,
)
from parl_algos.data.teams import PRESENT, is_of_team, present_rows
from parl_algos.errors import InputError, InputTypeError
from parl_algos.memory.arena import Arena, SharedArena
from parl_algos.memory.hindsight import Hindsight, Relabeller
from parl_algos.memory.priorities import BYTES_PER_ROW, Priorities
from parl_algos.memory.saved import DOUBLE, KIND, VERSION, describe, restore, restore_file
from parl_algos.memory.storage import NEXT, Layout, Storage, cut_rows, storage_bytes
from parl_algos.memory.windows import (
    History,
    read_history,
    read_n_step,
    read_turns,
    sample_episodes,
    sample_sequences,
)

_SMALLER = "lower max_size, which is a run's memory_size"

# Up to this many, rows are written sooner one by one than as a block.
_FEW_ROWS = 12


def as_spec(name: str, dim: Any, *, zero_is_discrete: bool = False) -> SpecNest:
    """Return a float32 spec for a size or a shape, and a nest of specs as it is."""
    if isinstance(dim, Mapping) or any(isinstance(leaf, ArraySpec) for leaf in leaves(dim)):
        check_specs(name, dim)
        if not leaves(dim):
            raise InputError(f"{name} must hold at least one spec, got {dim!r}")
        return dim
    if isinstance(dim, tuple | list | np.ndarray):
        return ArraySpec([check_count(name, size) for size in dim])
    if is_space(dim):
        raise InputTypeError(f"{name} is the space {dim}; pass spec_from_space(space) instead")
    size = check_count(name, dim, 0 if zero_is_discrete else 1)
    return ArraySpec(size) if size else ArraySpec((), np.int32)


def _as_columns(extras: object) -> dict[str, SpecNest]:
    if not (isinstance(extras, Mapping) and all(isinstance(name, str) for name in extras)):
        raise InputTypeError(
            f"extras must be a dict of shapes or specs by name, got {extras!r:.80}"
        )
    columns = {name: as_spec(f"extras[{name!r}]", dim) for name, dim in extras.items()}
    for name, spec in columns.items():
        if name in ("index", "weight"):
            raise InputError(f"extras cannot have {name!r}, which priorities use; rename it")
        if columns.get(NEXT + name, spec) != spec:
            raise InputError(
                f"extras must have one shape and dtype for {name!r} and {NEXT + name!r}"
            )
    return columns


def check_flag(name: str, value: object) -> bool:
    """Return a flag that came as a bool, as 0 or 1, or as an array of one of those."""
    return bool(value if isinstance(value, bool | np.bool_) else fit_array(name, value, FLAG))


def check_rows(name: str, rows: object, layout: Layout) -> Experience:
    """Return ``[N, ...]`` rows in the specs' dtypes, as lists of the layout's leaves."""
    if not isinstance(rows, Experience):
        raise InputTypeError(
            f"{name} must be an Experience, got {type(rows).__name__}; "
            "as_experience converts transitions and trajectories"
        )
    outer = (count_rows("reward", rows.reward),)
    checked = Experience(
        fit_leaves("obs", rows.obs, layout.obs, outer),
        fit_leaves("action", rows.action, layout.action, outer),
        fit_array("reward", rows.reward, SCALAR, outer),
        fit_discount("discount", rows.discount, outer),
        fit_leaves("next_obs", rows.next_obs, layout.obs, outer),
        fit_array("last", rows.last, FLAG, outer),
    )
    if layout.extras:
        _add_extras(checked, dict(rows.extras), layout, outer)
    return checked


def _add_extras(
    rows: Experience, extras: Mapping[str, NestLike], layout: Layout, outer: tuple[int, ...]
) -> None:
    """Check the declared ``extras``, and add their leaves to the lists in ``rows``."""
    if lacking := sorted(layout.extras.keys() - extras.keys()):
        raise InputError(f"this memory has the columns {lacking}, so each row's extras need them")
    for name, spec in layout.single.items():
        rows.action.extend(fit_leaves(name, extras[name], spec, outer))
    for name, spec in layout.paired.items():
        rows.obs.extend(fit_leaves(name, extras[name], spec, outer))
        rows.next_obs.extend(fit_leaves(NEXT + name, extras[NEXT + name], spec, outer))


def check_indices(name: str, value: ArrayLike) -> np.ndarray:
    """Return whole numbers as an int64 array."""
    indices = np.asarray(value)
    if indices.dtype.kind not in "iu" and indices.size:
        raise InputTypeError(f"{name} must hold integers, got dtype {indices.dtype}")
    return indices.astype(np.int64, copy=False)


class ReplayMemory:
    """Holds the newest steps of one or more writers, and samples them with replacement.

    Each observation is stored once, frame stacks included. A row that is refused, with an
    ``InputError`` or ``InputTypeError`` that names the field, leaves the memory as it was.
    Sampling an empty memory is an ``InputError``.

    A writer is one stream of steps, and drops its own oldest rows. RAM is taken as rows arrive.
    Frame stacks share frames if those are on the first axis, 2 to 16 of them.

    A shared memory is handed to child processes under fork or spawn. No reader sees part of a row,
    and a killed writer blocks no one. Calls take turns under one lock. The system frees its pages
    when the last process that has it ends. It is not available on Windows.

    With priorities, a row is drawn by ``(abs(td_error) + 1e-6) ** priority_exponent``, and a new
    one gets the highest so far.

    Args:
        max_size: The rows to hold, split evenly among the writers.
        obs_dim: A size or a shape, for float32; or a spec, or a tuple or dict of specs.
        act_dim: Likewise; 0 means one discrete action, stored as int32.
        extras: Further columns, by name: a size, a shape or specs for each. Rows bring them in
            their ``extras``, and samples have them there. A column ``next_x`` beside ``x`` goes
            with ``next_obs``, and takes no room of its own.
        seed: Anything that ``numpy.random.default_rng`` takes. Without one, the first sample
            draws one from ``np.random``, so that ``np.random.seed`` makes a program repeat. It
            governs this process: others that sample a shared memory draw unseeded.
        shared: Whether child processes that are handed the memory use the same rows.
        num_writers: How many streams of steps there are, such as copies of an environment.
        priority_exponent: Above 0, :meth:`sample` draws rows in proportion to their absolute
            TD error to this power.
        min_size: The rows that sampling needs. A shared memory waits for them.
        timeout: The seconds after which that wait ends in a ``TimeoutError``.

    Raises:
        InputError: An argument is out of range, or the full memory would not fit in RAM.
    """

    def __init__(
        self,
        max_size: int,
        obs_dim: "Shape | SpecNest",
        act_dim: "Shape | SpecNest",
        *,
        extras: "Mapping[str, Shape | SpecNest] | None" = None,
        seed: Seed = None,
        shared: bool = False,
        num_writers: int = 1,
        priority_exponent: float = 0.0,
        min_size: int = 0,
        timeout: float = 60.0,
    ) -> None:
        self.max_size = check_count("max_size", max_size)
        self.num_writers = check_count("num_writers", num_writers, 1, self.max_size)
        self.obs_dim, self.act_dim, self.shared = obs_dim, act_dim, bool(shared)
        self.priority_exponent = check_number("priority_exponent", priority_exponent, 0)
        self.min_size = check_count("min_size", min_size, 0, self.max_size)
        self.timeout = check_number("timeout", timeout, 0)
        layout = Layout(
            as_spec("obs_dim", obs_dim),
            as_spec("act_dim", act_dim, zero_is_discrete=True),
            _as_columns(extras or {}),
        )
        self._process = os.getpid()
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        needed = storage_bytes(self.max_size, layout)
        needed += self.max_size * BYTES_PER_ROW * bool(self.priority_exponent)
        check_fits_in_ram(
            f"a memory of {self.max_size:,} rows",
            needed,
            _SMALLER,
        )
        self._attach(SharedArena() if shared else Arena(), layout)

    @functools.cached_property
    def _rng(self) -> np.random.Generator:
        """The generator of a memory without a seed. A program may seed after it has made one."""
        return np.random.default_rng(np.random.randint(2**31 - 1, size=4))

    @property
    def extras(self) -> Mapping[str, SpecNest]:
        """The spec of each further column, by name."""
        return self._storage.layout.extras

    def add_action_masks(self, size: int) -> None:
        """Add the columns ``action_mask`` and ``next_action_mask``, each bool ``[size]``.

        In the rows so far, every action is legal.

        Raises:
            InputError: The memory is shared, or would no longer fit in RAM.
        """
        if MASK not in self.extras:
            size = check_count("size", size)
            what = f"masks of {size:,} actions for {self.max_size:,} rows"
            check_fits_in_ram(what, self.max_size * size, _SMALLER)
            with self._lock:
                self._storage.add_masks(size)

    def _attach(self, arena: Arena, layout: Layout) -> None:
        exponent = self.priority_exponent
        self._lock = arena.lock
        self._storage = Storage(arena, self.max_size, self.num_writers, layout)
        self._ring = self._storage.ring
        self._relabeller = Relabeller(self._storage)
        self._priorities = Priorities(arena, self._ring, exponent) if exponent else None

    def append(
        self,
        obs: NestLike,
        act: NestLike,
        reward: ArrayLike,
        next_obs: NestLike,
        terminal: ArrayLike,
        truncated: ArrayLike = False,
        writer: int = 0,
        extras: Mapping[str, NestLike] | None = None,
    ) -> None:
        """Add one step. ``terminal`` ends the episode for good; ``truncated`` still bootstraps.

        If ``obs`` is not the writer's previous ``next_obs``, that earlier row becomes ``last``.
        """
        layout = self._storage.layout
        terminal = check_flag("terminal", terminal)
        row = Experience(
            fit_leaves("obs", obs, layout.obs),
            fit_leaves("action", act, layout.action),
            fit_array("reward", reward, SCALAR),
            0.0 if terminal else 1.0,
            fit_leaves("next_obs", next_obs, layout.obs),
            check_flag("truncated", truncated),
        )
        if layout.extras:
            _add_extras(row, extras or {}, layout, ())
        lane = self._lane("writer", writer)
        with self._lock:
            self._storage.write_row(lane, row)

    def append_step(self, batch: Experience, first_writer: int = 0) -> None:
        """Add a step ``[N, ...]`` of N environments: row i goes to writer ``first_writer + i``.

        Rows whose ``extras["present"]`` is false are no steps, and are left out.
        """
        rows = check_rows("batch", batch, self._storage.layout)
        lane, count = self._lane("first_writer", first_writer), len(rows.reward)
        if lane + count > self.num_writers:
            raise InputError(
                f"a batch of {count} rows from writer {lane} needs num_writers={lane + count}, "
                f"but the memory has {self.num_writers}; for one writer's steps, use extend"
            )
        present = None if PRESENT in self.extras else present_rows(batch)
        chosen = np.arange(count) if present is None else np.flatnonzero(present)
        with self._lock:
            if len(chosen) > _FEW_ROWS:
                self._storage.write_step(lane + chosen, cut_rows(rows, chosen))
                return
            for index in chosen.tolist():
                self._storage.write_row(lane + index, cut_rows(rows, index))

    def cut_trace(self, writer: int = 0) -> None:
        """End the trace at a writer's newest row, as a time limit does, if it has a row."""
        lane = self._lane("writer", writer)
        with self._lock:
            _, newest = self._storage.ring.next_slots(lane)
            if newest is not None:
                self._storage.last[newest] = True

    def extend(self, rows: Experience, writer: int = 0) -> None:
        """Add consecutive steps ``[N, ...]`` of one writer. Undeclared extras are not stored."""
        checked = check_rows("rows", rows, self._storage.layout)
        lane = self._lane("writer", writer)
        with self._lock:
            self._storage.write_rows(lane, checked)

    def sample(
        self,
        batch_size: int,
        n_step: int = 1,
        gamma: float | None = None,
        *,
        importance_exponent: float = 1.0,
        hindsight: Hindsight | None = None,
    ) -> Experience:
        """Draw transitions, whose target is ``reward + gamma * discount * value(next_obs)``.

        Args:
            batch_size: B.
            n_step: How many rewards to sum, unless the episode or the writer's rows end first.
            gamma: The discount factor between those rewards. An ``n_step`` above 1 needs it.
            importance_exponent: How far the weights undo the priorities, from 0 to 1.
            hindsight: Gives the first rows of the batch a goal that was achieved after a step
                drawn evenly from that row to its episode's newest, and the reward for that goal.

        Returns:
            New arrays of ``[B, ...]``. With priorities, ``extras`` also holds each row's ``index``
            (int64) and ``weight`` (float32, the largest of the batch being 1). For a team's
            memory, see :class:`~parl_algos.agents.ReplayAgent`.
        """
        n_step = check_count("n_step", n_step)
        gamma = check_gamma(gamma, "n_step", n_step)
        count = self._prepare(batch_size)
        with self._lock:
            lanes, numbers, drawn = self._draw_rows(count, importance_exponent)
            if is_of_team(self.extras):
                rows, origins = read_turns(self._storage, lanes, numbers, n_step, gamma)
                drawn = take_rows(drawn, origins)
            else:
                rows = read_n_step(self._storage, lanes, numbers, n_step, gamma)
            if hindsight is not None:
                self._relabeller.apply(rows, lanes, numbers, hindsight, self._rng, n_step, gamma)
        return rows._replace(extras={**dict(rows.extras), **drawn}) if drawn else rows

    def sample_with_history(
        self,
        sequences: int,
        length: int,
        burn_in: int = 0,
        n_step: int = 1,
        gamma: float | None = None,
        *,
        importance_exponent: float = 1.0,
    ) -> tuple[Experience, History]:
        """Draw runs of ``length`` transitions, and all that a recurrent network needs for them.

        A sequence may span episodes, and is shorter only at a writer's newest row. Its first row is
        drawn as :meth:`sample` draws, and gives all its rows their ``index`` and ``weight``. The
        memory must have the column ``state``.

        Returns:
            The transitions ``[B, ...]``, and their history, which starts ``burn_in`` steps earlier.
        """
        if RECURRENT_STATE not in self.extras:
            raise InputError(f"a history needs a memory with extras={{{RECURRENT_STATE!r}: size}}")
        length = check_count("length", length)
        burn_in = check_count("burn_in", burn_in, 0)
        n_step = check_count("n_step", n_step)
        gamma = check_gamma(gamma, "n_step", n_step)
        count = self._prepare(sequences)
        with self._lock:
            lanes, numbers, drawn = self._draw_rows(count, importance_exponent)
            rows, history = read_history(
                self._storage, lanes, numbers, length, burn_in, n_step, gamma
            )
        drawn = take_rows(drawn, history.rows % count)
        return rows._replace(extras={**rows.extras, **drawn}), history

    def update_priorities(self, index: ArrayLike, td_errors: TensorLike) -> None:
        """Set priorities from ``[B]`` TD errors. Rows that were dropped meanwhile are skipped.

        Raises:
            InputError: Priorities are off, an error is not finite, or ``index`` is not a
                sample's ``extras["index"]``.
        """
        if self._priorities is None:
            raise InputError("priorities are off; make the memory with priority_exponent above 0")
        numbers, lanes = np.divmod(check_indices("index", index).ravel(), self.num_writers)
        errors = fit_array("td_errors", td_errors, DOUBLE, numbers.shape)
        with self._lock:
            if ((numbers < 0) | (numbers >= self._ring.heads[lanes])).any():
                raise InputError("index names rows that were never appended; pass extras['index']")
            held = numbers >= self._ring.tails()[lanes]
            self._priorities.update(self._ring.slots(lanes, numbers)[held], errors[held])

    def sample_sequences(self, batch_size: int, length: int) -> Experience:
        """Draw ``[B, T, ...]`` consecutive steps of one episode; all windows are equally likely.

        Raises:
            InputError: No episode has ``length`` rows in the memory.
        """
        length, count = check_count("length", length), self._prepare(batch_size)
        with self._lock:
            return sample_sequences(self._storage, self._rng, count, length)

    def sample_episodes(self, batch_size: int) -> list[Experience]:
        """Draw finished episodes that still have their beginning, each of ``[T, ...]``.

        Raises:
            InputError: There is none.
        """
        count = self._prepare(batch_size)
        with self._lock:
            return sample_episodes(self._storage, self._rng, count)

    def sample_batch(self, batch_size: int) -> tuple[Any, Any, np.ndarray, Any, np.ndarray]:
        """Draw ``(obs, action, reward, next_obs, terminal)`` uniformly; ``terminal`` is bool."""
        return self.sample_batch_by_index(self.make_index(batch_size))

    def make_index(self, batch_size: int) -> np.ndarray:
        """Draw ``[B]`` indices uniformly from 0 up to ``len(memory)``."""
        count = self._prepare(batch_size)
        with self._lock:
            return self._draw(count)

    def sample_batch_by_index(
        self, batch_idx: ArrayLike
    ) -> tuple[Any, Any, np.ndarray, Any, np.ndarray]:
        """Return those rows as :meth:`sample_batch` does.

        Raises:
            InputError: An index is negative, or not below ``len(memory)``.
        """
        indices = check_indices("batch_idx", batch_idx)
        with self._lock:
            size = self._ring.size()
            if indices.size and not 0 <= indices.min() <= indices.max() < size:
                raise InputError(
                    f"batch_idx must lie in [0, {size}), got {indices.min()} to {indices.max()}"
                )
            rows = self._storage.read(self._ring.slots(*self._ring.locate(indices)))
        return rows.obs, rows.action, rows.reward, rows.next_obs, rows.discount == 0

    def size(self) -> int:
        """Return how many rows the memory holds."""
        with self._lock:
            return self._ring.size()

    def __len__(self) -> int:
        return self.size()

    def state_dict(self) -> State:
        """Return the rows, priorities and generator, as arrays and JSON values.

        Unless the memory is shared, the arrays are read-only views of it: save or copy them
        before it changes.
        """
        with self._lock:
            state = describe(self._storage, self._priorities, copy=self.shared)
        generator = self._rng.bit_generator.state
        return {"version": VERSION, "generator": generator, **state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the contents. A memory with the same arguments then gives the same samples.

        A smaller one keeps the newest rows.

        Raises:
            InputError: The state is damaged or has other shapes. The memory is unchanged.
        """
        self._rng = restore(self._storage, self._priorities, self._rng, state)
        self._process = os.getpid()

    def save(self, pathname: StrPath) -> None:
        """Write :meth:`state_dict` to a file, atomically."""
        save_state(pathname, self.state_dict(), kind=KIND, version=VERSION)

    def load(self, pathname: StrPath) -> None:
        """Do :meth:`load_state_dict` with a file from :meth:`save`, or from PARL's memory.

        PARL adds ``.npz`` to the name that it saves to, so ``x.npz`` also finds a file ``x``.
        """
        self._rng = restore_file(self._storage, self._priorities, self._rng, pathname)
        self._process = os.getpid()

    def load_from_d4rl(self, dataset: Mapping[str, Any]) -> None:
        """Append a dict of D4RL's columns to writer 0, as :func:`load_dataset` reads it.

        Raises:
            InputError: The rows do not fit the specs, or are more than that writer holds.
        """
        rows = load_dataset(dataset)
        capacity = self._ring.capacities[0]
        if len(rows.reward) > capacity:
            raise InputError(
                f"the data has {len(rows.reward)} rows and a writer holds {capacity}; "
                "raise max_size"
            )
        self.extend(rows)

    def __getstate__(self) -> tuple[dict[str, Any], Layout, Any]:
        attached = ("_lock", "_storage", "_ring", "_priorities", "_relabeller")
        settings = {key: value for key, value in vars(self).items() if key not in attached}
        contents = self._storage.arena if self.shared else self.state_dict()
        return settings, self._storage.layout, contents

    def __setstate__(self, state: tuple[dict[str, Any], Layout, Any]) -> None:
        settings, layout, contents = state
        vars(self).update(settings)
        self._attach(contents if self.shared else Arena(), layout)
        if not self.shared:
            self.load_state_dict(contents)

    def _lane(self, name: str, writer: object) -> int:
        if type(writer) is int and 0 <= writer < self.num_writers:
            return writer
        label = f"{name}, with num_writers={self.num_writers},"
        return check_count(label, writer, 0, self.num_writers - 1)

    def _draw_rows(
        self, count: int, importance_exponent: float
    ) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        """Return the rows' lanes and numbers; with priorities, also their indices and weights."""
        exponent = check_number("importance_exponent", importance_exponent, 0, 1)
        if self._priorities is None:
            return *self._ring.locate(self._draw(count)), {}
        slots, weight = self._priorities.draw(self._rng, count, exponent)
        lanes, numbers = self._ring.rows(slots)
        return lanes, numbers, {"index": numbers * self.num_writers + lanes, "weight": weight}

    def _draw(self, count: int) -> np.ndarray:
        return self._rng.integers(self._ring.size(), size=count)

    def _prepare(self, batch_size: object) -> int:
        """Return the batch size once there are enough rows to sample."""
        count = check_count("batch_size", batch_size)
        if self.shared and self._process != os.getpid():
            # Otherwise every child would draw the same rows as its parent.
            self._rng, self._process = np.random.default_rng(), os.getpid()
        deadline = time.monotonic() + self.timeout
        while (size := self.size()) < self.min_size:
            problem = f"the memory holds {size} rows, and min_size is {self.min_size}"
            if not self.shared:
                raise InputError(f"{problem}; append more before sampling")
            if time.monotonic() >= deadline:
                raise TimeoutError(f"after {self.timeout:g} s {problem}; are its writers running?")
            time.sleep(0.005)
        if not size:
            raise InputError("the memory is empty; append before sampling")
        return count
