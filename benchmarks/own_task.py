"""What the pages on simulators, plants and encoders claim, each on three seeds.

python -m benchmarks.own_task [copies] [cartpole] [late] [critic]
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

import parl_algos
from benchmarks import speed, timing
from parl_algos.agents import PolicyAgent

SEEDS = (0, 1, 2)
DELAY = 5
EPISODES = 50


def copies() -> None:
    """Print the rate and the peak memory of PPO, for eight rollouts of more and more copies."""
    for count in (256, 1024, 4096, 16_384):
        rows = 32 * count
        flags = ["--num-envs", count, *speed.BATCHED_FLAGS.split()]
        sample = timing.train("ppo", speed.BATCHED, 2 * rows, 10 * rows, *flags)
        print(f"{count} copies: {sample.rate:,.0f} steps a second, {sample.peak_mb:.0f} MB")


def cartpole() -> None:
    """Print the seconds of training after which PPO's evaluation first reaches 475."""
    for count in (8, 256, 1024):
        results = []
        for seed in SEEDS:
            seen: list[Any] = []
            options = {"num_envs": count, "seed": seed, "stop_at_return": 475}
            _train("ppo", CartPoleVectorEnv, callbacks=[seen.append], **options)
            results.append(f"{seen[-1].evaluation['mean_return']:.0f} at {seen[-1].seconds:.1f} s")
        print(f"{count} copies: {', '.join(results)}")


def learn_late(algo: str, env: gymnasium.Env, folder: Path, **settings: Any) -> PolicyAgent:
    """Tell a random one of the open decisions, whenever more than five are open."""
    rng = np.random.default_rng(settings["seed"])
    results = []
    pair = env.observation_space, env.action_space
    with parl_algos.Learner(algo, *pair, run_dir=folder, progress=False, **settings) as learner:
        obs, _ = env.reset(seed=settings["seed"])
        while not learner.finished:
            decision = learner.ask(obs)
            obs, reward, terminated, truncated, _ = env.step(decision.action)
            results.append((decision.id, reward, obs, terminated, truncated))
            if terminated or truncated:
                obs, _ = env.reset()
            if len(results) > DELAY:
                learner.tell(*results.pop(rng.integers(len(results))))
    return learner.agent


def late() -> None:
    """Print the scores of ``train`` and of ``Learner``, after as many steps."""
    for algo, task, steps in (("ppo", "CartPole-v1", 100_000), ("sac", "Pendulum-v1", 10_000)):
        trained, told = [], []
        for seed in SEEDS:
            trained.append(_score(_train(algo, task, steps=steps, seed=seed, eval_every=0), task))
            with tempfile.TemporaryDirectory() as folder:
                env = gymnasium.make(task)
                told.append(
                    _score(learn_late(algo, env, Path(folder), steps=steps, seed=seed), task)
                )
        print(f"{algo} on {task}: train {trained}, Learner {told}")


class NoisyPendulum(gymnasium.ObservationWrapper):
    """Pendulum through sensors with a deviation of 0.3, 0.3 and 2, and beside them the truth."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("Pendulum-v1"))
        readings = spaces.Box(-np.inf, np.inf, (3,))
        self.observation_space = spaces.Dict(sensors=readings, truth=readings)

    def observation(self, truth: np.ndarray) -> dict[str, np.ndarray]:
        """Add the noise."""
        noise = self.np_random.normal(0, [0.3, 0.3, 2.0])
        return {"sensors": (truth + noise).astype(np.float32), "truth": truth}


def without_truth(env: gymnasium.Env) -> gymnasium.Env:
    """Leave the critic only the sensors too."""
    return gymnasium.wrappers.FilterObservation(env, ["sensors"])


def critic() -> None:
    """Print the score after each quarter of a run, with and without the truth for the critic."""
    for algo, steps in (("ppo", 200_000), ("sac", 12_000)):
        for inputs in ({"wrappers": [without_truth]}, {"critic_only": ["truth"]}):
            for seed in SEEDS:
                scores: list[int] = []

                class Note(parl_algos.run.Callback):
                    def on_evaluation(self, run: Any, scores: list[int] = scores) -> None:
                        scores.append(round(run.evaluation["mean_return"]))

                options = {"eval_every": steps // 4, "eval_episodes": EPISODES, **inputs}
                _train(algo, NoisyPendulum, steps=steps, seed=seed, callbacks=[Note()], **options)
                print(algo, next(iter(inputs)), seed, json.dumps(scores), flush=True)


def _train(algo: str, env: Any, **options: Any) -> PolicyAgent:
    with tempfile.TemporaryDirectory() as folder:
        return parl_algos.train(algo, env, run_dir=folder, progress=False, **options)


def _score(agent: PolicyAgent, task: str) -> int:
    return round(parl_algos.evaluate(agent, task, EPISODES, wrappers=[])["mean_return"])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (copies, cartpole, late, critic)}
    for name in sys.argv[1:] or parts:
        parts[name]()
