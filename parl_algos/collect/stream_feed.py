"""The feed of a user's own loop: from the turns that its streams release to an agent's steps."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from parl_algos._base.nest import State, join_rows, take_rows
from parl_algos.agents import PolicyAgent, RolloutAgent
from parl_algos.collect.episodes import Episode
from parl_algos.collect.streams import StreamName, Streams, Turn, restored_turn, stored_turn
from parl_algos.data import Experience
from parl_algos.data.actions import MASK, NEXT_MASK, MaskLayout
from parl_algos.memory import ReplayMemory


class StreamFeed:
    """A :class:`Feed` that never waits: call :meth:`advance` once :meth:`is_ready`.

    Args:
        agent: Of one agent's spaces.
        lanes: A rollout has this many times ``rollout_steps`` rows, and a memory as many writers.
        most_open: The most decisions that may wait for a result, or behind one that does.
        clip_rewards: Whether the agent gets only the sign of each reward.

    Attributes:
        streams: Takes the user's calls.
    """

    def __init__(
        self, agent: PolicyAgent, lanes: int, most_open: int, *, clip_rewards: bool = False
    ) -> None:
        self.steps = 0
        self._agent = agent
        self._lanes = lanes
        self._clip_rewards = clip_rewards
        self._all_legal = np.ones((1, MaskLayout(agent.action_space).size), bool)
        self._rollout: list[Turn] = []
        self._numbers: dict[StreamName, int] = {}
        self._latest_in_lane: dict[int, int] = {}
        self._needs_whole_episodes = False
        if isinstance(agent, RolloutAgent):
            agent.expect_lag()
            self._needs_whole_episodes = agent.alg.episodes_per_update is not None
        replays_sequences = agent.memory is not None and agent.state_size > 0
        self.streams = Streams(agent, most_open, self._lanes if replays_sequences else None)

    def is_ready(self, steps_left: int) -> bool:
        """Say whether the turns that are released make an update, or reach the run's end."""
        return len(self.streams.released) >= min(self._lacking_rows(), steps_left)

    def advance(self, progress: float) -> tuple[Sequence[Episode], dict[str, float]]:
        """Take the released turns, up to those of one update; learn if there are that many."""
        released = self.streams.released
        turns = [released.popleft() for _ in range(min(self._lacking_rows(), len(released)))]
        episodes = []
        for turn in turns:
            self.steps += 1
            number = self._numbers.setdefault(turn.stream, len(self._numbers))
            if turn.episode is not None:
                episodes.append(Episode(self.steps, *turn.episode, number, turn.info))
        if self._agent.memory is not None:
            self._remember(turns[0], self._agent.memory)
            return episodes, self._agent.update(progress)
        self._rollout += turns
        steps = self._whole_episode() if self._needs_whole_episodes else self._full_rollout()
        for step in steps:
            self._agent.observe(step)
        return episodes, self._agent.update(progress) if steps else {}

    def state_dict(self) -> State:
        """Return the open decisions, and the results that have not been learned from."""
        return {
            "steps": self.steps,
            "streams": self.streams.state_dict(),
            "rollout": [stored_turn(turn) for turn in self._rollout],
            "names": list(self._numbers),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore them."""
        self.streams.load_state_dict(state["streams"])
        self.steps = state["steps"]
        self._rollout = [restored_turn(each, self._agent) for each in state["rollout"]]
        self._numbers = {name: number for number, name in enumerate(state["names"])}

    def close(self) -> None:
        """Do nothing: the plants are the user's."""

    def _lacking_rows(self) -> int:
        if self._agent.memory is not None or self._needs_whole_episodes:
            return 1
        return self._lanes * self._agent.rollout_steps - len(self._rollout)

    def _remember(self, turn: Turn, memory: ReplayMemory) -> None:
        """Streams beyond the memory's writers share them, and cut each other's traces."""
        lane = self._numbers[turn.stream] % self._lanes
        if turn.previous_id is None or turn.previous_id != self._latest_in_lane.get(lane):
            memory.cut_trace(lane)
        self._latest_in_lane[lane] = turn.id
        step = turn.as_step(clip_rewards=self._clip_rewards)
        if MASK in step.extras:
            step.extras[NEXT_MASK] = self._all_legal if turn.next_mask is None else turn.next_mask
        self._agent.observe(step, lane)

    def _full_rollout(self) -> list[Experience]:
        """Lay the streams end to end, and fold that line into the usual ``[T, N]``."""
        if self._lacking_rows():
            return []
        turns = sorted(self._rollout, key=lambda turn: self._numbers[turn.stream])
        self._rollout = []
        rows = self._as_rows(turns)
        grid = np.arange(len(turns)).reshape(self._lanes, -1)
        return [take_rows(rows, step) for step in grid.T]

    def _whole_episode(self) -> list[Experience]:
        """Return the steps of the episode that the newest turn ends, if it ends one."""
        newest = self._rollout[-1]
        if not newest.is_last:
            return []
        turns = [turn for turn in self._rollout if turn.stream == newest.stream]
        self._rollout = [turn for turn in self._rollout if turn.stream != newest.stream]
        rows = self._as_rows(turns)
        return [take_rows(rows, slice(t, t + 1)) for t in range(len(turns))]

    def _as_rows(self, turns: Sequence[Turn]) -> Experience:
        """Join turns. A trace stops before each that does not go on from the one before it."""
        steps = [turn.as_step(clip_rewards=self._clip_rewards) for turn in turns]
        if any(MASK in step.extras for step in steps):
            for step in steps:
                step.extras.setdefault(MASK, self._all_legal)
        rows = cast(Experience, join_rows(steps))
        for row, turn in enumerate(turns[1:]):
            rows.last[row] |= turn.previous_id != turns[row].id
        return rows
