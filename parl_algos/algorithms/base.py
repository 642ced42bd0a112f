"""The two kinds of algorithm. Each has ``update(batch)``, and returns an :class:`Update`."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import paddle
from gymnasium import Space
from paddle import Tensor

from parl_algos._base.checks import check_number, has_method
from parl_algos._base.nest import Nest, NestLike, Seed, TensorLike, leaves, map_nest
from parl_algos.algorithms.batch import GivenBatch, RolloutBatch
from parl_algos.core import Algorithm, TargetNetwork
from parl_algos.data import Experience
from parl_algos.errors import InputTypeError
from parl_algos.models import RecurrentNetwork
from parl_algos.models.network import PolicyNetwork, forward
from parl_algos.ops import Policy, td_target
from parl_algos.ops.device import has_accelerator, place_of, seeded_generator
from parl_algos.ops.tensors import as_rows, as_tensor, inputs_on

# Steps that a subclass may take for its parent's, as PARL has the first two.
_ABSENT_STEPS = ("_critic_learn", "_actor_learn", "_critic_loss", "_actor_loss")


def check_optimizers(algorithm: object, *names: str) -> None:
    """Refuse one of Paddle's own optimisers, whose ``minimize`` takes no backward pass."""
    for name in names:
        optimizer = getattr(algorithm, name)
        if isinstance(optimizer, paddle.optimizer.Optimizer):
            raise InputTypeError(
                f"{type(algorithm).__name__}.{name} must be a parl_algos.core.Adam, got Paddle's "
                f"{type(optimizer).__name__}, which would change no weight. To use Paddle's, "
                "step it in an update of your own."
            )


def check_never_called(algorithm: object, *names: str) -> None:
    """Refuse a subclass that overrides a step which its parent does not have."""
    for name in names:
        if has_method(algorithm, name):
            raise InputTypeError(
                f"{type(algorithm).__name__} defines {name}, which would never be called. Override "
                "update(batch) or a loss instead, or learn() if your own loop calls that."
            )


def check_actor_critic(algorithm: object) -> None:
    """Check both optimisers of an off-policy algorithm, and refuse overrides in vain."""
    check_optimizers(algorithm, "actor_optimizer", "critic_optimizer")
    check_never_called(algorithm, *_ABSENT_STEPS)


class Update(NamedTuple):
    """What one update reports."""

    losses: Mapping[str, Any]
    """Scalar tensors or numbers, by name. A run logs them under ``loss/``."""
    td_error: Tensor | None = None
    """For priorities: each row's target minus its value before the step, ``[B]``."""


class RolloutAlgorithm(Algorithm):
    """The base of on-policy algorithms, which a :class:`~parl_algos.agents.RolloutAgent` drives.

    A subclass makes its optimisers and defines :meth:`update`.

    Args:
        model: Its ``policy`` gives what :meth:`~parl_algos.agents.ActionHead.distribution` takes,
            and its ``value`` gives ``[B]`` or ``[B, 1]``. Any ``policy_and_value`` gives both
            from one pass. A team's ``value`` also takes the global state, and gives
            ``[B, agents]``.

    Raises:
        InputTypeError: The model lacks a method.
    """

    model_methods: ClassVar[tuple[str, ...]] = ("policy(obs)", "value(obs)")
    steps_once: ClassVar[bool] = False
    """Whether :meth:`update` takes one step on ``batch.outputs``, which may give the values."""
    episodes_per_update: int | None = None
    """If set, a batch holds so many whole episodes or more, with the returns that were seen."""

    def update(self, batch: RolloutBatch) -> Update:
        """Learn from a whole rollout. A subclass defines this."""
        raise NotImplementedError(f"{type(self).__name__} does not define update")

    def policy(self, obs: Nest) -> Policy:
        """Return logits ``[B, A]``, or a mean ``[B, D]`` and a log standard deviation."""
        return self.model.policy(for_model(self.model, obs))

    def value(self, obs: Nest, *global_state: Nest) -> Tensor:
        """Return the model's value of each observation; for a team, each agent's."""
        return self.model.value(*for_model(self.model, (obs, *global_state)))

    def policy_and_value(self, obs: Nest, *state: Nest) -> tuple[Any, ...]:
        """Return :meth:`policy`, :meth:`value` and, from a recurrent model, the next state."""
        obs = for_model(self.model, obs)
        if state:
            return self.model.policy_and_value(obs, *state)
        return forward(self.model, obs, None, with_value=True)[:2]

    def network(self, action_space: Space) -> PolicyNetwork:
        """Return what an agent calls for the policy and the values: the algorithm itself."""
        return self

    def predict(self, obs: Nest) -> Tensor:
        """Return the most likely action: int64 ``[B]``, or float32 ``[B, D]``.

        That is for a ``Discrete`` or a ``Box`` space. An agent's ``predict`` knows every space.
        """
        policy = self.model.policy(for_model(self.model, obs))
        return policy[0] if isinstance(policy, tuple | list) else paddle.argmax(policy, axis=-1)


