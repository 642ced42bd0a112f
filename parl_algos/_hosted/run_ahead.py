"""Collectors that run ahead of an off-policy learner, each with a copy of its policy.

A collector plays one chunk of steps while the learner works through the chunk before. Chunks are
asked for and taken in at fixed steps, so timing has no effect on the run.
"""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from parl_algos._base.nest import leaves, map_nest, pack
from parl_algos._hosted.groups import Group, insist
from parl_algos._hosted.in_step import Copies, HostedVectorEnv
from parl_algos._workers.calls import WorkerDiedError, request
from parl_algos.collect.collector import Collector
from parl_algos.collect.feed import Episode
from parl_algos.data import Experience
from parl_algos.errors import InputError

_VERSION = 1
Step = tuple[Experience, list[Episode]]


class Player(Copies):
    """The collector's side: a :class:`Collector` whose agent acts and never learns."""

    def __init__(
        self, make_agent: Callable[..., Any], make_env: Callable[[int], Any], count: int
    ) -> None:
        super().__init__(make_env, count)
        self._agent = make_agent(*self.spaces())
        self._collector: Any = None

    def play(
        self, policy: Any, steps: range, seed: list[int], options: dict[str, Any]
    ) -> tuple[list[Step], bool]:
        """Step once for each of the run's ``steps``; also say whether episodes started anew."""
        if self._collector is None:
            self._begin([*seed, steps[0]], options)
        anew, played = self._collector._obs is None, []
        self._agent._follow(policy)
        for self._agent.steps in steps:  # The warm-up counts the steps of all collectors.
            step, episodes = self._collector.step()
            self._agent._reset_noise(step.last)
            played.append((step._replace(extras=()), episodes))
        return played, anew

    def state_dict(self) -> dict[str, Any] | None:
        if self._collector is None:
            return None
        return {"collector": self._collector.state_dict(), **self._agent._exploration_state()}

    def load_state_dict(self, state: Any, seed: list[int], options: dict[str, Any]) -> None:
        if state is not None:
            self._begin(seed, options)
            self._agent._load_exploration_state(state)
            self._collector.load_state_dict(state["collector"])

    def _begin(self, seed: list[int], options: dict[str, Any]) -> None:
        rng = self._agent.rng = np.random.default_rng(seed)
        self._collector = Collector(self.env, self._agent, seed=int(rng.integers(2**31)), **options)


class RunAheadCollector:
    """A :class:`Feed` over groups of :class:`Player`. It takes :class:`Collector`'s arguments.

    The weights behind an action lack the updates of at most ``2 * chunk`` steps of every copy.
    """

    def __init__(
        self, env: HostedVectorEnv, agent: Any, *, chunk: int, seed: int, **options: Any
    ) -> None:
        self.env, self.steps = env, 0
        self._agent, self._chunk, self._options = agent, chunk, options
        self._queues = [_Queue(group, [seed, i]) for i, group in enumerate(env.groups)]

    def advance(self, progress: float) -> tuple[list[Episode], dict[str, float]]:
        """Give the agent one step of every copy, and have it make the updates that those earn."""
        policy = functools.cache(self._agent._acting_state)
        for queue in self._queues:
            self._ask(queue, policy)
        for queue in self._queues:
            # One step is held back, to be marked as its episode's last if the collector dies.
            while len(queue.steps) < 2:
                queue.take_in()
                self._ask(queue, policy)
        episodes = []
        for queue in self._queues:
            step, ended = queue.steps.popleft()
            copies = queue.group.copies
            self._agent.observe(step, copies.start)
            for episode in ended:
                copy = copies[episode.copy]
                episodes.append(episode._replace(step=self.steps + copy + 1, copy=copy))
        self.steps += self.env.num_envs
        return episodes, self._agent.update(progress)

    def state_dict(self) -> dict[str, Any]:
        """Wait for the chunks under way; return the unused steps and each collector's place."""
        queues = [queue.state_dict() for queue in self._queues]
        return {"version": _VERSION, "steps": self.steps, "collectors": queues}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to that place. A collector that cannot starts new episodes."""
        if state["version"] > _VERSION:
            raise InputError(
                f"the collectors' state has version {state['version']}, and this release reads up "
                f"to {_VERSION}; upgrade parl-algos"
            )
        obs, messages = self._agent._observations.structure, []
        for queue, saved in zip(self._queues, state["collectors"], strict=True):
            queue.restore_steps(saved, Experience(obs, 0, 0, 0, obs, 0))
            messages.append(request("load_state_dict", saved["player"], queue.seed, self._options))
        insist(self.env.groups, messages)
        self.steps = state["steps"]

    def close(self) -> None:
        """End the collectors."""
        self.env.close()

    def _ask(self, queue: "_Queue", policy: Callable[[], Any]) -> None:
        if not queue.asked and len(queue.steps) <= self._chunk + 1:
            stride = self.env.num_envs
            first = self.steps + len(queue.steps) * stride
            steps = range(first, first + self._chunk * stride, stride)
            queue.ask(request("play", policy(), steps, queue.seed, self._options))


class _Queue:
    """The steps that one collector has played and the learner has yet to use."""

    def __init__(self, group: Group, seed: list[int]) -> None:
        self.group, self.seed, self.asked = group, seed, False
        self.steps: collections.deque[Step] = collections.deque()
        self._failure: Exception | None = None

    def ask(self, message: bytes) -> None:
        if self._failure is not None:
            raise self._failure
        self.group.send(message)
        self.asked = True

    def take_in(self) -> None:
        """Wait for the chunk under way. After a death there is none."""
        self.asked = False
        try:
            played, anew = self.group.receive()
        except WorkerDiedError:
            return
        if anew and self.steps:
            self.steps[-1][0].last[:] = True  # The discount stays, as at a time limit.
        self.steps.extend(played)

    def state_dict(self) -> dict[str, Any]:
        player = None
        try:
            if self.asked:
                self.take_in()
            if self.group.worker is not None and self._failure is None:
                self.group.send(request("state_dict"))
                player = self.group.receive()
        except WorkerDiedError:
            pass
        except Exception as error:  # It belongs to a later step, and must not cost the checkpoint.
            self._failure = error
        columns = zip(*(leaves(step) for step, _ in self.steps), strict=True)
        return {
            "player": player,
            "columns": [np.stack(column) for column in columns],
            "episodes": [[list(episode) for episode in ended] for _, ended in self.steps],
        }

    def restore_steps(self, state: Mapping[str, Any], structure: Experience) -> None:
        self.steps.clear()
        for t, ended in enumerate(state["episodes"]):
            step = map_nest(np.array, pack(structure, [column[t] for column in state["columns"]]))
            self.steps.append((step, [Episode(*episode) for episode in ended]))
