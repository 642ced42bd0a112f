"""The optimisers. No state depends on Paddle's generated parameter names."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import paddle
from paddle import Tensor

from parl_algos._base.checks import check_number
from parl_algos._base.nest import State
from parl_algos.core.weights import assign
from parl_algos.errors import InputError, NonFiniteError
from parl_algos.ops.device import has_accelerator, is_on_device
from parl_algos.ops.kernels.updates import adam_step, loss_and_squared_norms
from parl_algos.ops.tensors import moved

_BETAS = (0.9, 0.999)
# The moments of a unit that gets no gradient decay into denormal numbers, on which some CPUs are
# many times slower. From this size they need 170 steps to get there, and move no weight.
_NEGLIGIBLE, _FLUSH_EVERY = 1e-30, 128

_RMS_DECAY = 0.99


class Gradients(NamedTuple):
    """Of the parameters at ``indices``. Each is yet to be multiplied by its clipping scale."""

    indices: list[int]
    tensors: list[Tensor]
    scales: list[float]


class Optimizer:
    """The base of :class:`Adam`, :class:`AdamW`, :class:`RMSProp` and :class:`SGD`.

    Args:
        parameters: The tensors to train. Those with ``stop_gradient`` set are left alone.
        lr: The learning rate; :meth:`minimize` can override it.
        epsilon: Added to the root of the second moment.
        max_grad_norm: If given, gradients are scaled down to this global norm.
        clip_each: Scale each tensor's gradient down to ``max_grad_norm`` on its own instead, as
            ``paddle.nn.ClipGradByNorm`` does.
        name: What errors call the loss.

    Attributes:
        lr: The learning rate, which may be changed between steps.
        max_grad_norm: Likewise.
        lr_factor: Multiplies the rate of every step. A run's ``lr_schedule`` sets it.

    Raises:
        InputError: There are no parameters, or a number is out of range.
    """

    _moment_names: ClassVar[tuple[str, ...]] = ()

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
        self.max_grad_norm = max_grad_norm
        self._name = name
        self._clip_each = clip_each
        self.lr_factor = 1.0
        self._moments = {
            kind: [paddle.zeros_like(p) for p in self._parameters] for kind in self._moment_names
        }
        self._counts = [0] * len(self._parameters)

    @classmethod
    def like(cls, other: "Optimizer", **options: float) -> "Optimizer":
        """Return a fresh optimiser of this class, with the parameters and arguments of another."""
        return cls(
            other._parameters,
            other.lr,
            epsilon=other._epsilon,
            max_grad_norm=other.max_grad_norm,
            clip_each=other._clip_each,
            name=other._name,
            **options,
        )

    def minimize(self, loss: Tensor, lr: float | None = None) -> None:
        """Take one step down the gradient of the scalar ``loss``.

        Raises:
            InputError: Gradients are switched off.
            NonFiniteError: The loss, or a clipped gradient, is not finite. Nothing has changed.
        """
        lr = self.lr if lr is None else check_number("learning rate", lr, 0)
        if loss.stop_gradient and not paddle.is_grad_enabled():
            raise InputError(f"the {self._name} has no gradient; learn outside paddle.no_grad()")
        for parameter in self._parameters:
            if not parameter.stop_gradient:
                parameter.clear_gradient(False)
        loss.backward()

        found = [(i, p.grad) for i, p in enumerate(self._parameters) if not p.stop_gradient]
        gradients = {i: gradient for i, gradient in found if gradient is not None}
        if has_accelerator():
            gradients = self._beside_parameters(gradients)
        scales = self._checked_scales(loss, gradients)
        # A parameter that some losses did not reach is fewer steps along than the others.
        groups: dict[int, list[int]] = {}
        for i in gradients:
            self._counts[i] += 1
            groups.setdefault(self._counts[i], []).append(i)
        for count, group in groups.items():
            of_group = Gradients(group, [gradients[i] for i in group], [scales[i] for i in group])
            self._step(of_group, count, lr * self.lr_factor)

    def get_lr(self) -> float:
        """Return ``lr``, as Paddle's optimisers do."""
        return self.lr

    def set_lr(self, value: float) -> None:
        """Set ``lr``, as Paddle's optimisers do."""
        self.lr = check_number("learning rate", value, 0)

    @contextlib.contextmanager
    def frozen(self, *, but: "Optimizer | None" = None) -> Iterator[None]:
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

    def state_dict(self) -> State:
        """Return the moments and step counts, keyed by each parameter's position."""
        moments = {name: tensor.numpy() for name, tensor in self._named_moments().items()}
        return {"moments": moments, "counts": list(self._counts)}

    def load_state_dict(self, state: State) -> None:
        """Restore what :meth:`state_dict` returned.

        Raises:
            InputError: The moments are of other parameters. Nothing has changed.
        """
        assign(self._named_moments(), state["moments"])
        self._counts = list(state["counts"])

    def _named_moments(self) -> dict[str, Tensor]:
        return {
            f"{kind}.{index}": tensor
            for kind, tensors in self._moments.items()
            for index, tensor in enumerate(tensors)
        }

    def _check_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            raise NonFiniteError(f"the {what} is {value}")

    def _beside_parameters(self, gradients: dict[int, Tensor]) -> dict[int, Tensor]:
        """Bring gradients and moments to each parameter's device, as after the model has moved."""
        for i in gradients:
            for moments in self._moments.values():
                moments[i] = moved(moments[i], self._parameters[i].place)
        return {i: moved(tensor, self._parameters[i].place) for i, tensor in gradients.items()}

    def _checked_scales(self, loss: Tensor, gradients: dict[int, Tensor]) -> dict[int, float]:
        """Refuse what is not finite; return what brings each gradient within ``max_grad_norm``."""
        limit = self.max_grad_norm
        clipped = [] if limit is None else list(gradients.values())
        value, squares = loss_and_squared_norms(loss, clipped)
        self._check_finite(self._name, value)
        if limit is None:
            return dict.fromkeys(gradients, 1.0)
        global_norm = math.sqrt(sum(squares))
        self._check_finite(f"gradient of the {self._name}", global_norm)
        norms = [math.sqrt(square) if self._clip_each else global_norm for square in squares]
        return {i: limit / max(norm, limit) for i, norm in zip(gradients, norms, strict=True)}

    def _step(self, gradients: Gradients, count: int, lr: float) -> None:
        """Move some parameters, for which this is step number ``count``."""
        raise NotImplementedError("use Adam, AdamW, RMSProp or SGD")


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), with betas 0.9 and 0.999.

    Arguments and errors are those of :class:`Optimizer`.
    """

    _moment_names = ("mean", "square")

    def _step(self, gradients: Gradients, count: int, lr: float) -> None:
        indices, tensors, scales = gradients
        parameters = [self._parameters[i] for i in indices]
        means = [self._moments["mean"][i] for i in indices]
        squares = [self._moments["square"][i] for i in indices]
        # Both bias corrections, folded into the step's size and epsilon.
        root = math.sqrt(1 - _BETAS[1] ** count)
        step_size, epsilon = lr * root / (1 - _BETAS[0] ** count), self._epsilon * root
        adam_step(parameters, tensors, means, squares, scales, step_size, _BETAS, epsilon)
        if count % _FLUSH_EVERY == 0 and not is_on_device(parameters[0]):
            for moment in means + squares:
                moment.multiply_((moment.abs() > _NEGLIGIBLE).astype(moment.dtype))


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    Each step first shrinks matrices and kernels by ``lr * weight_decay``. Biases, deviations and
    other vectors do not decay. The other arguments are those of :class:`Optimizer`.
    """

    def __init__(self, *arguments: Any, weight_decay: float = 0.01, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.weight_decay = check_number("weight_decay", weight_decay, 0)

    def _step(self, gradients: Gradients, count: int, lr: float) -> None:
        with paddle.no_grad():
            for index in gradients.indices:
                if self._parameters[index].ndim > 1:
                    self._parameters[index].scale_(1 - lr * self.weight_decay)
        super()._step(gradients, count, lr)


class RMSProp(Optimizer):
    """Divides each gradient by ``epsilon`` plus the root of its mean square, which decays by 0.99.

    With ``epsilon_in_root``, epsilon is added before the root is taken, as Paddle's own does. The
    other arguments and the errors are those of :class:`Optimizer`.
    """

    _moment_names = ("square",)

    def __init__(self, *arguments: Any, epsilon_in_root: bool = False, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._epsilon_in_root = epsilon_in_root
        self._scratch = [paddle.zeros_like(parameter) for parameter in self._parameters]

    def _step(self, gradients: Gradients, count: int, lr: float) -> None:
        if self._epsilon_in_root:
            self._step_with_epsilon_in_root(gradients, lr)
            return
        indices, tensors, scales = gradients
        parameters = [self._parameters[i] for i in indices]
        squares = [self._moments["square"][i] for i in indices]
        for i, parameter in zip(indices, parameters, strict=True):
            self._scratch[i] = moved(self._scratch[i], parameter.place)
        # This is Adam with no momentum and no correction of bias, so it has Adam's fused kernels.
        means, betas = [self._scratch[i] for i in indices], (0.0, _RMS_DECAY)
        adam_step(parameters, tensors, means, squares, scales, lr, betas, self._epsilon)

    def _step_with_epsilon_in_root(self, gradients: Gradients, lr: float) -> None:
        with paddle.no_grad():
            for index, gradient, scale in zip(*gradients, strict=True):
                clipped, square = gradient * scale, self._moments["square"][index]
                square.scale_(_RMS_DECAY).add_(clipped.square() * (1 - _RMS_DECAY))
                self._parameters[index].add_(clipped * (square + self._epsilon).rsqrt() * -lr)


class SGD(Optimizer):
    """Plain gradient descent, without momentum. Arguments are those of :class:`Optimizer`."""

    def _step(self, gradients: Gradients, count: int, lr: float) -> None:
        with paddle.no_grad():
            for index, gradient, scale in zip(*gradients, strict=True):
                self._parameters[index].add_(gradient * (-lr * scale))
