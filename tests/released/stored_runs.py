"""Store a small run of each algorithm, and what it does, as the imported release writes it.

``python -m tests.released.stored_runs FOLDER`` records a release. A record is never written again.
"""

import copy
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import parl_algos
from parl_algos.run import export

STORED, RESUMED = 48, 96
RELAY = "tests.teams.toys:Relay"
RELAY_WITH_STATE = "tests.teams.toys:RelayWithState"
COMMON = {"num_envs": 2, "hidden_sizes": 4, "normalize_obs": True, "normalize_reward": True}
SHORT = {"env_kwargs": {"max_episode_steps": 7}}
ROLLOUT = {"rollout_steps": 4}
PPO = {**ROLLOUT, "batch_size": 4, "epochs": 1}
REPLAY = {"warmup_steps": 16, "batch_size": 4, "memory_size": 40, "updates_per_step": 0.5}
CASES = {
    "a2c": ("CartPole-v1", {**SHORT, **ROLLOUT}),
    "a2c-lstm": ("CartPole-v1", {**SHORT, **ROLLOUT, "recurrent": True, "lstm_size": 2}),
    "reinforce": ("CartPole-v1", {**SHORT, "episodes_per_update": 4, "baseline": True}),
    "reinforce-lstm": (
        "tests.tasks:Jobs",
        {"recurrent": True, "lstm_size": 2, "action_masks": True},
    ),
    "ppo": ("tests.tasks:Jobs", {**PPO, "recurrent": True, "lstm_size": 2}),
    "impala": ("CartPole-v1", {**SHORT, **ROLLOUT, "collectors": 2}),
    "dqn": ("tests.tasks:Jobs", {**REPLAY, "n_step": 2, "priority_exponent": 0.5}),
    "dqn-unmasked": ("CartPole-v1", {**SHORT, **REPLAY}),
    "ddpg": ("Pendulum-v1", {**SHORT, **REPLAY, "noise": "ou"}),
    "td3": ("Pendulum-v1", {**SHORT, **REPLAY, "collectors": 2}),
    "td7": ("Pendulum-v1", {**SHORT, **REPLAY}),
    "sac": ("tests.tasks:Reach", {**REPLAY, "her_goals": 2}),
    "oac": ("Pendulum-v1", {**SHORT, **REPLAY}),
    "cql": ("Pendulum-v1", {"batch_size": 4, "dataset": "data.npz", "policy_eval_start": 8}),
    "mappo": (RELAY_WITH_STATE, PPO),
    "maddpg": (RELAY, {**REPLAY, "env_kwargs": {"continuous": True}}),
    "maddpg-collectors": (RELAY_WITH_STATE, {**REPLAY, "collectors": 2, "max_policy_lag": 8}),
    "qmix": (RELAY_WITH_STATE, {**REPLAY, "mixer_size": 2}),
}


def train(name, run_dir, **settings):
    env, own = CASES[name]
    options = {"run_dir": run_dir, "progress": False, "eval_every": 0, "threads": 1}
    algo = name.partition("-")[0]
    return parl_algos.train(algo, env, **{**COMMON, **own, **options, **settings})


def numbers(nest):
    if isinstance(nest, dict):
        nest = tuple(nest[key] for key in sorted(nest))
    if isinstance(nest, tuple):
        return [number for part in nest for number in numbers(part)]
    return np.ravel(nest).tolist()


def actions(agent):
    """Return what the agent does on fixed observations, with any next state."""
    space = copy.deepcopy(agent.observation_space)
    mask = np.ones(agent.as_actor().head.mask_size, bool)
    space.seed(0)
    options = {"action_mask": mask} if mask.size else {}
    return numbers(tuple(agent.predict(space.sample(), **options) for _ in range(4)))


def size(agent):
    return sum(float(np.abs(array).sum()) for array in agent.get_weights().values())


def rewards(agent):
    if agent.memory is None:
        return []
    return agent.memory.sample_batch_by_index(np.arange(len(agent.memory)))[2].tolist()


def record(name):
    agent = train(name, name, steps=STORED, checkpoint_every=0)
    export(agent, Path(name, "policy.safetensors"))
    for pattern in ("checkpoints/step-*000.safetensors", "events.*", ".lock"):
        for path in Path(name).glob(pattern):
            path.unlink()
    with tempfile.TemporaryDirectory() as scratch:
        resumed = train(
            name, shutil.copytree(name, Path(scratch, name)), resume=True, steps=RESUMED
        )
    return {"actions": actions(agent), "rewards": rewards(agent), "resumed": size(resumed)}


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    rng = np.random.default_rng(0)
    obs = rng.uniform(-1, 1, (17, 3)).astype(np.float32)
    rows = {"observations": obs[:-1], "next_observations": obs[1:], "actions": obs[1:, :1]}
    np.savez("data.npz", **rows, rewards=obs[1:, 1], terminals=np.zeros(16, bool))
    lines = [f"{json.dumps(name)}: {json.dumps(record(name))}" for name in CASES]
    Path("expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
