"""Stateless maths on Paddle tensors."""

import parl_algos.ops.backend  # noqa: F401
from parl_algos.ops.distributions import (
    Categorical,
    DiagonalNormal,
    Distribution,
    Joint,
    MultiCategorical,
    Policy,
    policy_distribution,
)
from parl_algos.ops.indexing import (
    best_legal,
    huber_loss,
    scatter_rows,
    select_values,
    value_of_best,
)
from parl_algos.ops.losses import (
    actor_critic_loss,
    clipped_surrogate_loss,
    clipped_value_loss,
    expectile_loss,
    mean_squared_error,
    quantile_huber_loss,
    smoothed_action,
    standardize,
    td_target,
)
from parl_algos.ops.returns import (
    discounted_return,
    gae,
    generalized_advantage_estimation,
    one_step_discounted_return,
    vtrace,
)

__all__ = [
    "Categorical",
    "DiagonalNormal",
    "Distribution",
    "Joint",
    "MultiCategorical",
    "Policy",
    "actor_critic_loss",
    "best_legal",
    "clipped_surrogate_loss",
    "clipped_value_loss",
    "discounted_return",
    "expectile_loss",
    "gae",
    "generalized_advantage_estimation",
    "huber_loss",
    "mean_squared_error",
    "one_step_discounted_return",
    "policy_distribution",
    "quantile_huber_loss",
    "scatter_rows",
    "select_values",
    "smoothed_action",
    "standardize",
    "td_target",
    "value_of_best",
    "vtrace",
]
