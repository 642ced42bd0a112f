"""The stages that a tuned network is made of, and each one's kernels for a number of rows.

A stage is only a description. Its ``kernels`` take addresses of contiguous float32 arrays:
``forward(x, weight, bias, y)``, ``weight_gradients(x, dy, dweight, dbias)`` and
``input_gradient(dy, weight, dx)``. There, ``dy`` is the gradient before the activation.
"""

import ctypes
import math
from collections.abc import Callable
from typing import NamedTuple

from parl_algos._kernels import onednn as dnn
from parl_algos._kernels.mkl import product
from parl_algos._paddle.private_api import empty

_FORWARD = dnn.SOURCE, dnn.WEIGHT, dnn.BIAS, dnn.RESULT
_TO_WEIGHTS = dnn.SOURCE, dnn.RESULT_GRADIENT, dnn.WEIGHT_GRADIENT, dnn.BIAS_GRADIENT
_TO_INPUT = dnn.RESULT_GRADIENT, dnn.WEIGHT, dnn.SOURCE_GRADIENT
_CHANNELS_LAST, _OUTPUTS_LAST = (0, 2, 3, 1), (2, 3, 1, 0)
_FEW_CHANNELS = 8
_Kernel = Callable[..., None]


class Dense(NamedTuple):
    """A dense layer, whose weight is ``[inputs, outputs]``."""

    inputs: int
    outputs: int
    activation: str | None = None

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.inputs, self.outputs

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one row of the result."""
        return (self.outputs,)

    def forward(self, rows: int) -> _Kernel:
        multiply = product(rows, self.inputs, self.outputs)
        whole, row = dnn.layout([rows, self.outputs]), dnn.layout([1, self.outputs])
        about = dnn.engine(), dnn.ADD, whole, row, whole
        found = dnn.describe("binary", *about, activation=self.activation)
        finish = dnn.Kernel(found, dnn.SOURCE, dnn.SECOND_SOURCE, dnn.RESULT)

        def run(x: int, weight: int, bias: int, y: int) -> None:
            multiply(x, weight, y)
            finish(y, bias, y)

        return run

    def weight_gradients(self, rows: int) -> _Kernel:
        multiply = product(self.inputs, rows, self.outputs, turn_a=True)
        add_rows, ones = product(1, rows, self.outputs), empty([rows]).fill_(1.0)

        def run(x: int, dy: int, dweight: int, dbias: int) -> None:
            multiply(x, dy, dweight)
            add_rows(ones.data_ptr(), dy, dbias)

        return run

    def input_gradient(self, rows: int) -> _Kernel:
        return product(rows, self.outputs, self.inputs, turn_b=True)


class Convolution(NamedTuple):
    """A convolution of channels-last images. Its weight is ``[*kernel, channels, outputs]``."""

    image: tuple[int, int, int]
    outputs: int
    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int] = (0, 0)
    activation: str | None = None

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return *self.kernel, self.image[2], self.outputs

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one image of the result."""
        sides = zip(self.image[:2], self.kernel, self.stride, self.padding, strict=True)
        return *((side + 2 * pad - k) // step + 1 for side, k, step, pad in sides), self.outputs

    def forward(self, rows: int) -> _Kernel:
        return self._kernel(self._describe(rows, self.activation), _FORWARD)

    def weight_gradients(self, rows: int) -> _Kernel:
        about = *self._arguments(rows), self._describe(rows)
        found = dnn.describe("convolution_backward_weights", dnn.engine(), dnn.DIRECT, *about)
        return self._kernel(found, _TO_WEIGHTS)

    def input_gradient(self, rows: int) -> _Kernel:
        x, weight, _, *rest = self._arguments(rows)
        about = x, weight, *rest, self._describe(rows)
        found = dnn.describe("convolution_backward_data", dnn.engine(), dnn.DIRECT, *about)
        return self._kernel(found, _TO_INPUT)

    def _folded(self) -> "Convolution":
        """Return the same operation on the same memory, with neighbouring pixels as channels.

        Kernels are slow on a few channels. But a stride of 4 and a kernel 8 wide on 4 channels are
        a stride of 1 and a kernel 2 wide on 16.
        """
        (height, width, channels), step = self.image, self.stride[1]
        if channels >= _FEW_CHANNELS or width % step or self.kernel[1] % step or self.padding[1]:
            return self
        return self._replace(
            image=(height, width // step, channels * step),
            kernel=(self.kernel[0], self.kernel[1] // step),
            stride=(self.stride[0], 1),
        )

    def _describe(self, rows: int, activation: str | None = None) -> ctypes.c_void_p:
        about = dnn.engine(), dnn.TRAINING, dnn.DIRECT, *self._arguments(rows)
        return dnn.describe("convolution_forward", *about, activation=activation)

    def _arguments(self, rows: int) -> list[ctypes.c_void_p]:
        folded = self._folded()
        (height, width, channels), padding = folded.image, dnn.sizes(*self.padding)
        return [
            dnn.layout([rows, channels, height, width], _CHANNELS_LAST),
            dnn.free_layout([self.outputs, channels, *folded.kernel]),
            dnn.layout([self.outputs]),
            dnn.layout([rows, self.outputs, *self.shape[:2]], _CHANNELS_LAST),
            *(dnn.sizes(*folded.stride), dnn.sizes(0, 0), padding, padding),
        ]

    def _kernel(self, description: ctypes.c_void_p, roles: tuple[int, ...]) -> _Kernel:
        """Wrap a kernel that wants the weight, or gives its gradient, in a layout of its own."""
        role = dnn.WEIGHT if dnn.WEIGHT in roles else dnn.WEIGHT_GRADIENT
        folded, theirs = self._folded(), dnn.chosen_layout(description, role)
        ours = dnn.layout([self.outputs, folded.image[2], *folded.kernel], _OUTPUTS_LAST)
        convert = dnn.reorder(ours, theirs) if role == dnn.WEIGHT else dnn.reorder(theirs, ours)
        kernel, room = dnn.Kernel(description, *roles), empty([dnn.floats_in(theirs)])

        def with_weight(first: int, weight: int, *rest: int) -> None:
            convert(weight, room.data_ptr())
            kernel(first, room.data_ptr(), *rest)

        def with_gradient(x: int, dy: int, dweight: int, dbias: int) -> None:
            kernel(x, dy, room.data_ptr(), dbias)
            convert(room.data_ptr(), dweight)

        return with_weight if role == dnn.WEIGHT else with_gradient


class Transpose(NamedTuple):
    """Turns each row, an array of ``source`` shape, as ``numpy.transpose`` does. No weights."""

    source: tuple[int, ...]
    axes: tuple[int, ...]
    activation: None = None
    weight_shape: None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one row of the result."""
        return tuple(self.source[axis] for axis in self.axes)

    def forward(self, rows: int) -> _Kernel:
        return dnn.reorder(*self._layouts(rows))

    def input_gradient(self, rows: int) -> _Kernel:
        return dnn.reorder(*reversed(self._layouts(rows)))

    def _layouts(self, rows: int) -> list[ctypes.c_void_p]:
        shape = rows, *self.source
        return [dnn.layout(shape), dnn.layout(shape, [0, *(axis + 1 for axis in self.axes)])]


Stage = Dense | Convolution | Transpose


def activation_gradient(stage: Stage, rows: int) -> _Kernel:
    """Return ``kernel(y, dy, result)``, which takes a gradient back through the activation."""
    flat, zero = dnn.layout([rows * math.prod(stage.shape)]), ctypes.c_float(0)
    kind = dnn.ACTIVATIONS_BY_RESULT[str(stage.activation)]
    on = dnn.engine()
    forward = dnn.describe("eltwise_forward", on, dnn.TRAINING, kind, flat, flat, zero, zero)
    about = on, kind, flat, flat, flat, zero, zero, forward
    roles = dnn.RESULT, dnn.RESULT_GRADIENT, dnn.SOURCE_GRADIENT
    return dnn.Kernel(dnn.describe("eltwise_backward", *about), *roles)
