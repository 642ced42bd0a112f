"""MAPPO's agent."""

from typing import Any

import numpy as np
from gymnasium import spaces

from parl_algos.agents.advantages import TeamBatch, TeamRollout, TeamSource
from parl_algos.agents.policy import losses_of
from parl_algos.agents.rollout import RolloutAgent
from parl_algos.agents.team import TeamAgent
from parl_algos.algorithms import RolloutAlgorithm
from parl_algos.data.teams import AGENTS, global_state
from parl_algos.errors import InputError


class TeamRolloutAgent(TeamAgent, RolloutAgent):
    """A :class:`RolloutAgent` for all agents of a PettingZoo environment.

    ``predict`` and ``sample`` map a dict of observations, by agent, to a dict of actions. Agents
    that are away are left out of both, and ``action_mask`` is such a dict too.

    The algorithm's ``value(obs, state)`` gives ``[B, agents]``. In its batches, ``advantage``,
    ``returns`` and the like have one number for each turn that an agent took.

    The spaces are those that ``make_env`` gives. The other arguments and the errors are those of
    :class:`RolloutAgent`, but the model cannot be recurrent.
    """

    def __init__(
        self,
        algorithm: RolloutAlgorithm,
        observation_space: spaces.Dict,
        action_space: spaces.Dict,
        **options: Any,
    ) -> None:
        super().__init__(algorithm, observation_space, action_space, **options)
        if self.state_size:
            raise InputError("a team's model with a state_size is for qmix; mappo has no memory")
        self._own_actor.extras, self._keeps_graph = (), False

    def update(self, progress: float = 0.0) -> dict[str, float]:
        """Have the algorithm learn from the rollout, and return its losses by name."""
        steps, actor = self._steps, self._own_actor
        self._drop_rollout()
        if not steps:
            return {}
        rollout = TeamRollout(steps, self._gamma, self._gae_lambda)
        rollout.reward = self._scaled(rollout.reward)

        def estimate() -> None:
            rollout.estimate_advantages(self._team_values)

        source = TeamSource(rollout.columns, actor, self.rng, progress, estimate)
        source.state_tensors = self._state_tensors
        batch = TeamBatch(source, np.arange(len(rollout.reward)).reshape(len(steps), -1))
        with actor.inference():
            batch.record_log_probs(self.alg)
        estimate()
        with actor.exclusive():
            update = self._learn_from(batch)
        self._measure(rollout.rows.obs)
        return losses_of(update, self.alg)

    def _team_values(self, obs: Any) -> np.ndarray:
        with self._own_actor.inference():
            own = self._own_actor.tensors(obs[AGENTS])
            return self.alg.value(own, self._state_tensors(global_state(obs))).numpy()
