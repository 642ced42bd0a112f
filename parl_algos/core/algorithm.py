"""The second layer: losses and updates."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import paddle

from parl_algos._base.checks import check_model_method
from parl_algos.core.former_images import Rebuildable
from parl_algos.core.state import attribute_state, load_attribute_state
from parl_algos.core.weights import get_weights, set_weights
from parl_algos.errors import InputTypeError


class Algorithm(Rebuildable):
    """Updates a model from batches of tensors.

    A subclass sets ``self.model``, with or without calling this constructor, and defines
    ``learn``, ``predict`` and, if it explores by itself, ``sample``.

    Args:
        model: Any Paddle layer that has the methods in :attr:`model_methods`.

    Raises:
        InputTypeError: ``model`` is not a layer, or lacks one of those methods.
    """

    model_methods: ClassVar[tuple[str, ...]] = ()
    """What the model must define, such as ``"value(obs, action)"``."""
    counters: ClassVar[tuple[str, ...]] = ()
    """The names of attributes that hold numbers or arrays, and belong in :meth:`state_dict`."""

    def __init__(self, model: paddle.nn.Layer | None = None) -> None:
        if (model is not None or self.model_methods) and not isinstance(model, paddle.nn.Layer):
            raise InputTypeError(f"model must be a Paddle layer, got {type(model).__name__}")
        for method in self.model_methods:
            check_model_method(model, method, type(self).__name__)
        self.model: paddle.nn.Layer = model

    def learn(self, *args: Any, **kwargs: Any) -> Any:
        """Update the model from one batch. A subclass defines this."""
        raise NotImplementedError(f"{type(self).__name__} does not define learn")

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the best action for a batch of observations. A subclass defines this."""
        raise NotImplementedError(f"{type(self).__name__} does not define predict")

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        """Return an exploring action for a batch of observations. A subclass defines this."""
        raise NotImplementedError(f"{type(self).__name__} does not define sample")

    def exploring_action(self, obs: Any, rng: np.random.Generator) -> Any:
        """Return training actions for an agent without an exploration: those of ``sample``.

        An override that is marked :func:`~parl_algos.core.pure` gets standard normal noise
        ``[B, D]`` in the place of ``rng``.
        """
        return self.sample(obs, rng)[0]

    def start_from(self, state: Mapping[str, Any]) -> None:
        """Under ``init_from``, take what belongs with the weights from another ``state_dict``."""

    def get_weights(self) -> dict[str, np.ndarray]:
        """Return copies of the model's weights, by name."""
        return get_weights(self.model)

    def set_weights(self, params: Mapping[str, Any]) -> None:
        """Overwrite the model's weights. Target networks and optimisers stay as they are.

        Raises:
            InputError: A tensor is missing, extra or of another shape. Nothing has changed.
        """
        set_weights(self.model, params)

    def state_dict(self) -> dict[str, Any]:
        """Return all that the next update depends on, as arrays and JSON values.

        That is each attribute that is a layer, a target network, a tensor, an optimiser (Paddle's
        too) or a NumPy generator, that has ``state_dict`` and ``load_state_dict`` itself, or that
        :attr:`counters` names. Those inside lists, tuples and dicts count too, though of the
        tensors there only the ones that are trained.
        """
        return attribute_state(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned.

        Raises:
            InputError: The state is of another algorithm or architecture.
        """
        load_attribute_state(self, state)
