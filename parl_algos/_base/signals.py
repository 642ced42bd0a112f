"""Put off the signals that end a process, until its work can stop in good order."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator


def exit_for(number: int) -> BaseException:
    """Return what to raise so that the process ends as the signal would have ended it."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextlib.contextmanager
def deferred_signals(on_first: Callable[[int], object]) -> Iterator[None]:
    """Hand the first signal to ``on_first``. A later one does not wait."""
    first: float | None = None

    def handle(number: int, _: object) -> None:
        nonlocal first
        if first is None:
            first = time.monotonic()
            on_first(number)
        # Wrappers such as `timeout` deliver one signal twice in quick succession.
        elif time.monotonic() - first > 1:
            raise exit_for(number)

    in_main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
        numbers.append(signal.SIGHUP)  # A terminal that closes, unless under nohup.
    before = {number: signal.signal(number, handle) for number in numbers if in_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
