"""The agent of every on-policy algorithm."""

import functools
import logging
import math
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import paddle
from gymnasium import spaces
from paddle import Tensor

from parl_algos._base.checks import LONGEST_EPISODE, check_count, check_model_method, check_number
from parl_algos._base.nest import Nest, State, leaves, pack, stack_rows, take_rows
from parl_algos.agents.action_checks import check_drawn_actions
from parl_algos.agents.actor import SamplingActor
from parl_algos.agents.advantages import Rollout, steps_of_windows
from parl_algos.agents.demos import pretrain
from parl_algos.agents.observations import Observations
from parl_algos.agents.policy import PolicyAgent, losses_of
from parl_algos.algorithms import RolloutAlgorithm, RolloutBatch
from parl_algos.algorithms.batch import Source
from parl_algos.algorithms.pretraining import Pretraining
from parl_algos.data import Experience, PolicyStep, Trajectory
from parl_algos.data.experience import EPISODE_OVER, RECURRENT_STATE
from parl_algos.data.migrations import steps_of_episodes
from parl_algos.data.teams import GLOBAL_STATE, PRESENT
from parl_algos.errors import InputError, InputTypeError
from parl_algos.models.network import forward, traits_of
from parl_algos.ops.device import is_accelerator
from parl_algos.ops.heads import ActionHead
from parl_algos.ops.tensors import read

_log = logging.getLogger(__name__)
# A pass without gradients takes no more numbers of observations at once, to bound its memory.
_MOST_NUMBERS = 2**22
_MOST_ROWS = 2048  # Beyond, a small network's activations leave the cache.
_LONG_EPISODE = 2000
_ENDLESS_EPISODE = 5000
_REMEDY = "Give the environment a time limit (max_episode_steps), or use ppo or a2c."


