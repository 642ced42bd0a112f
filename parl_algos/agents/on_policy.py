"""A2C's agent."""

from typing import Any

from gymnasium import spaces

from parl_algos._base.checks import check_number
from parl_algos._base.nest import NestLike, TensorLike
from parl_algos.agents.policy import losses_of
from parl_algos.agents.rollout import RolloutAgent
from parl_algos.algorithms import A2C, RolloutBatch, Update
from parl_algos.core import Optimizer
from parl_algos.models.network import PolicyNetwork
from parl_algos.ops import standardize
from parl_algos.ops.heads import ActionHead

_LOSSES = ("total_loss", "pi_loss", "vf_loss", "entropy")


class OnPolicyAgent(RolloutAgent):
    """A :class:`RolloutAgent` that holds the settings of :class:`~parl_algos.algorithms.A2C`.

    With a recurrent model, gradients flow back to the start of each rollout.

    Args:
        rollout_steps: The steps of each environment copy in one update.
        gamma: The discount.
        gae_lambda: The decay of the advantage's trace.
        lr: The learning rate.
        lr_decay: Whether it falls linearly to 0 over the run.
        entropy_coeff: The weight of the entropy in the loss: negative to reward it.
        normalize_advantages: Whether to standardise each rollout's advantages.
        action_masks: Whether to use the masks that an environment offers.
        **options: Those of :class:`PolicyAgent`, as are the first three arguments.

    Raises:
        InputError: A number is out of range, or a space is of another kind.
    """

    def __init__(
        self,
        algorithm: A2C,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        rollout_steps: int = 5,
        gamma: float = 0.99,
        gae_lambda: float = 1.0,
        lr: float = 7e-4,
        lr_decay: bool = False,
        entropy_coeff: float = -0.01,
        normalize_advantages: bool = False,
        action_masks: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(
            algorithm,
            observation_space,
            action_space,
            rollout_steps=rollout_steps,
            gamma=gamma,
            gae_lambda=gae_lambda,
            action_masks=action_masks,
            **options,
        )
        self._lr = check_number("lr", lr, 0)
        if optimizer := self._optimizer():
            optimizer.lr = self._lr
        self.lr_decay = lr_decay
        self.entropy_coeff = check_number("entropy_coeff", entropy_coeff)
        self.normalize_advantages = normalize_advantages

    def learn(
        self, obs: NestLike, actions: TensorLike, advantages: TensorLike, target_values: TensorLike
    ) -> dict[str, float]:
        """Update from arrays of ``[B, ...]``, with actions as :meth:`act` gives them.

        Raises:
            InputError: A shape does not fit.
        """
        actor = self._own_actor
        batch, _ = actor.observations.as_batch(obs)
        self._measure_if_first(batch)
        inputs = actor.tensors(batch)
        rest = actions, advantages, target_values, self._rate(), self.entropy_coeff
        if isinstance(self.action_space, spaces.Discrete | spaces.Box):
            losses = self.alg.learn(inputs, *rest)
        else:
            policy, values = self.alg.model.policy_and_value(inputs)
            losses = self.alg.learn_from_outputs(actor.head.distribution(policy), values, *rest)
        return losses_of(Update(dict(zip(_LOSSES, losses, strict=True))), self.alg)

    def _optimizer(self) -> Optimizer | None:
        """Return A2C's optimiser. It holds the learning rate, where a callback looks for it."""
        is_ours = isinstance(self.alg, A2C) and isinstance(self.alg.optimizer, Optimizer)
        return self.alg.optimizer if is_ours else None

    def _rate(self) -> float:
        optimizer = self._optimizer()
        return self._lr if optimizer is None else optimizer.lr

    def _network(self, head: ActionHead) -> PolicyNetwork:
        return self.alg.model

    def _algorithm_steps_once(self) -> bool:
        return True

    def _learn_from(self, batch: RolloutBatch) -> Update:
        if self.normalize_advantages:
            batch.advantage = standardize(batch.advantage)
        lr = self._rate() * (1 - batch.progress) if self.lr_decay else self._rate()
        # Any algorithm with A2C's learn_from_outputs will do.
        kind = type(self.alg) if isinstance(self.alg, A2C) else A2C
        return kind.update(self.alg, batch, lr, self.entropy_coeff)
