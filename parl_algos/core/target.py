"""A slowly moving copy of a model."""

import copy

import paddle

from parl_algos._base.checks import check_number
from parl_algos.core._weights import Blend


class TargetNetwork:
    """Keeps ``.model``, a frozen copy of ``source`` that always runs in eval mode."""

    def __init__(self, source: paddle.nn.Layer) -> None:
        self.model = copy.deepcopy(source)
        for layer in self.model.sublayers(include_self=True):
            layer.training = False
        for parameter in self.model.parameters():
            parameter.stop_gradient = True
        self._source = source
        # Parameters last as long as their layer, but a layer may replace a buffer at any time.
        self._blend = None if source.buffers() else Blend(source, self.model)

    def update(self, decay: float) -> None:
        """Set the copy to ``decay * copy + (1 - decay) * source``, running statistics included.

        Raises:
            InputError: ``decay`` is not from 0 to 1.
        """
        blend = self._blend or Blend(self._source, self.model)
        blend(check_number("decay", decay, 0, 1))
