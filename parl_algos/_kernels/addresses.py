"""The check that stands between tensors and the kernels that take their addresses."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor


def is_readable(tensor: Tensor) -> bool:
    """Say whether the tensor holds float32 on the CPU."""
    return tensor.dtype == paddle.float32 and tensor.place.is_cpu_place()


class CheckedAddresses:
    """Finds long-lived tensors, and checks them again only when one has moved."""

    def __init__(self, shapes: list[list[int]]) -> None:
        self._shapes = shapes
        self._checked: tuple[list[int], list[Tensor]] = [], []

    def __reduce__(self) -> Any:
        return CheckedAddresses, (self._shapes,)

    @property
    def held(self) -> list[Tensor]:
        """What keeps the latest addresses valid."""
        return self._checked[1]

    def __call__(self, tensors: Sequence[Tensor]) -> list[int] | None:
        """Return the addresses, or None unless all are contiguous, readable and of the shapes."""
        addresses = [tensor.data_ptr() for tensor in tensors]
        if addresses != self._checked[0]:
            if [list(tensor.shape) for tensor in tensors] != self._shapes:
                return None
            if not all(is_readable(tensor) and tensor.is_contiguous() for tensor in tensors):
                return None
            # While their memory is held, no other tensor can come to have these addresses.
            self._checked = addresses, [tensor.detach() for tensor in tensors]
        return addresses
