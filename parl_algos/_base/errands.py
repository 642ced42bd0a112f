"""One long call in a process of its own, which can be watched and asked to stop."""

import time
from typing import Protocol

from parl_algos._base.processes import ProcessWorker
from parl_algos._base.workers import GRACE_SECONDS, request, result

POLL_SECONDS = 0.05


class Errand(Protocol):
    """The call of an object's ``run``, somewhere else."""

    def has_ended(self) -> bool:
        """Wait a moment for the end.

        Raises:
            WorkerDiedError: The process, or its machine, is gone.
            Exception: Whatever the call raised.
        """

    def stop(self) -> None:
        """Have the call handle a SIGTERM."""

    def kill(self) -> None:
        """End the process at once."""


class LocalErrand:
    """An :class:`Errand` on this machine. It ends with this process, even after ``kill -9``.

    Args:
        creation: The request that creates the object.
        name: What an error's traceback calls the process.
        threads: How many the maths libraries may use.
    """

    def __init__(self, creation: bytes, name: str, threads: int) -> None:
        self._name = name
        self._has_started = False
        self._worker = ProcessWorker(threads=threads, share_stdout=True)
        self._worker.send(creation)
        self._worker.send(request("run"))

    def has_ended(self) -> bool:
        if not self._worker.has_reply(POLL_SECONDS):
            return False
        try:
            result(self._worker.receive(), self._name)
        except Exception:
            self._let_go()
            raise
        if self._has_started:
            self._let_go()
            return True
        self._has_started = True
        return False

    def stop(self) -> None:
        if self._has_started:
            self._worker.interrupt()
        else:
            self.kill()

    def kill(self) -> None:
        self._worker.kill()

    def _let_go(self) -> None:
        self._worker.kill(time.monotonic() + GRACE_SECONDS)
