"""Hold a run's sizes against the machine's memory, before anything is allocated."""

import itertools
import math

from gymnasium import Space, spaces

from parl_algos._base.nest import leaves
from parl_algos._base.ram import check_fits_in_ram
from parl_algos._base.spaces import nest_of_space
from parl_algos._recipes.base import Recipe

# A weight, its gradient, two moments and a target, in float32, in an actor and in a critic.
_BYTES_PER_WEIGHT = 4 * 5 * 2
# A unit's value and its gradient, in both networks.
_BYTES_PER_UNIT = 4 * 2 * 2
_BYTES_PER_STEP = 500  # Python's objects around the arrays of one step.
_IMAGE_FEATURES = 512


def check_network_fits(recipe: Recipe, observation_space: Space, is_ready: bool) -> None:
    """Refuse a ready network, or a batch for any network, that cannot be held."""
    parts = leaves(nest_of_space(observation_space))
    widths = list(recipe.hidden_sizes or ()) if is_ready else []
    if is_ready:
        inputs = sum(map(_least_width, parts))
        lstm = getattr(recipe, "lstm_size", 0) if getattr(recipe, "recurrent", False) else 0
        layers = itertools.pairwise([lstm or inputs, *widths])
        weights = sum(first * second for first, second in layers) + 4 * lstm * (inputs + lstm)
        names = f"hidden_sizes={recipe.hidden_sizes}" + (f" and lstm_size={lstm}" if lstm else "")
        check_fits_in_ram(f"a network with {names}", weights * _BYTES_PER_WEIGHT, "make it smaller")

    obs_bytes = sum(math.prod(part.shape) * part.dtype.itemsize for part in parts)
    row_bytes = 2 * obs_bytes + sum(widths) * _BYTES_PER_UNIT
    steps = getattr(recipe, "rollout_steps", 1)
    check_fits_in_ram(
        f"a rollout of rollout_steps={steps} in num_envs={recipe.num_envs}",
        steps * (recipe.num_envs * row_bytes + _BYTES_PER_STEP),
        "lower one of them",
    )
    rows, n_step = getattr(recipe, "batch_size", 0), getattr(recipe, "n_step", 1)
    check_fits_in_ram(
        f"a batch of batch_size={rows}" + (f" and n_step={n_step}" if n_step > 1 else ""),
        rows * (row_bytes + 16 * n_step),
        "make it smaller",
    )


def _least_width(space: Space) -> int:
    """Return the fewest numbers that the ready encoder makes of one part of an observation."""
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return int(space.nvec.sum())
    shape = space.shape or ()
    return min(math.prod(shape), _IMAGE_FEATURES) if len(shape) > 1 else math.prod(shape)
