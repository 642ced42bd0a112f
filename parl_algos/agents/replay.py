"""The agent of every off-policy algorithm."""

import logging
import math
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from gymnasium import spaces
from paddle import Tensor

from parl_algos._base.checks import check_count, check_number
from parl_algos._base.messages import option
from parl_algos._base.nest import Nest, NestLike, join_rows, map_nest, take_rows
from parl_algos.agents.action_checks import PolicyActions
from parl_algos.agents.actor import GreedyActor
from parl_algos.agents.exploration import Exploration, Noise
from parl_algos.agents.policy import PolicyAgent, losses_of
from parl_algos.algorithms import OffPolicyAlgorithm, ReplayAlgorithm
from parl_algos.data import ArraySpec, Experience, PolicyStep, Trajectory, Transition, as_experience
from parl_algos.data.actions import MASK, NEXT_MASK
from parl_algos.data.dataset import checksum_of
from parl_algos.data.experience import EPISODE_OVER, RECURRENT_STATE
from parl_algos.data.logs import is_transition, transitions_of
from parl_algos.data.spaces import parts_of
from parl_algos.data.specs import count_rows
from parl_algos.data.teams import (
    GLOBAL_STATE,
    NEXT_GLOBAL_STATE,
    NEXT_PRESENT,
    PRESENT,
    REWARDS,
    has_future,
    is_team,
    present_rows,
)
from parl_algos.errors import InputError, InputTypeError
from parl_algos.memory import Hindsight, ReplayMemory
from parl_algos.memory.windows import History
from parl_algos.models.recurrent import Sequences
from parl_algos.ops.heads import action_head, check_bounded_box, is_bounded_box, refusal

_log = logging.getLogger(__name__)
_SHARE_OF_LARGEST = 0.9
_SHARE_OF_CLONING = 0.2
_HEAVIEST_CLONING = 2.0**15
_INFORMATIVE_NOISE = 0.05
"""The variance of actions about their policy, from which a critic can tell which are better."""
_MOST_HALVINGS = 40  # Further ones would end in denormal numbers, which are slow.


