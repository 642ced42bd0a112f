"""The built-in networks for several agents: those of MAPPO, MADDPG and QMIX."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import paddle
from gymnasium import Space, spaces
from paddle import Tensor
from paddle.nn import functional

from parl_algos._base.checks import check_count
from parl_algos._base.nest import Nest, Seed
from parl_algos.core import Model
from parl_algos.data.spaces import check_critic_only, keys_in
from parl_algos.data.teams import AGENTS, STATE, global_state, is_team
from parl_algos.errors import InputError
from parl_algos.models.encoder import ObservationEncoder, image_parts_of
from parl_algos.models.inputs import EncoderFactory, Inputs
from parl_algos.models.mlp import MLP
from parl_algos.models.recurrent import lstm_cell, lstm_step
from parl_algos.ops import Policy
from parl_algos.ops.device import seeded_generator
from parl_algos.ops.heads import ActionHead, action_head
from parl_algos.ops.tensors import constant_like

_HYPERNETWORK_SIZE = 64


def agents_of(observation_space: Space) -> dict[str, Space]:
    """Return each agent's own observation space, from a team's."""
    if not is_team(observation_space):
        raise InputError(
            "observation_space must be a team's, as make_env gives it for a PettingZoo "
            f"environment, got {observation_space!s:.200}"
        )
    return dict(observation_space[AGENTS])  # type: ignore[index]


def encoder_of(space: Space, rng: np.random.Generator) -> ObservationEncoder:
    """Return an encoder that gives an image of any layout a CNN."""
    return ObservationEncoder(space, any_image_layout=True, seed=rng)


def groups_of(kinds: Mapping[str, object]) -> list[list[str]]:
    """Return the agents' names, with those of equal kinds together. Spaces cannot be hashed."""
    groups: list[list[str]] = []
    for name, kind in kinds.items():
        group = next((group for group in groups if kinds[group[0]] == kind), None)
        if group is None:
            groups.append([name])
        else:
            group.append(name)
    return groups


class TeamModel(Model):
    """Tells agents which inputs to pass as they are."""

    accepts_uint8 = True
    gives_log_std = True

    def __init__(
        self, observation_space: Space, encoder: EncoderFactory | None, critic_only: Sequence[str]
    ) -> None:
        super().__init__()
        own = agents_of(observation_space)
        self.agents = list(own)
        self.critic_only = tuple(critic_only)
        if critic_only:
            check_critic_only(critic_only, list(own.values()))
        if critic_only and STATE in keys_in(observation_space):
            raise InputError(
                "this environment has a state(), which its critics see in the place of the "
                "agents' observations. Put the parts of critic_only there, and leave it out"
            )
        self.image_parts = None if encoder else image_parts_of(spaces.Dict(own))
        self.state_image_parts = image_parts_of(global_state(observation_space))


def _agent_encoders(
    encoder: EncoderFactory | None, critic_only: Sequence[str], rng: np.random.Generator
) -> EncoderFactory:
    """Return what makes a new encoder of all that an agent's policy sees."""

    def build(space: Space) -> paddle.nn.Layer:
        its_keys = [key for key in critic_only if key in keys_in(space)]
        return Inputs(space, encoder, its_keys, rng, any_image_layout=True).encoder()

    return build


class AgentCodes(Model):
    """Encodes some agents' observations, pads them to one width, and appends who each is.

    Agents of equal spaces share an encoder.
    """

    def __init__(self, spaces: Mapping[str, Space], build_encoder: EncoderFactory) -> None:
        super().__init__()
        groups = groups_of(spaces)
        self.encoders = paddle.nn.LayerList([build_encoder(spaces[each[0]]) for each in groups])
        group_of = {name: i for i, group in enumerate(groups) for name in group}
        self._encoder_of = {name: group_of[name] for name in spaces}
        self._width = max(encoder.size for encoder in self.encoders)
        self.size = self._width + len(spaces)

    def forward(self, obs: Mapping[str, Nest]) -> Tensor:
        """Map the agents' observations ``[B, ...]``, by name, to ``[B, agents, size]``."""
        codes = []
        for position, (name, index) in enumerate(self._encoder_of.items()):
            encoder = self.encoders[index]
            code = encoder(obs[name])
            identity = np.arange(encoder.size, self.size) == self._width + position
            suffix = constant_like(identity[None].astype(np.float32), code)
            codes.append(paddle.concat([code, paddle.zeros_like(code[:, :1]) + suffix], axis=1))
        return paddle.stack(codes, axis=1)


