"""The ready networks of MAPPO and MADDPG: actors on their own observations, central critics."""

from collections.abc import Mapping, Sequence

import numpy as np
import paddle
from gymnasium import Space, spaces
from paddle import Tensor

from parl_algos._acting.heads import ActionHead, action_head
from parl_algos._base.types import Nest, Seed
from parl_algos._envs.team_spaces import global_state
from parl_algos.models._team import AgentCodes, TeamModel, agents_of, encoder_of, groups_of
from parl_algos.models.mlp import MLP
from parl_algos.ops import Policy


class TeamActorCritic(TeamModel):
    """MAPPO's network. Agents of equal spaces share an actor and a critic, which know who asks.

    ``obs`` is a dict of each agent's observations ``[B, ...]``. Agents go in alphabetical order.

    Args:
        observation_space: A team's, as ``make_env`` gives it for a PettingZoo environment.
        action_space: Likewise.
        hidden_sizes: The tanh layers of each actor and critic.
        central_critic: Whether a critic sees the global state beside its agent's observation.
        initial_log_std: Where the log standard deviation of continuous actions starts.
        seed: Anything that ``numpy.random.default_rng`` takes.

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
        seed: Seed = None,
    ) -> None:
        super().__init__(observation_space)
        rng, own = np.random.default_rng(seed), agents_of(observation_space)
        state_space = global_state(observation_space)
        self.state_encoder = encoder_of(state_space, rng) if central_critic else None
        state_size = self.state_encoder.size if self.state_encoder else 0
        self.groups = paddle.nn.LayerList()
        for names in groups_of({name: (own[name], action_space[name]) for name in own}):
            codes = AgentCodes({name: own[name] for name in names}, rng)
            head = action_head(action_space[names[0]])
            self.groups.append(
                _SharedActorCritic(
                    names, codes, head, state_size, hidden_sizes, initial_log_std, rng
                )
            )

    def policy(self, obs: Mapping[str, Nest]) -> Policy:
        """Return all agents' logits and means ``[B, width]``; with means, also log deviations."""
        outputs: dict[str, Tensor] = {}
        log_stds: dict[str, Tensor] = {}
        for group in self.groups:
            rows = group.actor(group.codes(obs)).unbind(axis=1)
            outputs.update(zip(group.names, rows, strict=True))
            if group.log_std is not None:
                log_stds.update(dict.fromkeys(group.names, group.log_std))
        output = paddle.concat([outputs[name] for name in self.agents], axis=1)
        if not log_stds:
            return output
        return output, paddle.concat([log_stds[name] for name in sorted(log_stds)])

    def value(self, obs: Mapping[str, Nest], state: Nest) -> Tensor:
        """Return each agent's value, ``[B, agents]``; ``state`` is the global one, ``[B, ...]``."""
        state_code = None if self.state_encoder is None else self.state_encoder(state)
        values: dict[str, Tensor] = {}
        for group in self.groups:
            inputs = group.codes(obs)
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
        rng: np.random.Generator,
    ) -> None:
        super().__init__()
        self.names, self.codes = names, codes
        self.actor = MLP(
            [codes.size, *hidden_sizes, head.width], "tanh", output_gain=0.01, seed=rng
        )
        inputs = codes.size + state_size
        self.critic = MLP([inputs, *hidden_sizes, 1], "tanh", output_gain=1.0, seed=rng)
        self.log_std = None
        if head.continuous_size:
            start = paddle.nn.initializer.Constant(initial_log_std)
            self.log_std = self.create_parameter([head.continuous_size], default_initializer=start)


class TeamActorQCritic(TeamModel):
    """MADDPG's network: for each agent an actor, and a critic of the state and all actions.

    ``agent`` is an index into the agents' names, in alphabetical order.

    Args:
        observation_space: A team's, as ``make_env`` gives it for a PettingZoo environment.
        action_space: Likewise.
        hidden_sizes: The ReLU layers of each actor and critic.
        seed: Anything that ``numpy.random.default_rng`` takes.

    Raises:
        InputError: A space is of another kind.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: spaces.Dict,
        hidden_sizes: Sequence[int] = (64, 64),
        *,
        seed: Seed = None,
    ) -> None:
        super().__init__(observation_space)
        rng, all_actions = np.random.default_rng(seed), action_head(action_space).width
        self.actors, self.critics = paddle.nn.LayerList(), paddle.nn.LayerList()
        for name, space in agents_of(observation_space).items():
            encoder, width = encoder_of(space, rng), action_head(action_space[name]).width
            actor = MLP([encoder.size, *hidden_sizes, width], seed=rng)
            self.actors.append(paddle.nn.Sequential(encoder, actor))
            encoder = encoder_of(global_state(observation_space), rng)
            critic = MLP([encoder.size + all_actions, *hidden_sizes, 1], seed=rng)
            self.critics.append(paddle.nn.LayerList([encoder, critic]))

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
