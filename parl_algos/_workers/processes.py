"""The host on this machine: a child process, reached through its standard input and output.

Unlike ``multiprocessing`` it does not import the user's main script again, and it owns nothing
that a kill could leave behind.
"""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from typing import Any

from parl_algos._workers.calls import (
    GRACE_SECONDS,
    ONE_THREAD,
    Server,
    WorkerDiedError,
    surroundings,
)

_START = (
    "import json, sys; found = json.loads(sys.argv.pop()); sys.path[:] = found['paths']; "
    f"from {__name__} import serve; serve(found)"
)


class ProcessWorker:
    """A :class:`Worker` that ends when its input does, so also when the learner is killed."""

    def __init__(self) -> None:
        self._process: Any = subprocess.Popen(
            [sys.executable, "-c", _START, json.dumps(surroundings())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **ONE_THREAD},
            start_new_session=True,  # Ctrl-C must not end it: the last checkpoint needs it.
        )

    def send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):
            _write(self._process.stdin, message)

    def receive(self) -> bytes:
        reply = _read(self._process.stdout)
        if reply is None:
            self.kill(time.monotonic() + GRACE_SECONDS)
            code = self._process.returncode
            raise WorkerDiedError(f"signal {-code}" if code < 0 else f"exit code {code}")
        return reply

    def dismiss(self) -> None:
        for pipe in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(OSError):
                pipe.close()

    def kill(self, deadline: float) -> None:
        if self._process.returncode is not None:
            return
        self.dismiss()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0.0, deadline - time.monotonic()))
        _kill_group(self._process.pid)
        self._process.wait()


def serve(found: dict[str, Any]) -> None:
    """Answer requests until there are no more. This is the child's whole life."""
    for number in (signal.SIGINT, signal.SIGTERM):
        # A job scheduler signals every process. A simulator would inherit SIG_IGN.
        signal.signal(number, lambda *_: None)
    requests, replies = _take_standard_streams()
    waiting: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, waiting), daemon=True).start()
    with contextlib.closing(Server(found)) as server, contextlib.suppress(BrokenPipeError):
        while (message := waiting.get()) is not None:
            _write(replies, server.handle(message))
    sys.stdout.flush()
    _kill_group(os.getpid())


def _take_standard_streams() -> tuple[Any, Any]:
    """Keep the two pipes from the environment, whose prints go to standard error."""
    pipes, nothing = (os.dup(0), os.dup(1)), os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(2, 1)
    if os.name == "posix":  # A fork that held a pipe open would hide this process's death.
        os.register_at_fork(after_in_child=lambda: os.dup2(nothing, pipes[1], inheritable=False))
    return os.fdopen(pipes[0], "rb"), os.fdopen(pipes[1], "wb")


def _listen(requests: Any, waiting: "queue.SimpleQueue[bytes | None]") -> None:
    """Read ahead, so that the end of the input is seen even while an environment hangs."""
    while (message := _read(requests)) is not None:
        waiting.put(message)
    waiting.put(None)
    time.sleep(GRACE_SECONDS)
    _kill_group(os.getpid())


def _kill_group(leader: int) -> None:
    """End a worker, and whatever its environments started."""
    with contextlib.suppress(OSError):
        if os.name == "posix":
            os.killpg(leader, signal.SIGKILL)
        else:
            os.kill(leader, signal.SIGTERM)


def _write(pipe: Any, message: bytes) -> None:
    pipe.write(len(message).to_bytes(8, "little") + message)
    pipe.flush()


def _read(pipe: Any) -> bytes | None:
    header = pipe.read(8)
    size = int.from_bytes(header, "little")
    message = pipe.read(size)
    return message if len(header) == 8 and len(message) == size else None
