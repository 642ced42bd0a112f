"""A vector environment with a process for each copy."""

import math
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.error import ClosedEnvironmentError
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import (
    batch_space,
    clear_mpi_env_vars,
    iterate,
)
from numpy.typing import ArrayLike

from parl_algos._base.machine import Regions, nameless_file
from parl_algos._base.messages import option
from parl_algos._base.nest import Nest, NestLike
from parl_algos._base.processes import ProcessWorker
from parl_algos._base.workers import CREATE, WorkerDiedError, request, result, stop_workers
from parl_algos.data.spaces import ARRAY_KINDS, kind_of, map_space, subspaces
from parl_algos.env.infos import Info, Options, batch_infos, sendable
from parl_algos.env.registry import Registration, register_missing, registrations
from parl_algos.env.vector import (
    ResumableVectorEnv,
    StepResult,
    check_same_spaces,
    split_reset_mask,
    step_and_reset,
)
from parl_algos.errors import InputError, InputTypeError, UserError

Factory = Callable[[], gymnasium.Env]


def can_share(space: Space) -> bool:
    """Say whether every sample of ``space`` is made of arrays of the same shapes."""
    return all(kind_of(each) in (*ARRAY_KINDS, "Dict", "Tuple") for each in subspaces(space))


class SharedBatch:
    """``count`` samples of ``space`` in a file. Processes with the same arguments share them."""

    def __init__(self, file: int, space: Space, count: int) -> None:
        self._space = space
        regions = Regions(file)
        self._arrays = map_space(lambda leaf: _shared_array(regions, leaf, count), space)

    def write(self, index: int, sample: Nest) -> None:
        """Overwrite one row."""

        def write_leaf(_: Space, array: np.ndarray, value: ArrayLike) -> None:
            array[index] = np.asarray(value).reshape(array.shape[1:])

        map_space(write_leaf, self._space, self._arrays, sample)

    def read(self) -> Nest:
        """Return a copy of all rows."""
        return map_space(lambda _, array: array.copy(), self._space, self._arrays)


def _shared_array(regions: Regions, leaf: Space, count: int) -> np.ndarray:
    shape = (count, *(leaf.shape or ()))
    dtype = np.dtype(leaf.dtype)
    size = max(math.prod(shape) * dtype.itemsize, 1)  # A mapping cannot be empty.
    return np.ndarray(shape, dtype, regions.map_next(size))


class Description(NamedTuple):
    """What the vector environment must know of a copy."""

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    metadata: Info
    render_mode: str | None


