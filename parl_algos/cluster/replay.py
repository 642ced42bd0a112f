"""The replay memory as a named actor."""

import functools
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from parl_algos._base.checks import check_count, check_number
from parl_algos._base.files import StrPath
from parl_algos._base.workers import CREATE, request
from parl_algos.cluster.session import NAMESPACE, connected_ray, outcome, start_actor
from parl_algos.data.specs import Shape, SpecNest
from parl_algos.errors import InputError, InputTypeError
from parl_algos.memory import ReplayMemory

_POLL_SECONDS = 0.02


def _forwarded(method: Callable[..., Any], *, samples: bool = False) -> Any:
    @functools.wraps(method, assigned=("__name__",))
    def call(self: "ReplayClient", /, *args: object, **kwargs: object) -> Any:
        return self._call(method.__name__, args, kwargs, samples)

    call.__doc__ = f"Do :meth:`parl_algos.memory.ReplayMemory.{method.__name__}` on the server."
    return call


class ReplayClient:
    """The methods of a :class:`~parl_algos.memory.ReplayMemory`, done by a :class:`ReplayServer`.

    Each call is one round trip, and returns when it is done, so writers send batches with
    ``extend`` or ``append_step``, each to a ``writer`` of its own. Sampling waits for the server's
    ``min_size``, and raises ``TimeoutError`` after its ``timeout``. A client can be passed to
    remote objects.

    Args:
        name: The server's name.

    Raises:
        InputError: No cluster is connected, or it has no such server.
    """

    def __init__(self, name: str) -> None:
        self.name = _check_name(name)
        ray = connected_ray("A ReplayClient")
        try:
            self._actor = ray.get_actor(name, NAMESPACE)
        except ValueError:
            raise InputError(
                f"the cluster has no replay server named {name!r}; make the ReplayServer first, "
                "and keep a reference to it"
            ) from None

    append = _forwarded(ReplayMemory.append)
    append_step = _forwarded(ReplayMemory.append_step)
    cut_trace = _forwarded(ReplayMemory.cut_trace)
    extend = _forwarded(ReplayMemory.extend)
    load_from_d4rl = _forwarded(ReplayMemory.load_from_d4rl)
    sample = _forwarded(ReplayMemory.sample, samples=True)
    sample_batch = _forwarded(ReplayMemory.sample_batch, samples=True)
    sample_sequences = _forwarded(ReplayMemory.sample_sequences, samples=True)
    sample_episodes = _forwarded(ReplayMemory.sample_episodes, samples=True)
    sample_with_history = _forwarded(ReplayMemory.sample_with_history, samples=True)
    add_action_masks = _forwarded(ReplayMemory.add_action_masks)
    make_index = _forwarded(ReplayMemory.make_index, samples=True)
    sample_batch_by_index = _forwarded(ReplayMemory.sample_batch_by_index)
    update_priorities = _forwarded(ReplayMemory.update_priorities)
    size = _forwarded(ReplayMemory.size)
    state_dict = _forwarded(ReplayMemory.state_dict)
    load_state_dict = _forwarded(ReplayMemory.load_state_dict)

    def save(self, pathname: StrPath) -> None:
        """Write the memory, atomically, to a file on the server's machine."""
        self._call("save", (os.path.abspath(pathname),), {})

    def load(self, pathname: StrPath) -> None:
        """Replace the contents from a file on the server's machine, as the memory does."""
        self._call("load", (os.path.abspath(pathname),), {})

    def __len__(self) -> int:
        return self.size()

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return ReplayClient, (self.name,)

    def _ask(self, message: bytes) -> Any:
        name = f"the replay server {self.name!r}"
        connected_ray(name)
        return outcome(self._actor.handle.remote(message), name)

    def _call(
        self,
        method: str,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        samples: bool = False,
    ) -> Any:
        message = request("call", method, args, kwargs, samples)
        started = time.monotonic()
        while True:
            try:
                return self._ask(message)
            except _TooFewRowsError as lack:
                problem, timeout = lack.args
            # The reader waits here, because the server must stay free for the writers.
            if time.monotonic() - started >= timeout:
                raise TimeoutError(f"after {timeout:g} s {problem}; are its writers running?")
            time.sleep(_POLL_SECONDS)


class ReplayServer(ReplayClient):
    """Starts a :class:`~parl_algos.memory.ReplayMemory` as a named actor on this machine.

    It is also a client of that actor, which lives until :meth:`close`, the end of a ``with``
    block, or the end of this object or this program.

    Each call of a client is one round trip, so writers should send batches. The server's files are
    on this machine.

    The other arguments are those of :class:`~parl_algos.memory.ReplayMemory`.

    Args:
        name: What clients call it; unique in the cluster.
        min_size: The rows that readers wait for.
        timeout: The seconds that they wait at most.
        **options: The memory's ``seed``, ``num_writers`` and ``priority_exponent``.

    Raises:
        InputError: No cluster is connected, the name is taken, or the memory refuses an argument.
    """

    def __init__(
        self,
        name: str,
        max_size: int,
        obs_dim: "Shape | SpecNest",
        act_dim: "Shape | SpecNest",
        *,
        min_size: int = 1,
        timeout: float = 60.0,
        **options: Any,
    ) -> None:
        self.name = _check_name(name)
        min_size = check_count("min_size", min_size, 0, check_count("max_size", max_size))
        if options.get("seed") is None:  # As a memory in this process would.
            options["seed"] = np.random.randint(2**31 - 1, size=4)
        memory = functools.partial(ReplayMemory, max_size, obs_dim, act_dim, **options)
        message = request(CREATE, _Service, memory, min_size, check_number("timeout", timeout, 0))
        ray = connected_ray("A ReplayServer")
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=False
        )
        try:
            self._actor = start_actor(
                name, name=name, namespace=NAMESPACE, num_cpus=0, scheduling_strategy=here
            )
        except ValueError as error:
            raise InputError(
                f"the name {name!r} is taken; choose another, or use ReplayClient({name!r})"
            ) from error
        try:
            self._ask(message)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End the server, and free its name. Rows that were not saved are gone."""
        connected_ray("A ReplayServer").kill(self._actor)

    def __enter__(self) -> "ReplayServer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _TooFewRowsError(Exception):
    """Its arguments are the shortfall in words, and how long a reader waits."""


class _Service:
    """The actor's side."""

    def __init__(self, memory: Callable[[], ReplayMemory], min_size: int, timeout: float) -> None:
        self._memory, self._min_size, self._timeout = memory(), min_size, timeout

    def call(
        self, method: str, args: tuple[object, ...], kwargs: dict[str, object], samples: bool
    ) -> Any:
        if samples and (size := len(self._memory)) < self._min_size:
            problem = f"the memory holds {size} rows, and min_size is {self._min_size}"
            raise _TooFewRowsError(problem, self._timeout)
        return getattr(self._memory, method)(*args, **kwargs)


def _check_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise InputTypeError(f"name must be a string that is not empty, got {name!r}")
    return name
