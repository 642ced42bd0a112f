"""PARL's name for :mod:`parl_algos.utils.summary` under VisualDL. The files are TensorBoard's."""

from parl_algos.utils.summary import add_histogram, add_scalar, close, flush

__all__ = ["add_histogram", "add_scalar", "close", "flush"]
