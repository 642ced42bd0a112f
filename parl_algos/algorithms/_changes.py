"""Refuse changes to a ready algorithm that its update would pass over in silence."""

import paddle

from parl_algos.errors import InputTypeError

# PARL's algorithms are made of these steps, and ours are not.
_PARL_STEPS = ("_critic_learn", "_actor_learn")


def check_optimizers(algorithm: object, *names: str) -> None:
    """Refuse one of Paddle's own optimisers, whose ``minimize`` takes no backward pass."""
    for name in names:
        optimizer = getattr(algorithm, name)
        if isinstance(optimizer, paddle.optimizer.Optimizer):
            raise InputTypeError(
                f"{type(algorithm).__name__}.{name} must be a parl_algos.core.Adam, got Paddle's "
                f"{type(optimizer).__name__}, which would change no weight. To use Paddle's, "
                "step it in an update of your own."
            )


def check_actor_critic(algorithm: object) -> None:
    """Check both optimisers of an off-policy algorithm, and refuse overrides of PARL's steps."""
    check_optimizers(algorithm, "actor_optimizer", "critic_optimizer")
    for name in _PARL_STEPS:
        if hasattr(algorithm, name):
            raise InputTypeError(
                f"{type(algorithm).__name__} defines PARL's {name}, which would never be called. "
                "Override update(batch) instead, or learn() if your own loop calls that."
            )
