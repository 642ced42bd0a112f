"""The host on this machine: a child process, reached through its standard input and output.

Unlike ``multiprocessing`` it does not import the user's main script again, and it owns nothing
that a kill could leave behind. The child's side is in ``serving``.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

from parl_algos._workers import serving
from parl_algos._workers.calls import GRACE_SECONDS, ONE_THREAD, WorkerDiedError, surroundings
from parl_algos._workers.pipes import read_message, widen, write_message

_START = f"""
import json, sys
start = json.loads(sys.argv.pop())
sys.path[:] = start["surroundings"]["paths"]
sys.argv[:] = start.pop("argv")
from {serving.__name__} import serve
serve(**start)
"""


class ProcessWorker:
    """A :class:`Worker` that ends when its input does, so also when its parent is killed.

    Args:
        threads: How many the maths libraries may use, whatever the user has set; or None.
        share_stdout: Let it print to this process's standard output. Otherwise, and always on
            Windows, its prints go to standard error.
        share_files: Descriptors that it inherits under the same numbers. Not on Windows.
        read_ahead: Let requests queue up. Without that, calls are faster, but the caller must
            receive each reply before it sends again.
    """

    def __init__(
        self,
        *,
        threads: int | None = 1,
        share_stdout: bool = False,
        share_files: Sequence[int] = (),
        read_ahead: bool = True,
    ) -> None:
        with _stdout_copy(share_stdout) as stdout, _signals_held():
            start = {
                "surroundings": surroundings(),
                "argv": sys.argv,
                "stdout": stdout,
                "read_ahead": read_ahead,
            }
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, json.dumps(start, default=str)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=share_files if stdout is None else (*share_files, stdout),
                env={**os.environ, **dict.fromkeys(ONE_THREAD, str(threads))} if threads else None,
                start_new_session=True,  # Ctrl-C must not end it: the last checkpoint needs it.
            )
        # Neither is None, since both were asked for as pipes.
        self._requests, self._replies = filter(None, (self._process.stdin, self._process.stdout))
        self._killed = False
        widen(self._replies)

    @property
    def pid(self) -> int:
        """The process's id."""
        return self._process.pid

    @property
    def exitcode(self) -> int | None:
        """Its exit code, or minus the signal that ended it; ``None`` while it runs."""
        return self._process.poll()

    def is_alive(self) -> bool:
        """Say whether the process still runs."""
        return self.exitcode is None

    def has_reply(self, timeout: float) -> bool:
        """Wait until ``receive`` has something to return or raise. Windows cannot tell."""
        if sys.platform == "win32" or self._replies.closed:
            return True
        watcher = select.poll()
        watcher.register(self._replies, select.POLLIN)
        return bool(watcher.poll(1000 * max(0.0, timeout)))

    def send(self, message: bytes) -> None:
        if not self._requests.closed:
            with contextlib.suppress(OSError):
                write_message(self._requests, message)

    def receive(self) -> bytes:
        reply = None if self._replies.closed else read_message(self._replies)
        if reply is None:
            self.kill(time.monotonic() + GRACE_SECONDS)
            code = self._process.returncode
            raise WorkerDiedError(f"signal {-code}" if code < 0 else f"exit code {code}")
        return reply

    def dismiss(self) -> None:
        self._requests.close()
        self._replies.close()

    def kill(self, deadline: float = 0.0) -> None:
        if self._killed:  # By now its id may be another process's.
            return
        self.dismiss()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0.0, deadline - time.monotonic()))
        serving.kill_group(self.pid)
        self._process.wait()
        self._killed = True


@contextlib.contextmanager
def _stdout_copy(wanted: bool) -> Iterator[int | None]:
    """Give a descriptor of standard output for a child to inherit, if that is possible."""
    descriptor = None
    if wanted and os.name == "posix":
        with contextlib.suppress(OSError):  # A service may have closed it.
            descriptor = os.dup(1)
    try:
        yield descriptor
    finally:
        if descriptor is not None:
            os.close(descriptor)


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """Block the stop signals. A child inherits that, and so survives until it can ignore them."""
    if os.name != "posix":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, serving.STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
