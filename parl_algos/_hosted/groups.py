"""A collector's share of the environment copies, in a worker that is replaced when it dies."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parl_algos._base.spelling import option
from parl_algos._workers.calls import (
    CREATE,
    Host,
    Worker,
    WorkerDiedError,
    request,
    result,
    stop_workers,
)
from parl_algos.collect import CollectorError

_log = logging.getLogger(__name__)
_REPLACEMENTS = 3
_HEALTHY_SECONDS = 60.0


class Group:
    """Calls one collector. After a death, the next ``send`` starts another.

    Args:
        host: Starts a worker.
        index: The collector's number.
        copies: The environment copies that it steps.
        factory: Takes them, and returns the object that the worker holds.
    """

    def __init__(self, host: Host, index: int, copies: range, factory: Callable[..., Any]) -> None:
        self.copies, self.rows = copies, slice(copies.start, copies.stop)
        self.worker: Worker | None = None
        self._host = host
        self._name = f"collector {index} (copies {copies[0]} to {copies[-1]})"
        self._creation = request(CREATE, factory, copies, what="env or model")
        self._deaths, self._cause = 0, ""
        self._answered: list[float] = []

    def send(self, message: bytes) -> None:
        """Begin a call.

        Raises:
            CollectorError: The collector has died too often.
        """
        if self.worker is None:
            if self._deaths > _REPLACEMENTS:
                raise CollectorError(
                    f"{self._name} died {self._deaths} times in a row, each time within "
                    f"{_HEALTHY_SECONDS:g} s of work; last: {self._cause}. Its environment may "
                    f"crash or run out of memory: try it without {option('collectors')}. The last "
                    "checkpoint, if any, is whole."
                )
            self.worker, self._answered = self._host(), []
            self.worker.send(self._creation)
        self.worker.send(message)

    def receive(self) -> Any:
        """Finish the call: return its result, or raise its error or ``WorkerDiedError``."""
        if self.worker is None:
            raise WorkerDiedError(self._cause)
        try:
            if not self._answered:
                result(self.worker.receive(), self._name)
                self._answered = [time.monotonic()] * 2
            reply = self.worker.receive()
        except WorkerDiedError as death:
            healthy = self._answered and self._answered[1] - self._answered[0] >= _HEALTHY_SECONDS
            self._deaths = 1 if healthy else self._deaths + 1
            self.worker, self._cause = None, str(death)
            _log.warning("The %s died (%s); the episodes under way are lost.", self._name, death)
            raise
        self._answered[1] = time.monotonic()
        return result(reply, self._name)


def split(host: Host, count: int, num_envs: int, factory: Callable[..., Any]) -> list[Group]:
    """Share out ``num_envs`` copies among ``count`` collectors, none of them started yet."""
    shares = np.array_split(np.arange(num_envs), count)
    return [Group(host, i, range(s[0], s[-1] + 1), factory) for i, s in enumerate(shares)]


def call_all(groups: Sequence[Group], messages: Sequence[bytes]) -> list[Any]:
    """Make a call in each group, side by side. The result of one that died is None."""
    for group, message in zip(groups, messages, strict=True):
        group.send(message)
    results = []
    for group in groups:
        try:
            results.append(group.receive())
        except WorkerDiedError:
            results.append(None)
    return results


def call_with_retries(groups: Sequence[Group], messages: Sequence[bytes]) -> list[Any]:
    """As ``call_all``, but a collector that dies is replaced and asked again."""
    results = call_all(groups, messages)
    while dead := [i for i, group in enumerate(groups) if group.worker is None]:
        again = call_all([groups[i] for i in dead], [messages[i] for i in dead])
        for i, value in zip(dead, again, strict=True):
            results[i] = value
    return results


def stop(groups: Sequence[Group]) -> None:
    """End every worker, after a moment in which all close their environments."""
    workers = [group.worker for group in groups if group.worker is not None]
    for group in groups:
        group.worker = None
    stop_workers(workers)
