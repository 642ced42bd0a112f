"""This process's one connection to a cluster, and the workers that it hosts there."""

import atexit
import collections
import contextlib
import functools
import glob
import logging
import os
import re
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from parl_algos._base.attributes import own_attributes
from parl_algos._base.workers import ONE_THREAD, Server, WorkerDiedError, result, surroundings
from parl_algos.cluster.private_cluster import has_local_node, import_ray, private_ray
from parl_algos.errors import InputError, InputTypeError

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorClass, ActorHandle

_PACKAGE = Path(__file__).resolve().parents[1]

NAMESPACE = "parl-algos"
_ANSWER_SECONDS = 8.0
# HTTP/2's greeting, with no settings (RFC 9113, 3.4). A head answers with its own settings.
_GREETING, _SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0", b"\4"
_HOW = 'The manual\'s page "Distributed training" says how to start a node.'

_connection = contextlib.ExitStack()
_addresses: list[str] = []

IN_ACTOR = "PARL_ALGOS_ACTOR"
# Enough to keep actors off nodes that offer no CPU. With a whole one each, the replacements for a
# lost machine would wait for ever, and environments that mostly wait could not share a core.
_CPU_SHARE = 0.01
_LOOK_SECONDS = 10.0


def named_files(patterns: Sequence[str]) -> list[Path]:
    """Return the files that names, folders and patterns under the working folder stand for."""
    if not isinstance(patterns, list | tuple):
        raise InputTypeError(f"distributed_files must be a list of paths, got {patterns!r}")
    files = []
    for pattern in patterns:
        found = [Path(os.path.relpath(name)) for name in glob.glob(str(pattern), recursive=True)]
        if not found or any(".." in path.parts for path in found):
            raise InputError(
                f"each of distributed_files must name files under the working folder, "
                f"{os.getcwd()}, got {pattern!r}"
            )
        files += [file for path in found for file in (path, *path.rglob("*")) if file.is_file()]
    return files


def gather(files: Sequence[Path], target: Path) -> bool:
    """Copy ``files`` and the user's modules into ``target``; say whether there were any."""
    sources = {**dict(_own_code()), **{file: file for file in files}}
    for name, source in sources.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target / name)
    return bool(sources)


def _own_code() -> Iterator[tuple[Path, Path]]:
    """Yield the modules, and imported packages, in the working folder and beside the script."""
    script = own_attributes(sys.modules.get("__main__")).get("__file__")
    for root in [Path.cwd(), *([Path(script).resolve().parent] if script else [])]:
        if root == _PACKAGE or root.is_relative_to(Path(sys.prefix).resolve() / "lib"):
            continue
        packages = filter(_is_imported_package, root.glob("*"))
        inside = [file for package in packages for file in package.rglob("*.py")]
        for file in filter(Path.is_file, [*root.glob("*.py"), *inside]):
            yield file.relative_to(root), file


def _is_imported_package(folder: Path) -> bool:
    homes = own_attributes(sys.modules.get(folder.name)).get("__path__", ())
    return folder != _PACKAGE and any(Path(home).resolve() == folder for home in homes)


def connect(master_address: str, distributed_files: Sequence[str] = ()) -> None:
    """Join a Ray cluster until :func:`disconnect` or the program's end.

    A program that has called ``ray.init`` itself keeps that connection.

    Args:
        master_address: The head's ``host:port``; this machine must be one of its nodes. Or
            ``"local"``, for a private Ray on this machine.
        distributed_files: Files, folders or patterns under the working folder that actors open by
            the same relative names. The Python files there and beside the script always go along.

    Raises:
        InputError: The address is malformed, does not answer or refuses this machine; another one
            is connected already; or a file is absent.
        MissingPackageError: Ray is not installed.
    """
    _connection.enter_context(joined(master_address, distributed_files))
    atexit.register(disconnect)


def disconnect() -> None:
    """Undo :func:`connect`, if it was called. Actors end, and so does a private Ray."""
    _connection.close()


