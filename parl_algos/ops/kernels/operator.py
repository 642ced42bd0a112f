"""Run an operator's C++ where it can take the arguments, and its plain form anywhere else."""

from collections.abc import Sequence

import paddle
from paddle import Tensor

from parl_algos.ops.kernels.native import PLAIN_FORMS, PlainForm, native_for
from parl_algos.ops.private_api import run_custom_operator

CUSTOM_OPERATOR = "parl_algos_operator"


class Operator:
    """Decorates a plain form. The C++ operator of the same name must give the same results.

    A plain form takes a list of tensors and a sequence of numbers, and returns a list of tensors.
    Arguments that the C++ refuses go to it, so their results and errors are Paddle's own.
    """

    def __init__(self, plain: PlainForm) -> None:
        self.plain = plain
        self.name = plain.__name__.lstrip("_")
        PLAIN_FORMS[self.name] = plain

    def __call__(self, tensors: list[Tensor], settings: Sequence[float] = ()) -> list[Tensor]:
        outputs = self.try_native(tensors, settings)
        return self.plain(tensors, settings) if outputs is None else outputs

    def try_native(
        self, tensors: list[Tensor], settings: Sequence[float] = ()
    ) -> list[Tensor] | None:
        """Return the outputs of the C++, or None if it cannot be used."""
        native = native_for(tensors[0])
        if native is None:
            return None
        wanted = wanted_gradients(tensors)
        try:
            if not wanted:
                return native.evaluate(self.name, tensors, settings, False)
            count = native.count_outputs(self.name, tensors, settings, wanted)
        except native.Unfit:
            return None
        return run_custom_operator(CUSTOM_OPERATOR, tensors, self.name, settings, wanted)[:count]


def wanted_gradients(tensors: list[Tensor]) -> list[int]:
    """Return 1 for each tensor that needs a gradient and 0 for any other; or [] if none does."""
    if not paddle.is_grad_enabled():
        return []
    wanted = [int(isinstance(tensor, Tensor) and not tensor.stop_gradient) for tensor in tensors]
    return wanted if 1 in wanted else []
