"""The ready network of QMIX: one recurrent Q network for all agents, and a monotonic mixer."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import paddle
from gymnasium import Space, spaces
from paddle import Tensor
from paddle.nn import functional

from parl_algos._base.types import Nest, Seed
from parl_algos._envs.team_spaces import global_state
from parl_algos.core import Model
from parl_algos.errors import InputError
from parl_algos.models._team import AgentCodes, TeamModel, agents_of, encoder_of
from parl_algos.models.mlp import MLP

_HYPERNETWORK_SIZE = 64


class TeamQNetwork(TeamModel):
    """The two networks that :class:`~parl_algos.algorithms.QMIX` takes.

    Args:
        observation_space: A team's, as ``make_env`` gives it for a PettingZoo environment.
        action_space: Likewise, with a ``Discrete`` space for each agent.
        hidden_sizes: The ReLU layers before the GRU, which is as wide as the last of them.
        mixer_size: The width of the mixer's hidden layer.
        seed: Anything that ``numpy.random.default_rng`` takes.

    Attributes:
        agent_model: Its ``inputs(obs)`` maps each agent's observations, by name, to
            ``[B, agents, D]``. Called with rows of that and hidden states, it gives as many Q
            values as any agent has actions, and the next hidden states.
        qmixer_model: Maps Q values ``[B, T, agents]`` and B·T global states to ``[B, T, 1]``.

    Raises:
        InputError: A space is of another kind, or ``hidden_sizes`` is empty.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: spaces.Dict,
        hidden_sizes: Sequence[int] = (64,),
        *,
        mixer_size: int = 32,
        seed: Seed = None,
    ) -> None:
        super().__init__(observation_space)
        if not all(isinstance(part, spaces.Discrete) for part in action_space.values()):
            raise InputError(f"action_space must be Discrete for each agent, got {action_space}")
        if not hidden_sizes:
            raise InputError("hidden_sizes must hold a width, which is also the GRU's, got none")
        rng = np.random.default_rng(seed)
        codes = AgentCodes(agents_of(observation_space), rng)
        most_actions = max(spaces.flatdim(part) for part in action_space.values())
        self.agent_model = _RecurrentAgent(codes, hidden_sizes, most_actions, rng)
        state_space = global_state(observation_space)
        self.qmixer_model = _Mixer(state_space, len(self.agents), mixer_size, rng)


class _RecurrentAgent(Model):
    def __init__(
        self, codes: AgentCodes, sizes: Sequence[int], actions: int, rng: np.random.Generator
    ) -> None:
        super().__init__()
        self.codes, self._width = codes, sizes[-1]
        self.body = MLP([codes.size, *sizes], seed=rng)
        self.cell = paddle.nn.GRUCell(self._width, self._width)
        for parameter in self.cell.parameters():
            draw = rng.uniform(-1, 1, parameter.shape) / math.sqrt(self._width)
            parameter.set_value(draw.astype(np.float32))
        self.head = MLP([self._width, actions], seed=rng)

    def inputs(self, obs: Mapping[str, Nest]) -> Tensor:
        return self.codes(obs)

    def init_hidden(self) -> Tensor:
        return paddle.zeros([1, self._width])

    def forward(self, inputs: Tensor, hidden_state: Tensor) -> tuple[Tensor, Tensor]:
        features = functional.relu(self.body(inputs))
        _, hidden_state = self.cell(features, hidden_state.reshape([-1, self._width]))
        return self.head(hidden_state), hidden_state


class _Mixer(Model):
    """Figure 2 of Rashid et al. (2018). No weight is negative, so each agent can choose alone."""

    def __init__(self, space: Space, agents: int, size: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.n_agents, self._size = agents, size
        self.encoder = encoder_of(space, rng)
        inputs = _HYPERNETWORK_SIZE
        self.body = MLP([self.encoder.size, inputs], seed=rng)
        self.first_weights = MLP([inputs, _HYPERNETWORK_SIZE, agents * size], seed=rng)
        self.first_bias = MLP([inputs, size], seed=rng)
        self.second_weights = MLP([inputs, _HYPERNETWORK_SIZE, size], seed=rng)
        self.second_bias = MLP([inputs, size, 1], seed=rng)

    def forward(self, agent_qs: Tensor, states: Nest) -> Tensor:
        code = self.encoder(states).reshape([-1, self.encoder.size])
        # At a time limit the target is the value of a state that no update ever corrects. Were
        # values free to grow with the state, they could feed on that and diverge.
        code = functional.relu(functional.layer_norm(self.body(code), _HYPERNETWORK_SIZE))
        weights = self.first_weights(code).abs().reshape([-1, self.n_agents, self._size])
        mixed = (agent_qs.reshape([-1, self.n_agents, 1]) * weights).sum(axis=1)
        hidden = functional.elu(mixed + self.first_bias(code))
        total = (hidden * self.second_weights(code).abs()).sum(axis=1, keepdim=True)
        return (total + self.second_bias(code)).reshape([len(agent_qs), -1, 1])
