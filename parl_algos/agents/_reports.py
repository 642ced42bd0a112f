"""From an algorithm's report to numbers that can be logged."""

from paddle import Tensor

from parl_algos.algorithms import Update
from parl_algos.errors import InputTypeError


def losses_of(update: Update, algorithm: object) -> dict[str, float]:
    """Return the losses of what ``algorithm.update`` returned."""
    if not isinstance(update, tuple) or not hasattr(update[0], "items"):
        raise InputTypeError(
            f"{type(algorithm).__name__}.update must return an Update, such as "
            f"Update({{'loss': loss}}), got {type(update).__name__}"
        )
    return {
        name: loss.item() if isinstance(loss, Tensor) else float(loss)
        for name, loss in update[0].items()
    }
