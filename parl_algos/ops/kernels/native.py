"""Load the compiled kernels, once, and choose between an operator's C++ and its plain form."""

import importlib.util
import logging
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import NoReturn, Protocol, TypeAlias, cast

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.machine import after_fork, is_tuned
from parl_algos.ops.device import has_accelerator, is_on_device
from parl_algos.ops.kernels import build, prebuilt
from parl_algos.ops.kernels.build import whole_library
from parl_algos.ops.private_api import (
    backward_with_graph,
    register_custom_operators,
    run_custom_operator,
    use_array_copier,
)

PlainForm: TypeAlias = Callable[[list[Tensor], Sequence[float]], list[Tensor]]
PLAIN_FORMS: dict[str, PlainForm] = {}

CUSTOM_OPERATOR = "parl_algos_operator"

_log = logging.getLogger(__name__)


def differentiate_backward_pass(
    name: str,
    inputs: list[Tensor],
    settings: Sequence[float],
    wanted: Sequence[int],
    output_gradients: list[Tensor | None],
    directions: list[Tensor | None],
) -> list[Tensor | None]:
    """Return the gradients of an operator's backward pass.

    That pass maps ``inputs`` and ``output_gradients`` to a gradient for each input, and
    ``directions`` are the gradients of those. The result has a gradient for each of ``inputs``
    and then of ``output_gradients``.

    Paddle calls this in the middle of a backward pass. ``paddle.grad`` keeps its state in one
    global object, and cannot be nested, so this works on copies that are leaves of a new graph.
    """
    with paddle.set_grad_enabled(True):
        leaves = [_leaf(tensor, bool(wants)) for tensor, wants in zip(inputs, wanted, strict=True)]
        seeds = [None if tensor is None else _leaf(tensor, True) for tensor in output_gradients]
        outputs = PLAIN_FORMS[name](leaves, settings)
        input_gradients = _gradients(outputs, seeds, leaves, keeps_graph=True)
        found = _gradients(input_gradients, directions, [*leaves, *seeds], keeps_graph=False)

        sources = [*inputs, *output_gradients, *directions]
        in_graph = [tensor for tensor in sources if tensor is not None and not tensor.stop_gradient]
        needed = [*wanted, *(seed is not None for seed in seeds)]
        results: list[Tensor | None] = []
        for gradient, source, is_needed in zip(found, sources, needed, strict=False):
            if not is_needed:
                results.append(None)
                continue
            gradient = paddle.zeros_like(source) if gradient is None else gradient.detach()
            results.append(_refusing_gradients(gradient, in_graph))
        return results


def _leaf(tensor: Tensor, needs_gradient: bool) -> Tensor:
    leaf = tensor.detach()
    leaf.stop_gradient = not needs_gradient
    return leaf


def _gradients(
    outputs: Sequence[Tensor | None],
    seeds: Sequence[Tensor | None],
    leaves: Sequence[Tensor | None],
    keeps_graph: bool,
) -> list[Tensor | None]:
    """Do what ``paddle.grad`` does, with None for whatever is missing or unused."""
    found: dict[int, Tensor] = {}

    def recorder(index: int) -> Callable[[Tensor], None]:
        return lambda gradient: found.__setitem__(index, gradient)

    hooks = [
        leaf.register_hook(recorder(index))
        for index, leaf in enumerate(leaves)
        if leaf is not None and not leaf.stop_gradient
    ]
    terms = [
        (output, seed)
        for output, seed in zip(outputs, seeds, strict=False)
        if output is not None and seed is not None and not output.stop_gradient
    ]
    if terms:
        backward_with_graph([term[0] for term in terms], [term[1] for term in terms], keeps_graph)
    for hook in hooks:
        hook.remove()
    return [found.get(index) for index in range(len(leaves))]


def _refusing_gradients(result: Tensor, sources: list[Tensor]) -> Tensor:
    """Tie ``result`` to what it came from, so that a third derivative is an error, and not zero."""
    if not sources:
        return result
    tied = result + paddle.add_n([source.flatten()[:0].sum() for source in sources])
    tied.register_hook(_refuse)
    return tied


def _refuse(_: Tensor) -> NoReturn:
    raise RuntimeError(
        "the CPU kernels have first and second derivatives only; for more, set PARL_ALGOS_TUNE=0"
    )


class NativeTape(Protocol):
    """The class of ``csrc/tape.h``. Its arrays may be NumPy's or Paddle's."""

    def run(self, arrays: list[np.ndarray | Tensor]) -> bool:
        """Fill the outputs, which are the last arrays, and say whether all are finite."""

    def descend(
        self,
        arrays: list[np.ndarray | Tensor],
        parameters: list[Tensor],
        means: list[Tensor],
        squares: list[Tensor],
        step_size: float,
        beta1: float,
        beta2: float,
        epsilon: float,
        largest_norm: float,
        clips_each: bool,
    ) -> bool:
        """Do so and, if they are and the first is not 0, take Adam's step down the last ones."""


