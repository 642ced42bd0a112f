"""A tiny run of any ready algorithm, so that one which is added joins the tests by itself."""

import gymnasium
import numpy as np

from parl_algos.errors import InputError
from parl_algos.run.recipes.base import offered_settings
from parl_algos.run.recipes.registry import _READY, recipes
from tests.teams.toys import RelayWithState

ALGORITHMS = _READY
OFFLINE = ("bc", "iql", "cql")
SMALL = {
    "num_envs": 2,
    "rollout_steps": 4,
    "epochs": 1,
    "episodes_per_update": 1,
    "warmup_steps": 8,
    "batch_size": 4,
    "hidden_sizes": 8,
    "critic_sizes": 8,
    "eval_episodes": 1,
}


def small_run(algo, folder):
    """Return an environment that the algorithm takes, and settings that learn within 40 steps."""
    kind = recipes()[algo]
    names = {field.name for field in offered_settings(kind)}
    settings = {name: value for name, value in SMALL.items() if name in names}
    if algo in ("mappo", "maddpg", "qmix"):
        settings |= {} if algo == "mappo" else {"updates_per_step": 0.25}
        return RelayWithState, {**settings, "env_kwargs": {"masked": False}}
    for env_id in ("Pendulum-v1",) if algo == "sac" else ("CartPole-v1", "Pendulum-v1"):
        env = gymnasium.make(env_id)
        try:
            kind.check_spaces(kind.__new__(kind), env.observation_space, env.action_space)
        except InputError:
            continue
        if algo in OFFLINE:
            settings["dataset"] = str(random_play(env, folder / "data.npz"))
        return env_id, {**settings, "env_kwargs": {"max_episode_steps": 6}}
    raise LookupError(f"no small task fits {algo}")


def random_play(env, path):
    env.action_space.seed(0)
    obs = np.array([env.reset(seed=seed)[0] for seed in range(17)])
    actions = np.array([env.action_space.sample() for _ in range(16)])
    columns = {"observations": obs[:-1], "next_observations": obs[1:], "actions": actions}
    np.savez(path, **columns, rewards=obs[1:, 0], terminals=np.zeros(16, bool))
    return path
