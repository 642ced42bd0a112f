"""The check that algorithms written for PARL make of their model."""

from typing import Any

from parl_algos.errors import InputTypeError

__all__ = ["check_model_method"]


def check_model_method(model: Any, method: str, algo: str) -> None:
    """Check that ``model`` defines ``method``, which the algorithm named ``algo`` needs.

    Raises:
        InputTypeError: It does not, or has only Paddle's empty ``forward``.
    """
    found = getattr(model, method, None)
    if not callable(found) or getattr(found, "__qualname__", "") == "Layer.forward":
        raise InputTypeError(
            f"{algo} needs model.{method}(), which {type(model).__name__} does not define"
        )
