"""Every way into Ray, with its reports and probes off, and a Ray of one's own on loopback.

All use of Ray's private names is here.

Left alone, Ray 2.61 contacts addresses that nobody named:

- Any of its Python processes may learn its own address by a route probe to a public DNS server.
  The variable for "no clusters" stops that, but ``ray start`` then refuses to join a head.
- The head's dashboard process, which runs even without a dashboard, asks three cloud metadata
  services where it is, and reports usage. With usage statistics off, it reports that they are off.
- A node with TPUs asks a metadata service about them.

``ray.init`` could start one, but with the dashboard's probes, a token in the home folder, and in
the learner's process group, where a SIGTERM would end it before the last checkpoint.
"""

import contextlib
import importlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from unittest import mock

import psutil

from parl_algos._base.checks import require
from parl_algos.errors import InputError, MissingPackageError

_RELEASE = "2.61"
_SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, each actor would install packages.
}

_LOOPBACK = "127.0.0.1"
_START_SECONDS = 180
# Port 0 is any free one, so that several runs can share a machine.
_ANY_PORT = ("--min-worker-port", "--max-worker-port", "--dashboard-agent-listen-port")
_NO_IDLE_WORKERS = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}


def import_ray() -> ModuleType:
    """Return ``ray``. This process and its children then make no route probe.

    Raises:
        MissingPackageError: Ray is absent, or of a release whose probes are not known.
    """
    os.environ.update(_SWITCHES)
    ray = require("ray", "ray", "A cluster, on Python 3.11 or later,")
    if not ray.__version__.startswith(f"{_RELEASE}."):
        raise MissingPackageError(
            f"a cluster needs Ray {_RELEASE}, the release whose network probes parl-algos can turn "
            f'off, got {ray.__version__}. In the parl-algos folder, run: pip install ".[ray]"'
        )
    # The program may have imported Ray before the variables were set.
    constants = ray._private.ray_constants
    constants.ENABLE_RAY_CLUSTER = constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    return ray


def start_node(ip: str, flags: Sequence[str]) -> None:
    """Do ``ray start`` on the machine whose address is ``ip``, and exit as it does."""
    # The learner waits for actors, which Ray would run at a low priority.
    os.environ.setdefault("RAY_worker_niceness", "0")
    import_ray()
    # Each of these fails, and so nothing starts, if Ray no longer has the name.
    for name, stand_in in {
        "ray_constants.ENABLE_RAY_CLUSTER": True,
        "services.node_ip_address_from_perspective": lambda address=None: ip,
        "node.Node.start_api_server": lambda *args, **kwargs: None,
        "node.Node.start_ray_client_server": lambda *args, **kwargs: None,
        "accelerators.tpu._get_tpu_metadata": lambda key: None,
    }.items():
        mock.patch(f"ray._private.{name}", stand_in).start()
    command = importlib.import_module("ray.scripts.scripts").start
    command.main(["--node-ip-address", ip, *flags], prog_name="python -m parl_algos.cluster")


def has_local_node(ray: ModuleType) -> bool:
    """Say whether a node runs on this machine. Without one, ``ray.init`` waits for a minute."""
    return bool(ray._private.services.find_node_ids())


def forget_token(ray: ModuleType) -> None:
    """Have Ray read its authentication token anew."""
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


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
