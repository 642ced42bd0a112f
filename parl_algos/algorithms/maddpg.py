"""Multi-agent DDPG (Lowe et al., 2017): each agent's critic sees what all agents see and do."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from gymnasium import Space, spaces
from paddle import Tensor
from paddle.nn import functional

from parl_algos._base.checks import check_count, check_number
from parl_algos._base.nest import Nest, Seed, TensorLike
from parl_algos.algorithms.base import (
    ReplayAlgorithm,
    Update,
    as_scalars,
    check_actor_critic,
    for_model,
)
from parl_algos.core import Adam, Loss, pure
from parl_algos.data import Experience
from parl_algos.data.actions import MASK, NEXT_MASK
from parl_algos.data.spaces import kind_of
from parl_algos.data.teams import GLOBAL_STATE, NEXT_GLOBAL_STATE, NEXT_PRESENT, PRESENT, REWARDS
from parl_algos.errors import InputError
from parl_algos.ops import Policy, mean_squared_error, td_target
from parl_algos.ops.tensors import as_tensor, constant_like

_OUTPUT_PENALTY = 1e-3  # On the actor's squared outputs, which keeps them from saturating.
_LARGEST_GRADIENT = 0.5
_UNIFORM_MARGIN = 1e-4
_ILLEGAL = -1e9


class MADDPG(ReplayAlgorithm):
    """One agent's MADDPG, as PARL has it: the caller keeps an instance for each agent.

    ``obs_n`` and ``act_n`` are lists, with each agent's observations and actions ``[B, ...]``. A
    discrete action is a vector of probabilities.

    Args:
        model: Its ``policy(obs)`` gives logits, or a mean and a log deviation; its
            ``value(obs_n, act_n)`` gives ``[B]`` or ``[B, 1]``.
        agent_index: This agent's place in those lists.
        act_space: Each agent's action space, in a list.
        gamma: The discount, for the caller's targets.
        tau: How far each target update moves toward the model.
        actor_lr: The actor's learning rate.
        critic_lr: The critic's.
        seed: For ``.rng``, which draws the noise. By default Paddle's generator gives one.

    Raises:
        InputTypeError: The model lacks a method.
        InputError: A number is out of range, or ``act_space`` has no such agent.
    """

    model_methods = (
        "policy(obs)",
        "value(obs_n, act_n)",
        "get_actor_params()",
        "get_critic_params()",
    )

    def __init__(
        self,
        model: paddle.nn.Layer,
        agent_index: int = 0,
        act_space: Sequence[Space] = (),
        gamma: float = 0.95,
        tau: float = 0.01,
        actor_lr: float = 0.01,
        critic_lr: float = 0.01,
        *,
        seed: Seed = None,
    ) -> None:
        super().__init__(model, gamma, tau, seed=seed)
        if not isinstance(act_space, Sequence) or not act_space:
            raise InputError(f"act_space must list each agent's action space, got {act_space!r}")
        self.agent_index = check_count("agent_index", agent_index, 0, len(act_space) - 1)
        self.act_space = act_space
        self.continuous_actions = kind_of(act_space[agent_index]) == "Box"
        self.actor_optimizer = _optimizer(model.get_actor_params(), "actor", actor_lr)
        self.critic_optimizer = _optimizer(model.get_critic_params(), "critic", critic_lr)

    def predict(self, obs: Nest) -> Tensor:
        """Return probabilities ``[B, A]``, or the squashed mean ``[B, D]``."""
        policy = self.model.policy(for_model(self.model, obs))
        return paddle.tanh(policy[0]) if self.continuous_actions else functional.softmax(policy)

    def sample(self, obs: Nest, use_target_model: bool = False) -> Tensor:
        """As :meth:`predict`, with Gumbel noise on the logits or normal noise on the mean."""
        model = self.target_model if use_target_model else self.model
        policy = model.policy(for_model(self.model, obs))
        return self._drawn(policy, self._noise(policy[0] if self.continuous_actions else policy))

    def Q(
        self, obs_n: Sequence[Nest], act_n: Sequence[Tensor], use_target_model: bool = False
    ) -> Tensor:
        """Return this agent's Q value, as the model gives it."""
        return (self.target_model if use_target_model else self.model).value(obs_n, act_n)

    def learn(self, obs_n: Sequence[Nest], act_n: Sequence[Tensor], target_q: TensorLike) -> Tensor:
        """Step the actor, the critic toward ``target_q``, and the target; return the critic's loss.

        Raises:
            InputError: ``target_q`` is neither ``[B]`` nor ``[B, 1]``.
            NonFiniteError: A loss is NaN or infinite. Its step has not been taken.
        """
        check_actor_critic(self)
        noise = self._noise(act_n[self.agent_index])
        with self.critic_optimizer.frozen(but=self.actor_optimizer):
            self.actor_optimizer.descend(self.actor_loss, obs_n, act_n, noise)
        target = as_tensor("target", target_q, like=noise)
        critic = self.critic_optimizer.descend(self.critic_loss, obs_n, act_n, target)
        self.sync_target()
        return as_scalars(self.model, critic["loss"])[0]

    @pure
    def actor_loss(self, obs_n: Sequence[Nest], act_n: Sequence[Tensor], noise: Tensor) -> Tensor:
        """Return minus the value of this agent's present choice beside what the others did."""
        policy = self.model.policy(obs_n[self.agent_index])
        actions = list(act_n)
        actions[self.agent_index] = self._drawn(policy, noise)
        outputs = paddle.concat(list(policy), axis=-1) if self.continuous_actions else policy
        return _OUTPUT_PENALTY * outputs.square().mean() - self.Q(obs_n, actions).mean()

    @pure
    def critic_loss(self, obs_n: Sequence[Nest], act_n: Sequence[Tensor], target: Tensor) -> Tensor:
        """Return the critic's mean squared error."""
        return mean_squared_error(self.Q(obs_n, act_n), target)

    def _noise(self, like: Tensor) -> Tensor:
        if not self.continuous_actions:
            return _gumbel_noise(like, self.rng)
        return as_tensor("noise", self.rng.standard_normal(like.shape, np.float32), like=like)

    def _drawn(self, policy: Policy, noise: Tensor) -> Tensor:
        if not self.continuous_actions:
            return functional.softmax(policy + noise)
        mean, log_std = policy
        return paddle.tanh(mean + log_std.exp() * noise)


