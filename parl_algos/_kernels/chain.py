"""Run several stages as one operation on a CPU, with one node for autograd."""

import dataclasses
import enum
import functools
import math
import threading
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from parl_algos._kernels import onednn
from parl_algos._kernels.addresses import CheckedAddresses, is_readable
from parl_algos._kernels.one_backward import backward_notes
from parl_algos._kernels.stages import Stage, Transpose, activation_gradient
from parl_algos._paddle.private_api import empty

_ALIGNMENT = 16  # Floats in a cache line.
_PLANS_KEPT = 64
_FEWEST_PRODUCTS = 1 << 18  # With fewer, Paddle's own operations are as quick.
_ROOM_KEPT = 1 << 20


class Need(enum.IntEnum):
    """How far back a plan must be able to go."""

    RESULT = 0
    WEIGHT_GRADIENTS = 1
    INPUT_GRADIENT = 2


class Plan:
    """The kernels of some stages, for a number of rows. It trusts the tensors that it is given."""

    def __init__(self, stages: tuple[Stage, ...], rows: int, need: Need) -> None:
        self._stages, self._shape = stages, [rows, *stages[-1].shape]
        sizes = [-(-rows * math.prod(s.shape) // _ALIGNMENT) * _ALIGNMENT for s in stages]
        self._offsets = [4 * sum(sizes[:i]) for i in range(len(stages) - 1)]
        self._hidden = sum(sizes[:-1])
        self.needs_result = stages[-1].activation is not None
        self._widest = max(sizes if self.needs_result else [0, *sizes[:-1]])
        self._slices, start = [], 0  # Where each stage's parameters are among all.
        for stage in stages:
            self._slices.append(slice(start, start := start + (2 if stage.weight_shape else 0)))
        self._forward = [stage.forward(rows) for stage in stages]
        self._backward: list[tuple[Any, Any, Any]] = [
            (
                stage.activation and activation_gradient(stage, rows),
                not isinstance(stage, Transpose) and stage.weight_gradients(rows),
                (part.start or need is Need.INPUT_GRADIENT) and stage.input_gradient(rows),
            )
            for stage, part in zip(stages, self._slices, strict=True)
            if need
        ]

    def forward(self, x: Tensor, weights: list[int], keep: bool = True) -> tuple[Tensor, Tensor]:
        """Return the result and, in one block, those of the other stages, if they are kept."""
        result = empty(self._shape)
        hidden = empty([self._hidden]) if keep and self._hidden else _thread.room(self._hidden)
        values = self._values(x, hidden, result)
        for i, kernel in enumerate(self._forward):
            kernel(values[i], *weights[self._slices[i]], values[i + 1])
        return result, hidden

    def backward(
        self, kept: Sequence[Tensor], weights: list[int], gradient: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """Return the gradients of the input and of each parameter, or None where not ``wanted``.

        ``kept`` is the input, the block and the result of :meth:`forward`.
        """
        values, room = self._values(*kept), _thread.room(2 * self._widest)
        gradient = gradient if gradient.is_contiguous() else gradient.contiguous()
        dy, spare = gradient.data_ptr(), [room.data_ptr(), room.data_ptr() + 4 * self._widest]
        found: list[Tensor | None] = [None] * len(wanted)
        for i in reversed(range(len(self._stages))):
            through_activation, to_weights, to_input = self._backward[i]
            part, shape = self._slices[i], self._stages[i].weight_shape
            if through_activation:
                through_activation(values[i + 1], dy, dy := spare[i % 2])
            if shape and any(wanted[part.start + 1 : part.stop + 1]):
                pair = empty(list(shape)), empty([shape[-1]])
                to_weights(values[i], dy, pair[0].data_ptr(), pair[1].data_ptr())
                found[part.start + 1 : part.stop + 1] = pair
            if not any(wanted[: part.start + 1]):
                break
            if i:
                to_input(dy, *weights[part][:1], dy := spare[(i - 1) % 2])
            else:
                found[0] = dx = empty(kept[0].shape)
                to_input(dy, *weights[part][:1], dx.data_ptr())
        return [each if wants else None for each, wants in zip(found, wanted, strict=True)]

    def _values(self, x: Tensor, hidden: Tensor, result: Tensor) -> list[int]:
        start = hidden.data_ptr()
        return [x.data_ptr(), *[start + offset for offset in self._offsets], result.data_ptr()]


def _build_plan(stages: tuple[Stage, ...], rows: int, need: Need, threads: int) -> Plan | None:
    try:
        return Plan(stages, rows, need)
    except onednn.NoKernelError:
        return None


class _PerThread(threading.local):
    """Each thread has plans of its own, since a kernel holds its arguments while it runs."""

    def __init__(self) -> None:
        self.plan = functools.lru_cache(_PLANS_KEPT)(_build_plan)
        self._room, self._size = None, -1

    def room(self, size: int) -> Tensor:
        """Return space for values that last one pass. It is the same each time, and so cached."""
        if size > _ROOM_KEPT:
            return empty([size])
        if size > self._size:
            self._room, self._size = empty([size + 1]), size
        return self._room


_thread = _PerThread()


class Chain:
    """Stages in a row. Parameters are passed in: each stage's weight and bias in turn."""

    def __init__(self, *stages: Stage) -> None:
        self.stages = stages
        weights = [list(stage.weight_shape) for stage in stages if stage.weight_shape]
        self._products = sum(
            math.prod(s.shape) * math.prod(s.weight_shape[:-1]) for s in stages if s.weight_shape
        )
        self.addresses = CheckedAddresses([s for weight in weights for s in (weight, weight[-1:])])

    def plan(self, rows: int, need: Need = Need.RESULT) -> Plan | None:
        """Return this thread's plan, or None if there are no kernels for one."""
        library = onednn.library()
        if library is None or rows < 1:
            return None
        return _thread.plan(self.stages, rows, need, library.threads())

    def __call__(self, x: Tensor, parameters: Sequence[Tensor]) -> Tensor | None:
        """Return the result for ``x``, whose rows must fit, or None to leave the pass to Paddle."""
        rows = x.shape[0] if paddle.in_dynamic_mode() else 0
        if rows * self._products < _FEWEST_PRODUCTS or not is_readable(x):
            return None
        wanted = [not t.stop_gradient for t in (x, *parameters)] if paddle.is_grad_enabled() else []
        need = Need.RESULT
        if any(wanted):
            if backward_notes() is None:
                return None
            need = Need.INPUT_GRADIENT if wanted[0] else Need.WEIGHT_GRADIENTS
        weights = self.addresses(parameters)
        if weights is None or (plan := self.plan(rows, need)) is None:
            return None
        x = x if x.is_contiguous() else x.contiguous()
        if not need:
            return plan.forward(x, weights, keep=False)[0]
        return _Node.apply(_Pass(plan, weights, wanted, self.addresses.held), x, *parameters)


@dataclasses.dataclass
class _Pass:
    plan: Plan
    weights: list[int]
    wanted: Sequence[bool]
    held: list[Tensor]


class _Node(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, run: _Pass, x: Tensor, *_: Tensor) -> Tensor:
        result, hidden = run.plan.forward(x, run.weights)
        kept = x, hidden, result.detach() if run.plan.needs_result else hidden
        ctx.kept = run, [tensor.inplace_version for tensor in kept], kept
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (run, versions, kept), ctx.kept = ctx.kept, None
        if [tensor.inplace_version for tensor in kept] != versions:
            raise RuntimeError("a tensor that the backward pass needs was changed in place")
        return tuple(run.plan.backward(kept, run.weights, gradient, run.wanted))


def runs_tuned(x: Tensor) -> bool:
    """Say whether to take the tuned path: Paddle's own layers serve GPUs and exports."""
    return paddle.in_dynamic_mode() and x.place.is_cpu_place()
