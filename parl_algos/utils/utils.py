"""The check that algorithms written for PARL make of their model."""

from parl_algos._base import checks

__all__ = ["check_model_method"]


def check_model_method(model: object, method: str, algo: str) -> None:
    """Check that ``model`` defines ``method``, which the algorithm named ``algo`` needs.

    Raises:
        InputTypeError: It does not, or has only Paddle's empty ``forward``.
    """
    checks.check_model_method(model, f"{method}()", algo)
