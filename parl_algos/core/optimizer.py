"""The optimisers. No state depends on Paddle's generated parameter names."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.checks import check_number
from parl_algos._base.nest import State, TensorLike
from parl_algos.core.weights import assign
from parl_algos.errors import InputError, InputTypeError, NonFiniteError
from parl_algos.ops.device import has_accelerator, is_on_device
from parl_algos.ops.kernels.native import Native, native_for
from parl_algos.ops.kernels.updates import adam_step, read_with_squared_norms
from parl_algos.ops.private_api import have_memory, own_gradient, to_tensor
from parl_algos.ops.tape.tapes import Tapes
from parl_algos.ops.tape.tracer import Call, Results
from parl_algos.ops.tensors import as_tensor, is_traced, moved, read

_BETAS = (0.9, 0.999)
# The moments of a unit that gets no gradient decay into denormal numbers, on which some CPUs are
# many times slower. From this size they need 170 steps to get there, and move no weight.
_NEGLIGIBLE, _FLUSH_EVERY = 1e-30, 128

_RMS_DECAY = 0.99
_KEPT_TAPES = 8

Report: TypeAlias = dict[str, Any]
"""A loss's value, as ``loss``, and its reports: floats for scalars, and otherwise tensors."""


class Loss:
    """What a loss function gives :meth:`Optimizer.descend`.

    Args:
        value: The scalar to minimise.
        skips_step: A bool scalar. Where it is true, no step is taken. It is reported too.
        **reports: Whatever else the caller needs, such as TD errors. Each is read as float32.

    Attributes:
        value: As given.
        reports: The tensors, by name.
    """

    def __init__(
        self, value: Tensor, /, *, skips_step: Tensor | None = None, **reports: TensorLike
    ) -> None:
        self.value = value
        if skips_step is not None:
            reports["skips_step"] = skips_step
        self.reports = {name: as_tensor(name, report) for name, report in reports.items()}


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
        self._tapes = Tapes(_KEPT_TAPES)
        self._tape_gradients = _TapeGradients()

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
        self._minimize(loss, lr, [])

    def descend(
        self,
        loss_function: Callable[..., Loss | Tensor],
        *arguments: object,
        lr: float | None = None,
    ) -> Report:
        """Take one step down the gradient of ``loss_function(*arguments)``.

        On a CPU, a function that is marked :func:`pure` is traced once, and from then on its loss,
        its gradient and the step are one native call. On a device, all scalars come in one read.

        Args:
            loss_function: Returns a :class:`Loss`, or only the scalar to minimise.
            *arguments: Batches, tensors, floats, and tuples, lists and dicts of those. They may
                also be layers, flags or whole numbers, of which each other value is traced anew.
            lr: The learning rate of this step alone.

        Returns:
            The loss before the step, as ``loss``, and each of its reports by name. A scalar is a
            float, and anything else a float32 tensor without gradient.

        Raises:
            InputError: Gradients are switched off.
            InputTypeError: ``loss_function`` is no function, or returns no tensor.
            NonFiniteError: The loss, or a clipped gradient, is not finite. Nothing has changed.
        """
        if not callable(loss_function):
            raise InputTypeError(
                f"loss_function must be a function, got {type(loss_function).__name__}; for a "
                "loss that is computed already, use minimize"
            )
        native = native_for(self._parameters[0])
        if native is not None and paddle.is_grad_enabled() and not self._has_own_minimize():
            call = self._tapes.call(native, loss_function, arguments, _results, self._parameters)
            if call is not None and (report := self._descend_on_tape(native, call, lr)):
                return report
        return self._descend_eagerly(_as_loss(loss_function(*arguments)), lr)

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

    def _has_own_minimize(self) -> bool:
        return type(self).minimize is not Optimizer.minimize or "minimize" in vars(self)

    def _rate(self, lr: float | None) -> float:
        return (self.lr if lr is None else check_number("learning rate", lr, 0)) * self.lr_factor

    def _minimize(self, loss: Tensor, lr: float | None, reports: list[Tensor]) -> None:
        """As :meth:`minimize`. The read that checks the loss brings the scalar ``reports`` too."""
        rate = self._rate(lr)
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
        (value, *_), squares = self._read_with_norms([loss, *reports], gradients)
        self._check_finite(self._name, value)
        self._apply(gradients, squares, rate)

    def _descend_eagerly(self, loss: Loss, lr: float | None) -> Report:
        scalars = {name: each for name, each in loss.reports.items() if not each.ndim}
        takes_step = "skips_step" not in scalars or not scalars["skips_step"].item()
        if takes_step and self._has_own_minimize():
            self.minimize(loss.value, *([] if lr is None else [lr]))
        elif takes_step:
            self._minimize(loss.value, lr, list(scalars.values()))
        scalars["loss"] = loss.value
        values = zip(scalars, read(list(scalars.values())), strict=True)
        report = {name: each.detach() for name, each in loss.reports.items() if each.ndim}
        return report | {name: np.float64(value.item()) for name, value in values}

    def _descend_on_tape(self, native: Native, call: Call, lr: float | None) -> Report | None:
        """Return None, with nothing changed, if the call has to run eagerly after all."""
        gradients = self._tape_gradients.of(self._parameters, call.reached)
        call.arrays += gradients
        try:
            if not self._step_on_tape(call, gradients, self._rate(lr)):
                return None
        except native.Unfit:
            return None
        _, report = call.results()
        for name, value in report.items():
            if value.ndim:
                report[name] = to_tensor(value, self._parameters[0].place)
        return report

    def _step_on_tape(self, call: Call, gradients: list[Tensor], rate: float) -> bool:
        """Run the tape and, unless the loss skips it, the step. Say whether all was finite."""
        if not call.tape.run(call.arrays):
            return False
        if call.first_result():
            by_position = dict(zip(call.reached, gradients, strict=True))
            self._apply(by_position, self._read_with_norms([], by_position)[1], rate)
        return True

    def _read_with_norms(
        self, scalars: list[Tensor], gradients: dict[int, Tensor]
    ) -> tuple[list[float], list[float]]:
        clipped = [] if self.max_grad_norm is None else list(gradients.values())
        return read_with_squared_norms(scalars, clipped)

    def _apply(self, gradients: dict[int, Tensor], squares: list[float], rate: float) -> None:
        """Clip the gradients, whose sums of squares those are, and step."""
        scales = self._clipping_scales(gradients, squares)
        # A parameter that some losses did not reach is fewer steps along than the others.
        groups: dict[int, list[int]] = {}
        for i in gradients:
            self._counts[i] += 1
            groups.setdefault(self._counts[i], []).append(i)
        for count, group in groups.items():
            of_group = Gradients(group, [gradients[i] for i in group], [scales[i] for i in group])
            self._step(of_group, count, rate)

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

    def _clipping_scales(
        self, gradients: dict[int, Tensor], squares: list[float]
    ) -> dict[int, float]:
        """Return what brings each gradient within ``max_grad_norm``; refuse an infinite one."""
        limit = self.max_grad_norm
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
        parameters, means, squares = self._with_moments(indices)
        step_size, epsilon = self._corrected(lr, count)
        adam_step(parameters, tensors, means, squares, scales, step_size, _BETAS, epsilon)
        is_plain_cpu = not is_on_device(parameters[0]) and native_for(parameters[0]) is None
        if is_plain_cpu and count % _FLUSH_EVERY == 0:  # The kernels do so at each step.
            for moment in means + squares:
                moment.multiply_((moment.abs() > _NEGLIGIBLE).astype(moment.dtype))

    def _step_on_tape(self, call: Call, gradients: list[Tensor], rate: float) -> bool:
        counts = {self._counts[i] for i in call.reached}
        is_usual = type(self)._step is Adam._step and self.max_grad_norm != 0
        if len(counts) != 1 or not is_usual:
            return super()._step_on_tape(call, gradients, rate)
        count = counts.pop() + 1
        parameters, means, squares = self._with_moments(call.reached)
        step_size, epsilon = self._corrected(rate, count)
        clipping = self.max_grad_norm or 0.0, self._clip_each
        is_finite = call.tape.descend(
            call.arrays, parameters, means, squares, step_size, *_BETAS, epsilon, *clipping
        )
        if is_finite and call.first_result():
            for i in call.reached:
                self._counts[i] = count
        return is_finite

    def _with_moments(self, indices: list[int]) -> list[list[Tensor]]:
        lists = [self._parameters, self._moments["mean"], self._moments["square"]]
        if len(indices) == len(self._parameters):
            return lists
        return [[tensors[i] for i in indices] for tensors in lists]

    def _corrected(self, lr: float, count: int) -> tuple[float, float]:
        """Return the step's size and epsilon, with both bias corrections folded in."""
        root = math.sqrt(1 - _BETAS[1] ** count)
        return lr * root / (1 - _BETAS[0] ** count), self._epsilon * root


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    Each step first shrinks matrices and kernels by ``lr * weight_decay``. Biases, deviations and
    other vectors do not decay. The other arguments are those of :class:`Optimizer`.

    Args:
        weight_decay: The share, for each unit of the learning rate.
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

    The other arguments and the errors are those of :class:`Optimizer`.

    Args:
        epsilon_in_root: Add epsilon before the root is taken, as Paddle's own does.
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


