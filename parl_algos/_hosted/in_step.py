"""Collectors that stay in step with the learner: one vector environment over all their copies."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from parl_algos._base.nest import join_rows, take_rows
from parl_algos._base.types import Nest
from parl_algos._envs.infos import final_info, has_lives, sendable
from parl_algos._envs.journal import REPLAY
from parl_algos._envs.masks import MASK, NEXT_MASK, call_copies
from parl_algos._envs.types import Info
from parl_algos._envs.vector import ResumableVectorEnv, check_same_spaces
from parl_algos._hosted.groups import Group, call_all, call_with_retries, stop
from parl_algos._workers.calls import WorkerDiedError, request
from parl_algos.collect import Collector, Episode
from parl_algos.data import Experience

Columns = dict[str, np.ndarray]
EnvFactory = Callable[..., ResumableVectorEnv]
"""``make_env``, which lacks only ``num_envs`` and ``first_copy``."""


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
        self.groups, self.num_envs = groups, groups[-1].copies.stop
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
        info: Info = {**self._join_columns(infos), "final_obs": {}}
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

    def step(self) -> tuple[Experience, list[Episode]]:
        while True:
            try:
                return super().step()
            except WorkerDiedError:
                # A rollout has a row of every copy at each step, and none may be made up. So it
                # is dropped and all copies start anew, as after a resume that cannot be exact.
                self._obs = None
                self._agent.restart()