class TeamActorCritic(TeamModel):
    """MAPPO's network. Agents of equal spaces share an actor and a critic, which know who asks.

    ``obs`` is a dict of each agent's observations ``[B, ...]``. Agents go in alphabetical order.

    Args:
        observation_space: A team's, as ``make_env`` gives it for a PettingZoo environment.
        action_space: Likewise.
        hidden_sizes: The tanh layers of each actor and critic.
        central_critic: Whether a critic sees the global state beside its agent's observation.
        initial_log_std: Where the log standard deviation of continuous actions starts.
        lstm_size: If given, an LSTM of this width remembers each agent's own observations, for its
            actor and its critic. Only :meth:`policy_and_value` can then be called.
        encoder: In the place of an :class:`ObservationEncoder`: a class or function of the
            observation space, which gives a layer with a ``size``, to float32 ``[B, size]``.
        critic_only: Keys of the agents' ``Dict`` observations that only the global state has.
        seed: Of the first weights. By default Paddle's generator gives one, so a run's seed does.

    Attributes:
        state_size: The width of all agents' recurrent states, side by side; 0 without an LSTM.

    Raises:
        InputError: A space is of another kind.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: spaces.Dict,
        hidden_sizes: Sequence[int] = (64, 64),
        *,
        central_critic: bool = True,
        initial_log_std: float = 0.0,
        lstm_size: int | None = None,
        encoder: EncoderFactory | None = None,
        critic_only: Sequence[str] = (),
        seed: Seed = None,
    ) -> None:
        super().__init__(observation_space, encoder, critic_only)
        rng = seeded_generator(seed)
        build_encoder = _agent_encoders(encoder, critic_only, rng)
        if critic_only and not central_critic:
            raise InputError("critic_only reaches a team's critics only with central_critic")
        own = agents_of(observation_space)
        self._lstm_size = 0 if lstm_size is None else check_count("lstm_size", lstm_size)
        self.state_size = 2 * self._lstm_size * len(own)
        state_space = global_state(observation_space)
        self.state_encoder = encoder_of(state_space, rng) if central_critic else None
        state_size = self.state_encoder.size if self.state_encoder else 0
        self.groups = paddle.nn.LayerList()
        for names in groups_of({name: (own[name], action_space[name]) for name in own}):
            codes = AgentCodes({name: own[name] for name in names}, build_encoder)
            head = action_head(action_space[names[0]])
            self.groups.append(
                _SharedActorCritic(
                    names,
                    codes,
                    head,
                    state_size,
                    hidden_sizes,
                    initial_log_std,
                    self._lstm_size,
                    rng,
                )
            )

    def policy(self, obs: Mapping[str, Nest]) -> Policy:
        """Return all agents' logits and means ``[B, width]``; with means, also log deviations."""
        return self._policy([group.codes(obs) for group in self.groups])

    def value(self, obs: Mapping[str, Nest], state: Nest) -> Tensor:
        """Return each agent's value, ``[B, agents]``; ``state`` is the global one, ``[B, ...]``."""
        return self._value([group.codes(obs) for group in self.groups], state)

    def policy_and_value(
        self, obs: Mapping[str, Nest], state: Tensor, global_state: Nest | None = None
    ) -> tuple[Policy, Tensor | None, Tensor]:
        """Take one step of the LSTM, from float32 ``[B, state_size]``.

        Returns:
            The policy; the values, or None without a global state; and the next state.
        """
        states = dict(zip(self.agents, state.split(len(self.agents), axis=1), strict=True))
        features = []
        for group in self.groups:
            its_states = paddle.stack([states[name] for name in group.names], axis=1)
            its_features, its_states = group.remember(group.codes(obs), its_states)
            features.append(its_features)
            states.update(zip(group.names, its_states.unbind(axis=1), strict=True))
        value = None if global_state is None else self._value(features, global_state)
        return self._policy(features), value, paddle.concat(list(states.values()), axis=1)

    def _policy(self, features: list[Tensor]) -> Policy:
        outputs: dict[str, Tensor] = {}
        log_stds: dict[str, Tensor] = {}
        for group, inputs in zip(self.groups, features, strict=True):
            outputs.update(zip(group.names, group.actor(inputs).unbind(axis=1), strict=True))
            if group.log_std is not None:
                log_stds.update(dict.fromkeys(group.names, group.log_std))
        output = paddle.concat([outputs[name] for name in self.agents], axis=1)
        if not log_stds:
            return output
        return output, paddle.concat([log_stds[name] for name in sorted(log_stds)])

    def _value(self, features: list[Tensor], state: Nest) -> Tensor:
        state_code = None if self.state_encoder is None else self.state_encoder(state)
        values: dict[str, Tensor] = {}
        for group, inputs in zip(self.groups, features, strict=True):
            if state_code is not None:
                for_each = paddle.stack([state_code] * len(group.names), axis=1)
                inputs = paddle.concat([inputs, for_each], axis=2)
            values.update(zip(group.names, group.critic(inputs).unbind(axis=1), strict=True))
        return paddle.concat([values[name] for name in self.agents], axis=1)


