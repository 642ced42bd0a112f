"""What the training loop needs from a source of experience."""

import types
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from parl_algos._base.spelling import option
from parl_algos._base.types import Nest
from parl_algos.agents import ReplayAgent
from parl_algos.errors import InputError, UserError


class _EpisodeFields(NamedTuple):
    step: int
    episode_return: float
    episode_length: int
    copy: int


class Episode(_EpisodeFields):
    """A finished episode: a whole game, at its true score. It unpacks into its first four fields.

    Attributes:
        step: The step, counted over all copies, on which it ended. No two episodes share one.
        episode_return: The sum of the environment's own rewards.
        episode_length: Its number of steps.
        copy: The environment copy that played it.
        info: The ``info`` of its last step. That of an Atari game is empty.
    """

    info: Mapping[str, Any] = types.MappingProxyType({})

    def __new__(
        cls,
        step: int,
        episode_return: float,
        episode_length: int,
        copy: int,
        info: Mapping[str, Any] | None = None,
    ) -> "Episode":
        """Keep ``info`` beside the tuple."""
        episode = super().__new__(cls, step, episode_return, episode_length, copy)
        episode.info = dict(info or {})
        return episode


class Acts(Protocol):
    """The least that a collector needs of an agent in order to step."""

    def act(self, obs: Nest) -> Nest:
        """Return the policy's actions for ``[N, ...]``."""

    def to_env(self, action: Nest) -> Nest:
        """Map them to the environment's units."""


class Feed(Protocol):
    """Gives an agent experience, and has it learn."""

    steps: int
    """The steps taken so far, over all copies."""

    def advance(self, progress: float) -> tuple[list[Episode], dict[str, float]]:
        """Collect and learn once, and return the episodes that ended and the losses.

        ``progress`` is the share of the run that is done. A checkpoint may follow any call.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return the feed's place, as arrays and JSON values."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to that place. The agent has been restored already."""

    def close(self) -> None:
        """Release environments and processes."""


class OfflineFeed:
    """A :class:`Feed` that only replays the memory of an off-policy agent. A step is one update.

    Args:
        agent: Its memory holds the data.
        checksum: Of the data. A state that had another is refused.
        former_checksum: What an earlier release made of the same data; it is accepted too.
    """

    def __init__(
        self, agent: ReplayAgent, checksum: int | None = None, former_checksum: int | None = None
    ) -> None:
        self._agent = agent
        self._checksum = checksum
        self._former_checksum = former_checksum
        self.steps = 0

    def advance(self, progress: float) -> tuple[list[Episode], dict[str, float]]:
        """Make one update, and return no episodes and its losses."""
        self.steps += 1
        return [], self._agent.replay(progress)

    def state_dict(self) -> dict[str, Any]:
        """Return the number of updates."""
        known = {} if self._checksum is None else {"checksum": self._checksum}
        return {"steps": self.steps, **known}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the number of updates.

        Raises:
            InputError: The state is of other data.
        """
        if state.get("checksum", self._checksum) not in (self._checksum, self._former_checksum):
            raise InputError(
                "The data set has changed since this run began, and a run keeps the rows that it "
                "began with. Put the earlier file back to resume. To learn from the new one, start "
                f"another run with {option('init_from')} set to this one."
            )
        self.steps = state["steps"]

    def close(self) -> None:
        """Do nothing: there is no environment."""


class CollectorError(UserError, RuntimeError):
    """A collector in another process keeps dying."""
