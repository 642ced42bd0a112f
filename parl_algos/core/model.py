"""The first layer: a network."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

from parl_algos._base.checks import check_number
from parl_algos.core.former_images import Rebuildable
from parl_algos.core.weights import Blend, get_weights, set_weights
from parl_algos.errors import InputError, InputTypeError


class Model(paddle.nn.Layer, Rebuildable):
    """A Paddle layer that can hand out, take in and blend its weights.

    A subclass defines the methods that its algorithm names, such as ``policy`` and ``value``.
    """

    def get_weights(self) -> dict[str, np.ndarray]:
        """Return copies of all parameters and persistent buffers, by name."""
        return get_weights(self)

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Overwrite all weights from a dict like that of :meth:`get_weights`.

        Raises:
            InputError: A tensor is missing, extra or of another shape. Nothing has changed.
        """
        set_weights(self, weights)

    def sync_weights_to(self, target_model: paddle.nn.Layer, decay: float = 0.0) -> None:
        """Set ``target_model`` to ``decay`` of itself and the rest of this model, buffers too.

        Raises:
            InputError: ``target_model`` is this model or has another architecture, or ``decay``
                is not from 0 to 1. Nothing has changed.
            InputTypeError: ``target_model`` is not a Paddle layer.
        """
        if not isinstance(target_model, paddle.nn.Layer):
            raise InputTypeError(
                f"target_model must be a Paddle layer, got {type(target_model).__name__}"
            )
        if target_model is self:
            raise InputError("target_model must be another model, got this model itself")
        Blend(self, target_model)(check_number("decay", decay, 0, 1))
