"""The agent of MADDPG and QMIX."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from paddle import Tensor

from parl_algos._base.messages import option
from parl_algos._base.nest import join_rows, map_nest, take_rows
from parl_algos.agents.actor import TeamActor
from parl_algos.agents.observations import Observations
from parl_algos.agents.replay import ReplayAgent
from parl_algos.agents.team import TeamAgent
from parl_algos.algorithms import ReplayAlgorithm
from parl_algos.data import Experience
from parl_algos.data.specs import SpecNest
from parl_algos.data.teams import AGENTS, PRESENT, REWARDS, TERMINATED, global_state
from parl_algos.errors import InputError
from parl_algos.ops.heads import ActionHead, is_bounded_box

_log = logging.getLogger(__name__)


class TeamReplayAgent(TeamAgent, ReplayAgent):
    """A :class:`ReplayAgent` for all agents of a PettingZoo environment, with one memory for all.

    ``predict`` and ``sample`` are as :class:`TeamRolloutAgent`'s. The algorithm's batches have
    observations and actions by agent, the team's mean reward, and these further extras:

    ============================= ==============================================================
    ``state``, ``next_state``     the global states
    ``rewards``                   each agent's, ``[B, agents]`` in alphabetical order
    ``present``, ``next_present`` likewise: 1 if it acted, and 1 if it has a future to bootstrap
    ``turns``                     a list: in how many rows each agent acted
    ``is_step``                   for an algorithm that sets ``learns_from_episodes``, whose rows
                                  are ``batch_size`` padded episodes: ``[batch_size, T]``
    ============================= ==============================================================

    The spaces are those that ``make_env`` gives. The other arguments and the errors are those of
    :class:`ReplayAgent`, but ``n_step`` must be 1.
    """

    def __init__(
        self,
        algorithm: ReplayAlgorithm,
        observation_space: spaces.Dict,
        action_space: spaces.Dict,
        **options: Any,
    ) -> None:
        super().__init__(algorithm, observation_space, action_space, **options)
        if self._n_step != 1:
            raise InputError(f"n_step must be 1 for several agents, got {self._n_step}")
        self.state_size = self._own_actor.state_size
        self._state: Tensor | None = None  # Of each copy that is being trained on.
        self._has_episode = False
        self._has_warned_of_memory = False

    @staticmethod
    def check_action_space(space: spaces.Space, algorithm: str) -> None:
        """Raise an ``InputError`` unless each agent has a ``Discrete`` or a bounded ``Box``."""
        for name, part in getattr(space, "spaces", {}).items():
            if not (isinstance(part, spaces.Discrete) or is_bounded_box(part)):
                raise InputError(
                    f"{algorithm} needs a Discrete or a bounded Box action for each agent, but "
                    f"{name!r} has {part}. Use mappo, which takes it."
                )

    def act(self, obs: Any, action_mask: np.ndarray | None = None) -> Any:
        """Return training actions, by agent: uniform legal ones during the warm-up."""
        actor = self._own_actor
        step = actor.step(obs[AGENTS], self._state, action_mask, self.rng)
        self._state = step.state
        if self._acts_uniformly():
            return actor.head.uniform(len(obs[PRESENT]), self.rng, action_mask)
        return map_nest(_within_bounds, step.action)

    def observe(self, step: Experience, first_copy: int = 0) -> None:
        """Append one step of the copies from ``first_copy`` on to the memory.

        Raises:
            InputError: The algorithm learns from whole episodes, and the first overflow the memory.
        """
        super().observe(step, first_copy)
        if not self._has_episode:
            self._check_episode_fits()
        self._has_episode |= bool(step.last.any())
        self.pass_on(step)

    def pass_on(self, step: Experience) -> None:
        """Reset the recurrent state of the copies whose episodes ended at ``step``."""
        if self._state is not None and step.last.any():
            self._state = self._state * self._own_actor.tensor(~step.last[:, None])

    def replay(self, progress: float = 0.0) -> dict[str, float]:
        """Make one update from a sample of the memory, once there is anything to sample."""
        if not getattr(self.alg, "learns_from_episodes", False):
            return super().replay(progress)
        if not self._has_episode:
            return {}
        self.alg.progress = progress
        try:
            episodes = self._memory().sample_episodes(self._batch_size)
        except InputError:  # Each episode has lost its start, or is still under way.
            self._warn_of_small_memory()
            return {}
        return self._update(self._from_stored(_padded(episodes)))[0]

    def restart(self) -> None:
        """Drop the recurrent state."""
        super().restart()
        self._state = None

    def acting_state(self) -> dict[str, Any]:
        """Return each copy's recurrent state."""
        return {"recurrent_state": None if self._state is None else self._state.numpy()}

    def load_acting_state(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`acting_state` returned."""
        saved = state["recurrent_state"]
        self._state = None if saved is None else self._own_actor.tensor(saved)

    def state_dict(self) -> dict[str, Any]:
        """Return all that acting and learning depend on, except the memory."""
        return {**super().state_dict(), **self.acting_state(), "has_episode": self._has_episode}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned."""
        super().load_state_dict(state)
        self.load_acting_state(state)
        self._has_episode = state["has_episode"]

    def _check_episode_fits(self) -> None:
        rows = self._memory().max_size
        if self.steps > rows and getattr(self.alg, "learns_from_episodes", False):
            raise InputError(
                f"{type(self.alg).__name__} learns from whole episodes, and the memory's {rows:,} "
                f"rows are full before one has ended. Raise {option('memory_size')} to twice an "
                f"episode's length times {option('num_envs')}, or give the episodes a time limit"
            )

    def _warn_of_small_memory(self) -> None:
        if not self._has_warned_of_memory:
            self._has_warned_of_memory = True
            _log.warning(
                "Updates are skipped while the memory holds no whole episode. Keep %s / %s at "
                "twice an episode's length or more.",
                option("memory_size"),
                option("num_envs"),
            )

    def _build_actor(self, observations: Observations, head: ActionHead) -> TeamActor:
        return TeamActor(self.alg, observations, head)

    def _observation_spec(self) -> SpecNest:
        normalize = self._normalizes_obs
        return Observations(self.observation_space, normalize=normalize, keep_uint8=True).spec

    def _as_tensors(self, rows: Experience) -> Experience:
        obs, next_obs, tensor = rows.obs, rows.next_obs, self._own_actor.tensor
        reward = next_obs[REWARDS].mean(axis=1)  # Without what is paid to agents that are away.
        own = rows._replace(obs=obs[AGENTS], reward=reward, next_obs=next_obs[AGENTS])
        batch = super()._as_tensors(own)
        present = obs[PRESENT] > 0
        # An agent that was cut off by a time limit is no longer present, but has a future.
        next_present = (next_obs[PRESENT] > 0) | (present & (next_obs[TERMINATED] == 0))
        extras = {
            **dict(batch.extras),
            "state": self._state_tensors(global_state(obs)),
            "next_state": self._state_tensors(global_state(next_obs)),
            "rewards": tensor(self._scaled(next_obs[REWARDS])),
            "present": tensor(present),
            "next_present": tensor(next_present),
            "turns": present.sum(axis=0).tolist(),
        }
        if "is_step" in rows.extras:
            extras["is_step"] = tensor(rows.extras["is_step"])
        return batch._replace(extras=extras)


def _within_bounds(action: np.ndarray) -> np.ndarray:
    return action.clip(-1, 1) if action.dtype.kind == "f" else action


def _padded(episodes: list[Experience]) -> Experience:
    """Join episodes into ``[B * T, ...]``, with each one's last step repeated up to T."""
    lengths = np.array([len(episode.reward) for episode in episodes])[:, None]
    starts = lengths.cumsum(axis=0) - lengths
    steps = np.arange(lengths.max())
    rows = take_rows(join_rows(episodes), (starts + np.minimum(steps, lengths - 1)).ravel())
    return rows._replace(extras={"is_step": steps < lengths})
