"""Bring a batch to unit scale."""

from paddle import Tensor

from parl_algos._base.types import TensorLike
from parl_algos._paddle.tensors import as_tensor

_EPSILON = 1e-8


def standardize(values: TensorLike, *, unbiased: bool = False) -> Tensor:
    """Give float32 ``values`` of any shape mean 0 and deviation 1. One number becomes 0, not NaN.

    With ``unbiased``, the variance of N numbers divides by N - 1.
    """
    tensor = as_tensor("values", values)
    centred = tensor - tensor.mean()
    variance = (centred * centred).mean()
    count = int(tensor.size)
    if unbiased and count > 1:
        variance = variance * (count / (count - 1))
    return centred / (variance**0.5 + _EPSILON)
