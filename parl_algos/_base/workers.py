"""Call an object that lives in another process. Hosts only carry the bytes made here.

Pickles pass between a run's own processes, and are never written to a file or read from one.
"""

import contextlib
import importlib
import io
import marshal
import os
import pickle
import socket
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Protocol, TypedDict

import cloudpickle

from parl_algos._base.attributes import close_if_possible
from parl_algos._base.messages import held_back, warn
from parl_algos.errors import InputTypeError

CREATE = "<create>"
"""The first call: its arguments are a factory of the object, and the factory's own."""
GRACE_SECONDS = 3.0
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_PACKAGE = Path(__file__).parents[1]


class WorkerDiedError(RuntimeError):
    """The other process ended without an answer."""


class RemoteTraceback(Exception):
    """Shows where, in another process, the error that follows it was raised."""


class Worker(Protocol):
    """A process that runs a :class:`Server`."""

    def send(self, message: bytes) -> None:
        """Queue a request. A death shows only in ``receive``."""

    def has_reply(self, timeout: float) -> bool:
        """Wait so many seconds at most, until ``receive`` has something to return or raise."""

    def receive(self) -> bytes:
        """Wait for the oldest reply that is due, or raise ``WorkerDiedError``."""

    def dismiss(self) -> None:
        """Ask the process to close its object, without waiting."""

    def kill(self, deadline: float) -> None:
        """End the process, once it has closed its object or at this ``time.monotonic()``."""


Host = Callable[[], Worker]


class Surroundings(TypedDict):
    """How a process finds modules and files, in JSON values."""

    machine: str
    folder: str
    paths: list[str]
    own_paths: list[str]
    aliases: list[str]


class Server:
    """Holds the object, and answers requests."""

    def __init__(self, surroundings: Surroundings) -> None:
        _adopt(**surroundings)
        self._target: object = None

    def handle(self, message: bytes) -> bytes:
        with held_back() as warnings:
            try:
                return _dumps_reply((True, self._call(message), warnings))
            except Exception as error:
                pickled = b""
                with contextlib.suppress(Exception):
                    pickled = _dumps(error)
                summary = f"{type(error).__name__}: {error}"
                return _dumps((False, (pickled, summary, traceback.format_exc()), warnings))

    def _call(self, message: bytes) -> object:
        method, args = pickle.loads(message)
        if method != CREATE:
            return getattr(self._target, method)(*args)
        factory, *args = args
        self._target = factory(*args)
        return None

    def close(self) -> None:
        close_if_possible(self._target)


def stop_workers(workers: Sequence[Worker]) -> None:
    """End the workers, after a moment in which they all close their objects."""
    for worker in workers:
        worker.dismiss()
    deadline = time.monotonic() + GRACE_SECONDS
    for worker in workers:
        worker.kill(deadline)


def request(method: str, *args: object, what: str = "an argument") -> bytes:
    """Return the message that calls ``method``."""
    try:
        return _dumps((method, args))
    except (pickle.PicklingError, RuntimeError, TypeError) as error:
        raise InputTypeError(
            f"{what} cannot be sent to another process ({error}); pass a class or a function that "
            "creates such objects there"
        ) from error


def result(reply: bytes, where: str) -> Any:
    """Return what the call returned, or raise what it raised, under its own traceback."""
    succeeded, value, warnings = pickle.loads(reply)
    for topic, message in warnings.items():
        warn(topic, message)
    if succeeded:
        return value
    pickled, summary, trace = value
    try:
        error = pickle.loads(pickled)
    except Exception:
        error = RuntimeError(summary)
    raise error from RemoteTraceback(f"in {where}:\n{trace}")


def can_send(value: object) -> bool:
    """Say whether ``value`` would survive the way to another process."""
    try:
        pickle.loads(_dumps_reply(value))
    except Exception:  # An object's own methods for pickling may raise anything.
        return False
    return True


def surroundings() -> Surroundings:
    """Describe how this process finds modules and files."""
    paths = [Path(entry).absolute() for entry in sys.path]
    # The folders behind `import parl` and `import gym` lie elsewhere on another machine.
    own = [path for path in paths if _PACKAGE in path.parents]
    return {
        "machine": socket.gethostname(),
        "folder": os.getcwd(),
        "paths": [str(path) for path in paths],
        "own_paths": [str(path.relative_to(_PACKAGE)) for path in own],
        "aliases": [f.stem for path in own for f in path.glob("*.py") if f.stem in sys.modules],
    }


def _adopt(
    machine: str, folder: str, paths: list[str], own_paths: list[str], aliases: list[str]
) -> None:
    if machine == socket.gethostname() and os.path.isdir(folder):
        os.chdir(folder)
        sys.path[:0] = paths
    sys.path[:0] = [str(_PACKAGE / path) for path in own_paths]
    for name in aliases:
        importlib.import_module(name)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        # cloudpickle knows only plain modules, which the stand-ins for PARL's are not.
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            return importlib.import_module, (value.__name__,)
        if isinstance(value, CodeType):  # cloudpickle drops the file, which a traceback needs.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _dumps(value: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


def _dumps_reply(value: object) -> bytes:
    """Prefer plain pickle, which is faster. The caller can import whatever a worker can name."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        return _dumps(value)