class Native(Protocol):
    """The module that ``csrc/module.cc`` defines, or on Windows ``prebuilt.Prebuilt``."""

    Unfit: type[ValueError]
    """Raised, before anything has changed, for tensors of a wrong shape, dtype or place."""
    Tape: Callable[..., NativeTape]
    """Takes what ``tape/plan.py`` has laid out."""

    def evaluate(
        self, name: str, inputs: list[Tensor], settings: Sequence[float], keeps: bool
    ) -> list[Tensor]:
        """Return an operator's outputs and, if it ``keeps``, what its backward pass needs."""

    def count_outputs(
        self, name: str, inputs: list[Tensor], settings: Sequence[float], wanted: Sequence[int]
    ) -> int:
        """Check a call that is to have the ``wanted`` gradients."""

    def holds_in_turn(self, wholes: list[Tensor], parts: list[Tensor]) -> bool:
        """Say whether ``parts``, one after another, have the dtypes and bytes of ``wholes``."""

    def are_unchanged(
        self,
        entries: list[object],
        attributes: list[object],
        contents: list[object],
        absent: object,
    ) -> bool:
        """Make the check of a ``Watch``, of ``tape/purity.py``."""

    def is_turned_off(self) -> bool:
        """Say whether ``PARL_ALGOS_TUNE`` is 0."""

    def squared_norms(self, tensors: list[Tensor]) -> list[float]:
        """Return each tensor's sum of squares."""

    def adam_step(
        self,
        parameters: list[Tensor],
        gradients: list[Tensor],
        means: list[Tensor],
        squares: list[Tensor],
        scales: list[float],
        step_size: float,
        beta1: float,
        beta2: float,
        epsilon: float,
    ) -> None:
        """See ``updates.adam_step``."""

    def blend(self, sources: list[Tensor], targets: list[Tensor], share: float) -> None:
        """See ``updates.blend``."""

    def thread_count(self) -> int:
        """Return how many threads an operator may use."""

    def set_thread_count(self, count: int) -> None:
        """Set that number, for the whole process."""

    def instruction_set(self) -> str:
        """Return ``avx512``, ``avx2`` or ``portable``."""

    def use_instruction_set(self, name: str) -> bool:
        """Switch to one of those, or return False if the CPU lacks it."""


class _Loader:
    def __init__(self) -> None:
        self.native: Native | None = None
        self.problem: str | None = None
        self.lock = threading.Lock()

    def load(self, warns: bool = True) -> Native | None:
        with self.lock:
            if self.native is None and self.problem is None:
                try:
                    self.native = _build_and_import()
                except build.BuildError as error:
                    self.problem = str(error)
                    if warns:
                        _log.warning("Running on plain Paddle, which is slower: %s", error)
        return self.native


_loader = _Loader()
after_fork(lambda: setattr(_loader, "lock", threading.Lock()))


def native_for(tensor: Tensor) -> Native | None:
    """Return the kernels, or None if ``tensor`` is for plain Paddle. They check it further."""
    if not paddle.in_dynamic_mode():
        return None
    if has_accelerator() and isinstance(tensor, Tensor) and is_on_device(tensor):
        return None  # So a run on another device needs no build.
    native = _loader.native
    if native is not None:
        return None if native.is_turned_off() else native
    return _loader.load() if isinstance(tensor, Tensor) and is_tuned() else None


def describe_path() -> str:
    """Say which path a CPU takes, and if it is the plain one, why. This builds the kernels."""
    if not is_tuned():
        return "plain Paddle: PARL_ALGOS_TUNE is 0"
    native = _loader.load(warns=False)
    if native is None:
        return f"plain Paddle: {_loader.problem}"
    extent = " tapes" if isinstance(native, prebuilt.Prebuilt) else ""
    return f"native{extent}, {native.instruction_set()}"


def _build_and_import() -> Native:
    build.check_platform()
    if sys.platform == "win32":
        return _load_prebuilt()
    library = whole_library()
    try:
        module = _import(library)
        register_custom_operators(library)
    except (ImportError, OSError, RuntimeError) as error:
        raise build.BuildError(
            f"the kernels do not load ({error}). Delete {library} to have them built again"
        ) from error
    module.use_for_second_derivatives(differentiate_backward_pass)
    use_array_copier(module.copy_array)
    return cast(Native, module)


def _load_prebuilt() -> Native:
    if not prebuilt.LIBRARY.exists():
        raise build.BuildError(
            "on Windows, only the wheel of `make wheel-windows` has the kernels; see the manual's "
            'page "Installing"'
        )
    try:
        return prebuilt.Prebuilt(prebuilt.LIBRARY)
    except OSError as error:
        raise build.BuildError(f"the kernels do not load ({error})") from error


def _import(library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(build.MODULE, library)
    if spec is None or spec.loader is None:
        raise ImportError("Python does not take it for a module")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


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
