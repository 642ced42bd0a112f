"""Feeds, which give an agent experience: the collector, and the replay of a data set."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium.vector import VectorEnv

from parl_algos._base.attributes import declared
from parl_algos._base.messages import option
from parl_algos._base.nest import Nest, map_nest, named_leaves, take_rows, with_rows
from parl_algos.agents import ReplayAgent
from parl_algos.collect.episodes import Endings, Episode, Episodes
from parl_algos.data import Experience, PolicyStep
from parl_algos.data.actions import MASK, NEXT_MASK
from parl_algos.data.experience import EPISODE_OVER
from parl_algos.data.specs import is_finite
from parl_algos.data.teams import PRESENT
from parl_algos.env.batched import BatchedEnv
from parl_algos.env.infos import Info, batch_infos, has_lives, take_infos
from parl_algos.env.vector import ResumableVectorEnv
from parl_algos.errors import InputError, NonFiniteError, UserError

_log = logging.getLogger(__name__)


class Acts(Protocol):
    """The least that a collector needs of an agent in order to step."""

    def act(self, obs: Nest) -> PolicyStep | Nest:
        """Return the policy's actions for ``[N, ...]``, alone or with columns to record."""

    def to_env(self, action: Nest) -> Nest:
        """Map them to the environment's units."""


class _MaskUse(NamedTuple):
    """The attributes of a ``PolicyAgent`` that any other may have too, and their defaults."""

    action_masks: bool = False
    needs_next_mask: bool = False
    reads_any_mask_name: bool = True


