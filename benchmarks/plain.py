"""The benchmarks' networks as a user would write them, from ordinary ``paddle.nn`` layers."""

from typing import Any

import paddle
from paddle import nn

from parl_algos.core import pure


class AtariNetwork(nn.Layer):
    """The Nature CNN with a policy head and a value head."""

    def __init__(self, _: Any, action_space: Any) -> None:
        super().__init__()
        self.trunk = nn.Sequential(
            *(nn.Conv2D(4, 32, 8, 4), nn.ReLU(), nn.Conv2D(32, 64, 4, 2), nn.ReLU()),
            *(nn.Conv2D(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU()),
        )
        self.actor, self.critic = nn.Linear(512, int(action_space.n)), nn.Linear(512, 1)

    def policy_and_value(self, obs: Any) -> Any:
        """Return logits and values."""
        features = self.trunk(obs / 255)
        return self.actor(features), self.critic(features)

    def policy(self, obs: Any) -> Any:
        """Return logits."""
        return self.actor(self.trunk(obs / 255))

    def value(self, obs: Any) -> Any:
        """Return values."""
        return self.critic(self.trunk(obs / 255))


def _mlp(inputs: int, outputs: int) -> nn.Layer:
    hidden = nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(256, outputs))


@pure
class TD3Network(nn.Layer):
    """An actor and two critics, each with hidden layers of 256 and 256."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        super().__init__()
        seen, actions = observation_space.shape[0], action_space.shape[0]
        self.actor = _mlp(seen, actions)
        self.first, self.second = _mlp(seen + actions, 1), _mlp(seen + actions, 1)

    def policy(self, obs: Any) -> Any:
        """Return actions."""
        return paddle.tanh(self.actor(obs))

    def value(self, obs: Any, action: Any) -> Any:
        """Return both critics' values."""
        inputs = paddle.concat([obs, action], 1)
        return self.first(inputs), self.second(inputs)

    def Q1(self, obs: Any, action: Any) -> Any:
        """Return the first critic's values."""
        return self.first(paddle.concat([obs, action], 1))

    def get_actor_params(self) -> Any:
        """Return the actor's parameters."""
        return self.actor.parameters()

    def get_critic_params(self) -> Any:
        """Return the critics' parameters."""
        return self.first.parameters() + self.second.parameters()
