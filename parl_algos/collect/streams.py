"""Decisions that a user's own loop asks for and reports on later, in order within each stream."""

import collections
import dataclasses
import logging
import time
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from parl_algos._base.checks import check_version
from parl_algos._base.nest import Nest, NestLike, State, leaves, pack
from parl_algos.agents import PolicyAgent
from parl_algos.data import Experience
from parl_algos.data.actions import MASK, MaskLayout
from parl_algos.data.spaces import map_space
from parl_algos.env.boundary import Fault, Inspector, observation_reader, read_info, read_reward
from parl_algos.env.infos import Info, info_value, map_info
from parl_algos.env.mask_names import mask_in_observation
from parl_algos.errors import InputError, InputTypeError

StreamName: TypeAlias = int | str

_log = logging.getLogger(__name__)

_VERSION = 1
# More ids than any program can have given out since its last checkpoint.
_ID_GAP = 10**9
_LONG_QUEUE = 200


@dataclasses.dataclass
class Turn:
    """One decision and, once it is told, its result. Arrays have the leading axis ``[1]``."""

    id: int
    stream: StreamName
    obs: Nest
    action: Nest
    extras: dict[str, np.ndarray]
    """What the agent recorded as it acted, and any mask."""
    starts_episode: bool = False
    next_obs: Nest | None = None
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    next_mask: np.ndarray | None = None
    info: Info = dataclasses.field(default_factory=dict)
    is_dropped: bool = False
    previous_id: int | None = None
    """That of the turn which it goes on from. None begins a trace."""
    episode: tuple[float, int] | None = None
    """The return and the length of the episode that it ends."""

    @property
    def is_last(self) -> bool:
        """Whether it ends an episode."""
        return self.terminated or self.truncated

    def as_step(self, *, clip_rewards: bool) -> Experience:
        """Return a told turn as a step of one copy."""
        reward = np.sign(self.reward) if clip_rewards else self.reward
        return Experience(
            obs=self.obs,
            action=self.action,
            reward=np.array([reward], np.float32),
            discount=np.array([not self.terminated], np.float32),
            next_obs=self.next_obs,
            last=np.array([self.is_last]),
            extras=dict(self.extras),
        )


@dataclasses.dataclass
class _Stream:
    actor_state: State
    """Its recurrent state and its exploration noise."""
    waiting: collections.deque[Turn] = dataclasses.field(default_factory=collections.deque)
    released: Turn | None = None
    """The latest turn that was released, unless its trace has ended."""
    episode_return: float = 0.0
    episode_length: int = 0
    latest_id: int = -1
    """That of the latest turn which counts in those two."""
    has_warned: bool = False

    def count(self, turn: Turn) -> None:
        """Add the next turn to the episode under way, and to the trace that it goes on from."""
        if turn.starts_episode:
            self._begin_episode()
        self.latest_id = turn.id
        if turn.next_obs is None:
            self.released = None
            return
        if self.released is not None and _goes_on_from(self.released, turn):
            turn.previous_id = self.released.id
        self.released = None if turn.is_last else turn
        self.episode_return += turn.reward
        self.episode_length += 1
        if turn.is_last:
            turn.episode = self.episode_return, self.episode_length
            self._begin_episode()

    def _begin_episode(self) -> None:
        self.episode_return = 0.0
        self.episode_length = 0


