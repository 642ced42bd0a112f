"""One attention encoder over a varying number of entities, under PPO and SAC, and on to ONNX."""

import argparse
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import parl_algos
from parl_algos.core import pure
from parl_algos.models import MLP
from parl_algos.ops.backend import paddle

SLOTS = 8


class Beacons(gymnasium.Env):
    """Fly to the brightest of two to eight beacons. Each is seen as its offset and brightness."""

    observation_space = spaces.Dict(
        beacons=spaces.Box(-6, 6, (SLOTS, 3)), is_there=spaces.MultiBinary(SLOTS)
    )
    action_space = spaces.Box(-0.2, 0.2, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_there = self.np_random.permutation(SLOTS) < self.np_random.integers(2, SLOTS + 1)
        self.beacons = self.np_random.uniform(-1, 1, (SLOTS, 3))
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.beacons[:, :2] -= action
        self.steps += 1
        brightest = np.where(self.is_there, self.beacons[:, 2], -np.inf).argmax()
        distance = np.linalg.norm(self.beacons[brightest, :2])
        return self.observe(), -distance, False, self.steps == 20, {}

    def observe(self):
        beacons = self.beacons * self.is_there[:, None]
        return {"beacons": beacons.astype(np.float32), "is_there": self.is_there.astype(np.int8)}


@pure
class Attention(paddle.nn.Layer):
    """Averages the entities' codes, with learned weights. Empty slots get none."""

    size = 32

    def __init__(self, observation_space):
        super().__init__()
        features = observation_space["beacons"].shape[1]
        self.code = MLP([features, self.size], output_gain=1.0)
        self.score = MLP([features, 32, 1], output_gain=3.0)

    def forward(self, obs):
        scores = self.score(obs["beacons"]).squeeze(2) - 1e9 * (1 - obs["is_there"])
        weights = paddle.nn.functional.softmax(scores, axis=1)
        return (weights.unsqueeze(2) * self.code(obs["beacons"])).sum(axis=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/beacons"))
    out = parser.parse_args().out
    for algo, steps in (("ppo", 40_000), ("sac", 3000)):
        # Statistics for each slot would treat equal entities in different slots differently.
        options = {"encoder": Attention, "normalize_obs": False, "gamma": 0.9}
        options |= {"hidden_sizes": (64, 64), "run_dir": out / algo, "resume": "auto"}
        parl_algos.train(algo, Beacons, steps=steps // 2, **options)
        parl_algos.train(algo, Beacons, steps=steps, **options)  # This resumes.
        agent = parl_algos.load(out / algo, encoder=Attention)
        (graph,) = parl_algos.run.export(agent, out / f"{algo}.onnx")
        print(f"{graph}: mean return {parl_algos.evaluate(agent, Beacons, 100)['mean_return']:.1f}")
