"""Adam, with state that does not depend on Paddle's generated parameter names."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import paddle
from paddle import Tensor

from parl_algos._base.checks import check_number
from parl_algos._paddle.private_api import adam_step, squared_norm
from parl_algos.core._weights import assign
from parl_algos.errors import InputError, NonFiniteError

_BETAS = (0.9, 0.999)
# The moments of a unit that gets no gradient decay into denormal numbers, on which some CPUs are
# many times slower. From this size they need 170 steps to get there, and move no weight.
_NEGLIGIBLE, _FLUSH_EVERY = 1e-30, 128


class Adam:
    """Adam (Kingma and Ba, 2015), with betas 0.9 and 0.999.

    Args:
        parameters: The tensors to train. Those with ``stop_gradient`` set are left alone.
        lr: The learning rate; :meth:`minimize` can override it.
        epsilon: Added to the root of the second moment.
        max_grad_norm: If given, gradients are scaled down to this global norm.
        clip_each: Scale each tensor's gradient down to ``max_grad_norm`` on its own instead, as
            ``paddle.nn.ClipGradByNorm`` does.
        name: What errors call the loss.

    Raises:
        InputError: There are no parameters, or a number is out of range.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float = 1e-3,
        *,
        epsilon: float = 1e-8,
        max_grad_norm: float | None = None,
        clip_each: bool = False,
        name: str = "loss",
    ) -> None:
        self._parameters = list({id(p): p for p in parameters}.values())
        if not self._parameters:
            raise InputError(f"the {name} needs at least one parameter to train, got none")
        self.lr = check_number("lr", lr, 0)
        self._epsilon = check_number("epsilon", epsilon, 0, above=True)
        if max_grad_norm is not None:
            max_grad_norm = check_number("max_grad_norm", max_grad_norm, 0, above=True)
        self._max_grad_norm, self._name = max_grad_norm, name
        self._clip_each = clip_each
        self._means = [paddle.zeros_like(p) for p in self._parameters]
        self._squares = [paddle.zeros_like(p) for p in self._parameters]
        self._counts = [0] * len(self._parameters)

    def minimize(self, loss: Tensor, lr: float | None = None) -> None:
        """Take one step down the gradient of the scalar ``loss``.

        Raises:
            InputError: Gradients are switched off.
            NonFiniteError: The loss, or a clipped gradient, is not finite. Nothing has changed.
        """
        lr = self.lr if lr is None else check_number("learning rate", lr, 0)
        if loss.stop_gradient and not paddle.is_grad_enabled():
            raise InputError(f"the {self._name} has no gradient; learn outside paddle.no_grad()")
        self._check_finite(self._name, loss.item())
        for parameter in self._parameters:
            if not parameter.stop_gradient:
                parameter.clear_gradient(False)
        loss.backward()
        with paddle.no_grad():
            found = ((i, p.grad) for i, p in enumerate(self._parameters) if not p.stop_gradient)
            gradients = {i: gradient for i, gradient in found if gradient is not None}
            if self._max_grad_norm is not None and gradients:
                self._clip(list(gradients.values()), self._max_grad_norm)
            # A parameter that some losses did not reach is fewer steps along than the others.
            groups: dict[int, list[int]] = {}
            for i in gradients:
                self._counts[i] += 1
                groups.setdefault(self._counts[i], []).append(i)
            for count, group in groups.items():
                self._step(group, [gradients[i] for i in group], count, lr)

    def get_lr(self) -> float:
        """Return ``lr``, as Paddle's optimisers do."""
        return self.lr

    def set_lr(self, value: float) -> None:
        """Set ``lr``, as Paddle's optimisers do."""
        self.lr = check_number("learning rate", value, 0)

    @contextlib.contextmanager
    def frozen(self, *, but: "Adam | None" = None) -> Iterator[None]:
        """Compute no gradients for these parameters in the block, ``but`` for another's too."""
        kept = {id(p) for p in but._parameters} if but else ()
        parameters = [p for p in self._parameters if not p.stop_gradient and id(p) not in kept]
        for parameter in parameters:
            parameter.stop_gradient = True
        try:
            yield
        finally:
            for parameter in parameters:
                parameter.stop_gradient = False

    def state_dict(self) -> dict[str, Any]:
        """Return the moments and step counts, keyed by each parameter's position."""
        moments = {name: tensor.numpy() for name, tensor in self._moments().items()}
        return {"moments": moments, "counts": list(self._counts)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned.

        Raises:
            InputError: The moments are of other parameters. Nothing has changed.
        """
        assign(self._moments(), state["moments"])
        self._counts = list(state["counts"])

    def _moments(self) -> dict[str, Tensor]:
        kinds = {"mean": self._means, "square": self._squares}
        return {f"{kind}.{i}": t for kind, tensors in kinds.items() for i, t in enumerate(tensors)}

    def _check_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            raise NonFiniteError(f"the {what} is {value}")

    def _clip(self, gradients: list[Tensor], limit: float) -> None:
        groups = [[gradient] for gradient in gradients] if self._clip_each else [gradients]
        for group in groups:
            norm = math.sqrt(squared_norm(group))
            self._check_finite(f"gradient of the {self._name}", norm)
            if norm > limit:
                for gradient in group:
                    gradient.scale_(limit / norm)

    def _step(self, group: list[int], gradients: list[Tensor], count: int, lr: float) -> None:
        means, squares = [self._means[i] for i in group], [self._squares[i] for i in group]
        root = math.sqrt(1 - _BETAS[1] ** count)
        step_size = lr * root / (1 - _BETAS[0] ** count)
        parameters = [self._parameters[i] for i in group]
        adam_step(parameters, gradients, means, squares, step_size, _BETAS, self._epsilon * root)
        if count % _FLUSH_EVERY == 0:
            for moment in means + squares:
                moment.multiply_((moment.abs() > _NEGLIGIBLE).astype(moment.dtype))
