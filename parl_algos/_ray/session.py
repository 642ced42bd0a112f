"""This process's one connection to a cluster."""

import atexit
import contextlib
import logging
import os
import re
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from parl_algos._ray.private_cluster import private_ray
from parl_algos._ray.quiet import has_local_node, import_ray
from parl_algos._ray.shipping import gather, named_files
from parl_algos.errors import InputError

NAMESPACE = "parl-algos"
_ANSWER_SECONDS = 8.0
# HTTP/2's greeting, with no settings (RFC 9113, 3.4). A head answers with its own settings.
_GREETING, _SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0", b"\4"
_HOW = 'The manual\'s page "Collectors and clusters" says how to start a node.'

_connection = contextlib.ExitStack()
_addresses: list[str] = []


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
