"""Bring a batch to unit scale."""

from paddle import Tensor

from parl_algos._base.types import TensorLike
from parl_algos._kernels import losses as kernels
from parl_algos._paddle.tensors import as_tensor

_EPSILON = 1e-8


def standardize(values: TensorLike, *, unbiased: bool = False) -> Tensor:
    """Give float32 ``values`` of any shape mean 0 and deviation 1. One number becomes 0, not NaN.

    With ``unbiased``, the variance of N numbers divides by N - 1.
    """
    return kernels.standardize([as_tensor("values", values)], [unbiased, _EPSILON])[0]
