"""A caller's promise that what it computes will be differentiated once, by ``backward``.

Paddle's custom autograd nodes crash under ``retain_graph`` and fail under ``paddle.grad``, so a
layer uses them only where it has this promise.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

_Notes = dict[Any, Any]
_promise: contextvars.ContextVar[Callable[[], _Notes] | None] = contextvars.ContextVar(
    "promise", default=None
)


@contextlib.contextmanager
def one_backward(notes: _Notes | None = None) -> Iterator[None]:
    """Make the promise. Forward passes with the same ``notes`` must share their backward pass."""
    token = _promise.set(lambda: {} if notes is None else notes)
    try:
        yield
    finally:
        _promise.reset(token)


def backward_notes() -> _Notes | None:
    """Return where a layer may keep what such passes share, or None if nothing was promised."""
    promise = _promise.get()
    return promise() if promise else None
