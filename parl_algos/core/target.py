"""A slowly moving copy of a model."""

import copy

import paddle

from parl_algos._base.checks import check_number
from parl_algos._paddle.device import has_accelerator, name_of, place_of
from parl_algos.core._weights import Blend


class TargetNetwork:
    """Keeps ``.model``, a frozen copy of ``source`` on its device, always in eval mode."""

    def __init__(self, source: paddle.nn.Layer) -> None:
        self.model = copy.deepcopy(source)
        for layer in self.model.sublayers(include_self=True):
            layer.training = False
        for parameter in self.model.parameters():
            parameter.stop_gradient = True
        self._source = source
        # Parameters last as long as their layer, but a layer may replace a buffer at any time.
        self._blend = None if source.buffers() else Blend(source, self.model)

    def follow_source(self) -> None:
        """Move the copy to the source's device, if the source has moved."""
        place = place_of(self._source) if has_accelerator() else None
        if place is not None and str(place) != str(place_of(self.model)):
            self.model.to(device=name_of(place))

    def update(self, decay: float) -> None:
        """Set the copy to ``decay * copy + (1 - decay) * source``, running statistics included.

        Raises:
            InputError: ``decay`` is not from 0 to 1.
        """
        self.follow_source()
        blend = self._blend or Blend(self._source, self.model)
        blend(check_number("decay", decay, 0, 1))
