"""Time Stable-Baselines3 or SBX on one piece of work. Runs in the peers' venv.

Takes one JSON object from speed.py, and prints the rate.
"""

import json
import os
import sys
import tempfile
import time
from typing import Any

import ale_py
import gymnasium
import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack


class AleStepper(VecEnv):
    """ALE's threaded stepper as a VecEnv. SB3 does not ship this; it is here for fairness."""

    def __init__(self, copies: int) -> None:
        mode = gymnasium.vector.AutoresetMode.SAME_STEP
        self.games = ale_py.AtariVectorEnv("pong", copies, autoreset_mode=mode)
        super().__init__(
            copies, self.games.single_observation_space, self.games.single_action_space
        )

    def reset(self) -> Any:
        """Start the games."""
        return self.games.reset()[0]

    def step_async(self, actions: Any) -> None:
        """Keep the actions."""
        self.actions = actions

    def step_wait(self) -> Any:
        """Step the games."""
        obs, reward, terminated, truncated, _ = self.games.step(self.actions)
        return obs, reward.astype("float32"), terminated | truncated, [{} for _ in reward]

    def get_attr(self, *_: Any, **__: Any) -> Any:
        """Answer SB3's question for the render mode."""
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = get_attr


class BatchedCartPole(AleStepper):
    """Gymnasium's batched CartPole, by the cheapest adapter: its idle rows pass for steps."""

    def __init__(self, copies: int) -> None:
        self.games = gymnasium.make_vec("CartPole-v1", copies)
        spaces = self.games.single_observation_space, self.games.single_action_space
        VecEnv.__init__(self, copies, *spaces)


class Stopwatch(BaseCallback):
    """Notes the time at which each step count is reached."""

    def __init__(self) -> None:
        super().__init__()
        self.times: dict[int, float] = {}

    def _on_step(self) -> bool:
        self.times[self.num_timesteps] = time.perf_counter()
        return True


def build(job: dict[str, Any]) -> Any:
    """Return the peer's model, with our network sizes, batch and number of updates."""
    copies, kind = job["num_envs"], job["vector"]
    vector = SubprocVecEnv if kind == "subproc" else DummyVecEnv
    if job["env"] == "pong":
        gymnasium.register_envs(ale_py)
        if kind == "ale":
            env = AleStepper(copies)
        else:
            env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", copies, vec_env_cls=vector), 4)
        if job["algo"] == "a2c":
            return stable_baselines3.A2C("CnnPolicy", env, device="cpu")
        # It counts steps of all copies at once, so this is an update every 4 steps.
        return stable_baselines3.DQN(
            "CnnPolicy",
            env,
            buffer_size=10_000,
            learning_starts=job["random_steps"],
            train_freq=4 // copies,
            device="cpu",
        )
    if kind == "batched":
        return stable_baselines3.PPO(
            "MlpPolicy",
            BatchedCartPole(copies),
            n_steps=32,
            batch_size=4096,
            n_epochs=4,
            device="cpu",
        )
    env = make_vec_env(job["env"], copies, vec_env_cls=vector)
    if job["algo"] == "a2c":
        return stable_baselines3.A2C("MlpPolicy", env, device="cpu")
    kind_of_model = getattr(__import__(job["library"]), job["algo"].upper())
    if job["algo"] == "ppo":  # Both libraries default to the same work.
        return kind_of_model(
            "MlpPolicy", env, n_steps=2048, batch_size=64, n_epochs=10, device="cpu"
        )
    size = env.action_space.shape
    noise = None if job["algo"] == "sac" else NormalActionNoise(np.zeros(size), np.full(size, 0.1))
    return kind_of_model(
        "MlpPolicy",
        env,
        batch_size=256,
        learning_starts=job["random_steps"],
        action_noise=noise,
        policy_kwargs={"net_arch": [256, 256]},
        device="cpu",
    )


def main() -> None:
    """Print environment steps, or calls of predict, per second."""
    job = json.loads(sys.argv[1])
    torch.set_num_threads(job["threads"])
    folder = tempfile.TemporaryDirectory()
    os.chdir(folder.name)  # MuJoCo writes a log into the working folder.
    model = build(job)
    if job["predict"]:
        obs = model.get_env().reset()[0]
        times = {}
        for call in range(1, job["steps"] + 1):
            model.predict(obs, deterministic=True)
            times[call] = time.perf_counter()
    else:
        stopwatch = Stopwatch()
        model.learn(job["steps"], callback=stopwatch)
        times = stopwatch.times
    model.get_env().close()
    print((job["steps"] - job["untimed"]) / (times[job["steps"]] - times[job["untimed"]]))


if __name__ == "__main__":
    main()
