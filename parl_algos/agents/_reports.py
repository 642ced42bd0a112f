"""From an algorithm's report to numbers that can be logged."""

import numpy as np
from paddle import Tensor

from parl_algos._paddle.transfers import read
from parl_algos.algorithms import Update
from parl_algos.errors import InputTypeError


def losses_of(update: Update, algorithm: object) -> dict[str, float]:
    """Return the losses of what ``algorithm.update`` returned."""
    if not isinstance(update, tuple) or not hasattr(update[0], "items"):
        raise InputTypeError(
            f"{type(algorithm).__name__}.update must return an Update, such as "
            f"Update({{'loss': loss}}), got {type(update).__name__}"
        )
    losses = dict(update[0].items())
    tensors = {name: loss for name, loss in losses.items() if isinstance(loss, Tensor)}
    losses.update(zip(tensors, read(list(tensors.values())), strict=True))
    return {name: _as_number(name, loss) for name, loss in losses.items()}


def _as_number(name: str, loss: np.ndarray | float) -> float:
    try:
        return float(loss.item() if isinstance(loss, np.ndarray) else loss)
    except (TypeError, ValueError) as error:
        found = f"shape {list(loss.shape)}" if hasattr(loss, "shape") else f"{loss!r:.80}"
        raise InputTypeError(f"the loss {name!r} must be one number, got {found}") from error