def _as_loss(returned: Loss | Tensor) -> Loss:
    loss = returned if isinstance(returned, Loss) else Loss(returned)
    if not (isinstance(loss.value, Tensor) or is_traced(loss.value)):
        raise InputTypeError(
            f"loss_function must return a scalar tensor or a Loss, got {type(loss.value).__name__}"
        )
    if math.prod(loss.value.shape) != 1:
        raise InputError(f"a loss must be one number, got the shape {list(loss.value.shape)}")
    return loss


def _results(returned: Loss | Tensor) -> Results:
    """Return what a tape is to compute. Its first number says whether to take the step."""
    loss = _as_loss(returned)
    takes_step = 1 - loss.reports.get("skips_step", paddle.zeros([]))
    return Results((takes_step, {**loss.reports, "loss": loss.value.reshape([])}), loss.value)


class _TapeGradients:
    """The tensors that tapes write gradients to. They are the parameters' ``grad``."""

    def __init__(self) -> None:
        self._tensors: dict[int, Tensor] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _TapeGradients, ()

    def of(self, parameters: list[Tensor], positions: list[int]) -> list[Tensor]:
        """Return one for each position. An eager step takes them away, so they are made anew."""
        tensors = self._tensors
        if not have_memory(map(tensors.get, positions)):
            tensors.update({i: own_gradient(parameters[i]) for i in positions})
        return [tensors[i] for i in positions]
