"""Fold consecutive rewards and discounts into those of one longer step."""

import numpy as np

from parl_algos._base.checks import check_number
from parl_algos.errors import InputError


def check_gamma(gamma: float | None, steps_name: str, steps: int) -> float:
    """Return the discount factor between ``steps`` rewards. Only a single step needs none."""
    if gamma is not None:
        return check_number("gamma", gamma, 0, 1)
    if steps > 1:
        raise InputError(
            f"{steps_name}={steps} sums discounted rewards, so it needs gamma; pass the one that "
            "your target uses, such as gamma=0.99"
        )
    return 1.0


def fold_steps(
    rewards: np.ndarray, discounts: np.ndarray, stops: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sum ``[B, n, ...]`` rewards up to and including the first step at which ``stops`` is true.

    Returns:
        The reward; the discount, which lacks one power of gamma, as that of a single step does;
        and the index ``[B]`` of the final step.
    """
    final = np.where(stops.any(axis=1), stops.argmax(axis=1), stops.shape[1] - 1)
    reward, discount = rewards[:, 0].astype(np.float64), discounts[:, 0].astype(np.float64)
    for step in range(1, final.max(initial=0) + 1):
        going = final >= step
        # Transposed, so that [B] broadcasts over whatever trailing axes the fields have.
        reward = np.where(going, reward.T + gamma * discount.T * rewards[:, step].T, reward.T).T
        discount = np.where(going, gamma * discount.T * discounts[:, step].T, discount.T).T
    return (
        reward.astype(np.result_type(rewards, np.float32), order="C"),
        discount.astype(np.result_type(discounts, np.float32), order="C"),
        final,
    )
