"""The third layer: NumPy in, NumPy out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from parl_algos._base.checks import check_model_method, has_method
from parl_algos._base.files import StrPath
from parl_algos._base.state_files import (
    CHECKPOINT_KIND,
    Stateful,
    load_all_or_nothing,
    load_checkpoint,
    load_state,
    read_header,
    save_state,
)
from parl_algos.core.former_images import Rebuildable, fitted_to
from parl_algos.core.parl_pickle import is_pickle, load_parl_weights
from parl_algos.core.state import attribute_state, load_attribute_state
from parl_algos.core.weights import get_weights, set_weights
from parl_algos.errors import InputError, InputTypeError

AGENT_KIND = "agent"
AGENT_VERSION = 2
BLUEPRINT_KEY = "__blueprint__"


class Agent(Rebuildable):
    """Stands between an environment's arrays and an algorithm's tensors.

    A subclass defines ``learn``, ``predict`` and ``sample``.

    Attributes:
        alg: The algorithm.
        training: False after :meth:`eval`, until :meth:`train`.
        blueprint: For an agent from ``train`` or ``load``, the settings and spaces from which
            ``load`` builds it again; otherwise None.

    Raises:
        InputTypeError: ``algorithm`` has no ``learn`` method.
    """

    blueprint: dict[str, Any] | None = None

    def __init__(self, algorithm: Any) -> None:
        if not has_method(algorithm, "learn"):
            raise InputTypeError(f"algorithm must be an Algorithm, got {type(algorithm).__name__}")
        self.alg = algorithm
        self.training = True

    def learn(self, *args: Any, **kwargs: Any) -> Any:
        """Update from one batch of arrays. A subclass defines this."""
        raise NotImplementedError(f"{type(self).__name__} does not define learn")

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the best action. A subclass defines this."""
        raise NotImplementedError(f"{type(self).__name__} does not define predict")

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        """Return an exploring action. A subclass defines this."""
        raise NotImplementedError(f"{type(self).__name__} does not define sample")

    def get_weights(self) -> dict[str, np.ndarray]:
        """Return copies of the model's weights, by name."""
        return self.alg.get_weights()

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Overwrite the model's weights.

        Raises:
            InputError: A tensor is missing, extra or of another shape. Nothing has changed.
        """
        self.alg.set_weights(weights)

    def train(self) -> None:
        """Put the model in training mode. Target networks stay in eval mode."""
        self.alg.model.train()
        self.training = True

    def eval(self) -> None:
        """Put the model in eval mode, for layers such as Dropout and BatchNorm."""
        self.alg.model.eval()
        self.training = False

    def state_dict(self) -> dict[str, Any]:
        """Return the algorithm's state, and the agent's own, as arrays and JSON values."""
        own = isinstance(self.alg, Stateful)
        return {"algorithm": self.alg.state_dict() if own else attribute_state(self.alg)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned.

        Raises:
            InputError: The state is of another algorithm or architecture.
        """
        if isinstance(self.alg, Stateful):
            self.alg.load_state_dict(state["algorithm"])
        else:
            load_attribute_state(self.alg, state["algorithm"])

    def save(self, save_path: StrPath, model: paddle.nn.Layer | None = None) -> None:
        """Write :meth:`state_dict`, or only the weights of ``model``, to one file, atomically.

        ``load`` opens the whole state of an agent that came from ``train`` or ``load``.

        Raises:
            OSError: The file could not be written; an earlier one is still there.
        """
        state = self.state_dict() if model is None else {"weights": get_weights(model)}
        if model is None and self.blueprint is not None:
            state = {**state, BLUEPRINT_KEY: self.blueprint}
        save_state(save_path, state, kind=AGENT_KIND, version=AGENT_VERSION)

    def restore(self, save_path: StrPath, model: paddle.nn.Layer | None = None) -> None:
        """Read a file of :meth:`save`, a run's checkpoint, or weights that PARL saved.

        Nothing in the file is run. With ``model``, only that layer's weights are set. A file that
        holds only weights also resets the algorithm's target network to them.

        Raises:
            InputError: The file is absent, damaged, or of another architecture, in which case
                the message names the tensor. Nothing has changed.
        """
        if is_pickle(save_path):
            state: dict[str, Any] = {"weights": load_parl_weights(save_path)}
        elif (header := read_header(save_path)) and header.kind == CHECKPOINT_KIND:
            state = load_checkpoint(save_path, only=["agent"])["agent"]
        else:
            state = load_state(save_path, kind=AGENT_KIND, version=AGENT_VERSION)
            state.pop(BLUEPRINT_KEY, None)
        saved = state["weights"] if "weights" in state else state["algorithm"].get("model")
        with fitted_to(saved, self, model):
            if model is not None:
                set_weights(model, saved)
            elif "weights" in state:
                set_weights(self.alg.model, saved)
                if hasattr(self.alg, "target_model"):
                    set_weights(self.alg.target_model, saved)
            else:
                load_all_or_nothing(self, state, save_path)

    def save_inference_model(
        self,
        save_path: StrPath,
        input_shape_list: Sequence[Sequence[int | None]],
        input_dtype_list: Sequence[str],
        model: paddle.nn.Layer | None = None,
    ) -> None:
        """Write ``model.forward``, by default the algorithm's, as a Paddle inference model.

        Args:
            save_path: The prefix of the files.
            input_shape_list: One shape for each input, with None for the batch axis.
            input_dtype_list: One dtype for each input, such as ``"float32"``.
            model: Another layer to write.

        Raises:
            InputError: The two lists differ in length.
            InputTypeError: The model does not define ``forward``.
        """
        model = self.alg.model if model is None else model
        if len(input_shape_list) != len(input_dtype_list):
            raise InputError(
                f"input_dtype_list must have one entry for each of the {len(input_shape_list)} "
                f"shapes, got {len(input_dtype_list)}"
            )
        check_model_method(model, "forward", "save_inference_model")
        pairs = enumerate(zip(input_shape_list, input_dtype_list, strict=True))
        inputs = {f"input_{i}": pair for i, pair in pairs}
        from parl_algos.ops.export import save_paddle_model  # Training need not load it.

        save_paddle_model(model, model, inputs, save_path)
