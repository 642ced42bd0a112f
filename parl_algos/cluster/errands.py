"""An errand on a node of the cluster. An actor starts its process there, and watches it."""

import os
import time
import uuid
from pathlib import Path

from parl_algos._base.errands import POLL_SECONDS, LocalErrand
from parl_algos._base.messages import option
from parl_algos._base.workers import CREATE, request, result
from parl_algos.cluster.session import RayWorker, connected_ray
from parl_algos.errors import InputError

_PURPOSE = "A run"
_LOOK_SECONDS = 0.5
# A network file system may go on showing a folder's older contents for so long.
_STALE_SECONDS = 60.0


class NotSharedError(InputError):
    """A node does not see the folder that it is to write to. Any other run would fail alike."""


def count_places(threads: int) -> int:
    """Return how many errands of so many threads the cluster's nodes have room for now."""
    nodes = [node for node in connected_ray(_PURPOSE).nodes() if node["Alive"]]
    cores = [int(node["Resources"].get("CPU", 0)) for node in nodes]
    if max(cores) < threads:
        raise InputError(
            f"each run needs {threads} of a node's CPUs, and none offers more than {max(cores)}; "
            f"start one with --num-cpus {threads}"
        )
    return sum(count // threads for count in cores)


class RayErrand:
    """As :class:`~parl_algos._base.errands.LocalErrand`, for one that writes into ``folder``.

    It waits for a node with ``threads`` free CPUs.
    """

    def __init__(self, creation: bytes, name: str, threads: int, folder: Path) -> None:
        self._name = name
        self._has_started = False
        self._is_stopping = False
        folder.mkdir(parents=True, exist_ok=True)
        self._token = folder.absolute() / f".shared-{uuid.uuid4().hex}"
        self._token.touch()
        self._worker = RayWorker(_PURPOSE, num_cpus=threads)
        arguments = creation, name, threads, self._token, os.getcwd()
        self._worker.send(request(CREATE, _Watcher, *arguments))

    def has_ended(self) -> bool:
        if self._is_stopping and not self._has_started:
            self.kill()
            return True
        try:
            if not self._worker.has_reply(POLL_SECONDS):
                return False
            has_ended = result(self._worker.receive(), self._name)
        except Exception:
            self.kill()
            raise
        self._has_started = True
        self._token.unlink(missing_ok=True)
        if has_ended:
            self.kill()
            return True
        self._worker.send(request("has_ended", self._is_stopping))
        return False

    def stop(self) -> None:
        self._is_stopping = True

    def kill(self) -> None:
        self._token.unlink(missing_ok=True)
        self._worker.kill(0.0)


class _Watcher:
    """The actor's side. ``token`` is a file that was made just now, on the other side."""

    def __init__(self, creation: bytes, name: str, threads: int, token: Path, cwd: str) -> None:
        if not _appears(token):
            raise NotSharedError(
                f"a node of the cluster does not see {token.parent}. Give a folder that all "
                f"machines have under that very path, or leave out {option('cluster')}."
            )
        if os.path.isdir(cwd):  # Relative paths, as of a data set, then mean the same.
            os.chdir(cwd)
        self._errand = LocalErrand(creation, name, threads)
        self._has_stopped = False

    def has_ended(self, is_stopping: bool) -> bool:
        if is_stopping and not self._has_stopped:  # A second signal would not wait for the save.
            self._has_stopped = True
            self._errand.stop()
        deadline = time.monotonic() + _LOOK_SECONDS
        while time.monotonic() < deadline:
            if self._errand.has_ended():
                return True
        return False


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + _STALE_SECONDS
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(_LOOK_SECONDS)
    return path.exists()