class ReplayAgent(PolicyAgent):
    """Drives any :class:`~parl_algos.algorithms.ReplayAlgorithm`: DQN, TD3, SAC, MADDPG, QMIX.

    Its memory holds raw observations and rewards, and actions in the policy's units. It has
    columns only for what the task has: masks, a recurrent state, or a team's rewards.

    A team's batches have observations and actions by agent, and these extras:

    ======================================= =====================================================
    ``global_state``, ``next_global_state`` ``state()``, or else all agents' observations
    ``present``, ``next_present``           ``[B, agents]``: 1 if it acted; 1 if it goes on
    ``rewards``, ``discounts``              ``[B, agents]``: of each one's transition, up to its
                                            next turn, or that ``n_step`` turns later
    ``learns``                              ``[B, agents]``: 1 if the row holds that transition
    ``turns``                               a list: for each agent, the number of such rows
    ======================================= =====================================================

    An algorithm that sets ``learns_from_episodes`` gets ``batch_size`` padded episodes instead,
    with each step's own ``rewards``, and ``is_step``, ``[batch_size, T]``, for the last three.

    The other arguments are those of :class:`PolicyAgent`.

    Args:
        exploration: Disturbs the best action. Without one, scores for discrete actions are sampled
            as logits, and continuous actions come from the algorithm's ``sample(obs, rng)``.
        noise: The exploration, where it is a :class:`Noise` on continuous actions.
        batch_size: The rows of one update.
        warmup_steps: For so many steps, over all copies, nothing learns.
        uniform_warmup: Whether the warm-up's actions are uniform. A policy that is trained already
            does better to act by itself.
        updates_per_step: Updates for each later step; it may be a fraction.
        n_step: The rewards that a target sums before it bootstraps.
        importance_exponent: With priorities, the correction's exponent at the run's start. It
            rises linearly to 1.
        sequence_length: For a :class:`~parl_algos.models.RecurrentNetwork`, the consecutive rows
            that are drawn together, and that gradients flow back through.
        burn_in: The steps before those, over which it brings its stored state up to date.
        action_masks: Whether to use the masks that an environment offers.

    Attributes:
        hindsight: If set to a :class:`~parl_algos.memory.Hindsight`, it relabels every sample.

    Raises:
        InputError: The actions are neither all discrete nor one bounded ``Box``, or a number is
            out of range.
    """

    needs_next_mask = True
    _return_deviation = 10.0
    alg: ReplayAlgorithm
    _own_actor: GreedyActor

    def __init__(
        self,
        algorithm: ReplayAlgorithm,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        exploration: Exploration | None = None,
        noise: Noise | None = None,
        batch_size: int = 256,
        warmup_steps: int = 1000,
        uniform_warmup: bool = True,
        updates_per_step: float = 1.0,
        n_step: int = 1,
        importance_exponent: float = 0.4,
        sequence_length: int = 16,
        burn_in: int = 8,
        action_masks: bool = True,
        **options: Any,
    ) -> None:
        if not isinstance(algorithm, ReplayAlgorithm):
            raise InputTypeError(
                f"algorithm must be a ReplayAlgorithm, got {type(algorithm).__name__}"
            )
        if exploration is not None and noise is not None:
            raise InputError("give exploration or noise, not both")
        name = type(algorithm).__name__
        if not algorithm.takes_any_action_space:
            if isinstance(algorithm, OffPolicyAlgorithm):
                check_bounded_box(action_space, name)
            self.check_action_space(action_space, name, several_agents=is_team(observation_space))
        options |= {"gamma": algorithm.gamma, "action_masks": action_masks}
        super().__init__(algorithm, observation_space, action_space, **options)
        self._own_actor.exploration = exploration or noise
        self._mask_size = self._own_actor.head.mask_size
        self._policy_actions = PolicyActions(action_space, self._own_actor.head.spec)
        self._batch_size = check_count("batch_size", batch_size)
        self._warmup_steps = check_count("warmup_steps", warmup_steps, 0)
        self._uniform_warmup = uniform_warmup
        self._updates_per_step = check_number("updates_per_step", updates_per_step, 0, above=True)
        self._n_step = check_count("n_step", n_step)
        self._importance = check_number("importance_exponent", importance_exponent, 0, 1)
        self._sequence_length = check_count("sequence_length", sequence_length)
        self._burn_in = check_count("burn_in", burn_in, 0)
        self._updates = 0
        self._has_episode = False
        self._has_warned_of_memory = False
        if algorithm.learns_from_episodes and n_step != 1:
            raise InputError(
                f"{name} learns from whole episodes, so n_step must be 1, got {n_step}"
            )
        self._replays_history = self.state_size > 0 and not algorithm.learns_from_episodes
        if self._replays_history:
            if self._team is not None:
                raise InputError("a recurrent team must learn from whole episodes, as qmix does")
            self._own_actor.extras = (RECURRENT_STATE,)
        self.hindsight: Hindsight | None = None
        self._demo_memory: ReplayMemory | None = None
        self._demos_checksum: int | None = None
        self._first_cloning_weight = 1.0
        self._half_life = 1

    @property
    def steps(self) -> int:
        """The environment steps observed."""
        return self._own_actor.steps

    @steps.setter
    def steps(self, count: int) -> None:
        self._own_actor.steps = count

    @staticmethod
    def check_action_space(
        space: spaces.Space, algorithm: str, *, several_agents: bool = False
    ) -> None:
        """Raise an ``InputError``, naming ``algorithm``, unless the agent can act in ``space``."""
        if not several_agents:
            if action_head(space).continuous_size and not is_bounded_box(space):
                raise refusal(space, algorithm, "discrete actions, or one Box with finite bounds")
            return
        for name, part in (parts_of(space) or {}).items():
            if not (isinstance(part, spaces.Discrete) or is_bounded_box(part)):
                raise InputError(
                    f"{algorithm} needs a Discrete or a bounded Box action for each agent, but "
                    f"{name!r} has {part}. Use mappo, which takes it."
                )

    def create_memory(self, max_size: int, **options: Any) -> ReplayMemory:
        """Give the agent a :class:`~parl_algos.memory.ReplayMemory` that fits its spaces.

        ``options`` are the memory's; ``num_writers`` is the number of environment copies.
        """
        columns = {} if self._team is None else self._team.columns()
        if self._replays_history:
            columns[RECURRENT_STATE] = ArraySpec(self.state_size)
        # Any other memory gains these with the first row that has a mask.
        if options.get("shared") and self._mask_size and self.action_masks:
            columns[MASK] = columns[NEXT_MASK] = ArraySpec(self._mask_size, np.bool_)
        options["extras"] = {**columns, **(options.get("extras") or {})}
        actor = self._own_actor
        self.memory = ReplayMemory(max_size, actor.observations.spec, actor.head.spec, **options)
        return self.memory

    def act(self, obs: Nest, action_mask: np.ndarray | None = None) -> PolicyStep:
        """Choose training actions for ``[N, ...]``: uniform legal ones during the warm-up."""
        actor = self._own_actor
        obs = self._own_part(obs)
        mask = self._mask_for(obs, action_mask)
        is_uniform = self._uniform_warmup and self.steps < self._warmup_steps
        if is_uniform and not self.state_size:
            step = PolicyStep(None, None, {})
        else:
            step = actor.act(obs, mask, self.rng)
        if is_uniform:
            action = actor.head.uniform(actor.observations.count(obs), self.rng, mask)
        else:
            # The memory must hold what the environment got, and to_env clips.
            action = map_nest(_within_bounds, step.action)
        # A mask is stored with that of its successor, which only the collector has.
        info = {name: column for name, column in step.info.items() if name != MASK}
        return PolicyStep(action, step.state, info)

    def observe(self, step: Experience, first_copy: int = 0) -> None:
        """Append one step of the copies from ``first_copy`` on to the memory, a lane for each.

        Its extras hold the ``info`` of :meth:`act`, and any masks, as ``action_mask`` and
        ``next_action_mask``.

        Raises:
            InputError: The step does not fit the spaces, or its actions are not in the policy's
                units, as :meth:`act` gives them; nothing of it is then stored. Or the algorithm
                learns from whole episodes, and the first overflow the memory.
        """
        self._policy_actions.check(step.action, count_rows("reward", step.reward))
        step = self._as_stored(self._with_columns(step))
        extras = dict(step.extras)
        self._memory().append_step(step, first_copy)
        self._measure(step.obs, extras)
        self._measure_rewards(step, first_copy)
        self.alg.observe(step, first_copy)
        self._own_actor.end_episodes(extras.get(EPISODE_OVER, step.last), first_copy)
        present = present_rows(step)
        self.steps += len(step.reward) if present is None else int(present.sum())
        if self.alg.learns_from_episodes and not self._has_episode:
            self._check_episode_fits()
            self._has_episode = bool(step.last.any())

    def observe_dataset(self, rows: Experience, *, strict_rows: bool = True) -> None:
        """Store consecutive rows ``[N, ...]``, whose actions are in the environment's units.

        Any masks are in the extras. Without ``next_action_mask``, the next row's mask serves. Rows
        that are marked ``clone_only`` are left out, if the algorithm needs rewards.

        Args:
            rows: As :func:`~parl_algos.data.load_dataset` gives them.
            strict_rows: False takes continuous actions that seem to be in other units, and clips
                them to the bounds.

        Raises:
            InputError: The rows do not fit the spaces, the actions are in other units or illegal,
                or the rewards that the algorithm needs are lacking.
        """
        self._check_takes_plain_rows()
        rows = self._in_policy_units(rows, strict_rows)
        if self.alg.needs_rewards:
            rows = transitions_of(rows, type(self.alg).__name__)
        self._memory().extend(self._as_stored(rows))
        self._measure_recorded(rows)

    def observe_demos(
        self, rows: Experience, *, strict_rows: bool = True, half_life: int = 100
    ) -> None:
        """As :meth:`PolicyAgent.observe_demos`. If they have rewards, they give half of each batch.

        From then on, the algorithm's ``cloning_weight`` halves in every ``half_life`` updates.
        """
        self._check_takes_plain_rows()
        self._half_life = check_count("half_life", half_life)
        super().observe_demos(rows, strict_rows=strict_rows)
        demos = self._observed_demos()
        self._demos_checksum = checksum_of(demos)
        if is_transition(demos).any():
            transitions = transitions_of(demos, "demos")
            actor = self._own_actor
            specs = actor.observations.spec, actor.head.spec
            # It draws from the agent's generator, and so has no state that a checkpoint lacks.
            self._demo_memory = ReplayMemory(len(transitions.reward), *specs, seed=self.rng)
            if MASK in transitions.extras:
                self._demo_memory.add_action_masks(self._mask_size)
            self._demo_memory.extend(transitions)

    def learn_from_demos(self, updates: int) -> None:
        """Clone the demonstrations, and then learn offline from any rewards."""
        clonings = updates if self._demo_memory is None else math.ceil(updates * _SHARE_OF_CLONING)
        demos = self._observed_demos()
        for _ in range(clonings):
            drawn = self.rng.integers(len(demos.reward), size=self._batch_size)
            batch = self._as_tensors(take_rows(demos, drawn), None)
            with self._own_actor.exclusive():
                self.alg.clone(batch)
        self.alg.sync_target(decay=0)

        # The less the demos can tell the critic about other actions, the later it may lead.
        if self._demo_memory is None:
            self._first_cloning_weight = _HEAVIEST_CLONING
        elif not self._mask_size:
            error = max(self._cloning_error(), _INFORMATIVE_NOISE / _HEAVIEST_CLONING)
            self._first_cloning_weight = max(_INFORMATIVE_NOISE / error, 1.0)
        self.alg.cloning_weight = self._first_cloning_weight
        for _ in range(updates - clonings):
            self._update(self._sample_demos(self._batch_size))

    def update(self, progress: float = 0.0) -> dict[str, float]:
        """Make the updates that the steps observed have earned, and return the latest losses."""
        earned = (self.steps - self._warmup_steps) * self._updates_per_step
        losses: dict[str, float] = {}
        while self._updates + 1 <= earned:
            losses.update(self.replay(progress))
            self._updates += 1
        return losses

    def replay(self, progress: float = 0.0) -> dict[str, float]:
        """Make one update from a sample of the memory, and return its losses by name, if any."""
        self.alg.progress = progress
        if self._demos is not None:
            halvings = min(self._updates / self._half_life, _MOST_HALVINGS)
            self.alg.cloning_weight = self._first_cloning_weight * 0.5**halvings
        if self.alg.learns_from_episodes:
            episodes = self._sample_episodes()
            return {} if episodes is None else self._update(episodes)[0]

        rows, history = self._sample(self._importance + (1 - self._importance) * progress)
        losses, td_error = self._update(self._beside_demos(rows), history)
        if "index" in rows.extras:
            if td_error is None:
                raise InputError(
                    f"priorities need {type(self.alg).__name__}.update to return each row's TD "
                    "error, as Update(losses, td_error)"
                )
            errors = td_error.numpy()[: len(rows.extras["index"])]
            if history is not None or self._team is not None:
                errors = _error_of_each_draw(rows.extras["index"], errors)
            self._memory().update_priorities(rows.extras["index"], errors)
        return losses

    def learn(self, *batch: Experience | Transition | Trajectory | NestLike) -> dict[str, float]:
        """Make one update from a batch with actions in the policy's units; return its losses.

        The batch is an ``Experience`` or a ``Transition`` of ``[B, ...]``, a ``Trajectory`` of
        ``[B, T, ...]``, or the five arrays ``obs, action, reward, next_obs, terminal``.

        Raises:
            InputTypeError: It is none of those.
            InputError: A shape does not fit, or an action is not in the policy's units.
        """
        self._check_takes_plain_rows()
        rows = _as_rows(batch)
        observations = self._own_actor.observations
        obs, _ = observations.as_batch(rows.obs)
        next_obs, _ = observations.as_batch(rows.next_obs)
        count = observations.count(obs)

        def shaped(spec: ArraySpec, given: NestLike) -> np.ndarray:
            action = np.asarray(given)
            shape = (count, *spec.shape)
            if action.shape[:1] != shape[:1] or action.size != np.prod(shape):
                raise InputError(f"action must have shape {shape}, got {action.shape}")
            return action.reshape(shape)

        action = map_nest(shaped, self._own_actor.head.spec, rows.action)
        self._policy_actions.check(action, count)
        rows = rows._replace(obs=obs, action=action, next_obs=next_obs)
        return self._update(self._with_own_masks(rows))[0]

    def restart(self) -> None:
        """Forget the episodes under way, because every environment copy starts anew."""
        super().restart()
        self.alg.restart()

    def state_dict(self) -> dict[str, Any]:
        """Return all that acting and learning depend on, except the memory."""
        noise = self._own_actor.state_dict()
        state = {**super().state_dict(), "steps": self.steps, "updates": self._updates}
        if self.state_size:
            state["recurrent_state"] = noise.pop("recurrent_state")
        if self.alg.learns_from_episodes:
            state["has_episode"] = self._has_episode
        if self._demos_checksum is not None:
            state["demos"] = {
                "checksum": self._demos_checksum,
                "weight": self._first_cloning_weight,
            }
        return {**state, "noise": noise}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned.

        Raises:
            InputError: The state is of another algorithm, or had other demonstrations.
        """
        demos = state.get("demos")
        if demos and self._demos_checksum not in (None, demos["checksum"]):
            raise InputError(
                "the demos have changed since this run began, and it goes on learning from them. "
                f"Put the earlier ones back, or start another run with {option('init_from')}"
            )
        super().load_state_dict(state)
        recurrent_state = state.get("recurrent_state")
        self._own_actor.load_state_dict({**state["noise"], "recurrent_state": recurrent_state})
        self.steps = state["steps"]
        self._updates = state["updates"]
        if demos:
            self._first_cloning_weight = demos["weight"]
        self._has_episode = state.get("has_episode", False)

    def start_from(self, state: Mapping[str, Any]) -> None:
        """As :meth:`PolicyAgent.start_from`. The target networks get those weights too."""
        super().start_from(state)
        self.alg.sync_target(decay=0)

    def _memory(self) -> ReplayMemory:
        if self.memory is None:
            raise InputError("this agent has no replay memory; call create_memory(max_size) first")
        return self.memory

    def _check_takes_plain_rows(self) -> None:
        if self.state_size or self._team is not None:
            kind = "a team" if self._team is not None else "a recurrent network"
            raise InputError(f"{kind} learns only from the steps that its agent has played")

    def _sample(self, importance_exponent: float) -> tuple[Experience, History | None]:
        if self._replays_history:
            if self.hindsight is not None:
                raise InputError("hindsight cannot relabel what a recurrent network remembers")
            length = min(self._sequence_length, self._batch_size)
            return self._memory().sample_with_history(
                self._batch_size // length,
                length,
                self._burn_in,
                self._n_step,
                self.alg.gamma,
                importance_exponent=importance_exponent,
            )
        demo_rows = 0 if self._demo_memory is None else self._batch_size // 2
        rows = self._memory().sample(
            self._batch_size - demo_rows,
            self._n_step,
            self.alg.gamma,
            importance_exponent=importance_exponent,
            hindsight=self.hindsight,
        )
        if self.hindsight is not None:
            # Real steps alone may show one goal, and one reward.
            self._measure(rows.obs, {})
            if self._rewards:
                # Strung together, the rows give returns of the size that the network must learn.
                self._rewards.update_along(rows.reward, rows.last)
        return rows, None

    def _cloning_error(self) -> float:
        """Return the mean square by which the policy misses the demos' continuous actions."""
        demos = self._observed_demos()
        rows = take_rows(demos, self.rng.integers(len(demos.reward), size=self._batch_size))
        return float(np.square(self._own_actor.step(rows.obs).action - rows.action).mean())

    def _sample_demos(self, count: int) -> Experience:
        memory = cast(ReplayMemory, self._demo_memory)
        return memory.sample(count, self._n_step, self.alg.gamma, hindsight=self.hindsight)

    def _beside_demos(self, rows: Experience) -> Experience:
        """Fill a sample up to a batch with demonstrations, if any (Ball et al., 2023)."""
        count = self._batch_size - len(rows.reward)
        if self._demo_memory is None or not count:
            return rows
        halves = []
        for half in (rows, self._sample_demos(count)):
            extras = self._masks(half) if self._mask_size else {}
            if "weight" in rows.extras:
                extras["weight"] = dict(half.extras).get("weight", np.ones(count, np.float32))
            halves.append(half._replace(extras=extras))
        return join_rows(halves)

    def _sample_episodes(self) -> Experience | None:
        if not self._has_episode:
            return None
        try:
            return _padded(self._memory().sample_episodes(self._batch_size))
        except InputError:  # Each episode has lost its start, or is still under way.
            if not self._has_warned_of_memory:
                self._has_warned_of_memory = True
                _log.warning(
                    "Updates are skipped while the memory holds no whole episode. Keep %s / %s at "
                    "twice an episode's length or more.",
                    option("memory_size"),
                    option("num_envs"),
                )
            return None

    def _check_episode_fits(self) -> None:
        rows = self._memory().max_size
        if self.steps > rows:
            raise InputError(
                f"{type(self.alg).__name__} learns from whole episodes, and the memory's {rows:,} "
                f"rows are full before one has ended. Raise {option('memory_size')} to twice an "
                f"episode's length times {option('num_envs')}, or give the episodes a time limit"
            )

    def _masks(self, rows: Experience) -> dict[str, np.ndarray]:
        """Return the rows' two masks by name. Where they have none, every action is legal."""
        if MASK not in rows.extras:
            all_legal = np.ones((len(rows.reward), self._mask_size), bool)
            return {MASK: all_legal, NEXT_MASK: all_legal}
        if NEXT_MASK not in rows.extras:
            raise InputError(f"extras hold {MASK!r}, so they need {NEXT_MASK!r} too")
        return {name: rows.extras[name] for name in (MASK, NEXT_MASK)}

    def _as_stored(self, rows: Experience) -> Experience:
        """Return the rows with masks if they or the memory have any, which then both have."""
        if not self._mask_size:
            return rows
        rows = self._with_own_masks(rows)
        memory = self._memory()
        if MASK not in rows.extras and MASK not in memory.extras:
            return rows
        masks = self._masks(rows)
        memory.add_action_masks(self._mask_size)
        return rows._replace(extras={**dict(rows.extras), **masks})

    def _update(
        self, rows: Experience, history: History | None = None
    ) -> tuple[dict[str, float], Tensor | None]:
        actor = self._own_actor
        self._measure_if_first(rows.obs, {} if self._team is None else rows.extras)
        batch = self._as_tensors(rows, history)
        weights = [actor.tensor(rows.extras["weight"])] if "weight" in rows.extras else []
        with actor.exclusive():
            update = self.alg.update(batch, *weights)
        return losses_of(update, self.alg), update.td_error

    def _as_tensors(self, rows: Experience, history: History | None) -> Experience:
        actor = self._own_actor
        masks = self._masks(rows) if self._mask_size else {}
        extras = {name: actor.tensor(mask, np.bool_) for name, mask in masks.items()}
        if self._team is not None:
            extras |= self._team_tensors(rows)
        obs: Nest | Sequences
        if history is None:
            obs = actor.tensors(rows.obs)
            next_obs = actor.tensors(rows.next_obs)
        else:
            past = history._replace(obs=actor.tensors(history.obs))
            obs = Sequences(past)
            next_obs = Sequences(past, actor.tensors(rows.next_obs))
        return Experience(
            obs=obs,
            action=map_nest(
                lambda spec, x: actor.tensor(x, spec.dtype), actor.head.spec, rows.action
            ),
            reward=actor.tensor(self._scaled(rows.reward)),
            discount=actor.tensor(rows.discount),
            next_obs=next_obs,
            last=actor.tensor(rows.last, np.bool_),
            extras=extras or (),
        )

    def _team_tensors(self, rows: Experience) -> dict[str, Any]:
        columns = rows.extras
        tensor = self._own_actor.tensor
        next_state = columns.get(NEXT_GLOBAL_STATE, rows.next_obs)
        extras = {
            GLOBAL_STATE: self._global_state_tensors(columns.get(GLOBAL_STATE, rows.obs)),
            NEXT_GLOBAL_STATE: self._global_state_tensors(next_state),
            REWARDS: tensor(self._scaled(columns[REWARDS])),
            PRESENT: tensor(columns[PRESENT]),
        }
        if "is_step" in columns:
            extras[NEXT_PRESENT] = tensor(has_future(columns))
            extras["is_step"] = tensor(columns["is_step"])
        else:
            extras |= {
                name: tensor(columns[name]) for name in (NEXT_PRESENT, "discounts", "learns")
            }
            extras["turns"] = columns["learns"].sum(axis=0).tolist()
        return extras