class ReplayAlgorithm(Algorithm):
    """The base of off-policy algorithms, which a :class:`~parl_algos.agents.ReplayAgent` drives.

    A subclass makes its optimisers, and defines :meth:`update` and ``predict``. That gives
    continuous actions in [-1, 1] or, for discrete ones, a score for each option, such as Q values.

    Args:
        model: Has the methods in ``model_methods``.
        gamma: The discount, from 0 to 1.
        tau: How far each target update moves toward the model, from 0 to 1.
        seed: For ``.rng``, which draws the noise of updates. By default Paddle's generator gives
            one, so that ``paddle.seed`` makes a program repeat.

    Attributes:
        cloning_weight: Multiplies any term that keeps the policy near the data's actions. An agent
            that has started from demonstrations lets it fade.

    Raises:
        InputTypeError: The model lacks a method.
        InputError: A number is out of range.
    """

    progress = 0.0
    """The share of the run that is done, for schedules. The agent sets it before each update."""
    learns_from_episodes: ClassVar[bool] = False
    """Whether a batch is whole episodes, padded to the longest, and not single transitions."""
    takes_any_action_space: ClassVar[bool] = False
    """Whether ``predict`` gives a whole policy for a space that is neither discrete nor a Box."""
    has_target: ClassVar[bool] = True
    """If not, no copy of the model is kept, and ``target_model`` is the model itself."""
    squashes_actions: ClassVar[bool] = False
    """Whether the continuous parts of such a policy's actions then go through a tanh."""
    needs_rewards: ClassVar[bool] = True
    """If not, a data set's rows that lack a reward or a successor are learned from too."""

    def __init__(
        self, model: paddle.nn.Layer, gamma: float = 0.99, tau: float = 0.005, *, seed: Seed = None
    ) -> None:
        super().__init__(model)
        self.gamma = check_number("gamma", gamma, 0, 1)
        self.tau = check_number("tau", tau, 0, 1)
        self._target = TargetNetwork(model) if self.has_target else None
        self.rng = seeded_generator(seed)
        self.cloning_weight = 1.0

    @property
    def target_model(self) -> paddle.nn.Layer:
        """The slowly moving copy of the model."""
        if self._target is None:
            return self.model
        self._target.follow_source()
        return self._target.model

    def update(self, batch: Experience, weights: Tensor | None = None) -> Update:
        """Learn from tensors of ``[B, ...]``; ``weights`` ``[B]`` scale each row's critic loss.

        For discrete actions, ``batch.extras`` holds ``action_mask`` and ``next_action_mask``, bool
        ``[B, mask_size]``. They are all true if the environment has no masks.

        Raises:
            InputError: A shape does not fit.
            NonFiniteError: A loss is NaN or infinite. Its step has not been taken.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define update")

    def clone(self, batch: Experience) -> Update:
        """Take one step toward the batch's actions, whatever their rewards: for ``demos``."""
        raise NotImplementedError(f"{type(self).__name__} does not define clone")

    def training_predict(self, obs: Nest) -> Any:
        """Return the ``predict`` that exploration disturbs, if that is another than it serves."""
        return self.predict(obs)

    def observe(self, step: Experience, first_copy: int) -> None:
        """Hear of a step, ``[N, ...]``, of the copies from ``first_copy`` on. Most need not."""

    def restart(self) -> None:
        """Hear that every copy starts a new episode."""

    def recurrent_size(self) -> int:
        """Return the width of the state that :meth:`remember` takes, or 0 if there is none."""
        return self.model.state_size if isinstance(self.model, RecurrentNetwork) else 0

    def remember(self, obs: Nest, state: Tensor) -> tuple[Nest, Tensor]:
        """Step a recurrent model; return the input of ``predict``, and the next state."""
        return self.model.remember(obs, state)

    def sync_target(self, decay: float | None = None) -> None:
        """Set ``target = decay * target + (1 - decay) * model``; by default decay is 1 - tau."""
        if self._target is not None:
            self._target.update(1 - self.tau if decay is None else decay)

    def twin_values(self, model: paddle.nn.Layer, obs: Nest, action: Nest) -> tuple[Tensor, Tensor]:
        """Return the two critics' values, each ``[B]``.

        Raises:
            InputTypeError: ``model.value`` does not return two tensors.
        """
        values = model.value(obs, action)
        rows = leaves(action)[0].shape[0]
        if not isinstance(values, tuple | list) or len(values) != 2:
            raise InputTypeError(
                f"{type(self).__name__} needs model.value(obs, action) to return two tensors, one "
                f"for each critic; that of {type(model).__name__} returns {type(values).__name__}"
            )
        first = as_rows("the first value", values[0], rows)
        second = as_rows("the second value", values[1], rows)
        return first, second

    def td_target(self, batch: Experience, next_value: Tensor) -> Tensor:
        """Return ``reward + gamma * discount * next_value`` as ``[B]``; each may be ``[B, 1]``."""
        next_value = as_rows("the model's value", next_value, next_value.shape[0])
        return td_target(batch.reward, batch.discount, next_value, self.gamma)

    def td_targets(self, batch: Experience, next_values: Tensor) -> Tensor:
        """As :meth:`td_target`, for M samples of each next value, ``[B, M]``."""
        discount = self.gamma * batch.discount.reshape([-1, 1])
        return batch.reward.reshape([-1, 1]) + discount * next_values


