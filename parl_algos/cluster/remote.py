"""PARL's remote objects."""

import functools
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import psutil

from parl_algos._base.attributes import own_attributes
from parl_algos._base.checks import check_count, check_number
from parl_algos._base.workers import CREATE, request
from parl_algos.cluster.session import IN_ACTOR, connected_ray, outcome, start_actor
from parl_algos.errors import InputError, InputTypeError

if TYPE_CHECKING:
    from ray import ObjectRef


def remote_class(
    cls: type | None = None,
    /,
    *,
    wait: bool = True,
    max_memory: float | None = None,
    n_gpu: int = 0,
) -> Any:
    """Decorate a class, so that each instance lives in a process of its own on the cluster.

    Call :func:`connect` before making one. Its methods and attributes work as usual, on copies of
    arguments and results, and in the order of the calls. An exception arrives as its own type,
    with the remote traceback as its cause; a death arrives as a :class:`RemoteError`. The process
    ends with the last reference to the instance, or with ``destroy()``. Inside such a process,
    decorated classes are ordinary ones.

    Args:
        cls: The class, where the decorator is written without parentheses.
        wait: If false, the constructor returns at once, and each method returns a :class:`Future`.
        max_memory: A call that leaves the process above this many MB raises ``MemoryError``.
        n_gpu: The GPUs that Ray reserves for each instance.

    Raises:
        InputTypeError: What is decorated is not a class.
        InputError: A number is out of range.
    """
    n_gpu = check_count("n_gpu", n_gpu, 0)
    if max_memory is not None:
        max_memory = check_number("max_memory", max_memory, 0, above=True)

    def decorate(original: object) -> Any:
        if not inspect.isclass(original):
            raise InputTypeError(
                f"remote_class takes a class, and options only by name, got {original!r:.80}"
            )
        if IN_ACTOR in os.environ:
            return original
        return _RemoteClass(original, bool(wait), max_memory, n_gpu)

    return decorate if cls is None else decorate(cls)


class Future:
    """What a method of a ``remote_class(wait=False)`` returns: its result, when that is there."""

    def __init__(self, name: str, creation: "ObjectRef", reference: "ObjectRef") -> None:
        self._name, self._creation, self._reference = name, creation, reference

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Return the method's result, or raise its exception or the constructor's.

        Raises:
            TimeoutError: It is not there after ``timeout`` seconds or, without ``block``, now.
            RemoteError: The process has ended.
        """
        if timeout is not None:
            timeout = check_number("timeout", timeout, 0)
        try:
            return outcome(self._reference, self._name, timeout if block else 0)
        except _NotCreatedError:
            pass
        return outcome(self._creation, self._name)

    def get_nowait(self) -> Any:
        """Do ``get(block=False)``."""
        return self.get(block=False)

    def empty(self) -> bool:
        """Say whether the result is still to come."""
        return not connected_ray("A remote call").wait([self._reference], timeout=0)[0]


class _RemoteClass:
    """Stands where the class was, and makes a proxy when it is called."""

    def __init__(self, original: type, wait: bool, max_memory: float | None, n_gpu: int) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._wait = original, wait
        self._max_memory, self._n_gpu = max_memory, n_gpu

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return _Proxy(self, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        return (self._original,)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """Arrive in an actor as the plain class: by its name if it has one, and else by value."""
        module, name = self._original.__module__, self._original.__qualname__
        if module != "__main__" and own_attributes(sys.modules.get(module)).get(name) is self:
            return pkgutil.resolve_name, (f"{module}:{name}",)
        return _itself, (self._original,)


def _itself(value: type) -> type:
    return value


class _Proxy:
    """Every attribute is the remote object's, so its own has an unlikely name."""

    _parl_connection: "_Connection"

    def __init__(
        self, kind: _RemoteClass, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        vars(self)["_parl_connection"] = _Connection(kind, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_parl_connection":
            raise AttributeError(name)
        connection = self._parl_connection
        if inspect.isroutine(getattr(connection.original, name, None)):
            return functools.partial(connection.call, name)
        if name == "destroy":
            return connection.destroy
        return connection.ask("get", name).get()

    def __setattr__(self, name: str, value: object) -> None:
        self._parl_connection.ask("set", name, value).get()


class _Connection:
    """The connection to one remote object."""

    def __init__(
        self, kind: _RemoteClass, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        self.original, self._wait = kind._original, kind._wait
        self._name = f"the remote {kind._original.__name__}"
        message = request("create", kind, args, kwargs, what=f"{self._name} or an argument")
        ray = connected_ray(self._name)
        if kind._n_gpu and kind._n_gpu > (gpus := ray.cluster_resources().get("GPU", 0)):
            raise InputError(f"n_gpu must be at most the cluster's {gpus:g}, got {kind._n_gpu}")
        self._actor = start_actor(self._name, num_gpus=kind._n_gpu)
        self._actor.handle.remote(request(CREATE, _Holder, kind._max_memory))
        self._creation = self._actor.handle.remote(message)
        if self._wait:
            outcome(self._creation, self._name)

    def ask(self, method: str, *args: object) -> Future:
        connected_ray(self._name)
        return Future(self._name, self._creation, self._actor.handle.remote(request(method, *args)))

    def call(self, name: str, /, *args: object, **kwargs: object) -> Any:
        future = self.ask("call", name, args, kwargs)
        return future.get() if self._wait else future

    def destroy(self) -> None:
        connected_ray(self._name).kill(self._actor)


class _NotCreatedError(Exception):
    """The constructor failed, and its error is the one to show."""


class _Holder:
    """The actor's side."""

    def __init__(self, max_memory: float | None) -> None:
        self._max_memory = max_memory
        self._created: list[Any] = []

    def create(self, original: type, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self._created.append(original(*args, **kwargs))

    def get(self, name: str) -> Any:
        return getattr(self._instance(), name)

    def set(self, name: str, value: object) -> None:
        setattr(self._instance(), name, value)

    def call(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        value = self.get(name)(*args, **kwargs)
        limit = self._max_memory
        if limit and (used := psutil.Process().memory_info().rss / 2**20) > limit:
            raise MemoryError(f"after {name} it takes {used:.0f} MB, and max_memory is {limit:g}")
        return value

    def _instance(self) -> Any:
        if not self._created:
            raise _NotCreatedError
        return self._created[0]