class _SharedActorCritic(paddle.nn.Layer):
    def __init__(
        self,
        names: list[str],
        codes: AgentCodes,
        head: ActionHead,
        state_size: int,
        hidden_sizes: Sequence[int],
        initial_log_std: float,
        lstm_size: int,
        rng: np.random.Generator,
    ) -> None:
        super().__init__()
        self.names = names
        self.codes = codes
        self.cell = lstm_cell(codes.size, lstm_size, rng) if lstm_size else None
        features = lstm_size + codes.size
        self.actor = MLP([features, *hidden_sizes, head.width], "tanh", output_gain=0.01, seed=rng)
        inputs = features + state_size
        self.critic = MLP([inputs, *hidden_sizes, 1], "tanh", output_gain=1.0, seed=rng)
        self.log_std = None
        if head.continuous_size:
            start = paddle.nn.initializer.Constant(initial_log_std)
            self.log_std = self.create_parameter([head.continuous_size], default_initializer=start)

    def remember(self, codes: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the LSTM's output beside its input, and the next states: ``[B, agents, ...]``."""
        cell: paddle.nn.LSTMCell = self.cell
        size = cell.hidden_size
        rows = codes.reshape([-1, self.codes.size])
        output, states = lstm_step(cell, rows, states.reshape([-1, 2 * size]))
        features = paddle.concat([output.reshape([-1, len(self.names), size]), codes], axis=2)
        return features, states.reshape([-1, len(self.names), 2 * size])


class TeamActorQCritic(TeamModel):
    """MADDPG's network: for each agent an actor, and a critic of the state and all actions.

    ``agent`` is an index into the agents' names, in alphabetical order.

    Args:
        observation_space: A team's, as ``make_env`` gives it for a PettingZoo environment.
        action_space: Likewise.
        hidden_sizes: The ReLU layers of each actor and critic.
        encoder: In the place of an :class:`ObservationEncoder`: a class or function of the
            observation space, which gives a layer with a ``size``, to float32 ``[B, size]``.
        critic_only: Keys of the agents' ``Dict`` observations that only the global state has.
        seed: Of the first weights. By default Paddle's generator gives one, so a run's seed does.

    Raises:
        InputError: A space is of another kind.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: spaces.Dict,
        hidden_sizes: Sequence[int] = (64, 64),
        *,
        encoder: EncoderFactory | None = None,
        critic_only: Sequence[str] = (),
        seed: Seed = None,
    ) -> None:
        super().__init__(observation_space, encoder, critic_only)
        rng = seeded_generator(seed)
        build_encoder = _agent_encoders(encoder, critic_only, rng)
        all_actions = action_head(action_space).width
        self.actors, self.critics = paddle.nn.LayerList(), paddle.nn.LayerList()
        for name, space in agents_of(observation_space).items():
            own_encoder = build_encoder(space)
            width = action_head(action_space[name]).width
            actor = MLP([own_encoder.size, *hidden_sizes, width], seed=rng)
            self.actors.append(paddle.nn.Sequential(own_encoder, actor))
            state_encoder = encoder_of(global_state(observation_space), rng)
            critic = MLP([state_encoder.size + all_actions, *hidden_sizes, 1], seed=rng)
            self.critics.append(paddle.nn.LayerList([state_encoder, critic]))

    def policy(self, agent: int, obs: Nest) -> Tensor:
        """Map one agent's observations to its logits, or its actions before a tanh, ``[B, A]``."""
        return self.actors[agent](obs)

    def value(self, agent: int, state: Nest, actions: Sequence[Tensor]) -> Tensor:
        """Return its Q value ``[B, 1]``, of global states and all actions, one-hot if discrete."""
        encoder, critic = self.critics[agent]
        return critic(paddle.concat([encoder(state), *actions], axis=1))

    def get_actor_params(self, agent: int) -> list[Tensor]:
        """Return the parameters of its actor."""
        return self.actors[agent].parameters()

    def get_critic_params(self, agent: int) -> list[Tensor]:
        """Return the parameters of its critic."""
        return self.critics[agent].parameters()


class TeamQNetwork(TeamModel):
    """The two networks that :class:`~parl_algos.algorithms.QMIX` takes.

    Args:
        observation_space: A team's, as ``make_env`` gives it for a PettingZoo environment.
        action_space: Likewise, with a ``Discrete`` space for each agent.
        hidden_sizes: The ReLU layers before the GRU, which is as wide as the last of them.
        mixer_size: The width of the mixer's hidden layer.
        encoder: In the place of an :class:`ObservationEncoder`: a class or function of the
            observation space, which gives a layer with a ``size``, to float32 ``[B, size]``.
        critic_only: Keys of the agents' ``Dict`` observations that only the global state has.
        seed: Of the first weights. By default Paddle's generator gives one, so a run's seed does.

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
        encoder: EncoderFactory | None = None,
        critic_only: Sequence[str] = (),
        seed: Seed = None,
    ) -> None:
        super().__init__(observation_space, encoder, critic_only)
        if not all(isinstance(part, spaces.Discrete) for part in action_space.values()):
            raise InputError(f"action_space must be Discrete for each agent, got {action_space}")
        if not hidden_sizes:
            raise InputError("hidden_sizes must hold a width, which is also the GRU's, got none")
        rng = seeded_generator(seed)
        build_encoder = _agent_encoders(encoder, critic_only, rng)
        codes = AgentCodes(agents_of(observation_space), build_encoder)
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
