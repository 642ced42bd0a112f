"""Find wrappers that learn statistics, which no checkpoint holds and no evaluation shares."""

import gymnasium

from parl_algos._base.notices import warn
from parl_algos._envs.legacy_gym import all_layers


def warn_of_running_statistics(env: gymnasium.Env) -> None:
    """Name each such wrapper, and the setting that does its job."""
    for layer in all_layers(env):
        is_wrapper = hasattr(layer, "env")
        is_frozen = getattr(layer, "__dict__", {}).get("_update_running_mean") is False
        if not is_wrapper or is_frozen:
            continue
        holders = [layer, *getattr(layer, "__dict__", {}).values()]
        if not any(_keeps_a_running_mean(each) for each in holders if each is not layer.env):
            continue
        name = type(layer).__name__
        if "reward" in name.lower() or isinstance(layer, gymnasium.RewardWrapper):
            harm, setting = "logged returns are not the true ones", "normalize_reward"
        else:
            harm, setting = "the policy then sees other inputs than it learnt on", "normalize_obs"
        warn(
            f"statistics of {name}",
            f"The wrapper {name} learns statistics that start anew in each evaluation and resume, "
            f"so {harm}. Leave it out, and pass {setting}=True (--{setting.replace('_', '-')}).",
        )


def _keeps_a_running_mean(holder: object) -> bool:
    """Go by the names of its attributes: a mean, and a count or the word "running"."""
    names = [str(name).lower().strip("_") for name in getattr(holder, "__dict__", ())]
    means = [name for name in names if "mean" in name]
    has_count = any("count" in name or name == "n" for name in names)
    return any(has_count or "running" in name for name in means)
