"""A worker on this machine: a child process, reached through its standard input and output.

Unlike ``multiprocessing`` it does not import the user's main script again, and it owns nothing
that a kill could leave behind. The child runs :func:`serve`.
"""

import atexit
import contextlib
import io
import json
import os
import queue
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import IO

import psutil

from parl_algos._base.messages import forgiving_streams
from parl_algos._base.workers import (
    GRACE_SECONDS,
    ONE_THREAD,
    Server,
    Surroundings,
    WorkerDiedError,
    surroundings,
)

if sys.platform == "linux":
    import fcntl
if sys.platform == "win32":
    import _winapi
    import msvcrt

_HEADER_BYTES = 8
_WIDE_PIPE_BYTES = 1 << 20  # The most that Linux grants by default.

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_INTERRUPT = b""
"""The message that stands for SIGTERM, which on Windows would end the process at once."""
_PEEK_SECONDS = 0.01
# On Windows, this does what a new session does elsewhere: Ctrl-C does not reach the process.
_OWN_GROUP = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)

_START = f"""
import json, sys
start = json.loads(sys.argv.pop())
sys.path[:] = start["surroundings"]["paths"]
sys.argv[:] = start.pop("argv")
from {__name__} import serve
serve(**start)
"""


def widen(pipe: IO[bytes]) -> None:
    """Let a message as large as an image pass in one piece, where the system allows it."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _WIDE_PIPE_BYTES)


def write_message(pipe: IO[bytes], message: bytes) -> None:
    """Write all of ``message``."""
    unsent = memoryview(len(message).to_bytes(_HEADER_BYTES, "little") + message)
    while unsent:
        written = pipe.write(unsent)
        unsent = unsent[written:]


def read_message(pipe: IO[bytes]) -> bytes | None:
    """Wait for the next message. Return ``None`` if the pipe ends first."""
    header = _read_exactly(pipe, _HEADER_BYTES)
    if header is None:
        return None
    return _read_exactly(pipe, int.from_bytes(header, "little"))


def _read_exactly(pipe: IO[bytes], size: int) -> bytes | None:
    pieces = []
    while size:
        piece = pipe.read(min(size, _WIDE_PIPE_BYTES))
        if not piece:
            return None
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


def serve(surroundings: Surroundings, stdout: int | None, read_ahead: bool) -> None:
    """Answer requests until there are no more. Prints go to ``stdout``, or to standard error."""
    _ignore_stop_signals()
    atexit.register(_kill_leftovers)  # The first to be registered runs last.
    requests, replies = _take_standard_streams(stdout)
    # Windows shows the end of a pipe only to one who reads it.
    listen = _read_ahead if read_ahead or sys.platform == "win32" else _read_in_turn
    messages = listen(requests)
    with (
        forgiving_streams(),
        contextlib.closing(Server(surroundings)) as server,
        contextlib.suppress(BrokenPipeError),
    ):
        for number, message in enumerate(messages):
            reply = server.handle(message)
            if number == 0:  # Creating the object may load Paddle or SDL, which take the signals.
                _ignore_stop_signals()
            write_message(replies, reply)


def kill_group(leader: int) -> None:
    """End a worker, and whatever its environments started."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(leader, signal.SIGKILL)
        return
    with contextlib.suppress(psutil.Error):
        worker = psutil.Process(leader)
        for process in [*worker.children(recursive=True), worker]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def _wait_for_input(pipe: IO[bytes], timeout: float) -> bool:
    """Say whether the pipe has something to read, or has ended, within ``timeout`` seconds."""
    if sys.platform == "win32":
        deadline = time.monotonic() + timeout
        with contextlib.suppress(OSError):
            while not _winapi.PeekNamedPipe(msvcrt.get_osfhandle(pipe.fileno()))[0]:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(_PEEK_SECONDS)
        return True
    watcher = select.poll()
    watcher.register(pipe, select.POLLIN)
    return bool(watcher.poll(1000 * timeout))


def _ignore_stop_signals() -> None:
    """Outlive a job scheduler's signal to every process, so that the parent can still save."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # A simulator would inherit SIG_IGN.
    if sys.platform == "win32":  # Ctrl-Break reaches every process of the console.
        signal.signal(signal.SIGBREAK, lambda *_: None)
    else:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _take_standard_streams(stdout: int | None) -> tuple[IO[bytes], IO[bytes]]:
    """Return the pipes of requests and replies, moved to where no environment reads or prints."""
    requests, replies = os.dup(0), os.dup(1)
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(2 if stdout is None else stdout, 1)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Python chose its buffering for the pipe.
        sys.stdout.reconfigure(line_buffering=True)
    if os.name == "posix":  # A fork that held a pipe open would hide this process's death.
        os.register_at_fork(after_in_child=lambda: os.dup2(nothing, replies, inheritable=False))
    # The pipes close only with the process, so that the parent finds its exit code.
    return io.FileIO(requests, "r", closefd=False), io.FileIO(replies, "w", closefd=False)


def _read_ahead(requests: IO[bytes]) -> Iterator[bytes]:
    """Read in a thread, which sees the end of the input even while an environment hangs."""
    waiting: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def listen() -> None:
        while (message := read_message(requests)) is not None:
            if message == _INTERRUPT:
                signal.raise_signal(signal.SIGTERM)
            else:
                waiting.put(message)
        waiting.put(None)
        _die_after_grace()

    threading.Thread(target=listen, daemon=True).start()
    return iter(waiting.get, None)


def _read_in_turn(requests: IO[bytes]) -> Iterator[bytes]:
    """Read in the calling thread. Another one wakes only at the end of the input."""

    def watch() -> None:
        watcher = select.poll()
        watcher.register(requests, select.POLLHUP)
        watcher.poll()
        _die_after_grace()

    threading.Thread(target=watch, daemon=True).start()
    return iter(lambda: read_message(requests), None)


def _die_after_grace() -> None:
    time.sleep(GRACE_SECONDS)
    kill_group(os.getpid())


def _kill_leftovers() -> None:
    """End the rest of the group that this process leads. Its parent may be gone, and cannot."""
    if os.name != "posix":
        return
    leader = os.getpid()
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if pid not in (0, leader) and os.getpgid(pid) == leader:
                os.kill(pid, signal.SIGKILL)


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
                creationflags=_OWN_GROUP,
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
        return self._replies.closed or _wait_for_input(self._replies, max(0.0, timeout))

    def interrupt(self) -> None:
        """Have the worker handle a SIGTERM."""
        if sys.platform == "win32":
            self.send(_INTERRUPT)
        elif self.is_alive():
            os.kill(self.pid, signal.SIGTERM)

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
        kill_group(self.pid)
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
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
