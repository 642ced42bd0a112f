"""TD7 (Fujimoto et al., 2023): TD3 with learned state-action embeddings and priorities."""

from collections.abc import Mapping
from typing import Any

import paddle
from paddle import Tensor

from parl_algos._base.checks import check_count, check_number
from parl_algos._base.nest import Nest, Seed
from parl_algos.algorithms.assessment import Assessment
from parl_algos.algorithms.base import check_actor_critic, for_model
from parl_algos.algorithms.off_policy import OffPolicyAlgorithm, Update
from parl_algos.core import Adam, Loss, pure
from parl_algos.data import Experience
from parl_algos.errors import InputTypeError
from parl_algos.ops import huber_loss, smoothed_action


class TD7(OffPolicyAlgorithm):
    """TD7.

    If the model has policy checkpoints, a frozen ``candidate`` plays, and is renewed after each
    :class:`Assessment`. :meth:`predict` is then the ``checkpoint``: the candidate that did best.

    Args:
        model: Like an :class:`~parl_algos.models.EmbeddingActorQCritic`.
        gamma: The discount, from 0 to 1.
        actor_lr: The actor's learning rate.
        critic_lr: The critics'.
        embedding_lr: The embeddings'.
        policy_noise: The standard deviation of the noise on the target's action.
        noise_clip: That noise is clipped to this size.
        policy_freq: The actor is updated once in this many calls.
        target_every: The targets, and the fixed embeddings, are renewed once in this many.
        bc_alpha: For offline data, as :class:`OffPolicyAlgorithm` takes it.
        seed: For ``.rng``, which draws that noise. By default Paddle's generator gives one.

    Raises:
        InputTypeError: The model lacks a part.
        InputError: A number is out of range.
    """

    counters = ("updates", "seen_range", "target_range")

    def __init__(
        self,
        model: paddle.nn.Layer,
        gamma: float = 0.99,
        actor_lr: float = 3e-4,
        critic_lr: float = 3e-4,
        embedding_lr: float = 3e-4,
        *,
        policy_noise: float = 0.2,
        noise_clip: float = 0.5,
        policy_freq: int = 2,
        target_every: int = 250,
        bc_alpha: float | None = None,
        seed: Seed = None,
    ) -> None:
        super().__init__(model, gamma, 1.0, actor_lr, critic_lr, bc_alpha=bc_alpha, seed=seed)
        if not {"embeddings", "fixed_embeddings"} <= dict(model.named_children()).keys():
            raise InputTypeError("TD7 needs a model with embeddings and fixed_embeddings")
        self.embedding_optimizer = Adam(
            model.embeddings.parameters(),
            check_number("embedding_lr", embedding_lr, 0),
            name="embedding loss",
        )
        self.policy_noise = check_number("policy_noise", policy_noise, 0)
        self.noise_clip = check_number("noise_clip", noise_clip, 0)
        self.policy_freq = check_count("policy_freq", policy_freq)
        self.target_every = check_count("target_every", target_every)
        self.updates = 0
        self.seen_range: list[float] = []  # The lowest and the highest of all TD targets so far.
        self.target_range = [0.0, 0.0]  # That, as of the latest renewal.
        has_checkpoints = "checkpoint" in dict(model.named_children())
        self.assessment = Assessment() if has_checkpoints else None

    def predict(self, obs: Nest) -> Tensor:
        """Return the action of any checkpoint, or else of the actor, float32 ``[B, D]``."""
        if self.assessment is None:
            return super().predict(obs)
        return self.model.checkpoint(for_model(self.model, obs))

    def training_predict(self, obs: Nest) -> Tensor:
        """Return the action of any candidate, or else :meth:`predict`."""
        if self.assessment is None:
            return self.predict(obs)
        return self.model.candidate(for_model(self.model, obs))

    def observe(self, step: Experience, first_copy: int) -> None:
        """Score the candidate. Once it is judged, keep it if it is the best, and take the next."""
        if self.assessment is None:
            return
        has_passed = self.assessment.add(step, first_copy, self.updates)
        if has_passed:
            self.model.candidate.sync_weights_to(self.model.checkpoint)
        if has_passed is not None:
            self.model.current_policy().sync_weights_to(self.model.candidate)

    def restart(self) -> None:
        """Forget the episodes under way."""
        if self.assessment is not None:
            self.assessment.restart()

    def update(self, batch: Experience, weights: Tensor | None = None) -> Update:
        """Step the embeddings, both critics and, at times, the actor and the targets.

        ``weights`` are not used: Huber's loss stands in for them. No TD error is reported below 1.
        """
        check_actor_critic(self)
        self.updates += 1
        embeddings = self.embedding_optimizer.descend(self.embedding_loss, batch)

        noise = self.normal_noise(batch.action)
        value_range = [float(end) for end in self.target_range]
        critic = self.critic_optimizer.descend(self.critic_loss, batch, noise, value_range)
        ends = [*self.seen_range, float(critic["lowest"]), float(critic["highest"])]
        self.seen_range = [min(ends), max(ends)]
        losses = {"embedding_loss": embeddings["loss"], "critic_loss": critic["loss"]}

        if self.updates % self.policy_freq == 0:
            with self.critic_optimizer.frozen(but=self.actor_optimizer):
                actor = self.actor_optimizer.descend(self.actor_loss, batch, critic["embedding"])
            losses["actor_loss"] = actor["loss"]
        if self.updates % self.target_every == 0:
            self._renew_targets()
        return Update(losses, critic["td_error"])

    def start_from(self, state: Mapping[str, Any]) -> None:
        """Take the range of the values, or the first targets would be clipped to zero."""
        self.seen_range = list(state["seen_range"])
        self.target_range = list(state["target_range"])

    @pure
    def embedding_loss(self, batch: Experience) -> Tensor:
        """Have the embedding of a state and an action predict that of the next state."""
        embeddings = self.model.embeddings
        with paddle.no_grad():
            following = embeddings.of_state(batch.next_obs)
        predicted = embeddings.of_pair(embeddings.of_state(batch.obs), batch.action)
        return (predicted - following).square().mean()

    @pure
    def critic_loss(self, batch: Experience, noise: Tensor, value_range: list[float]) -> Loss:
        """Regress both critics on TD3's target, with the next value clipped to ``value_range``.

        It reports ``td_error`` ``[B]``, the ``lowest`` and the ``highest`` target, and the
        observations' ``embedding``.
        """
        with paddle.no_grad():
            target = self.td_target(batch, self._next_value(batch, noise).clip(*value_range))
            embedding = self.model.fixed_embeddings.of_state(batch.obs)
        q1, q2 = (q.flatten() for q in self.model.value(batch.obs, batch.action, embedding))
        error = paddle.maximum((target - q1).abs(), (target - q2).abs())
        return Loss(
            huber_loss(q1, target) + huber_loss(q2, target),
            td_error=error.clip(min=1.0),
            lowest=target.min(),
            highest=target.max(),
            embedding=embedding,
        )

    @pure
    def actor_loss(self, batch: Experience, embedding: Tensor) -> Tensor:
        """Return minus both critics' mean value of the actor's actions."""
        action = self.model.policy(batch.obs, embedding)
        q1, q2 = self.model.value(batch.obs, action, embedding)
        return self.actor_loss_from((q1 + q2) / 2, action, batch)

    def _next_value(self, batch: Experience, noise: Tensor) -> Tensor:
        model = self.target_model
        embedding = model.fixed_embeddings.of_state(batch.next_obs)
        action = model.policy(batch.next_obs, embedding)
        action = smoothed_action(action, noise, self.policy_noise, self.noise_clip)
        return paddle.minimum(*model.value(batch.next_obs, action, embedding))

    def _renew_targets(self) -> None:
        # In this order, the target critics keep the embeddings that they were trained on.
        self.sync_target()
        self.model.embeddings.sync_weights_to(self.model.fixed_embeddings)
        self.target_range = self.seen_range
