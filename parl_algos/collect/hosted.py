"""Collectors in other processes, which are replaced when they die, as one vector environment."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from parl_algos._base.messages import option
from parl_algos._base.nest import Nest, join_rows, take_rows
from parl_algos._base.workers import (
    CREATE,
    Host,
    Worker,
    WorkerDiedError,
    request,
    result,
    stop_workers,
)
from parl_algos.collect import Collector, CollectorError, Episode
from parl_algos.data import Experience
from parl_algos.data.actions import MASK, NEXT_MASK
from parl_algos.env.infos import Info, final_info, has_lives, sendable
from parl_algos.env.journal import REPLAY
from parl_algos.env.vector import ResumableVectorEnv, call_copies, check_same_spaces

_log = logging.getLogger(__name__)
_REPLACEMENTS = 3
_HEALTHY_SECONDS = 60.0

Columns = dict[str, np.ndarray]
EnvFactory = Callable[..., ResumableVectorEnv]
"""``make_env``, which lacks only ``num_envs`` and ``first_copy``."""


class Group:
    """Calls one collector. After a death, the next ``send`` starts another.

    Args:
        host: Starts a worker.
        index: The collector's number.
        copies: The environment copies that it steps.
        factory: Takes them, and returns the object that the worker holds.
    """

    def __init__(self, host: Host, index: int, copies: range, factory: Callable[..., Any]) -> None:
        self.copies = copies
        self.rows = slice(copies.start, copies.stop)
        self.worker: Worker | None = None
        self._host = host
        self._name = f"collector {index} (copies {copies[0]} to {copies[-1]})"
        self._creation = request(CREATE, factory, copies, what="env or model")
        self._deaths = 0
        self._cause = ""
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
            self.worker = self._host()
            self._answered = []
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
            self.worker = None
            self._cause = str(death)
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


class Copies:
    """The collector's side. Of ``info``, which may hold anything, it sends what training reads."""

    def __init__(self, make_env: EnvFactory, copies: range) -> None:
        self.env = make_env(len(copies), first_copy=copies.start)

    def spaces(self) -> tuple[spaces.Space, spaces.Space]:
        return self.env.single_observation_space, self.env.single_action_space

    def reset(
        self, seeds: list[int] | None, options: dict[str, Any] | None
    ) -> tuple[Nest, Columns]:
        obs, info = self.env.reset(seed=seeds, options=options)
        return obs, _columns(info)

    def step(self, actions: Nest) -> tuple[Nest, Columns, dict[int, tuple[Nest, Info]]]:
        obs, reward, terminated, truncated, info = self.env.step(actions)
        ended = np.flatnonzero(terminated | truncated).tolist()
        finals = {i: (info["final_obs"][i], sendable(final_info(info, i))) for i in ended}
        return (obs, reward, terminated, truncated), _columns(info), finals

    def call(self, method: str, *arguments: object) -> list[Any]:
        return call_copies(self.env, method, *arguments)

    def journals(self) -> list[Any]:
        return self.env.state_dict()["copies"]

    def close(self) -> None:
        self.env.close()


def _columns(info: dict[str, Any]) -> Columns:
    names = ["lives", REPLAY] if has_lives(info) else [REPLAY]
    if NEXT_MASK in info:  # Only masks that were asked for, and so checked, come with this one.
        names += [MASK, NEXT_MASK]
    return {name: info[name] for name in names if name in info}


class HostedVectorEnv(ResumableVectorEnv):
    """Gives the steps and the state of ``make_env`` with as many copies, from groups of ``Copies``.

    ``step`` and ``call`` raise ``WorkerDiedError`` if a collector has died; ``reset`` replaces it.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = groups
        self.num_envs = groups[-1].copies.stop
        found = call_with_retries(groups, [request("spaces")] * len(groups))
        check_same_spaces({g.copies.start: own for g, own in zip(groups, found, strict=True)})
        self.single_observation_space, self.single_action_space = found[0]
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._start(None)

    def _reset(
        self, seeds: list[int] | None, options: dict[str, Any] | None
    ) -> tuple[Any, dict[str, Any]]:
        messages = []
        for group in self.groups:
            its_seeds = seeds and seeds[group.rows]
            its_options = options and {REPLAY: options[REPLAY][group.rows]}
            messages.append(request("reset", its_seeds, its_options))
        obs, infos = zip(*call_with_retries(self.groups, messages), strict=True)
        return join_rows(obs), self._join_columns(infos)

    def step(self, actions: Nest) -> Any:
        messages = [request("step", take_rows(actions, group.rows)) for group in self.groups]
        steps, infos, finals = zip(*self._call_living(messages), strict=True)
        info: Info = {**self._join_columns(infos), "final_obs": np.empty(self.num_envs, object)}
        info["final_info"] = [None] * self.num_envs
        for group, final in zip(self.groups, finals, strict=True):
            for i, (obs, its_info) in final.items():
                info["final_obs"][group.copies[i]] = obs
                info["final_info"][group.copies[i]] = its_info
        return *join_rows(steps), info

    def call(self, method: str, *arguments: object) -> list[Any]:
        replies = self._call_living([request("call", method, *arguments)] * len(self.groups))
        return [result for reply in replies for result in reply]

    def close_extras(self, **_: object) -> None:
        stop(self.groups)

    def _call_living(self, messages: Sequence[bytes]) -> list[Any]:
        if any(group.worker is None for group in self.groups):
            raise WorkerDiedError
        replies = call_all(self.groups, messages)
        if any(reply is None for reply in replies):
            raise WorkerDiedError
        return replies

    def _journals(self) -> list[Any]:
        # A checkpoint never waits for a replacement: the machines may be shutting down.
        alive = [group for group in self.groups if group.worker is not None]
        replies = call_all(alive, [request("journals")] * len(alive))
        journals = [journal for reply in replies for journal in reply or ()]
        return journals if len(journals) == self.num_envs else [None] * self.num_envs

    def _join_columns(self, infos: Sequence[Columns]) -> Columns:
        pairs = list(zip(self.groups, infos, strict=True))
        return {
            name: np.concatenate([info.get(name, [0] * len(group.copies)) for group, info in pairs])
            for name in set().union(*infos)
        }


class InStepCollector(Collector):
    """A collector on a :class:`HostedVectorEnv`, for an on-policy agent."""

    def step(self) -> tuple[Experience, Sequence[Episode]]:
        while True:
            try:
                return super().step()
            except WorkerDiedError:
                # A rollout has a row of every copy at each step, and none may be made up. So it
                # is dropped and all copies start anew, as after a resume that cannot be exact.
                self._obs = None
                self._agent.restart()
