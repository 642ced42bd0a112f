"""What the off-policy actor-critics share: two optimisers, a target network and PARL's door."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.checks import check_number
from parl_algos._base.nest import leaves, map_nest
from parl_algos._paddle.tensors import as_rows, as_tensor
from parl_algos.core import Adam, Algorithm, TargetNetwork
from parl_algos.data import Experience
from parl_algos.errors import InputTypeError


class Update(NamedTuple):
    """What one off-policy update reports."""

    losses: dict[str, Tensor]
    """Scalars by name: ``critic_loss``, and ``actor_loss`` if the actor took a step."""
    td_error: Tensor
    """Each row's target minus the first critic's value before the step, ``[B]``."""


class OffPolicyAlgorithm(Algorithm):
    """The base of DDPG, TD3 and SAC. A subclass defines :meth:`update`.

    Args:
        model: Has the methods in ``model_methods``.
        gamma: The discount, from 0 to 1.
        tau: How far each target update moves toward the model, from 0 to 1.
        actor_lr: The actor's learning rate.
        critic_lr: The critic's.
        seed: For ``.rng``, which draws the noise of updates. By default Paddle's generator gives
            one, so that ``paddle.seed`` makes a program repeat.

    Raises:
        InputTypeError: The model lacks a method.
        InputError: A number is out of range.
    """

    model_methods: ClassVar[tuple[str, ...]] = (
        "policy(obs)",
        "value(obs, action)",
        "get_actor_params()",
        "get_critic_params()",
    )

    def __init__(
        self,
        model: Any,
        gamma: float,
        tau: float,
        actor_lr: float,
        critic_lr: float,
        *,
        seed: Any = None,
    ) -> None:
        super().__init__(model)
        self.gamma = check_number("gamma", gamma, 0, 1)
        self.tau = check_number("tau", tau, 0, 1)
        self.actor_optimizer = Adam(
            model.get_actor_params(), check_number("actor_lr", actor_lr, 0), name="actor loss"
        )
        self.critic_optimizer = Adam(
            model.get_critic_params(), check_number("critic_lr", critic_lr, 0), name="critic loss"
        )
        self._target = TargetNetwork(model)
        self.rng = np.random.default_rng(paddle.randint(2**31 - 1).item() if seed is None else seed)

    @property
    def target_model(self) -> Any:
        """The slowly moving copy of the model."""
        return self._target.model

    def update(self, batch: Experience, weights: Tensor | None = None) -> Update:
        """Learn from tensors of ``[B, ...]``; ``weights`` ``[B]`` scale each row's critic loss.

        Raises:
            InputError: A shape does not fit.
            NonFiniteError: A loss is NaN or infinite. Its step has not been taken.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define update")

    def learn(self, obs: Any, action: Any, reward: Any, next_obs: Any, terminal: Any) -> Any:
        """Call :meth:`update`, and return the scalars ``(critic_loss, actor_loss)``.

        ``obs`` and ``next_obs`` are ``[B, ...]`` and ``action`` is ``[B, D]``. ``reward`` and
        ``terminal`` are ``[B]`` or ``[B, 1]``; a time limit is not terminal.
        """
        losses = self.update(self._experience(obs, action, reward, next_obs, terminal)).losses
        return losses["critic_loss"], losses.get("actor_loss")

    def predict(self, obs: Any) -> Tensor:
        """Return the policy's action, float32 ``[B, D]``."""
        return self.model.policy(obs)

    def sync_target(self, decay: float | None = None) -> None:
        """Set ``target = decay * target + (1 - decay) * model``; by default decay is 1 - tau."""
        self._target.update(1 - self.tau if decay is None else decay)

    def td_target(self, batch: Experience, next_value: Tensor) -> Tensor:
        """Return ``reward + gamma * discount * next_value`` as ``[B]``; each may be ``[B, 1]``."""
        rows = len(next_value)
        reward, discount = (
            as_rows("reward", batch.reward, rows),
            as_rows("discount", batch.discount, rows),
        )
        return reward + self.gamma * discount * as_rows("the model's value", next_value, rows)

    def twin_values(self, model: Any, obs: Any, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return the two critics' values, each ``[B]``.

        Raises:
            InputTypeError: ``model.value`` does not return two tensors.
        """
        values, rows = model.value(obs, action), len(action)
        if not isinstance(values, tuple | list) or len(values) != 2:
            raise InputTypeError(
                f"{type(self).__name__} needs model.value(obs, action) to return two tensors, one "
                f"for each critic; that of {type(model).__name__} returns {type(values).__name__}"
            )
        return as_rows("the first value", values[0], rows), as_rows(
            "the second value", values[1], rows
        )

    def normal_noise(self, like: Tensor, rng: np.random.Generator | None = None) -> Tensor:
        """Draw standard normal float32 noise like ``like``, from ``rng`` or else ``.rng``."""
        noise = (rng or self.rng).standard_normal(like.shape, dtype=np.float32)
        return as_tensor("noise", noise, place=like.place)

    def _experience(
        self, obs: Any, action: Any, reward: Any, next_obs: Any, terminal: Any
    ) -> Experience:
        obs, next_obs = map_nest(
            lambda x: x if isinstance(x, Tensor) else as_tensor("obs", x), (obs, next_obs)
        )
        rows, place = len(leaves(obs)[0]), leaves(obs)[0].place
        terminal = as_rows("terminal", terminal, rows, place=place)
        action, reward = (
            as_tensor("action", action, place=place),
            as_rows("reward", reward, rows, place=place),
        )
        return Experience(obs, action, reward, 1 - terminal, next_obs, terminal > 0)
