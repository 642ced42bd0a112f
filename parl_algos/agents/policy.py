"""What both agents share: spaces, normalisation, a generator, and acting."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from paddle import Tensor

from parl_algos._base.nest import Nest, NestLike, Seed, leaves
from parl_algos.agents.actor import Actor, GreedyActor
from parl_algos.agents.normalize import RewardScaler
from parl_algos.agents.observations import Normalize, Observations
from parl_algos.agents.recorded import in_policy_units
from parl_algos.agents.team import Roster, own_observations
from parl_algos.algorithms import Update
from parl_algos.core import Agent, Algorithm
from parl_algos.data import Experience, PolicyStep
from parl_algos.data.actions import MASK, NEXT_MASK, MaskLayout
from parl_algos.data.logs import is_transition, select_rows
from parl_algos.data.spaces import map_space
from parl_algos.data.teams import PRESENT, REWARDS, as_columns, is_team, present_rows
from parl_algos.env.mask_names import mask_in_observation
from parl_algos.errors import InputError, InputTypeError
from parl_algos.memory import ReplayMemory
from parl_algos.models.network import traits_of
from parl_algos.ops.heads import ActionHead, action_head
from parl_algos.ops.tensors import read


class PolicyAgent(Agent):
    """An agent that knows its environment's spaces; what ``train`` and ``load`` return.

    :meth:`predict` and :meth:`sample` speak the environment's units. A collector trains the agent
    by calling :meth:`act`, :meth:`to_env` and :meth:`observe` for :attr:`rollout_steps` steps,
    and then :meth:`update`. :class:`RolloutAgent` and :class:`ReplayAgent` define those for any
    algorithm of their kind.

    With the spaces that ``make_env`` gives for a PettingZoo environment, it acts for the whole
    team. :meth:`predict` and :meth:`sample` then map a dict of observations, by agent, to a dict of
    actions. Agents that are away are left out of both, and ``action_mask`` is such a dict too.

    Args:
        algorithm: Its ``model`` gets float32 observations, and int64 for discrete ones, in the
            tuple or dict that the space has.
        observation_space: One copy's observation space.
        action_space: What :func:`action_head` takes.
        normalize_obs: Whether to standardise each ``Box`` that is no image by running statistics;
            or the keys of the parts to standardise.
        normalize_reward: Whether to divide rewards by the deviation of the discounted return.
        gamma: The discount of that return.
        action_masks: Whether to use the masks that an environment offers.
        seed: Anything that ``numpy.random.default_rng`` takes.

    Attributes:
        rng: The generator of all exploration.
        run_dir: The run's folder, if ``train`` or ``load`` made this agent from one.
        run_config: The content of that run's ``config.json``, or None.
        trained_with_masks: Whether a mask has ruled out an action in its training. Its
            :meth:`predict` and its export then need one.
        reads_any_mask_name: False for a stored agent that trained without masks while they had
            only three names. It goes on as it began.

    Raises:
        InputError: A space is of another kind.
    """

    rollout_steps = 1
    """How many steps each environment copy takes between calls of :meth:`update`."""
    state_size = 0
    """The width of a recurrent policy's state, and 0 for any other policy."""
    memory: ReplayMemory | None = None
    """The replay memory, if the agent has one. Checkpoints hold it; :meth:`save` does not."""
    needs_next_mask = False
    """Whether a step's extras must hold the mask of its successor, as ``next_action_mask``."""
    _return_deviation = 1.0
    """What ``normalize_reward`` brings the deviation of the discounted return to."""

    def __init__(
        self,
        algorithm: Algorithm,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        normalize_obs: Normalize = False,
        normalize_reward: bool = False,
        gamma: float = 0.99,
        action_masks: bool = True,
        seed: Seed = None,
    ) -> None:
        super().__init__(algorithm)
        head = action_head(action_space)
        traits = traits_of(algorithm.model)
        self._team: Roster | None = None
        own_space = observation_space
        critic_only = traits.critic_only
        if is_team(observation_space):
            self._team = Roster(observation_space, action_space, normalize_obs, traits)
            own_space = self._team.own_spaces
            critic_only = self._team.keys_of_all(critic_only)
            if not isinstance(normalize_obs, bool):
                normalize_obs = self._team.keys_of_all(normalize_obs)
        observations = Observations(
            own_space,
            normalize=normalize_obs,
            keep_uint8=traits.accepts_uint8,
            image_parts=traits.image_parts,
            critic_only=critic_only,
        )
        self.observation_space = observation_space
        self.action_space = action_space
        if not isinstance(action_masks, bool | np.bool_):
            raise InputTypeError(f"action_masks must be True or False, got {action_masks!r}")
        self.action_masks = bool(action_masks)
        self.trained_with_masks = False
        self.reads_any_mask_name = True
        self.rng = np.random.default_rng(seed)
        self.run_dir: Path | None = None
        self.run_config: dict[str, Any] | None = None
        self._own_actor = self._build_actor(observations, head)
        self.state_size = self._own_actor.state_size
        self._mask_layout = MaskLayout(action_space)
        self._demos: Experience | None = None
        self._rewards = RewardScaler(gamma, self._return_deviation) if normalize_reward else None

    def as_actor(self) -> Actor:
        """Return the agent's acting half, which shares its weights and statistics."""
        return self._own_actor

    def predict(
        self, obs: NestLike, state: ArrayLike | None = None, *, action_mask: NestLike | None = None
    ) -> Any:
        """Return the best action for one observation, or a batch of actions for a batch.

        Observations are as the environment gives them, and actions are in its units and dtype.
        A recurrent agent returns ``(action, state)``.

        Args:
            obs: One observation, or ``[B, ...]``. It needs none of the keys of ``critic_only``.
            state: Float32 ``[state_size]``, or ``[B, state_size]`` for a batch. At an episode's
                start it is zero, or None.
            action_mask: True or 1 for each legal option: ``[mask_size]``, or ``[B, mask_size]``.
                By default it is the one that the observation holds, if it holds one.

        Raises:
            InputError: An argument has another shape or is not finite, no action is legal, a
                discrete observation is a fraction or is out of range for the model, or the agent
                was trained with masks and has none.
        """
        return self._choose(obs, state, action_mask, None)

    def sample(
        self,
        obs: NestLike,
        state: ArrayLike | None = None,
        *,
        action_mask: NestLike | None = None,
        rng: np.random.Generator | None = None,
    ) -> Any:
        """As :meth:`predict`, but exploring, with ``rng`` or else the agent's generator."""
        return self._choose(obs, state, action_mask, rng or self.rng)

    def act(self, obs: Nest, action_mask: np.ndarray | None = None) -> PolicyStep:
        """Choose training actions for ``[N, ...]``, and advance any recurrent state.

        ``action_mask`` is bool ``[N, mask_size]``; by default any that the observations hold.

        Returns:
            The ``action``, in the units of :class:`ActionHead`, and as ``info`` the columns that
            belong in that step's extras.
        """
        obs = self._own_part(obs)
        return self._own_actor.act(obs, self._mask_for(obs, action_mask), self.rng)

    def to_env(self, action: Nest) -> Any:
        """Map a batch of the policy's actions to the environment's units, clipped to its bounds."""
        if isinstance(action, PolicyStep):
            raise InputTypeError("to_env takes actions, got a PolicyStep; pass its .action")
        return self._own_actor.head.to_env(action)

    def observe(self, step: Experience, first_copy: int = 0) -> None:
        """Take in one step, ``[N, ...]``, of the environment copies from ``first_copy`` on."""
        raise NotImplementedError(f"{type(self).__name__} does not define observe")

    def update(self, progress: float = 0.0) -> dict[str, float]:
        """Learn from what was observed, and return the losses, if any, by name.

        ``progress`` is the share of the run that is done, from 0 to 1, for schedules.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define update")

    def observe_demos(self, rows: Experience, *, strict_rows: bool = True) -> None:
        """Keep consecutive rows ``[N, ...]`` for :meth:`learn_from_demos`, and take statistics.

        Args:
            rows: As :func:`~parl_algos.data.load_dataset` gives them, in the environment's units.
            strict_rows: False clips continuous actions that seem to be in other units.

        Raises:
            InputError: The actions are in other units, or illegal under their masks.
        """
        self._demos = self._in_policy_units(rows, strict_rows)
        self._measure_recorded(self._demos)

    def learn_from_demos(self, updates: int) -> None:
        """Clone the demonstrations and, if they have rewards, fit the critic to them."""
        raise NotImplementedError(f"{type(self).__name__} does not define learn_from_demos")

    def restart(self) -> None:
        """Forget the episodes under way, because every environment copy starts anew."""
        self._own_actor.restart()
        if self._rewards:
            self._rewards.restart()

    def state_dict(self) -> dict[str, Any]:
        """Return the algorithm's state, the running statistics and the generator's state."""
        state = {
            **super().state_dict(),
            "observations": self._own_actor.observations.state_dict(),
            "rewards": self._rewards.state_dict() if self._rewards else None,
            "rng": self.rng.bit_generator.state,
        }
        if self.reads_any_mask_name or self.trained_with_masks:
            state["trained_with_masks"] = self.trained_with_masks
        if self._team is not None:
            state["global_states"] = self._team.global_states.state_dict()
            if self._team.masked:
                state["trained_with_masks"] = sorted(self._team.masked)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned.

        Raises:
            InputError: The state is of another algorithm, architecture or normalisation.
        """
        super().load_state_dict(state)
        self._own_actor.observations.load_state_dict(state["observations"])
        if self._rewards and state["rewards"]:
            self._rewards.load_state_dict(state["rewards"])
        self.rng.bit_generator.state = state["rng"]
        masked = state.get("trained_with_masks")
        self.trained_with_masks = bool(masked)
        if self._team is not None:
            self._team.global_states.load_state_dict(state["global_states"])
            self._team.masked = set(masked) if isinstance(masked, list | tuple) else set()
        # While masks had only three names, an agent that had met none left this key out.
        self.reads_any_mask_name = "trained_with_masks" in state

    def start_from(self, state: Mapping[str, Any]) -> None:
        """Take the policy of another agent's :meth:`state_dict`, to train it further.

        That is its weights, and the statistics of the observations and rewards that they were
        trained on. Optimisers, counters and generators stay as they are.

        Raises:
            InputError: The state is of another architecture or normalisation.
        """
        self._own_actor.observations.load_state_dict(state["observations"])
        self.set_weights(state["algorithm"]["model"])
        if self._team is not None:
            self._team.global_states.load_state_dict(state["global_states"])
        self.alg.start_from(state["algorithm"])
        if self._rewards and state["rewards"]:
            self._rewards.load_state_dict(state["rewards"])
            self._rewards.restart()

    def _build_actor(self, observations: Observations, head: ActionHead) -> Actor:
        return GreedyActor(self.alg, observations, head)

    def _own_part(self, obs: Nest) -> Nest:
        """Return what acting sees of an observation."""
        return obs if self._team is None else own_observations(obs)

    def _with_columns(self, step: Experience) -> Experience:
        return step if self._team is None or not is_team(step.obs) else as_columns(step)

    def _global_state_tensors(self, states: Nest) -> Nest:
        return cast(Roster, self._team).global_states.tensors(states, self._own_actor.place)

    def _measure(self, obs: Nest, extras: Mapping[str, Any]) -> None:
        """Add rows to the running statistics. With a column ``present``, only those that are."""
        observations = self._own_actor.observations
        if self._team is not None:
            self._team.measure(observations, obs, extras)
        elif PRESENT in extras and not extras[PRESENT].all():
            observations.measure(obs, [extras[PRESENT][:, 0]] * len(observations.parts))
        else:
            observations.measure(obs)

    def _in_policy_units(self, rows: Experience, strict: bool) -> Experience:
        """Return a data set's rows as the algorithm takes them, and note their masks."""
        head = self._own_actor.head
        rows = in_policy_units(rows, head, uses_masks=self.action_masks, strict=strict)
        return self._with_own_masks(rows)

    def _measure_recorded(self, rows: Experience) -> None:
        """Add a data set's consecutive rows to the running statistics."""
        self._measure(rows.obs, {})
        has_reward = is_transition(rows)
        if self._rewards and has_reward.any():
            rewarded = select_rows(rows._replace(obs=(), action=(), next_obs=()), has_reward)
            self._rewards.update_along(rewarded.reward, rewarded.last)

    def _observed_demos(self) -> Experience:
        if self._demos is None:
            raise InputError("this agent has no demonstrations; call observe_demos first")
        return self._demos

    def _measure_if_first(self, obs: Nest, extras: Mapping[str, Any]) -> None:
        """Take the statistics from a batch to learn on, if no step was observed before it."""
        if self._own_actor.observations.lacks_statistics:
            self._measure(obs, extras)

    def _measure_rewards(self, step: Experience, first_copy: int = 0) -> None:
        if not self._rewards:
            return
        if self._team is None:
            self._rewards.update(step.reward, step.last, first_copy, present_rows(step))
            return
        # Each agent's own: where one wins what another loses, the mean is always 0.
        rewards = step.extras[REWARDS]
        agents = rewards.shape[1]
        self._rewards.update(rewards.ravel(), step.last.repeat(agents), first_copy * agents)

    def _scaled(self, reward: np.ndarray) -> np.ndarray:
        return self._rewards(reward) if self._rewards else reward

    def _choose(
        self,
        obs: NestLike,
        state: ArrayLike | None,
        mask: NestLike | None,
        rng: np.random.Generator | None,
    ) -> Any:
        actor = self._own_actor
        asked = self._own_part(obs)
        if self._team is not None:
            obs, mask = self._team.complete(obs, mask, self._uses_masks())
        # Exploration may ask the critics, as OAC's does.
        observations = (
            actor.observations.visible if rng is None else actor.observations.fitting(obs)
        )
        batch, is_single = observations.as_batch(obs)
        outer = () if is_single else (actor.observations.count(batch),)
        state_rows = None if state is None else self._read_state(state, outer)
        may_have_mask = mask is not None or self._mask_layout.size
        mask_rows = self._read_mask(mask, obs, outer) if may_have_mask else None
        try:
            step = actor.step(batch, state_rows, mask_rows, rng)
        except ValueError:
            # Only now: a user's own model may well act on values that a one-hot code lacks.
            observations.check_ranges(batch)
            raise
        except KeyError as error:
            if observations is actor.observations:
                raise
            raise InputError(
                f"this {'policy' if rng is None else 'exploration'} reads the key {error}, which "
                "is critic_only, and which the observation does not bring"
            ) from error
        action = self.to_env(step.action)
        if is_single and type(action) is np.ndarray:
            action = action[0]
        elif is_single:
            action = map_space(lambda _, rows: rows[0], self.action_space, action)
        if self._team is not None:
            action = {agent: action[str(agent)] for agent in cast(Mapping, asked)}
        if not actor.state_size:
            return action
        next_state = step.state.numpy()
        return action, next_state[0] if is_single else next_state

    def _read_state(self, state: ArrayLike, outer: tuple[int, ...]) -> Tensor:
        size = self._own_actor.state_size
        if not size:
            raise InputError(
                "state must be None, since this policy is not recurrent; a mask is action_mask="
            )
        array = np.asarray(state, np.float32)
        shape = (*outer, size)
        if array.shape != shape or not np.isfinite(array).all():
            raise InputError(f"state must be finite and have shape {shape}, got {array.shape}")
        return self._own_actor.tensor(array.reshape(-1, size))

    def _read_mask(
        self, mask: NestLike | None, obs: NestLike, outer: tuple[int, ...]
    ) -> np.ndarray | None:
        layout = self._mask_layout
        flags = self._mask_in(obs, outer) if mask is None else layout.read(MASK, mask, outer)
        if flags is not None:
            return flags.reshape(-1, layout.size)
        if self.trained_with_masks:
            raise InputError(
                "this policy was trained with action masks, and has not learnt which actions are "
                f"illegal. Pass {MASK}=, with a flag for each of the {layout.size} options, even "
                "if all are legal"
            )
        return None

    def _mask_in(
        self, obs: NestLike, outer: tuple[int, ...], *, final: bool = False
    ) -> np.ndarray | None:
        """Return the mask that observations hold, bool ``[*outer, mask_size]``, if it is used."""
        if not self._uses_masks():
            return None
        return mask_in_observation(obs, self._mask_layout, outer, final=final)

    def _uses_masks(self) -> bool:
        return self.trained_with_masks or (self.action_masks and self.reads_any_mask_name)

    def _mask_for(self, obs: Nest, mask: np.ndarray | None) -> np.ndarray | None:
        """Return the mask that :meth:`act` was given or, failing that, the batch's own."""
        if mask is not None or type(obs) is np.ndarray or not isinstance(obs, Mapping):
            return mask
        return self._mask_in(obs, np.shape(leaves(obs)[0])[:1])

    def _with_own_masks(self, rows: Experience) -> Experience:
        """Note the masks of rows ``[N, ...]``. Rows without any get those of their observations."""
        if MASK not in rows.extras and (mask := self._mask_for(rows.obs, None)) is not None:
            next_mask = self._mask_in(rows.next_obs, mask.shape[:1], final=True)
            rows = rows._replace(extras={**dict(rows.extras), MASK: mask, NEXT_MASK: next_mask})
        self._note_masks(dict(rows.extras))
        return rows

    def _note_masks(self, extras: Mapping[str, np.ndarray]) -> None:
        # A list of all actions, which many tasks keep, is no reason for predict to ask for a mask.
        if not self.trained_with_masks and MASK in extras:
            self.trained_with_masks = not np.all(extras[MASK])
        if self._team is not None and MASK in extras:
            self._team.note_masks(extras[MASK])


def losses_of(update: Update, algorithm: object) -> dict[str, float]:
    """Return the losses of what ``algorithm.update`` returned."""
    if not isinstance(update, Update) or not isinstance(update.losses, Mapping):
        raise InputTypeError(
            f"{type(algorithm).__name__}.update must return an Update, such as "
            f"Update({{'loss': loss}}), got {type(update).__name__}"
        )
    losses = dict(update.losses)
    tensors = {name: loss for name, loss in losses.items() if isinstance(loss, Tensor)}
    losses.update(zip(tensors, read(list(tensors.values())), strict=True))
    return {name: _as_number(name, loss) for name, loss in losses.items()}


def _as_number(name: str, loss: np.ndarray | float) -> float:
    try:
        return float(loss.item() if isinstance(loss, np.ndarray) else loss)
    except (TypeError, ValueError) as error:
        found = f"shape {list(loss.shape)}" if isinstance(loss, np.ndarray) else f"{loss!r:.80}"
        raise InputTypeError(f"the loss {name!r} must be one number, got {found}") from error
