"""Collectors that stay in step with the learner: one vector environment over all their copies."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space

from parl_algos._base.nest import join_rows
from parl_algos._envs.journal import REPLAY
from parl_algos._envs.vector import ResumableVectorEnv
from parl_algos._hosted.groups import Group, call_all, insist, stop
from parl_algos._workers.calls import WorkerDiedError, request
from parl_algos.collect.collector import Collector
from parl_algos.collect.feed import Episode
from parl_algos.data import Experience

_COLUMNS = ("lives", REPLAY)


class Copies:
    """The collector's side. Of ``info``, which may hold anything, it sends what training reads."""

    def __init__(self, make_env: Callable[[int], Any], count: int) -> None:
        self.env = make_env(count)

    def spaces(self) -> tuple[Any, Any]:
        return self.env.single_observation_space, self.env.single_action_space

    def reset(self, seeds: list[int] | None, options: dict[str, Any] | None) -> tuple[Any, Any]:
        obs, info = self.env.reset(seed=seeds, options=options)
        return obs, {name: info[name] for name in _COLUMNS if name in info}

    def step(self, actions: np.ndarray) -> tuple[Any, Any, dict[int, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(actions)
        final = {i: info["final_obs"][i] for i in np.flatnonzero(terminated | truncated).tolist()}
        columns = {name: info[name] for name in _COLUMNS if name in info}
        return (obs, reward, terminated, truncated), columns, final

    def journals(self) -> list[Any]:
        return self.env.state_dict()["copies"]

    def close(self) -> None:
        self.env.close()


class HostedVectorEnv(ResumableVectorEnv):
    """Gives the steps and the state of ``make_env`` with as many copies, from groups of ``Copies``.

    ``step`` raises ``WorkerDiedError`` when a collector has died; ``reset`` replaces it.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups, self.num_envs = groups, groups[-1].copies.stop
        spaces = insist(groups, [request("spaces")] * len(groups))[0]
        self.single_observation_space, self.single_action_space = spaces
        self.observation_space, self.action_space = (batch_space(s, self.num_envs) for s in spaces)
        self._start(None)

    def _reset(self, seeds: Any, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        messages = [
            request("reset", seeds and seeds[g.rows], options and {REPLAY: options[REPLAY][g.rows]})
            for g in self.groups
        ]
        obs, infos = zip(*insist(self.groups, messages), strict=True)
        return join_rows(obs), self._join_columns(infos)

    def step(self, actions: Any) -> Any:
        if any(group.worker is None for group in self.groups):
            raise WorkerDiedError
        replies = call_all(self.groups, [request("step", actions[g.rows]) for g in self.groups])
        if any(reply is None for reply in replies):
            raise WorkerDiedError
        steps, infos, finals = zip(*replies, strict=True)
        final_obs = {
            group.copies[i]: obs
            for group, final in zip(self.groups, finals, strict=True)
            for i, obs in final.items()
        }
        return *join_rows(steps), {**self._join_columns(infos), "final_obs": final_obs}

    def close_extras(self, **_: Any) -> None:
        stop(self.groups)

    def _journals(self) -> list[Any]:
        # A checkpoint never waits for a replacement: the machines may be shutting down.
        alive = [group for group in self.groups if group.worker is not None]
        replies = call_all(alive, [request("journals")] * len(alive))
        journals = [journal for reply in replies for journal in reply or ()]
        return journals if len(journals) == self.num_envs else [None] * self.num_envs

    def _join_columns(self, infos: Sequence[dict[str, Any]]) -> dict[str, Any]:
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
