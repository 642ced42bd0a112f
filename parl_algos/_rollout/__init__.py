"""On-policy data: the steps of a rollout, their advantages, and batches of them."""

import parl_algos._backend  # noqa: F401