def connected_ray(purpose: str) -> ModuleType:
    """Return ``ray``, which would start a cluster by itself, probes and all, if none is joined."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        raise InputError(f'{purpose} needs a cluster; first call connect("local") or connect(HEAD)')
    return ray


@contextlib.contextmanager
def joined(address: str, distributed_files: Sequence[str] = ()) -> Iterator[None]:
    """Be connected inside the block, as :func:`connect` describes it."""
    head = None if address == "local" else _parse(address)
    files, ray = named_files(distributed_files), import_ray()
    if _addresses and address not in _addresses:
        raise InputError(
            f"this process is connected to {_addresses[0]!r}, so it cannot join {address!r}; call "
            "parl_algos.cluster.disconnect() first"
        )
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            if head is None:
                _init(ray, stack.enter_context(private_ray(ray)), {}, stack)
            else:
                _check_reachable(ray, address, head)
                with tempfile.TemporaryDirectory() as folder:
                    shipped = {"working_dir": folder} if gather(files, Path(folder)) else {}
                    _init(ray, address, shipped, stack)
            _addresses.append(address)
            stack.callback(_addresses.clear)
        yield


def _parse(address: object) -> tuple[str, int]:
    match = re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", str(address))
    if not match or not 0 < int(match[2]) < 2**16:
        raise InputError(
            f"the cluster must be 'local' or a head's host:port, such as localhost:6379, got "
            f"{address!r}"
        )
    return match[1].strip("[]"), int(match[2])


def _check_reachable(ray: ModuleType, address: str, head: tuple[str, int]) -> None:
    """Find out in seconds what Ray would try for many minutes."""
    try:
        with socket.create_connection(head, _ANSWER_SECONDS) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
                connection.sendall(_GREETING)
                if connection.recv(4)[3:] != _SETTINGS:
                    raise ConnectionError("something else listens there")
    except OSError as error:
        raise InputError(
            f"no Ray head answers at {address} ({error}); check the address, and that the head "
            f"runs. {_HOW}"
        ) from error
    if not has_local_node(ray):
        raise InputError(
            f"this machine is no node of the cluster at {address}; run on the head, or start a "
            f"node here first. {_HOW}"
        )


def _init(
    ray: ModuleType, address: str, runtime_env: dict[str, str], stack: contextlib.ExitStack
) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    stack.callback(ray.shutdown)
    try:
        ray.init(address, namespace=NAMESPACE, runtime_env=runtime_env, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"cannot join the cluster at {address}: {error}") from error
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray puts its own in its place.


class RemoteError(RuntimeError):
    """The process of a remote object or a replay server has ended."""


def start_actor(purpose: str, **options: object) -> "ActorHandle":
    """Return the handle of a new, empty :class:`Server`. ``options`` are Ray's."""
    usual = {
        "num_cpus": _CPU_SHARE,
        "scheduling_strategy": "SPREAD",
        "runtime_env": {"env_vars": {**ONE_THREAD, IN_ACTOR: "1"}},
    }
    actor_class = _actor_class(connected_ray(purpose))
    return actor_class.options(**{**usual, **options}).remote(surroundings())


def fetch(reference: "ObjectRef", timeout: float | None = None) -> bytes:
    """Wait for an actor's reply.

    Raises:
        WorkerDiedError: None will come.
        TimeoutError: None came in time.
        InputError: No node can run actors.
    """
    ray = connected_ray("A remote call")
    while True:
        try:
            return ray.get(reference, timeout=_LOOK_SECONDS if timeout is None else timeout)
        except ray.exceptions.GetTimeoutError:
            if timeout is not None:
                raise TimeoutError(f"the remote call has not returned in {timeout:g} s") from None
        except ray.exceptions.RayError as error:
            # Indented lines only list the actor's identifiers.
            lines = [line for line in str(error).splitlines() if not line.startswith("\t")]
            raise WorkerDiedError(" ".join(lines)[:500].rstrip(". ")) from error
        if not ray.cluster_resources().get("CPU"):
            raise InputError("no node of the cluster offers a CPU; start one with --num-cpus 1")


def outcome(reference: "ObjectRef", name: str, timeout: float | None = None) -> Any:
    """Return or raise what a call did, in an actor that nobody replaces."""
    try:
        reply = fetch(reference, timeout)
    except WorkerDiedError as death:
        raise RemoteError(f"the process of {name} has ended: {death}") from None
    return result(reply, name)


class RayWorker:
    """A :class:`~parl_algos._base.workers.Worker` that Ray ends when the learner is gone."""

    def __init__(self, purpose: str = "A collector", **options: object) -> None:
        self._ray = connected_ray(purpose)
        self._actor = start_actor(purpose, **options)
        self._due: collections.deque[ObjectRef] = collections.deque()

    def send(self, message: bytes) -> None:
        self._due.append(self._actor.handle.remote(message))

    def has_reply(self, timeout: float) -> bool:
        ready, _ = self._ray.wait([self._due[0]], timeout=timeout)
        return bool(ready)

    def receive(self) -> bytes:
        try:
            return fetch(self._due.popleft())
        except WorkerDiedError:
            self._ray.kill(self._actor)  # It may only be out of reach.
            raise

    def dismiss(self) -> None:
        self._due.append(self._actor.close.remote())

    def kill(self, deadline: float) -> None:
        if self._due:
            self._ray.wait([self._due.pop()], timeout=max(0.0, deadline - time.monotonic()))
        self._ray.kill(self._actor)


@functools.cache
def _actor_class(ray: ModuleType) -> "ActorClass":
    return ray.remote(Server)