class Streams:
    """Has an agent decide for each stream, and releases each result once those before it are in.

    Every method checks all its arguments before it changes anything.

    Attributes:
        released: The turns that may be learned from, for the caller to take from the left.
    """

    def __init__(self, agent: PolicyAgent, most_open: int, most_streams: int | None) -> None:
        self.released: collections.deque[Turn] = collections.deque()
        self._agent = agent
        self._actor = agent.as_actor()
        self._most_open = most_open
        self._most_streams = most_streams
        self._streams: dict[StreamName, _Stream] = {}
        self._open: dict[int, Turn] = {}
        self._from_before: dict[int, Turn] = {}
        self._held = 0
        self._next_id = 0
        self._mask_layout = MaskLayout(agent.action_space)
        self._reporter = _Reporter(agent.observation_space, 0)
        self._readers = {
            (name, terminal): observation_reader(
                agent.observation_space, self._reporter, terminal=terminal, path=name
            )
            for name, terminal in (("obs", False), ("next_obs", False), ("next_obs", True))
        }

    def open_ids(self) -> list[int]:
        """Return the ids of the decisions that have no result yet, oldest first."""
        return [*self._from_before, *self._open]

    def ask(
        self,
        obs: NestLike,
        action_mask: NestLike | None,
        name: StreamName,
        starts_episode: bool,
        explores: bool,
    ) -> Turn:
        """Return a new open turn."""
        name = self._checked_name(name)
        self._check_has_room()
        batch = self._read_obs("obs", obs)
        mask = self._read_mask(MASK, action_mask, obs)
        if mask is None and self._agent.trained_with_masks:
            raise InputError(
                f"this policy learns under action masks, so give {MASK} with each ask, even if all "
                f"{self._mask_layout.size} options are legal"
            )
        stream = self._streams.get(name) or _Stream(self._first_actor_state())
        self._actor.load_state_dict(stream.actor_state)
        if starts_episode:
            self._actor.restart()
        step = self._agent.act(batch, mask) if explores else self._actor.act(batch, mask, None)
        stream.actor_state = self._actor.state_dict()
        self._streams[name] = stream

        extras = {**step.info, **({} if mask is None else {MASK: mask})}
        turn = Turn(self._next_id, name, batch, step.action, extras, starts_episode)
        self._next_id += 1
        if stream.waiting and stream.waiting[-1].next_mask is None:
            stream.waiting[-1].next_mask = self._all_legal() if mask is None else mask
        self._open[turn.id] = turn
        stream.waiting.append(turn)
        self._held += 1
        self._release(stream)
        return turn

    def tell(
        self,
        id: int,
        reward: ArrayLike,
        next_obs: NestLike,
        terminated: bool,
        truncated: bool,
        info: Mapping[str, Any] | None,
    ) -> None:
        """Give an open turn its result."""
        turn = self._open_turn(id)
        try:
            number = read_reward(reward, self._reporter)
            plain_info = _plain(read_info(info))
        except Fault as fault:
            raise InputError(str(fault)) from None
        terminated = check_flag("terminated", terminated)
        truncated = check_flag("truncated", truncated)
        batch = self._read_obs("next_obs", next_obs, terminal=terminated)
        is_last = terminated or truncated
        own_mask = self._read_mask("next_obs", None, next_obs, final=is_last)
        if is_last and id in self._open:
            self._end_episode(turn)

        turn.reward = number
        turn.next_obs = batch
        turn.terminated = terminated
        turn.truncated = truncated
        turn.info = plain_info if is_last else {}
        if own_mask is not None or is_last:  # The next ask's is of another episode.
            turn.next_mask = own_mask
        self._close(turn)

    def drop(self, id: int) -> None:
        """Close an open turn without a result."""
        turn = self._open_turn(id)
        turn.is_dropped = True
        self._close(turn)

    def state_dict(self) -> State:
        """Return all turns that have not been taken yet."""
        waiting = [turn for stream in self._streams.values() for turn in stream.waiting]
        return {
            "version": _VERSION,
            "next_id": self._next_id,
            "episodes": [
                [name, stream.episode_return, stream.episode_length, stream.latest_id]
                for name, stream in self._streams.items()
            ],
            "released": [stored_turn(turn) for turn in self.released],
            "waiting": [stored_turn(turn) for turn in (*self._from_before.values(), *waiting)],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on after a restart. Decisions may have been lost since, so every trace starts anew.

        A turn that was open can still be told. None waits for it, since it may never be.
        """
        check_version("the learner's state", state["version"], _VERSION)
        # An id that was given out after the checkpoint must never stand for another decision.
        self._next_id = max(state["next_id"] + _ID_GAP, time.time_ns() // 1000)
        self.released += [restored_turn(each, self._agent) for each in state["released"]]
        for name, *episode in state.get("episodes", ()):
            stream = self._streams[name] = _Stream(self._first_actor_state())
            stream.episode_return, stream.episode_length, stream.latest_id = episode
        waiting = [restored_turn(each, self._agent) for each in state["waiting"]]
        self._release_past_open_turns(waiting)
        still_open = [turn for turn in waiting if turn.next_obs is None and not turn.is_dropped]
        still_open.sort(key=lambda turn: turn.id)
        self._from_before = {turn.id: turn for turn in still_open[-self._most_open :]}

    def _release_past_open_turns(self, waiting: list[Turn]) -> None:
        """An open turn counts in its episode once it is told, unless a later one has by then."""
        newest_result = {turn.stream: turn.id for turn in waiting if turn.next_obs is not None}
        for turn in waiting:
            if turn.id <= newest_result.get(turn.stream, -1):
                self._count_unless_overtaken(turn)
            if turn.next_obs is not None:
                self.released.append(turn)
        for stream in self._streams.values():
            stream.released = None

    def _count_unless_overtaken(self, turn: Turn) -> None:
        stream = self._streams.get(turn.stream)
        if stream is not None and stream.latest_id < turn.id:
            stream.count(turn)

    def _close(self, turn: Turn) -> None:
        if self._from_before.pop(turn.id, None) is None:
            del self._open[turn.id]
            self._release(self._streams[turn.stream])
            self._warn_if_held_up(turn.stream)
        elif not turn.is_dropped:
            self._count_unless_overtaken(turn)
            self.released.append(turn)

    def _release(self, stream: _Stream) -> None:
        while stream.waiting and self._is_complete(stream.waiting[0]):
            turn = stream.waiting.popleft()
            self._held -= 1
            stream.count(turn)
            if not turn.is_dropped:
                self.released.append(turn)

    def _warn_if_held_up(self, name: StreamName) -> None:
        stream = self._streams[name]
        if stream.has_warned or len(stream.waiting) < _LONG_QUEUE:
            return
        # A plant that is merely slow has most of them open.
        if len(stream.waiting) - len(self._open) >= _LONG_QUEUE:
            stream.has_warned = True
            _log.warning(
                "The results of stream %r wait for decision %d, and nothing is learned from them "
                "meanwhile. If its result is lost, drop it.",
                name,
                stream.waiting[0].id,
            )

    def _is_complete(self, turn: Turn) -> bool:
        """A target needs the legal actions after a step, which come with the next ask."""
        if turn.id in self._open:
            return False
        needs_mask = self._agent.needs_next_mask and MASK in turn.extras
        return turn.is_dropped or turn.is_last or not needs_mask or turn.next_mask is not None

    def _end_episode(self, turn: Turn) -> None:
        """Have the stream's next decision start afresh, or check that it did."""
        stream = self._streams[turn.stream]
        later = [each for each in stream.waiting if each.id > turn.id]
        if not later:
            stream.actor_state = self._first_actor_state()
        elif self._agent.state_size and not later[0].starts_episode:
            raise InputError(
                f"decision {turn.id} ends an episode, but the recurrent policy took its memory "
                f"into decision {later[0].id}. Where results come late, ask with "
                "episode_start=True at the start of each episode"
            )

    def _first_actor_state(self) -> State:
        self._actor.restart()
        return self._actor.state_dict()

    def _checked_name(self, name: object) -> StreamName:
        if not isinstance(name, int | np.integer | str):
            raise InputTypeError(f"stream must be a whole number or a string, got {name!r:.80}")
        checked = str(name) if isinstance(name, str) else int(name)
        if checked not in self._streams and len(self._streams) == self._most_streams:
            raise InputError(
                f"a recurrent network replays each stream from a memory of its own, and this run "
                f"has num_envs={self._most_streams} of them, so there is none for {name!r}. Start "
                "the run with num_envs set to the number of streams"
            )
        return checked

    def _check_has_room(self) -> None:
        if self._held >= self._most_open:
            raise InputError(
                f"{self._held:,} decisions are open, or wait behind one that is, and the limit is "
                f"max_open={self._most_open:,}. Tell or drop them; the oldest are "
                f"{list(self._open)[:3]}"
            )

    def _open_turn(self, id: object) -> Turn:
        if isinstance(id, bool) or not isinstance(id, int | np.integer):
            raise InputTypeError(f"id must be the id of a decision, got {id!r:.80}")
        turn = self._open.get(int(id)) or self._from_before.get(int(id))
        if turn is None:
            raise InputError(
                f"no decision with the id {id} is open: it was told or dropped already, was never "
                "asked for, or was asked for after the last checkpoint before a restart"
            )
        return turn

    def _read_obs(self, name: str, obs: object, *, terminal: bool = False) -> Nest:
        """Return a batch of one, which the user's later writes to ``obs`` miss."""
        try:
            checked = self._readers[name, terminal](obs)
        except Fault as fault:
            raise InputError(str(fault)) from None
        return map_space(
            lambda _, leaf: np.array(leaf)[None], self._agent.observation_space, checked
        )

    def _read_mask(
        self, name: str, mask: NestLike | None, obs: NestLike, *, final: bool = False
    ) -> np.ndarray | None:
        if mask is not None:
            return self._mask_layout.read(name, mask)[None]
        if not (self._agent.action_masks and self._mask_layout.size):
            return None
        own = mask_in_observation(obs, self._mask_layout, (), final=final)
        return None if own is None else own[None]

    def _all_legal(self) -> np.ndarray:
        return np.ones((1, self._mask_layout.size), bool)


class _Reporter(Inspector):
    """Warns once of each value that is wrong, but can be used."""

    def where(self) -> str:
        return "reports to the learner"


def check_flag(name: str, value: object) -> bool:
    """Return a bool, or 0 or 1, as a bool."""
    if not (isinstance(value, int | np.bool_ | np.integer) and value in (0, 1)):
        raise InputTypeError(f"{name} must be True or False, got {value!r:.80}")
    return bool(value)


def _goes_on_from(before: Turn, turn: Turn) -> bool:
    pairs = zip(leaves(before.next_obs), leaves(turn.obs), strict=True)
    return not turn.starts_episode and all(np.array_equal(*pair) for pair in pairs)


def _plain(info: Info) -> Info:
    """Return what a table, and so a checkpoint, can hold of an info."""
    plain = map_info(lambda value: info_value({"": value}, ""), info)
    return {
        str(key): _plain(value) if isinstance(value, dict) else value
        for key, value in plain.items()
    }


def stored_turn(turn: Turn) -> State:
    """Return a turn as arrays and JSON values."""
    nests = {name: vars(turn)[name] for name in ("obs", "action", "next_obs")}
    return {**vars(turn), **{name: leaves(nest) for name, nest in nests.items()}}


def restored_turn(stored: Mapping[str, Any], agent: PolicyAgent) -> Turn:
    """Undo :func:`stored_turn`."""
    actor = agent.as_actor()
    structure = actor.observations.structure
    is_told = stored["next_obs"][0] is not None
    turn = Turn(**stored)
    turn.obs = pack(structure, stored["obs"])
    turn.action = pack(actor.head.spec, stored["action"])
    turn.next_obs = pack(structure, stored["next_obs"]) if is_told else None
    return turn
