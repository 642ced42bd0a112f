"""IMPALA (Espeholt et al., 2018): an actor-critic that V-trace lets learn from older policies."""

from typing import NamedTuple

import paddle
from paddle import Tensor
from paddle.nn import functional

from parl_algos._base.checks import check_count, check_number
from parl_algos._base.nest import Nest, TensorLike
from parl_algos.algorithms.base import RolloutAlgorithm, Update, check_optimizers
from parl_algos.algorithms.batch import RolloutBatch, Timeline
from parl_algos.core import Adam, Loss, pure
from parl_algos.errors import InputError
from parl_algos.ops import Categorical, actor_critic_loss, vtrace
from parl_algos.ops.distributions import log_softmax
from parl_algos.ops.tensors import as_rows, as_tensor


class VTraceReturns(NamedTuple):
    """The value's targets and the policy's advantages, each ``[T, N]``."""

    vs: Tensor
    pg_advantages: Tensor


class VTraceLoss(NamedTuple):
    """Four scalars, which are sums over the rows, and what they were computed from."""

    total_loss: Tensor
    pi_loss: Tensor
    vf_loss: Tensor
    entropy: Tensor
    vtrace_returns: VTraceReturns


class IMPALA(RolloutAlgorithm):
    """IMPALA. Losses are sums. The positional arguments are PARL's.

    Args:
        model: As :class:`RolloutAlgorithm` takes it.
        sample_batch_steps: For :meth:`learn`, the steps of one fragment: at least 2.
        gamma: The discount.
        vf_loss_coeff: The weight of the value loss.
        clip_rho_threshold: The bound on the importance ratios in the value's targets.
        clip_pg_rho_threshold: The bound on those in the policy's advantages.
        lr: Adam's learning rate, in :meth:`update`.
        entropy_coeff: The entropy's weight in the loss of :meth:`update`: negative to reward it.
        max_grad_norm: Gradients are clipped to this global norm.
        adam_epsilon: Adam's epsilon.

    Raises:
        InputTypeError: The model lacks a method.
        InputError: A number is out of range.
    """

    steps_once = True

    def __init__(
        self,
        model: paddle.nn.Layer,
        sample_batch_steps: int = 50,
        gamma: float = 0.99,
        vf_loss_coeff: float = 0.5,
        clip_rho_threshold: float = 1.0,
        clip_pg_rho_threshold: float = 1.0,
        *,
        lr: float = 1e-3,
        entropy_coeff: float = -0.01,
        max_grad_norm: float | None = 40.0,
        adam_epsilon: float = 1e-8,
    ) -> None:
        super().__init__(model)
        self.sample_batch_steps = check_count("sample_batch_steps", sample_batch_steps)
        if self.sample_batch_steps < 2:
            raise InputError(
                "sample_batch_steps must be at least 2, got 1: a fragment's last step only "
                "bootstraps. Collect longer fragments, such as 50 steps"
            )
        self.gamma = check_number("gamma", gamma, 0, 1)
        self.vf_loss_coeff = check_number("vf_loss_coeff", vf_loss_coeff, 0)
        self.clip_rho_threshold = check_number("clip_rho_threshold", clip_rho_threshold, 0)
        self.clip_pg_rho_threshold = check_number("clip_pg_rho_threshold", clip_pg_rho_threshold, 0)
        self.entropy_coeff = check_number("entropy_coeff", entropy_coeff)
        self.optimizer = Adam(
            model.parameters(), lr, epsilon=adam_epsilon, max_grad_norm=max_grad_norm
        )

    def update(self, batch: RolloutBatch) -> Update:
        """Take one step on a whole rollout, and report the four losses by name."""
        log_prob = batch.distribution(batch.outputs.policy).log_prob(batch.action)
        log_ratios = batch.to_timeline(log_prob.detach() - batch.log_prob)
        returns = VTraceReturns(*map(batch.from_timeline, self._vtrace(log_ratios, batch.timeline)))
        check_optimizers(self, "optimizer")
        report = self.optimizer.descend(self.loss, batch, returns)
        return Update({name: report[name] for name in VTraceLoss._fields[:4]})

    @pure
    def loss(self, batch: RolloutBatch, returns: VTraceReturns) -> Loss:
        """Return the loss of a whole rollout (section 4.2), and its terms."""
        policy, value, _ = batch.outputs
        distribution = batch.distribution(policy)
        log_prob = distribution.log_prob(batch.action)
        total_loss, pi_loss, vf_loss, entropy, _ = self._terms(
            log_prob, value, distribution.entropy(), returns, self.entropy_coeff
        )
        return Loss(
            total_loss, total_loss=total_loss, pi_loss=pi_loss, vf_loss=vf_loss, entropy=entropy
        )

    def _vtrace(self, log_ratios: Tensor, timeline: Timeline) -> VTraceReturns:
        """Return the targets and the advantages, from rows ``[T * N]`` with time first."""
        targets, advantages = vtrace(
            log_ratios.reshape(list(timeline.rewards.shape)),
            *timeline,
            gamma=self.gamma,
            rho_max=self.clip_rho_threshold,
            advantage_rho_max=self.clip_pg_rho_threshold,
        )
        return VTraceReturns(targets, advantages)

    def _terms(
        self,
        log_prob: Tensor,
        value: Tensor,
        entropy: Tensor,
        returns: VTraceReturns,
        entropy_coeff: float,
    ) -> VTraceLoss:
        losses = actor_critic_loss(
            log_prob=log_prob,
            advantage=returns.pg_advantages.flatten(),
            value=value,
            target=returns.vs.flatten(),
            entropy=entropy,
            value_weight=self.vf_loss_coeff,
            entropy_weight=entropy_coeff,
        )
        return VTraceLoss(*losses, returns)

    def learn(
        self,
        obs: Nest,
        actions: TensorLike,
        behaviour_logits: TensorLike,
        rewards: TensorLike,
        dones: TensorLike,
        learning_rate: float,
        entropy_coeff: float,
    ) -> tuple[VTraceLoss, Tensor]:
        """Take one step on fragments that lie one after another, for discrete actions.

        The last step of each fragment only bootstraps.

        Args:
            obs: ``[B, ...]``, where B is a multiple of ``sample_batch_steps``.
            actions: Whole numbers ``[B]``.
            behaviour_logits: ``[B, A]``, of the policy that chose them.
            rewards: ``[B]``.
            dones: ``[B]``, true or 1 where an episode ended.
            learning_rate: Adam's rate for this step.
            entropy_coeff: The weight of the entropy in the loss: negative to reward it.

        Returns:
            The losses, as ``total_loss``, ``pi_loss``, ``vf_loss``, ``entropy`` and
            ``vtrace_returns``; and the mean KL divergence from the policy to the one that acted.

        Raises:
            InputError: A shape does not fit.
            NonFiniteError: The loss is NaN or infinite. The weights have not changed.
        """
        logits, values = self.policy_and_value(obs)
        old_logits = as_tensor("behaviour_logits", behaviour_logits, like=values).detach()
        self._check_fragments(logits, old_logits)
        policy, rows = Categorical(logits), len(values)

        def by_time(name: str, column: TensorLike) -> Tensor:
            fragments = as_rows(name, column, rows, place=values.place)
            return fragments.reshape([-1, self.sample_batch_steps]).transpose([1, 0])

        def learnt(name: str, column: Tensor) -> Tensor:
            return by_time(name, column)[:-1].flatten()

        estimates = by_time("the model's value", values).detach()
        ended = by_time("dones", dones)[:-1]
        timeline = Timeline(
            by_time("rewards", rewards)[:-1], estimates[:-1], estimates[1:], ended, ended
        )
        log_prob = learnt("actions", policy.log_prob(actions))
        behaviour_log_prob = learnt("actions", Categorical(old_logits).log_prob(actions))
        loss = self._terms(
            log_prob=log_prob,
            value=learnt("the model's value", values),
            entropy=learnt("entropy", policy.entropy()),
            returns=self._vtrace(log_prob.detach() - behaviour_log_prob, timeline),
            entropy_coeff=float(entropy_coeff),
        )
        kl = _kl_divergence(logits.detach(), old_logits).mean()
        check_optimizers(self, "optimizer")
        self.optimizer.minimize(loss.total_loss, float(learning_rate))
        return loss, kl

    def sample(self, obs: Nest) -> tuple[Tensor, Tensor]:
        """Return the probabilities and the logits of discrete actions, each ``[B, A]``."""
        logits = self.policy(obs)
        return functional.softmax(logits), logits

    def _check_fragments(self, logits: Tensor, old_logits: Tensor) -> None:
        if not isinstance(logits, Tensor):
            raise InputError("IMPALA.learn needs logits; `train impala` takes any action space")
        if old_logits.shape != logits.shape:
            raise InputError(
                f"behaviour_logits must have shape {list(logits.shape)}, "
                f"got {list(old_logits.shape)}"
            )
        if len(logits) % self.sample_batch_steps:
            raise InputError(
                f"obs must hold whole fragments of sample_batch_steps={self.sample_batch_steps} "
                f"rows, got {len(logits)} rows"
            )


def _kl_divergence(logits: Tensor, other_logits: Tensor) -> Tensor:
    log_probs = log_softmax(logits)
    return (log_probs.exp() * (log_probs - log_softmax(other_logits))).sum(-1)