class TeamMADDPG(ReplayAlgorithm):
    """MADDPG for a whole team, which a :class:`~parl_algos.agents.ReplayAgent` drives.

    Args:
        model: Like a :class:`~parl_algos.models.TeamActorQCritic`.
        action_space: A ``Discrete`` or a bounded ``Box`` for each agent, by name.
        noise_sigma: The deviation with which continuous actions explore, where they span [-1, 1].

    The other arguments and the errors are those of :class:`MADDPG`.
    """

    model_methods = (
        "policy(agent, obs)",
        "value(agent, state, actions)",
        "get_actor_params(agent)",
        "get_critic_params(agent)",
    )

    def __init__(
        self,
        model: paddle.nn.Layer,
        action_space: spaces.Dict,
        gamma: float = 0.95,
        tau: float = 0.01,
        actor_lr: float = 0.01,
        critic_lr: float = 0.01,
        *,
        noise_sigma: float = 0.3,
        seed: Seed = None,
    ) -> None:
        super().__init__(model, gamma, tau, seed=seed)
        self._names = sorted(action_space)
        self._sizes = [spaces.flatdim(action_space[name]) for name in self._names]
        self._is_discrete = [isinstance(action_space[n], spaces.Discrete) for n in self._names]
        self._log_sigma = math.log(check_number("noise_sigma", noise_sigma, 0, above=True))
        agents = range(len(self._names))
        self.actor_optimizers = [
            _optimizer(model.get_actor_params(i), "actor", actor_lr) for i in agents
        ]
        self.critic_optimizers = [
            _optimizer(model.get_critic_params(i), "critic", critic_lr) for i in agents
        ]

    def predict(self, obs: Mapping[str, Nest]) -> Policy:
        """Return all agents' logits and actions ``[B, width]``; with actions, also their noise."""
        outputs = []
        continuous_size = 0
        for agent, name in enumerate(self._names):
            output = self.model.policy(agent, obs[name])
            outputs.append(output if self._is_discrete[agent] else paddle.tanh(output))
            continuous_size += 0 if self._is_discrete[agent] else self._sizes[agent]
        joined = paddle.concat(outputs, axis=1)
        if not continuous_size:
            return joined
        return joined, constant_like(np.full(continuous_size, self._log_sigma, np.float32), joined)

    def update(self, batch: Experience, weights: Tensor | None = None) -> Update:
        """Step each agent's actor and then its critic, and at last the targets.

        With ``weights``, a row's TD error is the largest of its agents'.
        """
        learns = batch.extras["learns"].unbind(axis=1)
        taken = [self._taken(agent, batch.action[name]) for agent, name in enumerate(self._names)]
        taken = _of_those_present(taken, batch.extras[PRESENT])
        state = batch.extras[GLOBAL_STATE]
        mask = batch.extras.get(MASK)
        targets = self._targets(batch)
        actors = []
        critics = []
        td_error = paddle.zeros_like(batch.reward)
        for agent, turns in enumerate(batch.extras["turns"]):
            if not turns:  # Even without a gradient, Adam's momentum would move its weights.
                continue
            weight = learns[agent] * (len(learns[agent]) / turns)
            obs = batch.obs[self._names[agent]]
            noise = self._noise(agent, taken[agent])
            with self.critic_optimizers[agent].frozen(but=self.actor_optimizers[agent]):
                actors.append(
                    self.actor_optimizers[agent].descend(
                        self.actor_loss, agent, obs, state, taken, mask, noise, weight
                    )
                )
            weight = weight if weights is None else weight * weights
            critics.append(
                self.critic_optimizers[agent].descend(
                    self.critic_loss, agent, state, taken, targets[agent], weight
                )
            )
            if weights is not None:
                td_error = paddle.maximum(td_error, learns[agent] * critics[-1]["td_error"].abs())
        self.sync_target()
        reports = {"actor_loss": actors, "critic_loss": critics}
        means = {name: np.mean([r["loss"] for r in each]) for name, each in reports.items() if each}
        return Update(means, None if weights is None else td_error)

    @pure
    def actor_loss(
        self,
        agent: int,
        obs: Nest,
        state: Nest,
        taken: list[Tensor],
        team_mask: Tensor | None,
        noise: Tensor | None,
        weight: Tensor,
    ) -> Tensor:
        """Value the agent's present choice beside what the others did (equation 5)."""
        output = self.model.policy(agent, obs)
        actions = list(taken)
        actions[agent] = self._chosen(agent, output, team_mask, noise)
        q = self.model.value(agent, state, actions).flatten()
        penalty = _OUTPUT_PENALTY * output.square().mean(axis=1)
        return (weight * (penalty - q)).mean()

    @pure
    def critic_loss(
        self, agent: int, state: Nest, taken: list[Tensor], target: Tensor, weight: Tensor
    ) -> Loss:
        """Regress the agent's critic on its target (equation 6); report ``td_error`` ``[B]``."""
        q = self.model.value(agent, state, taken)
        return Loss(mean_squared_error(q, target, weight), td_error=target - q.flatten())

    def _targets(self, batch: Experience) -> list[Tensor]:
        """Return each agent's TD target, with all next actions from the target actors."""
        with paddle.no_grad():
            actions = []
            for agent, name in enumerate(self._names):
                output = self.target_model.policy(agent, batch.next_obs[name])
                noise = self._noise(agent, output)
                actions.append(self._chosen(agent, output, batch.extras.get(NEXT_MASK), noise))
            actions = _of_those_present(actions, batch.extras[NEXT_PRESENT])
            rewards = batch.extras[REWARDS]
            discounts = batch.extras["discounts"]
            targets = []
            for agent in range(len(self._names)):
                next_q = self.target_model.value(agent, batch.extras[NEXT_GLOBAL_STATE], actions)
                targets.append(
                    td_target(rewards[:, agent], discounts[:, agent], next_q, self.gamma)
                )
        return targets

    def _noise(self, agent: int, like: Tensor) -> Tensor | None:
        return _gumbel_noise(like, self.rng) if self._is_discrete[agent] else None

    def _taken(self, agent: int, action: Tensor) -> Tensor:
        return (
            functional.one_hot(action, self._sizes[agent]) if self._is_discrete[agent] else action
        )

    def _chosen(
        self, agent: int, output: Tensor, team_mask: Tensor | None, noise: Tensor | None
    ) -> Tensor:
        """Return an action as critics take it. A one-hot draw has its relaxation's gradient."""
        if not self._is_discrete[agent]:
            return paddle.tanh(output)
        if team_mask is not None:
            pairs = zip(self._sizes[:agent], self._is_discrete, strict=False)
            first = sum(size for size, is_discrete in pairs if is_discrete)
            legal = team_mask[:, first : first + self._sizes[agent]]
            output = paddle.where(legal, output, paddle.full_like(output, _ILLEGAL))
        relaxed = functional.softmax(output + noise)
        one_hot = functional.one_hot(relaxed.argmax(axis=1), self._sizes[agent])
        return one_hot + relaxed - relaxed.detach()


def _optimizer(parameters: Any, part: str, lr: float) -> Adam:
    lr = check_number(f"{part}_lr", lr, 0)
    return Adam(
        parameters, lr, max_grad_norm=_LARGEST_GRADIENT, clip_each=True, name=f"{part} loss"
    )


def _gumbel_noise(like: Tensor, rng: np.random.Generator) -> Tensor:
    uniform = rng.uniform(_UNIFORM_MARGIN, 1 - _UNIFORM_MARGIN, like.shape)
    return as_tensor("noise", -np.log(-np.log(uniform)), like=like)


def _of_those_present(actions: list[Tensor], present: Tensor) -> list[Tensor]:
    """Return zeros for the actions of agents that are away."""
    flags = present.split(len(actions), axis=1)
    return [action * flag for action, flag in zip(actions, flags, strict=True)]
