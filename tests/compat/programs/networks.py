"""Small networks as PARL users write them. ``parl`` is the real one or ours."""

import paddle
import parl
from paddle import nn

WIDTH = 32


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.Tanh(), nn.Linear(WIDTH, outputs))


class Softmax(parl.Model):
    def __init__(self, obs_dim, act_dim):
        super().__init__()
        self.net = mlp(obs_dim, act_dim)

    def forward(self, obs):
        return nn.functional.softmax(self.net(obs), axis=-1)


class ActorCritic(parl.Model):
    def __init__(self, obs_dim, act_dim):
        super().__init__()
        self.actor, self.critic = mlp(obs_dim, act_dim), mlp(obs_dim, 1)

    def policy(self, obs):
        return self.actor(obs.flatten(1))

    def value(self, obs):
        return self.critic(obs.flatten(1)).squeeze(1)

    def policy_and_value(self, obs):
        return self.policy(obs), self.value(obs)


class Deviations(ActorCritic):
    def __init__(self, obs_dim, act_dim):
        super().__init__(obs_dim, act_dim)
        start = nn.initializer.Constant(-0.5)
        self.log_std = self.create_parameter([1, act_dim], default_initializer=start)

    def policy(self, obs):
        return self.actor(obs), self.log_std.exp()


class Critic(parl.Model):
    def __init__(self, obs_dim, act_dim):
        super().__init__()
        self.net = mlp(obs_dim + act_dim, 1)

    def forward(self, obs, action):
        return self.net(paddle.concat([obs, action], 1))


class OneCritic(parl.Model):
    def __init__(self, obs_dim, act_dim):
        super().__init__()
        self.actor, self.critic = mlp(obs_dim, act_dim), Critic(obs_dim, act_dim)

    def policy(self, obs):
        return paddle.tanh(self.actor(obs))

    def value(self, obs, action):
        return self.critic(obs, action)

    def get_actor_params(self):
        return self.actor.parameters()

    def get_critic_params(self):
        return self.critic.parameters()


class TwinCritics(OneCritic):
    def __init__(self, obs_dim, act_dim):
        super().__init__(obs_dim, act_dim)
        self.twin = Critic(obs_dim, act_dim)

    def value(self, obs, action):
        return self.critic(obs, action), self.twin(obs, action)

    def Q1(self, obs, action):
        return self.critic(obs, action)

    def get_critic_params(self):
        return self.critic.parameters() + self.twin.parameters()


class Gaussian(TwinCritics):
    def __init__(self, obs_dim, act_dim):
        super().__init__(obs_dim, act_dim)
        self.actor = mlp(obs_dim, 2 * act_dim)

    def policy(self, obs):
        mean, log_std = self.actor(obs).chunk(2, axis=-1)
        return mean, paddle.clip(log_std - 1, -20.0, 2.0)
