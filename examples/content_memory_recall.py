"""Learn from rewards alone to recall which answer was shown with a cue.

An episode shows four cues, each with a random answer, and then one of the cues again. The pairs
are new in every episode, so the weights cannot hold them: the policy must learn to use its memory.
"""

import argparse

import numpy as np

from parl_algos import Agent, Model
from parl_algos.algorithms import PolicyGradient
from parl_algos.models import MLP, ContentMemory

# isort: split
import paddle  # After parl_algos, which loads it without its warnings.

CUES, ANSWERS, PAIRS, DIM = 8, 4, 4, 32


def episodes(rng, count):
    """Return observations [count, PAIRS + 1, CUES + ANSWERS], and the right answers [count]."""
    cues = rng.random((count, CUES)).argsort(1)[:, :PAIRS]
    answers = rng.integers(ANSWERS, size=(count, PAIRS))
    asked = np.arange(count), rng.integers(PAIRS, size=count)
    shown = np.concatenate([np.eye(CUES)[cues], np.eye(ANSWERS)[answers]], axis=2)
    question = np.eye(CUES + ANSWERS)[cues[asked]]
    return np.concatenate([shown, question[:, None]], axis=1).astype(np.float32), answers[asked]


class RecallModel(Model):
    def __init__(self, rng):
        super().__init__()
        self.encode = MLP([CUES + ANSWERS, DIM], output_gain=1.0, seed=rng)
        self.decode = MLP([DIM, ANSWERS], output_gain=0.01, seed=rng)
        self.memory = ContentMemory(DIM, size=PAIRS)

    def forward(self, obs):
        *shown, question = self.encode(obs).unbind(1)
        self.memory.reset()
        for content in shown:
            self.memory.write(content)
        return paddle.nn.functional.softmax(self.decode(self.memory.read(question)))


class RecallAgent(Agent):
    def predict(self, obs):
        return self.alg.predict(paddle.to_tensor(obs)).numpy().argmax(1)

    def sample(self, obs, rng):
        probabilities = self.alg.predict(paddle.to_tensor(obs)).numpy()
        return (probabilities.cumsum(1)[:, :-1] < rng.random((len(obs), 1))).sum(1)

    def learn(self, obs, action, reward):
        return self.alg.learn(paddle.to_tensor(obs), action, reward - reward.mean()).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    agent = RecallAgent(PolicyGradient(RecallModel(rng), lr=0.01))
    test_obs, test_answers = episodes(rng, 1000)
    print(f"chance: {1 / ANSWERS:.1%}")
    for update in range(arguments.updates + 1):
        if update % 10 == 0 or update == arguments.updates:
            accuracy = np.mean(agent.predict(test_obs) == test_answers)
            print(f"update {update}: accuracy {accuracy:.1%}")
        obs, answers = episodes(rng, 128)
        action = agent.sample(obs, rng)
        agent.learn(obs, action, (action == answers).astype(np.float32))


if __name__ == "__main__":
    main()
