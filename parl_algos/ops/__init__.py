"""Stateless maths on Paddle tensors."""

import parl_algos._backend  # noqa: F401
from parl_algos.ops.distributions import Categorical, DiagonalNormal, policy_distribution
from parl_algos.ops.losses import mean_squared_error, smoothed_action, td_target
from parl_algos.ops.returns import (
    discounted_return,
    gae,
    generalized_advantage_estimation,
    one_step_discounted_return,
)
from parl_algos.ops.scatter import scatter_rows

__all__ = [
    "Categorical",
    "DiagonalNormal",
    "discounted_return",
    "gae",
    "generalized_advantage_estimation",
    "mean_squared_error",
    "one_step_discounted_return",
    "policy_distribution",
    "scatter_rows",
    "smoothed_action",
    "td_target",
]
