"""A caller's promise that what it computes will be differentiated once, by ``backward``.

Paddle's custom autograd nodes crash under ``retain_graph`` and fail under ``paddle.grad``, so a
layer uses them only where it has this promise.
"""

import contextlib
import contextvars
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

_Notes = dict[Any, Any]
_Method = TypeVar("_Method", bound=Callable[..., Any])
_AUTOGRAD = {"grad", "backward", "jacobian", "hessian", "vjp", "jvp"}
_verdicts: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
_promise: contextvars.ContextVar[Callable[[], _Notes] | None] = contextvars.ContextVar(
    "promise", default=None
)


@contextlib.contextmanager
def one_backward(algorithm: Any, notes: _Notes | None = None) -> Iterator[None]:
    """Make the promise for ``algorithm``, unless the user's code may break it.

    Forward passes with the same ``notes`` must share their backward pass.
    """
    kept = _is_ours(type(algorithm)) and not _differentiates_itself(algorithm)  # type: ignore[arg-type]
    token = _promise.set((lambda: {} if notes is None else notes) if kept else None)
    try:
        yield
    finally:
        _promise.reset(token)


def differentiates_once(method: _Method) -> _Method:
    """Run an algorithm's method under :func:`one_backward`."""

    @functools.wraps(method)
    def promised(self: Any, *arguments: Any, **keywords: Any) -> Any:
        with one_backward(self):
            return method(self, *arguments, **keywords)

    return cast(_Method, promised)


def backward_notes() -> _Notes | None:
    """Return where a layer may keep what such passes share, or None if nothing was promised."""
    promise = _promise.get()
    return promise() if promise else None


@functools.lru_cache(maxsize=64)
def _is_ours(kind: type) -> bool:
    """Say whether an algorithm is a ready one, or a subclass that replaces none of its methods."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("parl_algos.algorithms.")]
    names = [name for base in ours for name in vars(base) if not name.startswith("__")]
    methods = [name for name in names if callable(getattr(ours[0], name))]
    return bool(ours) and all(getattr(kind, name) is getattr(ours[0], name) for name in methods)


def _differentiates_itself(algorithm: Any) -> bool:
    """Say whether a method of one of the user's layers names a function of autograd."""
    model = getattr(algorithm, "model", None)
    if not hasattr(model, "sublayers"):
        return False
    if model not in _verdicts:
        layers = model.sublayers(include_self=True)  # type: ignore[union-attr]
        kinds = {kind for layer in layers for kind in type(layer).__mro__}
        _verdicts[model] = any(
            _AUTOGRAD.intersection(code.co_names)
            for kind in kinds
            if kind.__module__.partition(".")[0] not in ("paddle", "parl_algos")
            for method in vars(kind).values()
            if inspect.isfunction(method)
            and (code := getattr(inspect.unwrap(method), "__code__", None))
        )
    return _verdicts[model]
