"""A differentiable memory that is read by similarity, and written where it is least used."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from parl_algos._base.checks import check_count, check_number
from parl_algos._base.nest import State, TensorLike
from parl_algos.errors import InputError
from parl_algos.ops.tensors import as_tensor, inputs_on

_COSINE_SCALE = 5.0
_SMALLEST_SQUARED_NORM = 1e-12


class ContentMemory:
    """Holds ``size`` slots of ``dim`` numbers for each row of a batch. It has no weights.

    The first :meth:`read` or :meth:`write` fixes the batch size B, and starts slots and usage at
    zero. Both methods take tensors, arrays or lists, and compute in float32.

    An empty slot takes part in reads, and gains usage from them. So with many reads between writes,
    a slot may be overwritten while another is empty.

    Args:
        dim: The width D of a slot, a key and a content.
        size: The number of slots.
        scale: Multiplies similarities before the softmax. By default 5, or ``1/√dim`` without
            ``normalize``.
        normalize: Whether similarity is the cosine, or else the dot product.
        snapshot_only: Whether to keep gradients from flowing through stored contents and usage.
        usage_decay: What each write multiplies usage by, from 0 to 1; by default ``1 - 1/size``.

    Attributes:
        slots: The contents, ``[B, size, dim]``; None before the first use.
        usage: How much each slot was written and read, ``[B, size]``; None before the first use.

    Raises:
        InputError: A number is out of range.
    """

    def __init__(
        self,
        dim: int,
        size: int,
        scale: float | None = None,
        normalize: bool = True,
        snapshot_only: bool = False,
        usage_decay: float | None = None,
    ) -> None:
        self.dim, self.size = check_count("dim", dim), check_count("size", size)
        if scale is None:
            scale = _COSINE_SCALE if normalize else 1 / math.sqrt(self.dim)
        if usage_decay is None:
            usage_decay = 1 - 1 / self.size
        self._scale = check_number("scale", scale)
        self._usage_decay = check_number("usage_decay", usage_decay, 0, 1)
        self._normalize, self._snapshot_only = normalize, snapshot_only
        self.reset()

    def reset(self) -> None:
        """Forget everything, the batch size too. Call it between episodes, and after an update."""
        self.slots: Tensor | None = None
        self.usage: Tensor | None = None

    def write(self, content: TensorLike) -> None:
        """Put ``content``, ``[B, D]``, in each row's least-used slot, the first of equals.

        Usage decays first, and that slot's becomes 1.

        Raises:
            InputError: ``content`` has another shape. Nothing has changed.
        """
        written, slots, usage = self._checked("content", content, (2,))
        usage = usage * self._usage_decay
        # In NumPy, whose argmin gives the first of equals on every device.
        chosen = np.arange(self.size) == usage.numpy().argmin(1)[:, None]
        mask = as_tensor("mask", chosen, "bool", written.place)
        everywhere = written.unsqueeze(1).expand(slots.shape)
        slots = paddle.where(mask.unsqueeze(2).expand(slots.shape), everywhere, slots)
        self._store(slots, paddle.where(mask, paddle.ones_like(usage), usage))

    def read(self, keys: TensorLike, scale: TensorLike | None = None) -> Tensor:
        """Return the slots averaged under ``softmax(scale * similarity)``, shaped like ``keys``.

        The attention, summed over K, is added to :attr:`usage`.

        Args:
            keys: ``[B, D]``, or ``[B, K, D]`` for K reads at once.
            scale: A number, or a tensor of shape ``keys.shape[:-1]``; by default the constructor's.

        Raises:
            InputError: ``keys`` or ``scale`` has another shape. Nothing has changed.
        """
        given, slots, usage = self._checked("keys", keys, (2, 3))
        shape = list(given.shape)
        sharpness = as_tensor("scale", self._scale if scale is None else scale, place=given.place)
        if sharpness.ndim:
            if list(sharpness.shape) != shape[:-1]:
                raise InputError(
                    f"scale must be a number or have shape {shape[:-1]}, "
                    f"got {list(sharpness.shape)}"
                )
            sharpness = sharpness.reshape([shape[0], -1, 1])
        queries = given.reshape([shape[0], -1, self.dim])
        pair = (_unit(queries), _unit(slots)) if self._normalize else (queries, slots)
        similarity = paddle.matmul(*pair, transpose_y=True)
        attention = functional.softmax(similarity * sharpness, axis=-1)
        self._store(slots, usage + attention.sum(1))
        return paddle.matmul(attention, slots).reshape(shape)

    def state_dict(self) -> State:
        """Return the slots and usage as arrays, or None for both before the first use."""
        state = {"slots": self.slots, "usage": self.usage}
        return {name: None if value is None else value.numpy() for name, value in state.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned.

        Raises:
            InputError: The state is of a memory with other sizes. Nothing has changed.
        """
        if state["slots"] is None:
            self.reset()
            return
        slots, usage = as_tensor("slots", state["slots"]), as_tensor("usage", state["usage"])
        shapes = list(slots.shape), list(usage.shape)
        if shapes != ([*shapes[0][:1], self.size, self.dim], [*shapes[0][:1], self.size]):
            raise InputError(
                f"slots and usage must have shapes [B, {self.size}, {self.dim}] and "
                f"[B, {self.size}], got {shapes[0]} and {shapes[1]}"
            )
        self._store(slots, usage)

    def _checked(
        self, name: str, value: TensorLike, ranks: tuple[int, ...]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return ``value`` as a tensor, and the slots and usage that it meets."""
        follows_slots = self.slots is not None and not isinstance(value, Tensor)
        tensor = as_tensor(name, value, like=self.slots if follows_slots else None)
        shape, rows = list(tensor.shape), "B" if self.slots is None else self.slots.shape[0]
        well_formed = len(shape) in ranks and shape[-1] == self.dim and 0 not in shape
        if not well_formed or rows not in ("B", shape[0]):
            wanted = " or ".join(f"[{rows}, {'K, ' * (rank - 2)}{self.dim}]" for rank in ranks)
            remedy = "; call reset() before the batch size changes" if well_formed else ""
            raise InputError(f"{name} must have shape {wanted}, got {shape}{remedy}")
        if self.slots is not None:
            return tensor, inputs_on(tensor.place, self.slots), inputs_on(tensor.place, self.usage)
        zeros = np.zeros((shape[0], self.size, self.dim), np.float32)
        slots = as_tensor("slots", zeros, place=tensor.place)
        return tensor, slots, slots.sum(2)

    def _store(self, slots: Tensor, usage: Tensor) -> None:
        if self._snapshot_only:
            slots, usage = slots.detach(), usage.detach()
        self.slots, self.usage = slots, usage


def _unit(x: Tensor) -> Tensor:
    """Scale the last axis to length 1. A zero vector stays zero, and gets no gradient."""
    squares = (x * x).sum(-1, keepdim=True)
    nonzero = (squares > 0).astype(x.dtype)
    return x * (squares.clip(min=_SMALLEST_SQUARED_NORM).rsqrt() * nonzero)
