"""Let a program use what Paddle dropped in 2.5: scalars of the shape ``[1]``, and a loader."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsIndex

import numpy as np

import parl_algos.ops.backend  # noqa: F401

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


class _GeneratorLoader:
    """What ``DataLoader.from_generator`` gave, but with no thread that reads ahead."""

    def __init__(self, *_: object, **__: object) -> None:
        self._reader: Callable[[], Iterable[Iterable[np.ndarray]]] = list

    def set_batch_generator(
        self, reader: Callable[[], Iterable[Iterable[np.ndarray]]], places: object = None
    ) -> "_GeneratorLoader":
        self._reader = reader
        return self

    def __call__(self) -> Iterator[list[paddle.Tensor]]:
        for batch in self._reader():
            yield [paddle.to_tensor(array) for array in batch]

    __iter__ = __call__


def accept_old_loader() -> None:
    """Bring back ``paddle.io.DataLoader.from_generator``, for whole batches."""
    paddle.io.DataLoader.from_generator = _GeneratorLoader
