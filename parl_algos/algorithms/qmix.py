"""QMIX (Rashid et al., 2018): a team's Q value that rises with each agent's own."""

import dataclasses
from typing import NoReturn

import numpy as np
import paddle
from gymnasium import spaces
from paddle import Tensor

from parl_algos._base.checks import check_count, check_model_method, check_number
from parl_algos._base.nest import Nest, TensorLike, leaves, map_nest
from parl_algos.algorithms.base import ReplayAlgorithm, Update, check_optimizers
from parl_algos.core import Adam, Loss, Model, Optimizer, RMSProp, pure
from parl_algos.data import Experience
from parl_algos.data.actions import NEXT_MASK
from parl_algos.data.teams import GLOBAL_STATE, NEXT_GLOBAL_STATE, NEXT_PRESENT, PRESENT
from parl_algos.errors import InputError
from parl_algos.models.network import UNROLLED, traits_of, unroll
from parl_algos.ops import gae, select_values, value_of_best
from parl_algos.ops.device import place_of
from parl_algos.ops.tape.graph import Untraceable
from parl_algos.ops.tape.tracer import Traceable
from parl_algos.ops.tensors import as_tensor, constant_like, moved


@dataclasses.dataclass(frozen=True)
class _Episodes(Traceable):
    """B episodes, padded to T steps."""

    action: Tensor  # [B, T, agents]
    reward: Tensor  # [B, T], as are the next two.
    discount: Tensor
    is_step: Tensor
    state: Nest
    next_state: Nest
    next_legal: Tensor  # [B, T, agents, A]
    present: Tensor | float = 1.0  # [B, T, agents], as is the next.
    next_present: Tensor | float = 1.0

    def contents(self) -> NoReturn:
        raise Untraceable(UNROLLED)


class _Networks(Model):
    def __init__(self, agent_model: paddle.nn.Layer, qmixer_model: paddle.nn.Layer) -> None:
        super().__init__()
        self.agent_model, self.qmixer_model = agent_model, qmixer_model


