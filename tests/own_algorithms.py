"""An algorithm of each kind, written on public names alone."""

from dataclasses import dataclass

import paddle

from parl_algos.agents import EpsilonGreedy, action_head
from parl_algos.algorithms import ReplayAlgorithm, RolloutAlgorithm, Update
from parl_algos.core import Adam
from parl_algos.models import MLP, ObservationEncoder
from parl_algos.ops import mean_squared_error
from parl_algos.run import ReplayRecipe, RolloutRecipe, setting


class TwoOptimisers(RolloutAlgorithm):
    """Keeps its optimisers, one of them Paddle's, in a dict and a list."""

    def __init__(self, model, lr):
        super().__init__(model)
        self.temperatures = [paddle.to_tensor([0.0], stop_gradient=False)]
        self.optimizers = {
            "model": paddle.optimizer.Adam(lr, parameters=model.parameters()),
            "rest": [Adam(self.temperatures, lr)],
        }
        self.history = []

    def update(self, batch):
        for part in batch.minibatches(8):
            distribution, value = part.evaluate(self.model)
            weight = (part.advantage * self.temperatures[0].exp().detach()).exp().clip(max=5)
            loss = -(weight * distribution.log_prob(part.action)).mean()
            loss = loss + mean_squared_error(value, part.returns)
            loss.backward()
            self.optimizers["model"].step()
            self.optimizers["model"].clear_grad()
            self.optimizers["rest"][0].minimize(
                (self.temperatures[0] - loss.detach()).square().sum()
            )
        self.history.append(loss)
        return Update({"loss": loss})


@dataclass(frozen=True, kw_only=True)
class Weighted(RolloutRecipe):
    """Advantage-weighted regression, 100% on policy."""

    lr: float = setting(1e-2, "The learning rate.")

    def build_algorithm(self, model, rng):
        return TwoOptimisers(model, self.lr)


class QLearning(ReplayAlgorithm):
    def __init__(self, model, gamma):
        super().__init__(model, gamma, tau=0.1, seed=0)
        self.optimizer = Adam(model.parameters(), 1e-2)

    def predict(self, obs):
        return self.model(obs)

    def update(self, batch, weights=None):
        self.latest = lambda: batch
        next_q = self.target_model(batch.next_obs)
        legal_q = paddle.where(batch.extras["next_action_mask"], next_q, next_q * 0 - 1e9)
        target = self.td_target(batch, legal_q.max(axis=1))
        q = paddle.index_sample(self.model(batch.obs), batch.action.unsqueeze(1)).flatten()
        loss = mean_squared_error(q, target, weights)
        self.optimizer.minimize(loss)
        self.sync_target()
        return Update({"loss": loss}, target - q.detach())


class Q(ReplayRecipe):
    def build_model(self, observation_space, action_space, rng):
        encoder = ObservationEncoder(observation_space, seed=rng)
        sizes = [encoder.size, 8, action_head(action_space).width]
        return paddle.nn.Sequential(encoder, MLP(sizes, seed=rng))

    def build_algorithm(self, model, rng):
        return QLearning(model, self.gamma)

    def build_exploration(self):
        return EpsilonGreedy(steps=100)
