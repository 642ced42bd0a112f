"""Collectors that run ahead of the learner, each with a copy of its policy.

A collector plays one chunk of steps while the learner works through the chunk before. Chunks are
asked for and taken in at fixed steps, so timing has no effect on the run.
"""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from parl_algos._base.checks import check_version
from parl_algos._base.nest import State, join_rows, leaves, map_nest, pack
from parl_algos._base.workers import WorkerDiedError, request
from parl_algos.agents import PolicyAgent, ReplayAgent
from parl_algos.collect import Collector, Episode
from parl_algos.collect.collector import NonFiniteActionError
from parl_algos.collect.hosted import Copies, EnvFactory, Group, HostedVectorEnv, call_with_retries
from parl_algos.data import Experience
from parl_algos.data.experience import EPISODE_OVER
from parl_algos.data.spaces import nest_of_space
from parl_algos.env.infos import sendable

_VERSION = 1
_DEEPEST_INFO = 4
_WEIGHTS_STEP = "weights_step"  # An extra: the step of the run at which the weights were sent.
Step = tuple[Experience, list[Episode]]
Options = dict[str, Any]
"""The keyword arguments of :class:`Collector`, but for its seed."""


class Player(Copies):
    """The collector's side: a :class:`Collector` whose agent acts and never learns."""

    def __init__(
        self,
        make_agent: Callable[[spaces.Space, spaces.Space], PolicyAgent],
        make_env: EnvFactory,
        copies: range,
    ) -> None:
        super().__init__(make_env, copies)
        self._agent = make_agent(*self.spaces())
        self._actor = self._agent.as_actor()
        self._collector: _WatchedCollector | None = None

    def play(
        self, policy: State, steps: range, seed: list[int], options: Options
    ) -> tuple[list[Step], bool]:
        """Step once for each of the run's ``steps``; also say whether episodes started anew."""
        self._agent.reads_any_mask_name = policy["reads_any_mask_name"]
        collector = self._collector or self._begin([*seed, steps[0]], options)
        starts_anew = collector.needs_reset
        self._agent.set_weights(policy["weights"])
        self._actor.observations.load_state_dict(policy["observations"])
        played = []
        for run_step in steps:
            if isinstance(self._agent, ReplayAgent):
                self._agent.steps = run_step  # The warm-up counts the steps of all collectors.
            step, episodes = collector.step()
            self._actor.end_episodes(dict(step.extras).get(EPISODE_OVER, step.last))
            for name, value in policy.get("tags", {}).items():
                step.extras[name] = np.full(len(step.reward), value)
            played.append(
                (step, [each._replace(info=sendable(dict(each.info))) for each in episodes])
            )
        return played, starts_anew

    def state_dict(self) -> State | None:
        if self._collector is None:
            return None
        return {
            "collector": self._collector.state_dict(),
            "noise": self._actor.state_dict(),
            "rng": self._agent.rng.bit_generator.state,
        }

    def load_state_dict(
        self, state: State | None, seed: list[int], options: Options, reads_any_mask_name: bool
    ) -> None:
        self._agent.reads_any_mask_name = reads_any_mask_name
        if state is not None:
            collector = self._begin(seed, options)
            self._agent.rng.bit_generator.state = state["rng"]
            self._actor.load_state_dict(state["noise"])
            collector.load_state_dict(state["collector"])

    def _begin(self, seed: list[int], options: Options) -> "_WatchedCollector":
        self._agent.rng = np.random.default_rng(seed)
        env_seed = int(self._agent.rng.integers(2**31))
        self._collector = _WatchedCollector(self.env, self._agent, seed=env_seed, **options)
        return self._collector


class _WatchedCollector(Collector):
    @property
    def needs_reset(self) -> bool:
        return self._obs is None


