"""An agent's ``predict`` as one function of tensors, which can be exported."""

import paddle
from paddle import Tensor

from parl_algos._base.nest import Nest, leaves, named_leaves
from parl_algos.agents.actor import Actor
from parl_algos.agents.observations import check_names_differ
from parl_algos.models.network import Outputs


class PredictGraph:
    """Maps an observation's leaves, any state and any mask to what ``predict`` returns.

    Attributes:
        inputs: Each input's shape and dtype, by name.
        outputs: The outputs' names.
    """

    def __init__(self, actor: Actor, *, masked: bool) -> None:
        self._actor = actor
        parts = actor.observations.visible.parts
        self.inputs = {part.name: ((None, *part.shape), part.exported_dtype) for part in parts}
        self.outputs = [name for name, _ in named_leaves(actor.head.spec, "action")]
        check_names_differ([*(part.name for part in parts), *self.outputs])
        if actor.state_size:
            self.inputs["state"] = ((None, actor.state_size), "float32")
            self.outputs.append("next_state")
        if masked:
            self.inputs["action_mask"] = ((None, actor.head.mask_size), "bool")

    def compute(self, *tensors: Tensor) -> Nest:
        """Return the tensors of ``outputs`` from those of ``inputs``."""
        obs, state, mask = self._prepare(tensors)
        return self._finish(self._actor._forward(obs, state), mask)

    # Where Paddle rewrites the source of the user's network, it must leave these two alone.
    @paddle.jit.not_to_static
    def _prepare(self, tensors: tuple[Tensor, ...]) -> tuple[Nest, Tensor | None, Tensor | None]:
        named = dict(zip(self.inputs, tensors, strict=True))
        obs = self._actor.observations.visible.from_tensors(named)
        return obs, named.get("state"), named.get("action_mask")

    @paddle.jit.not_to_static
    def _finish(self, outputs: Outputs, mask: Tensor | None) -> Nest:
        action = self._actor._best_action(outputs, mask)
        results = leaves(self._actor.head.tensors_to_env(action))
        if self._actor.state_size:
            results.append(outputs.state)
        return results[0] if len(results) == 1 else tuple(results)