class QMIX(ReplayAlgorithm):
    """QMIX, with PARL's arguments. ``.model`` holds both networks.

    Args:
        agent_model: All agents share it. ``init_hidden()`` gives ``[1, H]``, and
            ``forward(obs, hidden_state)`` gives Q values ``[rows, A]`` and the next hidden state.
        qmixer_model: It has ``n_agents``, and maps Q values ``[B, T, agents]`` and states
            ``[B, T, ...]`` to ``[B, T, 1]``.
        double_q: Whether the model chooses the next actions that the target values.
        gamma: The discount.
        lr: RMSProp's learning rate.
        clip_grad_norm: If given, gradients are scaled down to this global norm.

    Raises:
        InputTypeError: A network lacks a method.
        InputError: A number is out of range.
    """

    def __init__(
        self,
        agent_model: paddle.nn.Layer,
        qmixer_model: paddle.nn.Layer,
        double_q: bool = True,
        gamma: float = 0.99,
        lr: float = 0.0005,
        clip_grad_norm: float | None = None,
    ) -> None:
        check_model_method(agent_model, "init_hidden()", "QMIX")
        check_model_method(agent_model, "forward(obs, hidden_state)", "QMIX")
        check_model_method(qmixer_model, "forward(agent_qs, states)", "QMIX")
        super().__init__(_Networks(agent_model, qmixer_model), gamma, tau=1.0, seed=0)
        self.n_agents = check_count(
            "qmixer_model.n_agents", getattr(qmixer_model, "n_agents", None)
        )
        self.double_q = double_q
        self.optimizer = self._optimizer(check_number("lr", lr, 0), clip_grad_norm or None)

    @property
    def agent_model(self) -> paddle.nn.Layer:
        """The agents' network."""
        return self.model.agent_model

    @property
    def qmixer_model(self) -> paddle.nn.Layer:
        """The mixer."""
        return self.model.qmixer_model

    @property
    def target_agent_model(self) -> paddle.nn.Layer:
        """The agents' target network."""
        return self.target_model.agent_model

    @property
    def target_qmixer_model(self) -> paddle.nn.Layer:
        """The mixer's."""
        return self.target_model.qmixer_model

    def predict_local_q(self, obs: Tensor, hidden_state: Tensor) -> tuple[Tensor, Tensor]:
        """Return Q values ``[rows, A]`` and the next hidden state, for a row of each agent."""
        return self.agent_model(obs, hidden_state)

    def learn(
        self,
        state_batch: TensorLike,
        actions_batch: TensorLike,
        reward_batch: TensorLike,
        terminated_batch: TensorLike,
        obs_batch: TensorLike,
        available_actions_batch: TensorLike,
        filled_batch: TensorLike,
    ) -> tuple[float, float]:
        """Take one step on B padded episodes, and return the loss and the mean TD error.

        The last of the T rows is only a successor. Only :meth:`sync_target` moves the targets.

        Args:
            state_batch: ``[B, T, ...]``.
            actions_batch: Whole numbers ``[B, T, agents]``.
            reward_batch: ``[B, T, 1]``.
            terminated_batch: ``[B, T, 1]``: 1 on a terminal step.
            obs_batch: ``[B, T, agents, D]``.
            available_actions_batch: ``[B, T, agents, A]``: 1 for a legal action.
            filled_batch: ``[B, T, 1]``: 1 on padding.

        Raises:
            InputError: A shape does not fit.
            NonFiniteError: The loss is NaN or infinite. The weights have not changed.
        """
        obs = as_tensor("obs_batch", obs_batch, place=place_of(self.model))
        if obs.ndim != 4 or obs.shape[1] < 2 or obs.shape[2] != self.n_agents:
            raise InputError(
                f"obs_batch must have shape [B, T, {self.n_agents}, D] with T >= 2, "
                f"got {list(obs.shape)}"
            )

        def checked(name: str, given: TensorLike, *inner: int) -> Tensor:
            tensor, leading = as_tensor(name, given, like=obs), [*obs.shape[:2], *inner]
            if list(tensor.shape[: len(leading)]) != leading:
                raise InputError(f"{name} must have the axes {leading}, got {list(tensor.shape)}")
            return tensor

        state = checked("state_batch", state_batch)
        legal = checked("available_actions_batch", available_actions_batch, self.n_agents) > 0
        episodes = _Episodes(
            action=checked("actions_batch", actions_batch, self.n_agents)[:, :-1],
            reward=checked("reward_batch", reward_batch, 1)[:, :-1, 0],
            discount=1 - checked("terminated_batch", terminated_batch, 1)[:, :-1, 0],
            is_step=1 - checked("filled_batch", filled_batch, 1)[:, :-1, 0],
            state=state[:, :-1],
            next_state=state[:, 1:],
            next_legal=legal[:, 1:],
        )
        check_optimizers(self, "optimizer")
        report = self.optimizer.descend(self._loss, episodes, obs, obs)
        return report["loss"], report["td_error"]

    def _optimizer(self, lr: float, max_grad_norm: float | None) -> Optimizer:
        parameters = self.model.parameters()
        return RMSProp(
            parameters, lr, epsilon=1e-5, epsilon_in_root=True, max_grad_norm=max_grad_norm
        )

    @pure
    def _loss(self, episodes: _Episodes, inputs: Tensor, target_inputs: Tensor) -> Loss:
        """Regress the team's Q value on its target (equation 6); report the mean TD error."""
        shape = episodes.action.shape
        q = self._unroll(self.agent_model, inputs)
        with paddle.no_grad():
            next_q = _rows(self._unroll(self.target_agent_model, target_inputs)[:, 1:])
            scores = _rows(q[:, 1:]) if self.double_q else next_q
            best = value_of_best(next_q, scores, _rows(episodes.next_legal)).reshape(shape)
            next_total = self.target_qmixer_model(best * episodes.next_present, episodes.next_state)
            target = self._targets(episodes, next_total.squeeze(2))
        chosen = select_values(_rows(q[:, :-1]), episodes.action.flatten()).reshape(shape)
        total = self.qmixer_model(chosen * episodes.present, episodes.state).squeeze(2)
        td_error = (target - total) * episodes.is_step
        steps = episodes.is_step.sum()
        return Loss(td_error.square().sum() / steps, td_error=td_error.sum() / steps)

    def _targets(self, episodes: _Episodes, next_value: Tensor) -> Tensor:
        return episodes.reward + self.gamma * episodes.discount * next_value

    def _unroll(self, agent_model: paddle.nn.Layer, inputs: Tensor) -> Tensor:
        """Map whole episodes ``[B, T, agents, D]`` to Q values ``[B, T, agents, A]``."""
        count = len(inputs)
        first = moved(agent_model.init_hidden(), inputs.place)
        hidden_state = first.unsqueeze(0).expand([count, self.n_agents, -1])
        steps, _ = unroll(
            agent_model, [_rows(step) for step in inputs.unbind(axis=1)], hidden_state
        )
        return paddle.stack([q.reshape([count, self.n_agents, -1]) for q in steps], axis=1)


