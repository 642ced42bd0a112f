"""PARL's older name for :mod:`parl_algos.utils.summary`."""

from parl_algos.utils.summary import add_histogram, add_scalar, close, flush

__all__ = ["add_histogram", "add_scalar", "close", "flush"]
