"""The host on a cluster: the collectors' own server, as a Ray actor."""

import collections
import contextlib
import functools
import time
from types import ModuleType
from typing import TYPE_CHECKING, Any

from parl_algos._ray.session import connected_ray
from parl_algos._workers.calls import (
    ONE_THREAD,
    Server,
    WorkerDiedError,
    result,
    surroundings,
)
from parl_algos.errors import InputError

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorClass, ActorHandle

IN_ACTOR = "PARL_ALGOS_ACTOR"
# Enough to keep actors off nodes that offer no CPU. With a whole one each, the replacements for a
# lost machine would wait for ever, and environments that mostly wait could not share a core.
_CPU_SHARE = 0.01
_LOOK_SECONDS = 10.0


class RemoteError(RuntimeError):
    """The process of a remote object or a replay server has ended."""


def start_actor(purpose: str, **options: object) -> "ActorHandle":
    """Return the handle of a new, empty :class:`Server`. ``options`` are Ray's."""
    usual = {
        "num_cpus": _CPU_SHARE,
        "scheduling_strategy": "SPREAD",
        "runtime_env": {"env_vars": {**ONE_THREAD, IN_ACTOR: "1"}},
    }
    actor_class = _actor_class(connected_ray(purpose))
    return actor_class.options(**{**usual, **options}).remote(surroundings())


def fetch(reference: "ObjectRef", timeout: float | None = None) -> bytes:
    """Wait for an actor's reply.

    Raises:
        WorkerDiedError: None will come.
        TimeoutError: None came in time.
        InputError: No node can run actors.
    """
    ray = connected_ray("A remote call")
    while True:
        try:
            return ray.get(reference, timeout=_LOOK_SECONDS if timeout is None else timeout)
        except ray.exceptions.GetTimeoutError:
            if timeout is not None:
                raise TimeoutError(f"the remote call has not returned in {timeout:g} s") from None
        except ray.exceptions.RayError as error:
            # Indented lines only list the actor's identifiers.
            lines = [line for line in str(error).splitlines() if not line.startswith("\t")]
            raise WorkerDiedError(" ".join(lines)[:500].rstrip(". ")) from error
        if not ray.cluster_resources().get("CPU"):
            raise InputError("no node of the cluster offers a CPU; start one with --num-cpus 1")


def outcome(reference: "ObjectRef", name: str, timeout: float | None = None) -> Any:
    """Return or raise what a call did, in an actor that nobody replaces."""
    try:
        reply = fetch(reference, timeout)
    except WorkerDiedError as death:
        raise RemoteError(f"the process of {name} has ended: {death}") from None
    return result(reply, name)


class RayWorker:
    """A :class:`~parl_algos._workers.calls.Worker` that Ray ends when the learner is gone."""

    def __init__(self) -> None:
        self._ray = connected_ray("A collector")
        self._actor = start_actor("A collector")
        self._due: collections.deque[ObjectRef] = collections.deque()

    def send(self, message: bytes) -> None:
        self._due.append(self._actor.handle.remote(message))

    def receive(self) -> bytes:
        try:
            return fetch(self._due.popleft())
        except WorkerDiedError:
            self._ray.kill(self._actor)  # It may only be out of reach.
            raise

    def dismiss(self) -> None:
        self._due.append(self._actor.close.remote())

    def kill(self, deadline: float) -> None:
        with contextlib.suppress(self._ray.exceptions.RayError):
            self._ray.get(self._due.pop(), timeout=max(0.0, deadline - time.monotonic()))
        self._ray.kill(self._actor)


@functools.cache
def _actor_class(ray: ModuleType) -> "ActorClass":
    return ray.remote(Server)
