"""Load the compiled kernels, once, and say whether they are in use."""

import importlib.util
import logging
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol, cast

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.tuning import is_tuned
from parl_algos._kernels import build, cache, second_derivative
from parl_algos._paddle.device import is_on_device
from parl_algos._paddle.private_api import register_custom_operators, use_array_copier

_log = logging.getLogger(__name__)


class Native(Protocol):
    """The module that ``csrc/module.cc`` defines."""

    Unfit: type[ValueError]
    """Raised, before anything has changed, for tensors of a wrong shape, dtype or place."""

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

    def copy_array(self, array: np.ndarray) -> Tensor | None:
        """Return a CPU tensor, or None unless the array is contiguous and of a common dtype."""

    def is_turned_off(self) -> bool:
        """Say whether ``PARL_ALGOS_TUNE`` is 0."""

    def use_for_second_derivatives(self, function: Callable[..., list[Tensor | None]]) -> None:
        """Set the function that ``csrc/autograd.h`` describes."""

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
if hasattr(os, "register_at_fork"):  # The thread that holds the lock does not live on in a child.
    os.register_at_fork(after_in_child=lambda: setattr(_loader, "lock", threading.Lock()))


def native_for(tensor: Tensor) -> Native | None:
    """Return the kernels, or None if ``tensor`` is for plain Paddle. They check it further."""
    if not paddle.in_dynamic_mode():
        return None
    if isinstance(tensor, Tensor) and is_on_device(tensor):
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
    return f"native, {native.instruction_set()}" if native else f"plain Paddle: {_loader.problem}"


def _build_and_import() -> Native:
    build.check_platform()
    library = cache.whole_library()
    try:
        native = _import(library)
        register_custom_operators(library)
    except (ImportError, OSError, RuntimeError) as error:
        raise build.BuildError(
            f"the kernels do not load ({error}). Delete {library} to have them built again"
        ) from error
    native.use_for_second_derivatives(second_derivative.differentiate_backward_pass)
    use_array_copier(native.copy_array)
    return native


def _import(library: Path) -> Native:
    spec = importlib.util.spec_from_file_location(build.MODULE, library)
    if spec is None or spec.loader is None:
        raise ImportError("Python does not take it for a module")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return cast(Native, module)
