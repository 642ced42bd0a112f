"""Conservative Q-learning (Kumar et al., 2020): SAC for data that nobody can add to."""

import math
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.checks import check_count, check_number
from parl_algos._base.nest import Nest, Seed, TensorLike, leaves, map_nest
from parl_algos.algorithms.base import Update, as_scalars, check_actor_critic
from parl_algos.algorithms.sac import SAC
from parl_algos.core import Adam, Loss, pure
from parl_algos.data import Experience
from parl_algos.ops import DiagonalNormal, mean_squared_error
from parl_algos.ops.device import place_of
from parl_algos.ops.tensors import as_tensor

_SAMPLES = 10  # Actions from each of three sources, for each row.
_LARGEST_MULTIPLIER = 1e6
_IMPORTANCE_SAMPLED = 3
_EPSILON = 1e-6


class Draws(NamedTuple):
    """The random numbers of one critic loss. All but the first have ten rows for each row."""

    for_target: Tensor
    uniform_actions: Tensor
    for_obs: Tensor
    for_next_obs: Tensor


class CQL(SAC):
    """CQL, on the model of :class:`SAC`.

    The other arguments and the errors are those of :class:`SAC`.

    Args:
        policy_eval_start: Before this update, the actor clones the data and ignores the critics.
        with_automatic_entropy_tuning: Whether the temperature is learned, from 1.
        with_lagrange: Whether a learned multiplier scales the penalty.
        lagrange_thresh: The penalty that this multiplier aims at.
        min_q_version: 3 estimates the penalty by importance sampling; any other number by the
            plain values of uniform actions, the policy's and the data's.
        min_q_weight: The penalty's weight.
        alpha: The temperature, if it is not learned.
    """

    counters = ("updates",)

    def __init__(
        self,
        model: paddle.nn.Layer,
        gamma: float = 0.99,
        tau: float = 0.005,
        actor_lr: float = 1e-4,
        critic_lr: float = 3e-4,
        policy_eval_start: int = 40000,
        with_automatic_entropy_tuning: bool = True,
        with_lagrange: bool = False,
        lagrange_thresh: float = 10.0,
        min_q_version: int = 3,
        min_q_weight: float = 5.0,
        alpha: float = 1.0,
        *,
        seed: Seed = None,
    ) -> None:
        temperature: float | str = "auto" if with_automatic_entropy_tuning else alpha
        super().__init__(model, gamma, tau, temperature, actor_lr, critic_lr, seed=seed)
        self.policy_eval_start = check_count("policy_eval_start", policy_eval_start, 0)
        self.with_lagrange = with_lagrange
        self.lagrange_thresh = check_number("lagrange_thresh", lagrange_thresh)
        self.min_q_version = min_q_version
        self.min_q_weight = check_number("min_q_weight", min_q_weight, 0)
        self.updates = 0
        if with_lagrange:
            place = place_of(model)
            self._log_multiplier = paddle.to_tensor([0.0], place=place, stop_gradient=False)
            self._multiplier_optimizer = Adam(
                [self._log_multiplier], critic_lr, name="multiplier's loss"
            )

    def learn(
        self,
        obs: Nest,
        action: TensorLike,
        reward: TensorLike,
        next_obs: Nest,
        terminal: TensorLike,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """As :meth:`OffPolicyAlgorithm.learn`; return ``(critic_loss, mse, actor_loss, min_q)``."""
        losses = self.update(self._as_batch(obs, action, reward, next_obs, terminal)).losses
        names = "critic_loss", "mse", "actor_loss", "min_q"
        return as_scalars(self.model, *(losses[name] for name in names))

    def update(self, batch: Experience, weights: Tensor | None = None) -> Update:
        """Step any multiplier, both critics, any temperature, the actor and then the targets."""
        check_actor_critic(self)
        self.updates += 1
        alpha = self._temperature()
        draws = self._draw(batch.action)
        critic = self.critic_optimizer.descend(self.critic_loss, batch, draws, alpha, weights)
        if self.with_lagrange:
            self._multiplier_optimizer.descend(self.multiplier_loss, critic["excess"])

        noise = self.normal_noise(batch.action)
        if self._fixed_alpha is None:
            with paddle.no_grad():
                _, log_prob = self.sample(batch.obs, noise)
            self._step_temperature(batch, -log_prob.mean().item())
        clones = self.updates < self.policy_eval_start
        with self.critic_optimizer.frozen(but=self.actor_optimizer):
            alpha = self._temperature()
            actor = self.actor_optimizer.descend(self.actor_loss, batch, noise, alpha, clones)
        self.sync_target()
        losses = {
            "critic_loss": critic["loss"],
            "mse": critic["mse"],
            "actor_loss": actor["loss"],
            "min_q": actor["min_q"],
        }
        return Update(losses, critic["td_error"])

    @pure
    def critic_loss(
        self, batch: Experience, noise: Draws, alpha: Tensor | float, weights: Tensor | None
    ) -> Loss:
        """Return the critics' squared error plus their penalty. The target has no entropy term.

        It reports that ``mse``, ``td_error`` ``[B]``, and the penalty's mean ``excess``.
        """
        with paddle.no_grad():
            next_action, _ = self.sample(batch.next_obs, noise.for_target)
            next_values = self.twin_values(self.target_model, batch.next_obs, next_action)
            target = self.td_target(batch, paddle.minimum(*next_values))
        q1, q2 = self.twin_values(self.model, batch.obs, batch.action)
        mse = mean_squared_error(q1, target, weights) + mean_squared_error(q2, target, weights)
        penalty = self._penalty(batch, noise, paddle.stack([q1, q2]))
        excess = penalty - self.lagrange_thresh
        if self.with_lagrange:
            penalty = self._multiplier().detach() * excess
        return Loss(mse + penalty.sum(), mse=mse, td_error=target - q1, excess=excess.mean())

    @pure
    def multiplier_loss(self, excess: float) -> Tensor:
        """Return a loss that raises the multiplier while the penalty exceeds its aim."""
        return -(self._multiplier() * excess).sum()

    @pure
    def actor_loss(
        self, batch: Experience, noise: Tensor, alpha: Tensor | float, clones: bool = False
    ) -> Loss:
        """Return SAC's loss or, while the actor ``clones``, that of the data's actions.

        It reports the mean value of the actor's own, as ``min_q``.
        """
        action, log_prob = self.sample(batch.obs, noise)
        q = paddle.minimum(*self.twin_values(self.model, batch.obs, action))
        objective = self._data_log_prob(batch) if clones else q
        return Loss((alpha * log_prob.flatten() - objective).mean(), min_q=q.mean())

    def _draw(self, action: Tensor) -> Draws:
        rows, size = action.shape
        for_target = self.normal_noise(action)
        uniform = as_tensor(
            "actions", self.rng.uniform(-1, 1, (rows * _SAMPLES, size)), like=action
        )
        return Draws(for_target, uniform, self.normal_noise(uniform), self.normal_noise(uniform))

    def _penalty(self, batch: Experience, draws: Draws, data_q: Tensor) -> Tensor:
        """Return, for each critic, how far a soft maximum of Q exceeds the data's (equation 4)."""
        rows, size = batch.action.shape
        obs = _repeated(batch.obs)
        with paddle.no_grad():
            current, current_log_prob = self.sample(obs, draws.for_obs)
            next_obs = _repeated(batch.next_obs)
            following, following_log_prob = self.sample(next_obs, draws.for_next_obs)

        def q_of(actions: Tensor, log_density: Tensor | float = 0.0) -> Tensor:
            both = paddle.stack(self.twin_values(self.model, obs, actions))
            return (both - log_density).reshape([2, rows, _SAMPLES])

        if self.min_q_version == _IMPORTANCE_SAMPLED:  # Appendix F.
            candidates = [
                q_of(draws.uniform_actions, size * math.log(0.5)),
                q_of(following, following_log_prob.flatten()),
                q_of(current, current_log_prob.flatten()),
            ]
        else:
            candidates = [q_of(draws.uniform_actions), data_q.unsqueeze(2), q_of(current)]
        soft_maximum = paddle.logsumexp(paddle.concat(candidates, axis=2), axis=2)
        return self.min_q_weight * (soft_maximum - data_q).mean(axis=1)

    def _multiplier(self) -> Tensor:
        return self._log_multiplier.exp().clip(max=_LARGEST_MULTIPLIER)

    def _data_log_prob(self, batch: Experience) -> Tensor:
        """Return the squashed policy's log-density of the data's actions, ``[B]``."""
        action = batch.action
        odds = (1 + action).clip(min=_EPSILON) / (1 - action).clip(min=_EPSILON)
        unsquashed = 0.5 * odds.log()
        log_slope = paddle.log(1 - action.square() + _EPSILON).sum(-1)
        return DiagonalNormal(*self._mean_and_log_std(batch.obs)).log_prob(unsquashed) - log_slope


def _repeated(obs: Nest) -> Nest:
    """Return each row as many times as actions are drawn for it."""
    first = leaves(obs)[0]
    rows = as_tensor("rows", np.arange(len(first)).repeat(_SAMPLES), "int64", like=first)
    return map_nest(lambda part: paddle.gather(part, rows), obs)
