"""Let a program treat scalars as Paddle did before 2.5, when each had the shape ``[1]``."""

import functools
from typing import Any, SupportsIndex

import numpy as np

import parl_algos._backend  # noqa: F401

import paddle  # isort: skip


class _Scalar(np.ndarray):
    """An array of no dimensions that also answers to ``[0]``, as in ``loss.numpy()[0]``."""

    def __getitem__(self, index: Any) -> Any:
        first = self.ndim == 0 and type(index) is int and index in (0, -1)
        return np.asarray(self)[() if first else index]

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


def accept_old_scalars() -> None:
    """Make ``scalar.numpy()[0]`` work, and ``float`` and ``int`` of a tensor of one element."""
    to_numpy = paddle.Tensor.numpy

    @functools.wraps(to_numpy)
    def numpy(self: paddle.Tensor, *args: object, **kwargs: object) -> np.ndarray:
        array = to_numpy(self, *args, **kwargs)
        return array if array.ndim else array.view(_Scalar)

    paddle.Tensor.numpy = numpy
    paddle.Tensor.__float__ = lambda self: float(self.item())
    paddle.Tensor.__int__ = lambda self: int(self.item())