class TeamQMIX(QMIX):
    """QMIX as a :class:`~parl_algos.agents.ReplayAgent` drives it, with Adam.

    Args:
        model: Like a :class:`~parl_algos.models.TeamQNetwork`.
        action_space: A ``Discrete`` space for each agent, by name.
        target_every: :meth:`update` copies the model to the targets once in this many calls.
        td_lambda: The targets are λ-returns with this λ. At 0 they are the paper's, of one step.
        **options: Those of :class:`QMIX`, as are the errors.
    """

    counters = ("updates",)
    learns_from_episodes = True

    def __init__(
        self,
        model: paddle.nn.Layer,
        action_space: spaces.Dict,
        *,
        target_every: int = 200,
        td_lambda: float = 0.0,
        **options: float | None,
    ) -> None:
        if not {"agent_model", "qmixer_model"} <= dict(model.named_children()).keys():
            raise InputError("QMIX needs a model with the parts agent_model and qmixer_model")
        check_model_method(model.agent_model, "inputs(obs)", "QMIX")
        super().__init__(model.agent_model, model.qmixer_model, **options)  # type: ignore[arg-type]
        traits = traits_of(model)
        self.model.accepts_uint8 = traits.accepts_uint8
        self.model.image_parts = traits.image_parts
        self.model.state_image_parts = traits.state_image_parts
        self.model.critic_only = traits.critic_only
        self.target_every = check_count("target_every", target_every)
        self.td_lambda = check_number("td_lambda", td_lambda, 0, 1)
        self._hidden_size = self.agent_model.init_hidden().shape[-1]
        self.updates = 0
        # Each agent has as many Q values as any has actions. These say which of them are real.
        sizes = np.array([spaces.flatdim(action_space[name]) for name in sorted(action_space)])
        self._is_action = np.arange(sizes.max()) < sizes[:, None]

    def recurrent_size(self) -> int:
        """Return the width of all agents' hidden states, side by side."""
        return self.n_agents * self._hidden_size

    def remember(self, obs: Nest, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return each agent's Q values, ``[B * agents, A]``, and their next states."""
        hidden_state = state.reshape([-1, self._hidden_size])
        q, hidden_state = self.agent_model(_rows(self.agent_model.inputs(obs)), hidden_state)
        return q, hidden_state.reshape([-1, self.recurrent_size()])

    def predict(self, q: Tensor) -> Tensor:
        """Return those of :meth:`remember`'s Q values that are real, ``[B, width]``."""
        real = constant_like(np.flatnonzero(self._is_action), q)
        return paddle.gather(q.reshape([-1, self._is_action.size]), real, axis=1)

    def update(self, batch: Experience, weights: Tensor | None = None) -> Update:
        """Take one step on padded episodes, ``[B * T, ...]``, and now and then move the targets."""
        is_step = batch.extras["is_step"]

        def by_episode(rows: Tensor) -> Tensor:
            return rows.reshape([*is_step.shape, *rows.shape[1:]])

        def inputs_of(agent_model: paddle.nn.Layer) -> Tensor:
            first_obs = map_nest(lambda rows: by_episode(rows)[:, 0], batch.obs)
            first = agent_model.inputs(first_obs).unsqueeze(1)
            return paddle.concat([first, by_episode(agent_model.inputs(batch.next_obs))], axis=1)

        episodes = _Episodes(
            action=by_episode(paddle.stack(leaves(batch.action), axis=1)),
            reward=by_episode(batch.reward),
            discount=by_episode(batch.discount),
            is_step=is_step,
            state=batch.extras[GLOBAL_STATE],
            next_state=batch.extras[NEXT_GLOBAL_STATE],
            next_legal=by_episode(self._padded(batch.extras[NEXT_MASK])),
            present=by_episode(batch.extras[PRESENT]),
            next_present=by_episode(batch.extras[NEXT_PRESENT]),
        )
        inputs = inputs_of(self.agent_model)
        target_inputs = inputs_of(self.target_agent_model)
        check_optimizers(self, "optimizer")
        report = self.optimizer.descend(self._loss, episodes, inputs, target_inputs)
        self.updates += 1
        if self.updates % self.target_every == 0:
            self.sync_target()
        return Update({"loss": report["loss"], "td_error": report["td_error"]})

    def _optimizer(self, lr: float, max_grad_norm: float | None) -> Optimizer:
        return Adam(self.model.parameters(), lr, max_grad_norm=max_grad_norm)

    def _targets(self, episodes: _Episodes, next_value: Tensor) -> Tensor:
        """Return Peng's Q(λ): the λ-returns of the greedy values."""
        zeros = paddle.zeros_like(next_value[:, :1])
        # The first step's own value cancels out of its return, so any will do.
        value = paddle.concat([zeros, next_value[:, :-1]], axis=1)
        has_successor = paddle.concat([episodes.is_step[:, 1:], zeros], axis=1)
        _, returns = gae(  # It takes time first.
            rewards=episodes.reward.T,
            values=value.T,
            next_values=next_value.T,
            terminated=1 - episodes.discount.T,
            truncated=1 - has_successor.T,
            gamma=self.gamma,
            lam=self.td_lambda,
        )
        return returns.T

    def _padded(self, mask: Tensor) -> Tensor:
        """Map the agents' masks, side by side, to bool ``[rows, agents, A]``."""
        columns = self._is_action.ravel().cumsum() - 1
        flags = paddle.gather(mask.astype("float32"), constant_like(columns, mask), axis=1)
        is_action = constant_like(self._is_action.astype(np.float32), mask)
        return flags.reshape([-1, *self._is_action.shape]) * is_action > 0


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape([-1, tensor.shape[-1]])
