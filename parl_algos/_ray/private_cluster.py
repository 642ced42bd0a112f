"""A Ray of one's own, on the loopback address, that ends with the process that asked for it.

``ray.init`` could start one, but with the dashboard's probes, a token in the home folder, and in
the learner's process group, where a SIGTERM would end it before the last checkpoint.
"""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import psutil

from parl_algos._ray.quiet import forget_token, start_node
from parl_algos.errors import InputError

_LOOPBACK = "127.0.0.1"
_START_SECONDS = 180
# Port 0 is any free one, so that several runs can share a machine.
_ANY_PORT = ("--min-worker-port", "--max-worker-port", "--dashboard-agent-listen-port")
_NO_IDLE_WORKERS = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}


@contextlib.contextmanager
def private_ray(ray: ModuleType) -> Iterator[str]:
    """Start a head, and give its address. Afterwards its processes and files are gone."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_own_token(ray))
        # The folder holds sockets, whose paths must be short.
        parent = os.environ.get("RAY_TMPDIR", "/tmp" if os.name == "posix" else None)
        folder = Path(tempfile.mkdtemp(prefix="ray-", dir=parent))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        log, ready = folder / "start.log", folder / "ray_current_cluster"
        keeper = subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import keep; keep({str(folder)!r})"],
            stdin=subprocess.PIPE,
            stdout=stack.enter_context(log.open("wb")),
            stderr=subprocess.STDOUT,
            env={**os.environ, **_NO_IDLE_WORKERS},
            start_new_session=True,
        )
        stack.callback(keeper.communicate, b"\n")
        deadline = time.monotonic() + _START_SECONDS
        while not (address := ready.exists() and ready.read_text()):
            if keeper.poll() is not None or time.monotonic() > deadline:
                words = log.read_text(errors="replace")[-2000:]
                raise InputError(f"a local Ray did not start. Its last words:\n{words}")
            time.sleep(0.05)
        yield address


def keep(folder: str) -> None:
    """Run the head until a line comes in or the input ends. This is the child's whole life."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_end_after, args=(lifeline, folder), daemon=True).start()
    with socket.create_server((_LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    flags = ["--head", "--block", "--no-monitor", f"--port={port}", f"--temp-dir={folder}"]
    start_node(_LOOPBACK, [*flags, *(f"{flag}=0" for flag in _ANY_PORT)])


def _end_after(lifeline: int, folder: str) -> None:
    os.read(lifeline, 1)
    family = psutil.Process().children(recursive=True)
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


@contextlib.contextmanager
def _own_token(ray: ModuleType) -> Iterator[None]:
    """Keep the machine's other users out, by a token that lives only in the environment."""
    name = "RAY_AUTH_TOKEN"
    before, os.environ[name] = os.environ.get(name), secrets.token_hex(32)
    forget_token(ray)
    try:
        yield
    finally:
        del os.environ[name]
        if before is not None:
            os.environ[name] = before
        forget_token(ray)
