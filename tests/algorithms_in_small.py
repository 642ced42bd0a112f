"""A tiny run of any ready algorithm, so that one which is added joins the tests by itself."""

import dataclasses

import gymnasium

from parl_algos._recipes.registry import _READY, recipes
from parl_algos.errors import InputError

ALGORITHMS = _READY
SMALL = {
    "num_envs": 2,
    "rollout_steps": 4,
    "epochs": 1,
    "episodes_per_update": 1,
    "warmup_steps": 8,
    "batch_size": 4,
    "hidden_sizes": 8,
    "eval_episodes": 1,
}


def small_run(algo, folder):
    """Return an environment that the algorithm takes, and settings that learn within 40 steps."""
    kind = recipes()[algo]
    names = {field.name for field in dataclasses.fields(kind)}
    settings = {name: value for name, value in SMALL.items() if name in names}
    for env_id in ("CartPole-v1", "Pendulum-v1"):
        env = gymnasium.make(env_id)
        try:
            kind.check_spaces(kind.__new__(kind), env.observation_space, env.action_space)
        except InputError:
            continue
        return env_id, {**settings, "env_kwargs": {"max_episode_steps": 6}}
    raise LookupError(f"no small task fits {algo}")
