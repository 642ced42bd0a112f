"""SAC for discrete choices (Christodoulou, 2019), also beside numbers (Delalleau et al., 2019)."""

from typing import Any, NamedTuple

import numpy as np
import paddle
from gymnasium import Space
from paddle import Tensor

from parl_algos._base.checks import check_number
from parl_algos._base.nest import Nest, leaves
from parl_algos.algorithms.base import Update, for_model
from parl_algos.algorithms.sac import SAC
from parl_algos.core import Loss, pure
from parl_algos.data import Experience
from parl_algos.data.actions import MASK, NEXT_MASK
from parl_algos.ops import Categorical, DiagonalNormal, Policy, mean_squared_error
from parl_algos.ops.choice_table import ChoiceTable
from parl_algos.ops.heads import action_head
from parl_algos.ops.tensors import as_tensor, read


class Draw(NamedTuple):
    """A policy in B states: the distribution of each choice, and a draw of any numbers."""

    choices: list[Categorical]
    numbers: Tensor | None
    entropy: Tensor
    """Exact for the choices, and for the numbers minus the log-probability of their draw."""


class DiscreteSAC(SAC):
    """SAC that takes the exact expectation over an action's discrete choices, under any mask.

    Args:
        model: Like a stochastic :class:`~parl_algos.models.ActorQCritic` for the action space.
        action_space: Discrete spaces and bounded ``Box`` spaces, in any tuple or dict.
        entropy_share: A learned temperature aims at this share of the entropy that the legal
            choices can have, less one for each continuous number.
        **options: Those of :class:`SAC`, as are the errors.
    """

    takes_any_action_space = True
    squashes_actions = True

    def __init__(
        self,
        model: paddle.nn.Layer,
        action_space: Space,
        *,
        entropy_share: float = 0.3,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        self.entropy_share = check_number("entropy_share", entropy_share, 0, 1)
        self.head = action_head(action_space)
        self.table = ChoiceTable(action_space)

    def predict(self, obs: Nest) -> Policy:
        """Return logits and means before their tanh, ``[B, width]``; with means, log deviations."""
        return self.head.checked(self.model.policy(for_model(self.model, obs)))

    def draw(self, obs: Nest, mask: Tensor | None, noise: Tensor | None) -> Draw:
        """Run the policy. ``noise`` is standard normal ``[B, D]``, if there are D numbers."""
        policy = self.predict(obs)
        output, log_std = policy if isinstance(policy, tuple) else (policy, None)
        choices, mean = self.table.split_policy(output, mask)
        entropy = sum(choice.entropy() for choice in choices)
        if mean is None:
            return Draw(choices, None, entropy)
        numbers, log_prob = DiagonalNormal(mean, log_std).squashed_sample(noise)
        return Draw(choices, numbers, entropy - log_prob)

    def soft_value(
        self, critics: paddle.nn.Layer, obs: Nest, draw: Draw, alpha: Tensor | float
    ) -> Tensor:
        """Return the expectation of the lower Q, plus ``alpha`` times the entropy, ``[B]``."""
        q = paddle.minimum(*critics.value(obs, draw.numbers))
        probabilities = [choice.probs() for choice in draw.choices]
        return self.table.expectation(q, probabilities) + alpha * draw.entropy

    @pure
    def critic_loss(
        self, batch: Experience, noise: Tensor | None, alpha: Tensor | float, weights: Tensor | None
    ) -> Loss:
        """Regress both critics on the soft target, and report ``td_error`` ``[B]``."""
        with paddle.no_grad():
            draw = self.draw(batch.next_obs, dict(batch.extras).get(NEXT_MASK), noise)
            next_value = self.soft_value(self.target_model, batch.next_obs, draw, alpha)
            target = self.td_target(batch, next_value)
        choices, numbers = self.table.split_action(batch.action)
        tables = self.model.value(batch.obs, numbers)
        q1, q2 = (self.table.value_of(table, choices) for table in tables)
        loss = mean_squared_error(q1, target, weights) + mean_squared_error(q2, target, weights)
        if self.bc_alpha is not None:
            # No row ever corrects a choice that was not logged, so CQL's penalty holds it down.
            highest = self.table.soft_maximum(tables[0]) + self.table.soft_maximum(tables[1])
            loss = loss + self.cloning_weight * (highest - q1 - q2).mean()
        return Loss(loss, td_error=target - q1)

    @pure
    def actor_loss(self, batch: Experience, noise: Tensor | None, alpha: Tensor | float) -> Loss:
        """Return minus the mean soft value, and report the policy's ``entropy``."""
        draw = self.draw(batch.obs, dict(batch.extras).get(MASK), noise)
        soft_value = self.soft_value(self.model, batch.obs, draw, alpha)
        return Loss(self.actor_loss_from(soft_value, draw, batch), entropy=draw.entropy.mean())

    def clone(self, batch: Experience) -> Update:
        """Step the actor toward the batch's actions, with draws, so that its deviation shrinks."""
        self._start_cloning()
        report = self.actor_optimizer.descend(self._cloning_loss, batch, self._action_noise(batch))
        return Update({"cloning_loss": report["loss"]})

    @pure
    def _cloning_loss(self, batch: Experience, noise: Tensor | None) -> Tensor:
        draw = self.draw(batch.obs, dict(batch.extras).get(MASK), noise)
        return self._distance_from_data(draw, batch)

    def _distance_from_data(self, action: Draw, batch: Experience) -> Tensor:
        choices, numbers = self.table.split_action(batch.action)
        pairs = zip(action.choices, choices, strict=True)
        distance = -sum(own.log_prob(logged).mean() for own, logged in pairs)
        return (
            distance if numbers is None else distance + (action.numbers - numbers).square().mean()
        )

    def _action_noise(self, batch: Experience) -> Tensor | None:
        if not self.table.continuous_size:
            return None
        first = leaves(batch.action)[0]
        noise = self.rng.standard_normal((len(first), self.table.continuous_size), np.float32)
        return as_tensor("noise", noise, place=first.place)

    def _target_entropy(self, batch: Experience) -> float:
        mask = dict(batch.extras).get(MASK)
        most = self.table.most_entropy(None if mask is None else read([mask])[0])
        return self.entropy_share * most - self.table.continuous_size