class HostedCopy:
    """One copy of the environment. It resets in the step that ends an episode."""

    def __init__(self, factory: Factory, ids: list[Registration]) -> None:
        register_missing(ids)
        self._env = factory()
        self._shared: SharedBatch | None = None
        self._row = 0

    def describe(self) -> Description:
        env = self._env
        return Description(env.observation_space, env.action_space, env.metadata, env.render_mode)

    def share_observations(self, file: int, count: int, row: int) -> None:
        self._shared = SharedBatch(file, self._env.observation_space, count)
        self._row = row

    def reset(self, seed: int | None, options: Options) -> "tuple[Nest | None, Info]":
        obs, info = self._env.reset(seed=seed, options=options)
        return self._hand_over(obs), sendable(info)

    def skip(self) -> None:
        """Sit out a reset of other copies."""

    def step(self, action: NestLike) -> "tuple[Nest | None, SupportsFloat, bool, bool, Info]":
        obs, reward, terminated, truncated, info = step_and_reset(self._env, action)
        return self._hand_over(obs), reward, terminated, truncated, sendable(info)

    def call(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        found = self._env.get_wrapper_attr(name)
        return found(*args, **kwargs) if callable(found) else found

    def set_attr(self, name: str, value: object) -> None:
        self._env.set_wrapper_attr(name, value)

    def close(self) -> None:
        self._env.close()

    def _hand_over(self, obs: Nest) -> "Nest | None":
        """Put ``obs`` into shared memory, or else return it for the reply."""
        if self._shared is None:
            return obs
        self._shared.write(self._row, obs)
        return None


class _CopyDiedError(UserError, RuntimeError):
    """The process of one copy has ended."""


class SubprocessVectorEnv(ResumableVectorEnv):
    """Steps each copy in a process of its own. Any failure in a copy closes them all.

    Attributes:
        processes: The copies' workers, each with ``pid``, ``is_alive()`` and ``exitcode``.
    """

    autoreset_mode = AutoresetMode.SAME_STEP

    def __init__(self, factories: Sequence[Factory], seed: int | None) -> None:
        self.num_envs = len(factories)
        self.processes: list[ProcessWorker] = []
        # Observations come through shared memory where they can, and else with the replies.
        self._shared: SharedBatch | None = None
        self._observations: list[Nest | None] = [None] * self.num_envs
        # Also runs at exit, and when a program drops the environment without closing it.
        self._stop = weakref.finalize(self, _stop_own, self.processes, os.getpid())
        files = [nameless_file()] if os.name == "posix" else []
        try:
            self._create(_creation_requests(factories), files)
            self._adopt(self._call_all("describe", [()] * self.num_envs))
            if files and can_share(self.single_observation_space):
                self._share_observations(files[0])
        except BaseException:
            self.close()
            raise
        finally:
            for file in files:
                os.close(file)
        self._start(seed)

    def _create(self, messages: list[bytes], files: list[int]) -> None:
        with clear_mpi_env_vars():  # Or MPI would take each worker for one of its own processes.
            for _ in messages:
                worker = ProcessWorker(
                    threads=None, share_stdout=True, share_files=files, read_ahead=False
                )
                self.processes.append(worker)
        self._exchange(messages)

    def _adopt(self, copies: list[Description]) -> None:
        first = copies[0]
        check_same_spaces({i: (c.observation_space, c.action_space) for i, c in enumerate(copies)})
        self.metadata = {**first.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = first.render_mode
        self.single_observation_space = first.observation_space
        self.single_action_space = first.action_space
        self.observation_space = batch_space(first.observation_space, self.num_envs)
        self.action_space = batch_space(first.action_space, self.num_envs)

    def _share_observations(self, file: int) -> None:
        count = self.num_envs
        self._shared = SharedBatch(file, self.single_observation_space, count)
        self._call_all("share_observations", [(file, count, index) for index in range(count)])

    def _reset(self, seeds: list[int] | None, options: Options) -> tuple[Nest, Info]:
        each_seed = [None] * self.num_envs if seeds is None else seeds
        self._check_one_each("seed", each_seed)
        mask, options = split_reset_mask(options, self.num_envs)
        messages = [
            request("reset", seed, options, what="options") if chosen else request("skip")
            for seed, chosen in zip(each_seed, mask, strict=True)
        ]
        infos: list[Info] = [{}] * self.num_envs
        for index, reply in enumerate(self._exchange(messages)):
            if reply is not None:
                self._observations[index], infos[index] = reply
        return self._batched_observations(), batch_infos(infos)

    def step(self, actions: NestLike) -> StepResult:
        """Step every copy, and reset those whose episode ends."""
        rows = list(iterate(self.action_space, actions))
        self._check_one_each("actions", rows)
        replies = self._exchange([request("step", action, what="an action") for action in rows])
        observations, rewards, terminated, truncated, infos = zip(*replies, strict=True)
        self._observations = list(observations)
        return (
            self._batched_observations(),
            np.array(rewards, np.float64),
            np.array(terminated, np.bool_),
            np.array(truncated, np.bool_),
            batch_infos(infos),
        )

    def call(self, name: str, /, *args: object, **kwargs: object) -> tuple[Any, ...]:
        """Call a method of each copy or of one of its wrappers, or read such an attribute."""
        if name in ("reset", "step", "close"):
            raise InputError(f"call cannot reach {name!r}; use the environment's own {name}()")
        return tuple(self._call_all("call", [(name, args, kwargs)] * self.num_envs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return an attribute of each copy."""
        return self.call(name)

    def set_attr(self, name: str, values: object) -> None:
        """Set an attribute of each copy: to its own item of a list or tuple, or to one value."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        self._check_one_each("values", values)
        self._call_all("set_attr", [(name, value) for value in values])

    def render(self) -> tuple[Any, ...]:
        """Return what each copy renders."""
        return self.call("render")

    def close_extras(self, **_: object) -> None:
        """End the processes, after a moment in which they close their copies."""
        self._stop()

    def _batched_observations(self) -> Nest:
        if self._shared is not None:
            return self._shared.read()
        return self._stack(self._observations)

    def _call_all(self, method: str, arguments: Sequence[tuple[object, ...]]) -> list[Any]:
        return self._exchange([request(method, *own) for own in arguments])

    def _exchange(self, messages: Sequence[bytes]) -> list[Any]:
        """Send each copy its message, and return the results."""
        if self.closed:
            raise ClosedEnvironmentError("the environment is closed; make a new one")
        try:
            for process, message in zip(self.processes, messages, strict=True):
                process.send(message)
            replies = [process.receive() for process in self.processes]
            return [result(reply, f"the process of copy {i}") for i, reply in enumerate(replies)]
        except WorkerDiedError as death:
            self.close()
            codes = [process.exitcode for process in self.processes]
            raise _CopyDiedError(
                f"an environment's process died; exit codes: {codes}. A run's last checkpoint is "
                f"whole, and {option('resume', True)} goes on from it."
            ) from death
        except BaseException:  # After Ctrl-C too: a later call would get this one's replies.
            self.close()
            raise


def _creation_requests(factories: Sequence[Factory]) -> list[bytes]:
    ids = registrations()
    try:
        return [request(CREATE, HostedCopy, factory, ids) for factory in factories]
    except InputTypeError as error:
        raise InputTypeError(
            f"env cannot be sent to a subprocess ({error.__cause__}); create such objects inside "
            "the factory, or leave subprocesses off"
        ) from error.__cause__


def _stop_own(processes: Sequence[ProcessWorker], parent: int) -> None:
    if os.getpid() == parent:  # The exit of a fork must not end its parent's workers.
        stop_workers(processes)