def for_model(model: paddle.nn.Layer, obs: Nest) -> Nest:
    """Return observations on the model's device, whichever the caller made them on."""
    return inputs_on(place_of(model), obs) if has_accelerator() else obs


def as_transitions(
    model: paddle.nn.Layer,
    obs: Nest,
    action: TensorLike,
    reward: TensorLike,
    next_obs: Nest,
    terminal: TensorLike,
) -> Experience:
    """Return the arguments of PARL's ``learn`` as a batch on the model's device.

    ``action`` stays as it is.
    """
    place = place_of(model)

    def as_input(x: TensorLike) -> Tensor:
        return inputs_on(place, x) if isinstance(x, Tensor) else as_tensor("obs", x, place=place)

    obs, next_obs = map_nest(as_input, (obs, next_obs))
    rows = len(leaves(obs)[0])
    terminal = as_rows("terminal", terminal, rows, place=place)
    reward = as_rows("reward", reward, rows, place=place)
    return Experience(obs, action, reward, 1 - terminal, next_obs, terminal > 0)


def as_rollout_rows(
    algorithm: RolloutAlgorithm,
    obs: Nest,
    action: NestLike,
    **columns: tuple[str, TensorLike],
) -> RolloutBatch:
    """Return the arguments of PARL's ``learn`` as a batch on the model's device.

    Each of ``columns`` is the argument's name, for errors, and its ``[B]`` or ``[B, 1]`` numbers.
    """
    place = place_of(algorithm.model)
    rows = len(leaves(obs)[0])
    fields = {
        field: as_rows(name, values, rows, place=place).detach()
        for field, (name, values) in columns.items()
    }
    actions = np.asarray(action) if isinstance(action, list) else action
    return GivenBatch(algorithm, {"obs": obs, "action": actions, **fields})


def as_scalars(model: paddle.nn.Layer, *numbers: float) -> tuple[Any, ...]:
    """Return losses as PARL's ``learn`` does: as float32 tensors on the model's device."""
    place = place_of(model)
    return tuple(as_tensor("a loss", number, place=place) for number in numbers)