class RolloutAgent(PolicyAgent):
    """Drives any :class:`~parl_algos.algorithms.RolloutAlgorithm`: PPO, A2C, REINFORCE, MAPPO.

    It samples from the policy, in any action space and under any masks. After each rollout it
    estimates the advantages, and gives the algorithm a
    :class:`~parl_algos.algorithms.RolloutBatch`. A turn whose reward is not yet known in full waits
    for a later rollout: that of an agent which is away or, under REINFORCE, of an
    unfinished episode.

    The other arguments are those of :class:`PolicyAgent`.

    Args:
        rollout_steps: The steps of each environment copy in one update. An algorithm with
            ``episodes_per_update`` goes by that instead.
        gamma: The discount.
        gae_lambda: The decay of the advantage's trace.
        action_masks: Whether to use the masks that an environment offers.
        lagged: Whether copies of the agent, with older weights, choose the actions. Acting then
            records their log-probabilities, by which the algorithm can correct for that.

    Raises:
        InputError: A number is out of range, or a space is of another kind.
        InputTypeError: The algorithm is of another kind, or its model lacks a method.
    """

    alg: RolloutAlgorithm
    _own_actor: SamplingActor

    def __init__(
        self,
        algorithm: RolloutAlgorithm,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        rollout_steps: int = 128,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        action_masks: bool = True,
        lagged: bool = False,
        **options: Any,
    ) -> None:
        if not isinstance(algorithm, RolloutAlgorithm):
            raise InputTypeError(
                f"algorithm must be a RolloutAlgorithm, got {type(algorithm).__name__}"
            )
        self._gamma = check_number("gamma", gamma, 0, 1)
        options |= {"gamma": gamma, "action_masks": action_masks}
        super().__init__(algorithm, observation_space, action_space, **options)
        self.rollout_steps = check_count("rollout_steps", rollout_steps)
        self._gae_lambda = check_number("gae_lambda", gae_lambda, 0, 1)
        self._lagged = lagged
        self._steps: list[Experience] = []
        self._latest: PolicyStep | None = None
        self._episodes: _EpisodeCount | None = None
        if algorithm.episodes_per_update is not None:
            self._episodes = _EpisodeCount(type(algorithm).__name__)
            self.rollout_steps = 1
        if self._team is not None and (lagged or self._episodes):
            raise InputError("several agents learn from plain rollouts; use mappo")
        self._choose_what_acting_keeps()

    def act(self, obs: Nest, action_mask: np.ndarray | None = None) -> PolicyStep:
        """Sample training actions for ``[N, ...]``; continuous ones are not yet clipped.

        ``action_mask`` is bool ``[N, mask_size]``; by default any that the observations hold.
        """
        self._latest = super().act(obs, action_mask)
        return self._latest

    def observe(self, step: Experience, first_copy: int = 0) -> None:
        """Add the step that followed :meth:`act`, of all copies at once, to the rollout.

        Raises:
            InputError: Its actions are not in the policy's units, as :meth:`act` gave them; or the
                algorithm needs whole episodes, and one has passed 100,000 steps.
        """
        drawn, _, recorded = self._latest or (None, None, {})
        if step.action is not drawn and not self._lagged:
            check_drawn_actions(step.action, drawn, self._own_actor.head)
        self._latest = None
        # A loop of the user's own may not pass on what acting recorded.
        extras = {EPISODE_OVER: step.last, **recorded, **dict(step.extras)}
        step = self._with_columns(Experience(*step[:-1], extras))
        if self._steps and len(self._steps[0].last) != len(step.last):
            self._drop_rollout()  # They were restored from a run with other copies.
        if self._episodes:
            present = extras.setdefault(PRESENT, np.ones((len(step.last), 1), bool))
            self._episodes.add(step.last, present[:, 0])
        self._note_masks(extras)
        self._measure_rewards(step)
        self._own_actor.end_episodes(extras[EPISODE_OVER])
        self._steps.append(step)

    def update(self, progress: float = 0.0) -> dict[str, float]:
        """Have the algorithm learn from the rollout, and return its losses by name, if any.

        Raises:
            InputError: The algorithm needs whole episodes, half the run is over, and the first
                have not ended in 5,000 steps.
        """
        if self._episodes and not self._episodes.take(self.alg.episodes_per_update, progress):
            return {}
        steps = self._steps
        self._steps = []
        if not steps:
            return {}
        rollout = self._as_rollout(steps)
        losses = self._learn_from(rollout, progress)
        self._steps = rollout.waiting_steps()
        # Only now, so that the whole rollout was normalised alike.
        self._measure(rollout.columns["obs"], {**rollout.columns, PRESENT: _by_row(rollout)})
        return losses

    def learn(self, batch: Experience | Trajectory) -> dict[str, float]:
        """Make one update of REINFORCE from windows ``[B, T, ...]``, in the policy's units.

        A recurrent state is zero at each window's start and at each episode's. Episodes that do
        not finish inside their window add no loss; if none finishes, the result is empty. An
        ``Experience`` may hold masks, as ``extras["action_mask"]``.

        Raises:
            InputTypeError: ``batch`` is of another type, or the algorithm learns from rollouts.
            InputError: A shape does not fit.
        """
        if not self._episodes:
            raise InputTypeError(
                f"{type(self.alg).__name__} learns from the agent's own rollouts: call observe and "
                "update. For arrays, use the algorithm's learn."
            )
        rollout = self._as_rollout(steps_of_windows(batch))
        obs, _ = self._own_actor.observations.as_batch(rollout.columns["obs"])
        self._measure_if_first(obs, {})
        return self._learn_from(rollout, 0.0)

    def expect_lag(self) -> None:
        """From now on, take steps that older weights chose, as ``lagged`` does."""
        self._lagged = True
        self._choose_what_acting_keeps()

    def learn_from_demos(self, updates: int) -> None:
        """Clone the demonstrations. With rewards, fit the value, and prefer the better actions."""
        actor = self._own_actor
        pretraining = Pretraining(self.alg.model, actor.network, actor.head)
        demos = self._observed_demos()
        pretrain(pretraining, actor, demos, updates, self._gamma, self._scaled, self.rng)

    def restart(self) -> None:
        """Drop the rollout under way, and the recurrent state."""
        super().restart()
        self._drop_rollout()

    def state_dict(self) -> dict[str, Any]:
        """Return all that acting and learning depend on, the turns that wait included."""
        state = {**super().state_dict(), **self._own_actor.state_dict()}
        state.setdefault("recurrent_state", None)
        if self._steps and (self._episodes or self._team):
            state["waiting"] = self._stored_steps()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned."""
        super().load_state_dict(state)
        actor = self._own_actor
        actor.load_state_dict({"recurrent_state": state["recurrent_state"]})
        if "running" in state:
            obs = actor.observations.structure
            self._steps = steps_of_episodes(state, obs, actor.head.spec, self.state_size)
        else:
            self._steps = self._restored_steps(state["waiting"]) if "waiting" in state else []
        if self._episodes:
            self._episodes.recount(self._steps)

    def _build_actor(self, observations: Observations, head: ActionHead) -> SamplingActor:
        model = self.alg.model
        if traits_of(model).state_size:
            check_model_method(model, "policy_and_value(obs, state)", "a recurrent policy")
        return SamplingActor(model, observations, head, self.alg.network(head.space))

    def _choose_what_acting_keeps(self) -> None:
        """Weights stand still during a rollout, so one pass over it gives values and probabilities.

        Only a copy with older weights has to record its own.
        """
        actor = self._own_actor
        # Whole episodes bootstrap from no successor.
        actor.extras = (RECURRENT_STATE,) if self._episodes else (RECURRENT_STATE, "next_state")
        if self._lagged:
            actor.extras += ("log_prob",)
        actor.keeps_passes = self.alg.steps_once and not (self._lagged or self._episodes)

    def _drop_rollout(self) -> None:
        self._steps = []
        self._own_actor.begin_rollout()
        if self._episodes:
            self._episodes.recount([])

    def _as_rollout(self, steps: list[Experience]) -> Rollout:
        whole_episodes = self._episodes is not None
        return Rollout(
            steps, self._gamma, self._gae_lambda, self._scaled, whole_episodes=whole_episodes
        )

    def _learn_from(self, rollout: Rollout, progress: float) -> dict[str, float]:
        with self._own_actor.exclusive():
            batch = self._as_batch(rollout, progress)
            if not len(batch):
                return {}
            update = self.alg.update(batch)
        return losses_of(update, self.alg)

    def _as_batch(self, rollout: Rollout, progress: float) -> RolloutBatch:
        """Complete the rollout's columns, and return its counted rows."""
        actor = self._own_actor
        actor.begin_rollout()
        source = Source(rollout.columns, actor, self.rng, progress)
        source.has_usual_size = not self._episodes and bool(rollout.counted.all())
        source.has_idle_rows = not (source.has_usual_size or self._episodes or self._team)
        if self._team is not None:
            source.turns = _by_row(rollout)
            source.global_state = self._global_state_tensors
        grid = np.arange(math.prod(rollout.shape)).reshape(rollout.shape)
        counted_rows = rollout.counted.any(axis=2)
        batch = RolloutBatch(source, grid, None if counted_rows.all() else counted_rows)
        if self._episodes:
            rollout.sum_returns()
            return batch

        source.estimate_again = functools.partial(rollout.estimate_again, self._values)
        if self._team is not None:
            with actor.inference():
                source.record_log_probs_by_agent(grid)
            rollout.keep_earlier_log_probs()
            source.estimate_again()
            return batch

        source.timeline = rollout.timeline
        if self.alg.steps_once:
            # A traced loss makes a pass of its own, and an eager one reuses this.
            values = actor.traced_values(rollout.columns["obs"])
            if values is None and source.has_idle_rows:
                values = self._log_probs_and_values(source, grid)[1]
            elif values is None:
                values = cast(Tensor, batch.outputs.value).detach()
        else:
            log_prob, values = self._log_probs_and_values(source, grid)
            rollout.columns.setdefault("log_prob", log_prob)
        rollout.estimate_advantages(values, self._values)
        return batch

    def _log_probs_and_values(self, source: Source, grid: np.ndarray) -> list[np.ndarray]:
        actor = self._own_actor
        numbers = sum(leaf.size for leaf in leaves(source.columns["obs"]))
        parts = min(math.ceil(max(numbers / _MOST_NUMBERS, grid.size / _MOST_ROWS)), len(grid))
        log_probs = []
        values = []
        with actor.inference():
            for steps in np.array_split(grid, max(parts, 1)):
                batch = RolloutBatch(source, steps)
                distribution, value = batch.evaluate(actor.network)
                log_probs.append(distribution.log_prob(batch.action))
                values.append(value)
            return read([paddle.concat(log_probs), paddle.concat(values)])

    def _values(
        self, obs: Nest, state: np.ndarray | None, global_state: Nest | None
    ) -> np.ndarray | Tensor:
        actor = self._own_actor
        if state is None and self._team is None and not is_accelerator(actor.place):
            return actor.values(obs)
        for_critic = []
        if self._team is not None:
            for_critic = [self._global_state_tensors(obs if global_state is None else global_state)]
        with actor.inference():
            inputs = actor.tensors(obs)
            if state is None:
                return actor.network.value(inputs, *for_critic)
            return forward(actor.network, inputs, actor.tensor(state), True, *for_critic).value

    def _stored_steps(self) -> State:
        names = sorted(set.intersection(*(set(step.extras) for step in self._steps)))
        steps = [
            step._replace(extras={name: step.extras[name] for name in names})
            for step in self._steps
        ]
        columns = leaves(stack_rows(steps))
        return {"extras": names, "columns": {str(i): each for i, each in enumerate(columns)}}

    def _restored_steps(self, stored: Mapping[str, Any]) -> list[Experience]:
        obs = self._own_actor.observations.structure
        extras = dict.fromkeys(stored["extras"])
        for name in extras:
            if self._team is not None and name.endswith(GLOBAL_STATE):
                extras[name] = self._team.global_states.structure
        structure = Experience(obs, self._own_actor.head.spec, 0, 0, obs, 0, extras)
        columns = stored["columns"]
        steps = pack(structure, [np.array(columns[str(i)]) for i in range(len(columns))])
        return [take_rows(steps, t) for t in range(len(steps.last))]


