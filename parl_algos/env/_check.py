"""``check_env``: play random episodes, under the same checks as training."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from parl_algos._base.checks import check_count
from parl_algos._base.notices import once_each
from parl_algos._base.spaces import stack_samples
from parl_algos._envs.masks import MASK, call_copies, report_action_masks, sample_legal
from parl_algos._envs.source import EnvLike
from parl_algos._envs.spaces import space_to_json
from parl_algos._envs.vector import ResumableVectorEnv, check_seed
from parl_algos.env._make import make_env
from parl_algos.errors import InputError, NonFiniteError


def check_env(
    env: EnvLike,
    episodes: int = 5,
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    *,
    max_steps: int = 10_000,
) -> int:
    """Play random episodes, and raise at the first value that breaks the environment's spaces.

    It accepts, warns of and refuses what training does, in the same words. The one difference is an
    observation outside its bounds, of which training only warns. Where the environment offers
    action masks, they are checked, and only legal actions are played.

    Args:
        env: An id or a factory, as for :func:`make_env`.
        episodes: How many to play.
        seed: Seeds the first reset and the actions.
        env_kwargs: As for :func:`make_env`.
        max_steps: An episode is left after this many steps, so that an endless one ends.

    Returns:
        The number of steps played.

    Raises:
        InputError: Names the value, the episode (from 1) and the step (0 is the reset).
        InputTypeError: A space is of a kind that cannot be trained on.
    """
    episodes = check_count("episodes", episodes)
    max_steps = check_count("max_steps", max_steps)
    seed = check_seed(seed)
    with once_each(), make_env(env, seed=seed, env_kwargs=env_kwargs) as vector:
        space_to_json(vector.single_observation_space)  # Refuses what a run could not save.
        space_to_json(vector.single_action_space)
        call_copies(vector, "refuse_out_of_bounds")
        try:
            return _play(vector, episodes, seed, max_steps)
        except NonFiniteError as error:
            raise InputError(str(error)) from None


def _play(vector: ResumableVectorEnv, episodes: int, seed: int, max_steps: int) -> int:
    space = vector.single_action_space
    space.seed(seed + 1)
    vector.reset(seed=[seed])
    masks: np.ndarray | None = report_action_masks(vector, final=False)
    played = 0
    for _ in range(episodes):
        for _ in range(max_steps):
            action = space.sample() if masks is None else sample_legal(space, masks[0])
            _, _, terminated, truncated, info = vector.step(stack_samples(space, [action]))
            played += 1
            masks = None if masks is None else info[MASK]
            if terminated[0] or truncated[0]:
                break
        else:
            vector.reset()
            masks = report_action_masks(vector, final=False)
    return played
