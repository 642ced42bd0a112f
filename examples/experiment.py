"""From an environment of your own to a file to share: tune, train three seeds, compare and plot."""

import argparse
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import parl_algos
from parl_algos.run import export, plot


class Workshop(gymnasium.Env):
    """Run five jobs on one machine, each once. Some order meets every deadline."""

    observation_space = spaces.Box(0, 1, (2, 5))
    action_space = spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.durations = self.np_random.uniform(0.05, 0.18, 5)
        order = self.np_random.permutation(5)
        self.deadlines = np.empty(5)
        self.deadlines[order] = self.durations[order].cumsum() + 0.1
        self.waiting, self.time, self.late = np.ones(5, bool), 0.0, 0
        return self._observe(), {"action_mask": self.waiting.copy()}

    def step(self, job):
        if not self.waiting[job]:
            raise ValueError(f"job {job} is done already")
        self.waiting[job] = False
        self.time += self.durations[job]
        is_late = self.time > self.deadlines[job]
        self.late += is_late
        info = {"action_mask": self.waiting.copy(), "late": self.late, "is_success": not self.late}
        return self._observe(), -float(is_late), not self.waiting.any(), False, info

    def _observe(self):
        time_left = np.clip(self.deadlines - self.time, 0, 1)
        return np.float32([self.durations, time_left] * self.waiting)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--fresh-seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/workshop"))
    options = vars(parser.parse_args())
    out = options.pop("out")

    # With resume="auto", running this again after an interruption goes on where it stopped.
    common = {"eval_episodes": 100, "log_info": ["late"], "resume": "auto"}
    tuned = parl_algos.tune("ppo", Workshop, study_dir=out / "study", **options, **common)
    agents = parl_algos.train(
        "ppo",
        Workshop,
        config=tuned["config"],
        seeds=[10, 11, 12],
        eval_every=options["steps"] // 5,
        run_dir=out / "tuned",
        resume="auto",
    )

    for group in parl_algos.compare(out / "tuned", out / "table.csv"):
        print(
            f"{group['runs']} seeds meet all deadlines in {group['success_rate']:.0%} of episodes"
        )
    print(plot(out / "tuned", out / "curves.png", y=["success_rate", "info/late"]))

    (file,) = export(agents[0], out / "workshop.safetensors")
    scores = parl_algos.evaluate(parl_algos.load(file), Workshop, episodes=200)
    print(f"{file} succeeds in {scores['success_rate']:.0%}")