class RunAheadCollector:
    """A :class:`Feed` over groups of :class:`Player`. It takes :class:`Collector`'s arguments.

    The weights behind an action lack the updates of at most ``2 * chunk`` steps of every copy.
    """

    _held_back = 1
    """Steps that wait in each queue, to be marked as their episode's last if the collector dies."""

    def __init__(
        self, env: HostedVectorEnv, agent: PolicyAgent, *, chunk: int, seed: int, **options: object
    ) -> None:
        self.env = env
        self.steps = 0
        self.failed_between_updates = False
        self._agent = agent
        self._chunk = chunk
        self._options = options
        self._queues = [_Queue(group, [seed, i]) for i, group in enumerate(env.groups)]

    def advance(self, progress: float) -> tuple[list[Episode], dict[str, float]]:
        """Give the agent one step of every copy, and have it make the updates that those earn."""
        self._fill_queues(1)
        steps, episodes = self._next_steps()
        for queue, step in zip(self._queues, steps, strict=True):
            self._agent.observe(step, queue.group.copies.start)
        return episodes, self._agent.update(progress)

    def state_dict(self) -> State:
        """Wait for the chunks under way; return the unused steps and each collector's place."""
        queues = [queue.state_dict() for queue in self._queues]
        return {"version": _VERSION, "steps": self.steps, "collectors": queues}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to that place. A collector that cannot starts new episodes."""
        check_version("the collectors' state", state["version"], _VERSION)
        obs = nest_of_space(self._agent.observation_space)
        action = self._agent.as_actor().head.spec
        messages = []
        for queue, saved in zip(self._queues, state["collectors"], strict=True):
            extras = dict.fromkeys(saved.get("extras", ())) or ()
            queue.restore_steps(saved, Experience(obs, action, 0, 0, obs, 0, extras))
            arguments = saved["player"], queue.seed, self._options, self._agent.reads_any_mask_name
            messages.append(request("load_state_dict", *arguments))
        call_with_retries(self.env.groups, messages)
        self.steps = state["steps"]

    def close(self) -> None:
        """End the collectors."""
        self.env.close()

    def _fill_queues(self, count: int) -> None:
        """Wait until each queue can give ``count`` steps, and keep its collector busy."""
        policy = functools.cache(self._policy)
        try:
            for queue in self._queues:
                self._ask(queue, policy)
            for queue in self._queues:
                while len(queue.steps) < count + self._held_back:
                    queue.take_in()
                    self._ask(queue, policy)
        except NonFiniteActionError:
            raise
        except Exception:
            self.failed_between_updates = True
            raise

    def _next_steps(self) -> tuple[list[Experience], list[Episode]]:
        """Take one step from each queue; return those, and the episodes that they ended."""
        steps = []
        episodes = []
        for queue in self._queues:
            step, ended = queue.steps.popleft()
            steps.append(step)
            for episode in ended:
                copy = queue.group.copies[episode.copy]
                episodes.append(episode._replace(step=self.steps + copy + 1, copy=copy))
        self.steps += self.env.num_envs
        return steps, episodes

    def _policy(self) -> State:
        """Return what a copy of the agent in another process needs in order to act as it does."""
        statistics = self._agent.as_actor().observations.state_dict()
        return {
            "weights": self._agent.get_weights(),
            "observations": statistics,
            "reads_any_mask_name": self._agent.reads_any_mask_name,
        }

    def _ask(self, queue: "_Queue", policy: Callable[[], State]) -> None:
        if not queue.asked and len(queue.steps) <= self._chunk + self._held_back:
            stride = self.env.num_envs
            first = self.steps + len(queue.steps) * stride
            steps = range(first, first + self._chunk * stride, stride)
            queue.ask(request("play", policy(), steps, queue.seed, self._options))


class RolloutsAheadCollector(RunAheadCollector):
    """Feeds a rollout agent. A chunk is a whole number m of rollouts, and lags by under 2m updates.

    Each update's losses come with ``policy_lag``: the updates that the oldest weights lacked.
    """

    _held_back = 0  # A collector can be lost only between two rollouts, and no return spans two.

    def advance(self, progress: float) -> tuple[list[Episode], dict[str, float]]:
        """Give the agent one rollout of every copy, and have it learn from that."""
        length = self._agent.rollout_steps
        self._fill_queues(length)
        oldest = min(queue.steps[0][0].extras[_WEIGHTS_STEP].min() for queue in self._queues)
        lag = (self.steps - int(oldest)) / (length * self.env.num_envs)
        episodes = []
        for _ in range(length):
            steps, ended = self._next_steps()
            self._agent.observe(join_rows(steps))
            episodes += ended
        return episodes, {**self._agent.update(progress), "policy_lag": lag}

    def _policy(self) -> State:
        return {**super()._policy(), "tags": {_WEIGHTS_STEP: self.steps}}


class _Queue:
    """The steps that one collector has played and the learner has yet to use."""

    def __init__(self, group: Group, seed: list[int]) -> None:
        self.group = group
        self.seed = seed
        self.asked = False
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
            played, starts_anew = self.group.receive()
        except WorkerDiedError:
            return
        except Exception as error:
            self._failure = error  # So that a checkpoint does not ask this player for its place.
            raise
        if starts_anew and self.steps:
            newest, _ = self.steps[-1]
            newest.last[:] = True  # The discount stays, as at a time limit.
        self.steps.extend(played)

    def state_dict(self) -> State:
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
        # Steps that were restored from an older file may lack extras that later ones have.
        names = [set(step.extras) for step, _ in self.steps]
        extras = sorted(set.intersection(*names)) if names else []
        steps = [
            step._replace(extras={name: step.extras[name] for name in extras})
            for step, _ in self.steps
        ]
        return {
            "player": player,
            "extras": extras,
            "columns": [np.stack(column) for column in zip(*map(leaves, steps), strict=True)],
            "episodes": [
                [[*each[:-1], _storable(each.info)] for each in ended] for _, ended in self.steps
            ],
        }

    def restore_steps(self, state: Mapping[str, Any], structure: Experience) -> None:
        self.steps.clear()
        for t, ended in enumerate(state["episodes"]):
            step = map_nest(np.array, pack(structure, [column[t] for column in state["columns"]]))
            # The earliest files have no info.
            self.steps.append((step, [Episode._make([*episode, {}][:5]) for episode in ended]))


def _storable(info: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """Return an info with a text for each value that a checkpoint cannot hold."""
    stored: dict[str, Any] = {}
    for key, value in info.items():
        value = value.item() if isinstance(value, np.generic) else value
        is_numbers = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        if isinstance(value, dict) and depth < _DEEPEST_INFO:
            value = _storable(value, depth + 1)
        elif not (is_numbers or isinstance(value, int | float | str | None)):
            value = str(value)
        stored[str(key)] = value
    return stored
