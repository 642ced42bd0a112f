"""The agent of every off-policy algorithm."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from paddle import Tensor

from parl_algos._base.checks import check_count, check_number
from parl_algos._base.nest import Nest, NestLike, map_nest
from parl_algos.agents.action_checks import PolicyActions, check_recorded_actions
from parl_algos.agents.actor import GreedyActor
from parl_algos.agents.exploration import Exploration
from parl_algos.agents.policy import PolicyAgent, losses_of
from parl_algos.algorithms import ReplayAlgorithm, Update
from parl_algos.data import ArraySpec, Experience, Trajectory, Transition, as_experience
from parl_algos.data.actions import MASK, NEXT_MASK
from parl_algos.data.specs import SpecNest, count_rows, fit_array
from parl_algos.errors import InputError, InputTypeError
from parl_algos.memory import Hindsight, ReplayMemory
from parl_algos.ops.heads import action_head, is_bounded_box, refusal


class ReplayAgent(PolicyAgent):
    """Drives any :class:`~parl_algos.algorithms.ReplayAlgorithm`.

    Its memory holds raw observations and rewards, and actions in the policy's units. A mask
    belongs to its observation, so for discrete actions the memory's observations are
    ``{"observation": ..., "action_mask": ...}``.

    Args:
        exploration: Disturbs the best action. Without one, scores for discrete actions are sampled
            as logits, and continuous actions come from the algorithm's ``sample(obs, rng)``.
        batch_size: The rows of one update.
        warmup_steps: For so many steps, over all copies, nothing learns.
        uniform_warmup: Whether the warm-up's actions are uniform. A policy that is trained already
            does better to act by itself.
        updates_per_step: Updates for each later step; it may be a fraction.
        n_step: The rewards that a target sums before it bootstraps.
        importance_exponent: With priorities, the correction's exponent at the run's start. It
            rises linearly to 1.
        action_masks: Whether to use the masks that an environment offers.
        **options: Those of :class:`PolicyAgent`, as are the first three arguments.

    Attributes:
        hindsight: If set to a :class:`~parl_algos.memory.Hindsight`, it relabels every sample.

    Raises:
        InputError: The actions are neither all discrete nor one bounded ``Box``, or a number is
            out of range.
    """

    needs_next_mask = True
    _return_deviation = 10.0
    _own_actor: GreedyActor

    def __init__(
        self,
        algorithm: ReplayAlgorithm,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        exploration: Exploration | None = None,
        batch_size: int = 256,
        warmup_steps: int = 1000,
        uniform_warmup: bool = True,
        updates_per_step: float = 1.0,
        n_step: int = 1,
        importance_exponent: float = 0.4,
        action_masks: bool = True,
        **options: Any,
    ) -> None:
        self.check_action_space(action_space, type(algorithm).__name__)
        options |= {"gamma": algorithm.gamma, "action_masks": action_masks}
        super().__init__(algorithm, observation_space, action_space, **options)
        self._own_actor.exploration = exploration
        self._mask_size = self._own_actor.head.mask_size
        self._policy_actions = PolicyActions(action_space, self._own_actor.head.spec)
        self._batch_size = check_count("batch_size", batch_size)
        self._warmup_steps = check_count("warmup_steps", warmup_steps, 0)
        self._uniform_warmup = uniform_warmup
        self._updates_per_step = check_number("updates_per_step", updates_per_step, 0, above=True)
        self._n_step = check_count("n_step", n_step)
        self._importance = check_number("importance_exponent", importance_exponent, 0, 1)
        self._updates = 0
        self.hindsight: Hindsight | None = None

    @property
    def steps(self) -> int:
        """The environment steps observed."""
        return self._own_actor.steps

    @steps.setter
    def steps(self, count: int) -> None:
        self._own_actor.steps = count

    @staticmethod
    def check_action_space(space: spaces.Space, algorithm: str) -> None:
        """Raise an ``InputError``, naming ``algorithm``, unless the agent can act in ``space``."""
        if action_head(space).continuous_size and not is_bounded_box(space):
            raise refusal(space, algorithm, "discrete actions, or one Box with finite bounds")

    def create_memory(self, max_size: int, **options: Any) -> ReplayMemory:
        """Give the agent a :class:`~parl_algos.memory.ReplayMemory` that fits its spaces.

        ``options`` are the memory's; ``num_writers`` is the number of environment copies.
        """
        obs_spec = self._observation_spec()
        if self._mask_size:
            obs_spec = {"observation": obs_spec, MASK: ArraySpec(self._mask_size, np.bool_)}
        self.memory = ReplayMemory(max_size, obs_spec, self._own_actor.head.spec, **options)
        return self.memory

    def act(self, obs: Nest, action_mask: np.ndarray | None = None) -> Any:
        """Return training actions for ``[N, ...]``: uniform legal ones during the warm-up."""
        action_mask = self._mask_for(obs, action_mask)
        if not self._acts_uniformly():
            action = super().act(obs, action_mask)
            # The memory must hold what the environment got, and to_env clips.
            return action if self._mask_size else np.clip(action, -1, 1)
        copies = self._own_actor.observations.count(obs)
        return self._own_actor.head.uniform(copies, self.rng, action_mask)

    def observe(self, step: Experience, first_copy: int = 0) -> None:
        """Append one step of the copies from ``first_copy`` on to the memory, a lane for each.

        Any masks are in the step's extras, as ``action_mask`` and ``next_action_mask``.

        Raises:
            InputError: The step does not fit the spaces, or its actions are not in the policy's
                units, as :meth:`act` gives them. Nothing of it is stored.
        """
        self._policy_actions.check(step.action, count_rows("reward", step.reward))
        self._memory().append_step(self._as_stored(step), first_copy)
        self._measure(step.obs)
        self._measure_rewards(step, first_copy)
        self._own_actor.end_episodes(step.last, first_copy)
        self.steps += len(step.reward)

    def observe_dataset(self, rows: Experience, *, strict_rows: bool = True) -> None:
        """Store consecutive rows ``[N, ...]``, whose actions are in the environment's units.

        Any masks are in the extras. Without ``next_action_mask``, the next row's mask serves.

        Args:
            rows: As :func:`~parl_algos.data.load_dataset` gives them.
            strict_rows: False takes continuous actions that seem to be in other units, and clips
                them to the bounds.

        Raises:
            InputError: The rows do not fit the spaces, or the actions are in other units.
        """
        check_recorded_actions(rows.action, self.action_space, strict=strict_rows)
        action = self._own_actor.head.from_env(rows.action)
        rows = rows._replace(extras=self._recorded_masks(rows))
        if not self._mask_size:
            action = np.clip(np.asarray(action), -1, 1)
        self._memory().extend(self._as_stored(rows._replace(action=action)))
        self._own_actor.measure(rows.obs)
        if self._rewards:
            self._rewards.update_along(rows.reward, rows.last)

    def update(self, progress: float = 0.0) -> dict[str, float]:
        """Make the updates that the steps observed have earned, and return the latest losses."""
        earned = (self.steps - self._warmup_steps) * self._updates_per_step
        losses: dict[str, float] = {}
        while self._updates + 1 <= earned:
            losses.update(self.replay(progress))
            self._updates += 1
        return losses

    def replay(self, progress: float = 0.0) -> dict[str, float]:
        """Make one update from a sample of the memory, and return its losses by name."""
        memory = self._memory()
        exponent = self._importance + (1 - self._importance) * progress
        batch = memory.sample(
            self._batch_size,
            self._n_step,
            self.alg.gamma,
            importance_exponent=exponent,
            hindsight=self.hindsight,
        )
        self.alg.progress = progress
        rows = self._from_stored(batch)
        if self.hindsight is not None:
            self._measure_relabelled(rows)
        losses, td_error = self._update(rows)
        if "index" in batch.extras:
            if td_error is None:
                raise InputError(
                    f"priorities need {type(self.alg).__name__}.update to return each row's TD "
                    "error, as Update(losses, td_error)"
                )
            memory.update_priorities(batch.extras["index"], td_error.numpy())
        return losses

    def learn(self, *batch: Experience | Transition | Trajectory | NestLike) -> dict[str, float]:
        """Make one update from a batch with actions in the policy's units; return its losses.

        The batch is an ``Experience`` or a ``Transition`` of ``[B, ...]``, a ``Trajectory`` of
        ``[B, T, ...]``, or the five arrays ``obs, action, reward, next_obs, terminal``.

        Raises:
            InputTypeError: It is none of those.
            InputError: A shape does not fit, or an action is not in the policy's units.
        """
        rows, observations = _as_rows(batch), self._own_actor.observations
        obs, _ = observations.as_batch(rows.obs)
        next_obs, _ = observations.as_batch(rows.next_obs)
        count = observations.count(obs)

        def shaped(spec: ArraySpec, given: NestLike) -> np.ndarray:
            action, shape = np.asarray(given), (count, *spec.shape)
            if action.shape[:1] != shape[:1] or action.size != np.prod(shape):
                raise InputError(f"action must have shape {shape}, got {action.shape}")
            return action.reshape(shape)

        action = map_nest(shaped, self._own_actor.head.spec, rows.action)
        self._policy_actions.check(action, count)
        rows = rows._replace(obs=obs, action=action, next_obs=next_obs)
        return self._update(self._with_own_masks(rows))[0]

    def restart(self) -> None:
        """Reset the exploration of every copy."""
        super().restart()
        if self._own_actor.exploration:
            self._own_actor.exploration.reset()

    def state_dict(self) -> dict[str, Any]:
        """Return all that acting and learning depend on, except the memory."""
        return {
            **super().state_dict(),
            "noise": self._own_actor.exploration_state(),
            "steps": self.steps,
            "updates": self._updates,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned."""
        super().load_state_dict(state)
        self._own_actor.load_exploration_state(state["noise"])
        self.steps, self._updates = state["steps"], state["updates"]

    def start_from(self, state: Mapping[str, Any]) -> None:
        """As :meth:`PolicyAgent.start_from`, with what the algorithm learned beside its weights."""
        super().start_from(state)
        self.alg.start_from(state["algorithm"])

    def _acts_uniformly(self) -> bool:
        return self._uniform_warmup and self.steps < self._warmup_steps

    def _observation_spec(self) -> SpecNest:
        return self._own_actor.observations.spec

    def _memory(self) -> ReplayMemory:
        if self.memory is None:
            raise InputError("this agent has no replay memory; call create_memory(max_size) first")
        return self.memory

    def _measure_relabelled(self, rows: Experience) -> None:
        """Add a batch to the statistics: real steps alone may show one goal, and one reward."""
        self._measure(rows.obs)
        if self._rewards:
            # Strung together, the rows give returns of the size that the network must learn.
            self._rewards.update_along(rows.reward, rows.last)

    def _recorded_masks(self, rows: Experience) -> dict[str, np.ndarray]:
        """Return the two masks of a data set's rows, or nothing if there are none to use."""
        if not (self._mask_size and self.action_masks and MASK in rows.extras):
            return {}
        outer = (len(rows.reward),)
        mask = self._mask_layout.read(MASK, rows.extras[MASK], outer)
        if NEXT_MASK in rows.extras:
            spec = ArraySpec(self._mask_size, np.bool_)
            next_mask = fit_array(NEXT_MASK, rows.extras[NEXT_MASK], spec, outer).copy()
        else:
            next_mask = np.roll(mask, -1, axis=0)
            next_mask[np.asarray(rows.last, bool)] = next_mask[-1] = True
        next_mask[~next_mask.any(axis=1)] = True  # Many tasks allow nothing in a final state.
        return {MASK: mask, NEXT_MASK: next_mask}

    def _masks(self, rows: Experience) -> dict[str, np.ndarray]:
        """Return the rows' two masks by name. Where they have none, every action is legal."""
        if MASK not in rows.extras:
            all_legal = np.ones((len(rows.reward), self._mask_size), bool)
            return {MASK: all_legal, NEXT_MASK: all_legal}
        if NEXT_MASK not in rows.extras:
            raise InputError(f"extras hold {MASK!r}, so they need {NEXT_MASK!r} too")
        return {name: rows.extras[name] for name in (MASK, NEXT_MASK)}

    def _as_stored(self, rows: Experience) -> Experience:
        if not self._mask_size:
            return rows
        rows = self._with_own_masks(rows)
        masks = self._masks(rows)
        return rows._replace(
            obs={"observation": rows.obs, MASK: masks[MASK]},
            next_obs={"observation": rows.next_obs, MASK: masks[NEXT_MASK]},
        )

    def _from_stored(self, rows: Experience) -> Experience:
        if not self._mask_size:
            return rows
        return rows._replace(
            obs=rows.obs["observation"],
            next_obs=rows.next_obs["observation"],
            extras={**dict(rows.extras), MASK: rows.obs[MASK], NEXT_MASK: rows.next_obs[MASK]},
        )

    def _update(self, rows: Experience) -> tuple[dict[str, float], Tensor | None]:
        self._measure_if_first(rows.obs)
        actor, batch = self._own_actor, self._as_tensors(rows)
        weights = actor.tensor(rows.extras["weight"]) if "weight" in rows.extras else None
        with actor.exclusive():
            update = self._learn_from(batch, weights)
        return losses_of(update, self.alg), update[1]

    def _as_tensors(self, rows: Experience) -> Experience:
        actor = self._own_actor
        masks = self._masks(rows) if self._mask_size else {}
        return Experience(
            obs=actor.tensors(rows.obs),
            action=map_nest(
                lambda spec, x: actor.tensor(x, spec.dtype), actor.head.spec, rows.action
            ),
            reward=actor.tensor(self._scaled(rows.reward)),
            discount=actor.tensor(rows.discount),
            next_obs=actor.tensors(rows.next_obs),
            last=actor.tensor(rows.last, np.bool_),
            extras={name: actor.tensor(mask, np.bool_) for name, mask in masks.items()} or (),
        )

    def _learn_from(self, batch: Experience, weights: Tensor | None) -> Update:
        return self.alg.update(batch) if weights is None else self.alg.update(batch, weights)


def _as_rows(batch: tuple[Any, ...]) -> Experience:
    if len(batch) == 1:
        return as_experience(batch[0])
    if len(batch) != 5:
        raise InputTypeError(f"learn takes one batch or five arrays, got {len(batch)} arguments")
    obs, action, reward, next_obs, terminal = batch
    discount = 1 - np.asarray(terminal, np.float32)
    return Experience(obs, action, reward, discount, next_obs, discount == 0)