def _within_bounds(action: np.ndarray) -> np.ndarray:
    return action.clip(-1, 1) if action.dtype.kind == "f" else action


def _error_of_each_draw(index: np.ndarray, td_error: np.ndarray) -> np.ndarray:
    """Give rows that were drawn together one error, mostly their largest, as R2D2 does."""
    _, draw = np.unique(index, return_inverse=True)
    size = np.abs(td_error).ravel()
    largest = np.zeros(draw.max() + 1)
    np.maximum.at(largest, draw, size)
    mean = np.bincount(draw, size) / np.bincount(draw)
    return (_SHARE_OF_LARGEST * largest + (1 - _SHARE_OF_LARGEST) * mean)[draw]


def _padded(episodes: list[Experience]) -> Experience:
    """Join episodes into ``[B * T, ...]``, with each one's last step repeated up to T."""
    lengths = np.array([len(episode.reward) for episode in episodes])[:, None]
    starts = lengths.cumsum(axis=0) - lengths
    steps = np.arange(lengths.max())
    rows = take_rows(join_rows(episodes), (starts + np.minimum(steps, lengths - 1)).ravel())
    return rows._replace(extras={**dict(rows.extras), "is_step": steps < lengths})


def _as_rows(batch: tuple[Any, ...]) -> Experience:
    if len(batch) == 1:
        return as_experience(batch[0])
    if len(batch) != 5:
        raise InputTypeError(f"learn takes one batch or five arrays, got {len(batch)} arguments")
    obs, action, reward, next_obs, terminal = batch
    discount = 1 - np.asarray(terminal, np.float32)
    return Experience(obs, action, reward, discount, next_obs, discount == 0)