class Feed(Protocol):
    """Gives an agent experience, and has it learn."""

    steps: int
    """The steps taken so far, over all copies."""

    def advance(self, progress: float) -> tuple[Sequence[Episode], dict[str, float]]:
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
        held_out: Rows of the data that the memory lacks, in the policy's units, to test on.
    """

    def __init__(
        self,
        agent: ReplayAgent,
        checksum: int | None = None,
        former_checksum: int | None = None,
        *,
        held_out: Experience | None = None,
    ) -> None:
        self.held_out = held_out
        self._agent = agent
        self._checksum = checksum
        self._former_checksum = former_checksum
        self.steps = 0

    def advance(self, progress: float) -> tuple[Sequence[Episode], dict[str, float]]:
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


class NonFiniteActionError(NonFiniteError):
    """The policy gave NaN or infinity, so it is at fault and the environment is not."""


class Collector:
    """A :class:`Feed` that steps a vector environment with an agent, in this process.

    A step's ``extras`` hold what the agent recorded as it acted. If the agent uses masks and the
    environment offers them, they also hold ``action_mask`` and, where the agent needs it,
    ``next_action_mask``. If a simulator spends a step on each reset, they hold ``present``, bool
    ``[N, 1]``. Where that is false the row is no step, and agents and memories pass over it.

    Args:
        env: From :func:`~parl_algos.env.make_env`, or a Gymnasium vector environment of your own,
            whose results are then checked in the same way. It is reset on the first step.
        agent: A :class:`~parl_algos.agents.PolicyAgent`; :meth:`step` needs only its ``act`` and
            ``to_env``.
        seed: Seeds the environment. None leaves that to ``make_env``.
        clip_rewards: Whether the agent gets only the sign of each reward.
        life_ends_return: Whether a fall in ``info["lives"]`` is terminal for the agent. The game
            goes on, and ``extras["episode_over"]`` marks its true end.

    Attributes:
        env: The environment.
        steps: The steps taken, over all copies.
        failed_between_updates: Whether an error in :meth:`advance` left the agent as its last
            update did. The rollout and the episodes under way are then dropped, and both the
            agent and the collector may be saved.

    Raises:
        InputError: A wrapper of ``env`` learns running statistics.
    """

    def __init__(
        self,
        env: VectorEnv,
        agent: Acts,
        *,
        seed: int | None = None,
        clip_rewards: bool = False,
        life_ends_return: bool = False,
    ) -> None:
        self.env: Any = env
        self._checked_env = env if isinstance(env, ResumableVectorEnv) else BatchedEnv(env)
        self.steps = 0
        self.failed_between_updates = False
        self._agent: Any = agent
        self._seed = seed
        self._clip_rewards = clip_rewards
        self._life_ends_return = life_ends_return
        self._needs_next_mask = declared(agent, _MaskUse).needs_next_mask
        self._obs: Nest | None = None
        self._mask: np.ndarray | None = None
        self._returns: np.ndarray = np.zeros(env.num_envs)
        self._clock = 0  # The steps of each copy.
        self._starts: np.ndarray = np.zeros(env.num_envs, np.int64)  # Of episodes, by that clock.
        self._lives: np.ndarray = np.zeros(env.num_envs, np.int64)

    def step(self) -> tuple[Experience, Sequence[Episode]]:
        """Step every copy once; return ``[N, ...]``, with the policy's actions, and what ended.

        Raises:
            NonFiniteError: An observation, an action or a reward is NaN or infinite.
            InputError: A value of the environment does not fit its space, or a mask has the wrong
                size or no legal action.
        """
        if self._obs is None:
            self._reset()
        obs = self._obs
        action, extras = self._act()
        env_action = self._agent.to_env(action)
        self._obs, reward, terminated, truncated, info = self._step_env(env_action)
        last = over = terminated | truncated
        self._returns = self._returns + reward
        self._clock += 1
        idle = self._checked_env.idle_rows
        if idle is not None:
            self._starts[idle] = self._clock
        next_obs = self._obs
        episodes = Episodes()
        if np.count_nonzero(over):  # For a few flags, `any` takes four times as long.
            next_obs = _successors(self._obs, over, info)
            episodes = Episodes([self._end_episodes(over, idle, info)])
        self.steps += len(reward) if idle is None else int(np.count_nonzero(~idle))
        if self._mask is not None:
            extras[MASK] = self._mask
            self._mask = info[MASK]
            if self._needs_next_mask:
                extras[NEXT_MASK] = info[NEXT_MASK]
        if self._life_ends_return and has_lives(info):
            terminated = terminated | self._lost_a_life(info["lives"], over)
            last = terminated | over
            extras[EPISODE_OVER] = over

        if idle is not None:
            # As an ending, so that no return and no recurrent state runs through an idle row.
            extras[PRESENT] = ~idle[:, None]
            terminated = terminated | idle
            last = last | idle
            if EPISODE_OVER in extras:
                extras[EPISODE_OVER] = over | idle
        reward = (np.sign(reward) if self._clip_rewards else reward).astype(np.float32)
        discount = (~terminated).astype(np.float32)
        return Experience(obs, action, reward, discount, next_obs, last, extras or ()), episodes

    def advance(self, progress: float) -> tuple[Sequence[Episode], dict[str, float]]:
        """Play one rollout and have the agent learn; return finished episodes and the losses."""
        endings = []
        self.failed_between_updates = False
        for _ in range(self._agent.rollout_steps):
            try:
                step, ended = self.step()
            except NonFiniteActionError:
                raise
            except BaseException:
                # Some copies may have stepped and others not, so all start anew.
                self._obs = None
                self._agent.restart()
                self.failed_between_updates = True
                raise
            self._agent.observe(step)
            endings += Episodes.of(ended).parts
        return Episodes(endings), self._agent.update(progress)

    def state_dict(self) -> dict[str, Any]:
        """Return each copy's place in its episode, and its score so far."""
        return {
            "steps": self.steps,
            "env": None if self._obs is None else self._checked_env.state_dict(),
            "returns": self._returns.copy(),
            "lengths": self._clock - self._starts,
            "lives": self._lives.copy(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to that place or, where the environment cannot, start new episodes."""
        self.steps = state["steps"]
        self._returns = np.array(state["returns"])
        self._starts = self._clock - np.array(state["lengths"])
        self._lives = np.array(state["lives"])
        stored = state["env"]
        self._obs = None if stored is None else self._checked_env.load_state_dict(stored)
        if self._obs is not None:
            self._find_masks()
        elif self.steps:
            _log.warning("This environment's state cannot be restored, so its episodes start anew.")
            self._agent.restart()

    def close(self) -> None:
        """Close the environment."""
        self.env.close()

    def _step_env(self, action: Nest) -> tuple[Any, ...]:
        env = self._checked_env
        reads_every_info = self._mask is not None or self._life_ends_return
        return env.step(action) if reads_every_info else env.step_lean(action)

    def _reset(self) -> None:
        seed = self._seed
        if seed is not None and self.steps:  # A resumed run must not replay its first games.
            seed = int(np.random.SeedSequence([seed, self.steps]).generate_state(1)[0])
        obs, info = self._checked_env.reset(seed=seed)
        self._find_masks()
        self._obs = obs
        self._returns[:] = 0
        self._starts[:] = self._clock
        if self._life_ends_return:
            self._lives[:] = info["lives"] if has_lives(info) else 0

    def _find_masks(self) -> None:
        use = declared(self._agent, _MaskUse)
        if not use.action_masks:
            return
        self._mask = self._checked_env.report_action_masks(
            final=use.needs_next_mask, any_name=use.reads_any_mask_name
        )

    def _act(self) -> tuple[Nest, dict[str, np.ndarray]]:
        """Return the agent's actions, and the extras that it recorded."""
        if self._mask is None:
            step = self._agent.act(self._obs)
        else:
            step = self._agent.act(self._obs, action_mask=self._mask)
        if not isinstance(step, PolicyStep):
            step = PolicyStep(step)
        _check_finite(step.action)
        return step.action, dict(step.info)

    def _end_episodes(self, over: np.ndarray, idle: np.ndarray | None, info: Info) -> Endings:
        """Return the episodes that the latest step ended, and count anew in their copies."""
        copies = np.flatnonzero(over)
        own_steps = copies + 1 if idle is None else np.cumsum(~idle)[copies]
        infos = take_infos(_final_infos(info), copies, len(over))
        if self._mask is not None:  # The environment did not give these.
            infos = {key: column for key, column in infos.items() if key not in (MASK, NEXT_MASK)}
        lengths = self._clock - self._starts[copies]
        endings = Endings(self.steps + own_steps, self._returns[copies], lengths, copies, infos)
        self._returns[over] = 0
        self._starts[over] = self._clock
        return endings

    def _lost_a_life(self, lives: np.ndarray, over: np.ndarray) -> np.ndarray:
        # Where the game is over, the count is that of the next game.
        lost = (lives < self._lives) & ~over
        self._lives = np.array(lives, np.int64)
        return lost


def _successors(obs: Nest, over: np.ndarray, info: Mapping[str, Any]) -> Nest:
    """Return ``obs``, but with the final observation of each copy that has just been reset."""
    finals = info["final_obs"]
    if not (isinstance(finals, np.ndarray) and finals.dtype.hasobject):  # It is a batch.
        return with_rows(obs, over, take_rows(finals, over))
    successors = map_nest(np.array, obs)
    for copy in np.flatnonzero(over).tolist():
        _put_row(successors, copy, finals[copy])
    return successors


def _final_infos(info: Info) -> Info:
    finals = info.get("final_info", {})
    return finals if isinstance(finals, dict) else batch_infos([each or {} for each in finals])


def _put_row(batch: Nest, index: int, row: Nest) -> None:
    map_nest(lambda part, value: part.__setitem__(index, value), batch, row)


def _check_finite(action: Nest) -> None:
    for path, array in [("", action)] if isinstance(action, np.ndarray) else named_leaves(action):
        if array.dtype.kind == "f" and not is_finite(array):
            index = tuple(np.argwhere(~np.isfinite(array))[0])
            name = f"the policy's action {path!r}" if path else "the policy's action"
            raise NonFiniteActionError(f"{name} is {array[index]} in copy {index[0]}")