def _by_row(rollout: Rollout) -> np.ndarray:
    return rollout.counted.reshape(-1, rollout.counted.shape[2])


class _EpisodeCount:
    """Counts the episodes of an algorithm that needs whole ones, and refuses those without end."""

    def __init__(self, algorithm: str) -> None:
        self._algorithm = "REINFORCE" if algorithm == "PolicyGradient" else algorithm
        self._finished = 0
        self._lengths = np.zeros(1, np.int64)
        self._may_be_endless = True
        self._has_warned = False

    def add(self, last: np.ndarray, acted: np.ndarray) -> None:
        """Take in one step's endings, ``[N]``, of the copies that ``acted``."""
        self._finished += int((last & acted).sum())
        self._lengths = (self._lengths + acted) * ~last
        self._may_be_endless &= not self._finished
        longest = int(self._lengths.max())
        if longest > LONGEST_EPISODE:
            raise InputError(
                f"the episode of copy {self._lengths.argmax()} has passed {self._algorithm}'s "
                f"limit of {LONGEST_EPISODE:,} steps. {_REMEDY}"
            )
        if longest >= _LONG_EPISODE and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "An episode has not ended after %d steps, and %s learns only from whole "
                "episodes. %s",
                longest,
                self._algorithm,
                _REMEDY,
            )

    def take(self, needed: int | None, progress: float) -> bool:
        """Say whether so many episodes have finished, and if so count anew."""
        longest = int(self._lengths.max())
        if self._may_be_endless and progress >= 0.5 and longest >= _ENDLESS_EPISODE:
            raise InputError(
                f"no episode has ended in {longest:,} steps of each copy, and {self._algorithm} "
                f"learns only from whole episodes, so the policy is as it began. {_REMEDY}"
            )
        if self._finished < (needed or 1):
            return False
        self._finished = 0
        return True

    def recount(self, steps: list[Experience]) -> None:
        """Go by these steps alone. Episodes before them may have ended."""
        self._finished = 0
        self._lengths = np.zeros(1, np.int64)
        for step in steps:
            acted = step.extras[PRESENT][:, 0]
            self._finished += int((step.last & acted).sum())
            self._lengths = (self._lengths + acted) * ~step.last
        self._may_be_endless &= not steps
