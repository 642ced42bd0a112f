"""The life of a ``ProcessWorker``'s child: it answers requests until its input ends."""

import atexit
import contextlib
import io
import os
import queue
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import IO

import psutil

from parl_algos._base.streams import forgiving_streams
from parl_algos._workers.calls import GRACE_SECONDS, Server, Surroundings
from parl_algos._workers.pipes import read_message, write_message

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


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
    with contextlib.suppress(OSError):
        if os.name == "posix":
            os.killpg(leader, signal.SIGKILL)
        else:
            os.kill(leader, signal.SIGTERM)


def _ignore_stop_signals() -> None:
    """Outlive a job scheduler's signal to every process, so that the parent can still save."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # A simulator would inherit SIG_IGN.
    if os.name == "posix":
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
