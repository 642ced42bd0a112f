"""From a CSV log of a tank's controller to a better policy in ONNX. It needs the onnx extra.

    python examples/from_logs.py [--out runs/tank] [--steps 10000]

`Tank` stands in for the real plant: it writes the log, and shows what each policy really earns.
"""

import argparse
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
from gymnasium.spaces import Box

import parl_algos
from parl_algos.data import read_table
from parl_algos.run import export


class Tank(gymnasium.Env):
    """A pump is to hold the level at 200 cm, against a draw. The reward is minus the error."""

    observation_space = Box(-np.inf, np.inf, (2,))  # The level in cm, and the draw in litres/s.
    action_space = Box(0, 20, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.draw = self.np_random.uniform([150, 4], [250, 14])
        self.time = 0
        return np.float32([self.level, self.draw]), {}

    def step(self, action):
        self.level += 2 * (float(action[0]) - self.draw)
        if self.np_random.random() < 0.1:
            self.draw = self.np_random.uniform(4, 14)
        self.time += 1
        obs = np.float32([self.level, self.draw])
        return obs, -abs(self.level - 200), False, self.time == 50, {}


def write_log(path):
    """Log a sluggish, noisy controller that ignores the draw."""
    tank, rng, rows = Tank(), np.random.default_rng(0), []
    for batch in range(200):
        obs, _ = tank.reset(seed=1000 + batch)
        for _ in range(50):
            pump = np.clip(9 + 0.1 * (200 - obs[0]) + rng.normal(0, 3), 0, 20)
            next_obs, reward, *_ = tank.step([pump])
            rows.append([batch, *obs, pump, reward])
            obs = next_obs
    table = pd.DataFrame(rows, columns=["Batch", "Level", "Draw", "Pump", "Reward"])
    table.to_csv(path, sep=";", decimal=",", index=False)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("runs/tank"))
parser.add_argument("--steps", type=int, default=10_000)
flags = parser.parse_args()
flags.out.mkdir(parents=True, exist_ok=True)
write_log(flags.out / "log.csv")

log = read_table(flags.out / "log.csv", "level,draw", "pump", reward="reward", episode="batch")
settings = {"steps": flags.steps, "gamma": 0.9, "resume": "auto", "progress": False}
agents = {
    "bc": parl_algos.train("bc", dataset=log, run_dir=flags.out / "bc", **settings),
    "iql": parl_algos.train("iql", dataset=log, run_dir=flags.out / "iql", **settings),
    "ppo": parl_algos.train("ppo", Tank, demos=log, run_dir=flags.out / "ppo", **settings),
}
for name, agent in agents.items():
    found = parl_algos.estimate(agent, log)
    print(
        f"{name}: estimated {found['value']:.0f}, where the log has {found['logged_value']:.0f}; "
        f"{found['unsupported']:.0%} unsupported; "
        f"an episode earns {parl_algos.evaluate(agent, Tank, 100)['mean_return']:.0f}"
    )
print("Wrote", *export(agents["iql"], flags.out / "policy.onnx"))
