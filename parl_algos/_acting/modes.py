"""A model's training mode is shared state: one thread at a time may switch it or rely on it."""

import os
import threading
import weakref

import paddle

_LOCKS: "weakref.WeakKeyDictionary[paddle.nn.Layer, threading.RLock]" = weakref.WeakKeyDictionary()

if hasattr(os, "register_at_fork"):  # The thread that holds a lock does not exist in the child.
    os.register_at_fork(after_in_child=_LOCKS.clear)


def mode_lock(model: paddle.nn.Layer) -> "threading.RLock":
    """Return the model's lock. It is kept apart from the model, which can thus still be copied."""
    return _LOCKS.get(model) or _LOCKS.setdefault(model, threading.RLock())
