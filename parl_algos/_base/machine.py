"""The machine and this process: its cores, its RAM, memory to share, and its signals."""

import contextlib
import ctypes
import functools
import gc
import mmap
import os
import platform
import re
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from parl_algos.errors import InputError

_MEMBERSHIP = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")

_BYTES_PER_PROCESS = 30 * 2**20
# Paddle raises an OSError if it was CUDA, cuBLAS or cuDNN that got no memory.
_OUT_OF_MEMORY = re.compile(
    r"MemoryError|out of memory|STATUS_ALLOC_FAILED|of RAM, and .* is available", re.IGNORECASE
)

# glibc's names for mallopt's parameters: their numbers, and the values that we ask for.
_MALLOC = {"TRIM_THRESHOLD": (-1, 1 << 30), "MMAP_THRESHOLD": (-3, 32 << 20), "ARENA_MAX": (-8, 1)}


def memory_limit() -> int | None:
    """Return the most bytes that this process may use, if there is a limit."""
    texts = [*_settings("memory.max"), *_settings("memory.limit_in_bytes", controller="memory")]
    return min((int(text) for text in texts if text.isdigit()), default=None)


def core_limit() -> int | None:
    """Return the whole cores that this process's quota pays for, at least 1, if it has a quota."""
    limits = []
    for text in _settings("cpu.max"):
        quota, _, period = text.partition(" ")
        if quota.isdigit():
            limits.append(max(1, int(quota) // int(period)))
    return min(limits, default=None)


def _settings(name: str, controller: str = "") -> Iterator[str]:
    """Yield a file's text in this process's cgroup and in each above it, since all of them bind.

    Version 1 of cgroups has a tree for each ``controller``. Version 2 has one, without a name.
    """
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            folder = Path(group.lstrip("/"))
            for level in (folder, *folder.parents):
                yield _read(_ROOT / controller / level / name)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def check_fits_in_ram(what: str, needed: int, remedy: str) -> None:
    """Raise an ``InputError`` with both sizes unless ``needed`` more bytes fit in RAM."""
    available = psutil.virtual_memory().available
    limit = memory_limit()
    if limit is not None:
        # A cgroup's own count of its usage includes the page cache, which it would give up.
        used = psutil.Process().memory_info().rss
        available = min(available, max(limit - used, 0))
    if needed > available:
        raise InputError(
            f"{what} needs {_spell(needed)} of RAM, and {_spell(available)} is available; {remedy}"
        )


def check_processes_fit(what: str, count: int, bytes_each: int = _BYTES_PER_PROCESS) -> None:
    """Refuse more Python processes than there is memory for."""
    check_fits_in_ram(what, count * bytes_each, "use fewer processes")


def is_out_of_memory(error: object) -> bool:
    """Say whether an error, or its text, is about RAM or a device's memory running short."""
    return isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)) is not None


def _spell(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def tune_process() -> dict[str, str]:
    """Apply the process-wide CPU settings, once, and return those that were changed.

    This runs by itself just before parl-algos first imports Paddle. A setting that the user has
    made in the environment is left alone, and ``PARL_ALGOS_TUNE=0`` turns all of them off.

    ``MKL_DEBUG_CPU_TYPE``
        On AMD only: makes Paddle's MKL use the AVX-512 or AVX2 kernels that the CPU has. MKL
        reads it at the process's first matrix product.
    ``KMP_BLOCKTIME``
        Idle matrix threads sleep after 3 ms instead of 200, and leave the cores to environments.
    ``M_TRIM_THRESHOLD``, ``M_MMAP_THRESHOLD``, ``M_ARENA_MAX``
        glibc keeps freed blocks for the next operation instead of faulting them in again, and
        all threads draw on one store of them.
    """
    return dict(_tune())


def is_tuned() -> bool:
    """Say whether the user allows tuning."""
    return os.environ.get("PARL_ALGOS_TUNE") != "0"


@functools.cache
def _tune() -> dict[str, str]:
    if not is_tuned():
        return {}
    wanted = {"KMP_BLOCKTIME": "3", "MKL_DEBUG_CPU_TYPE": mkl_cpu_type(_cpu_info())}
    changed = {name: value for name, value in wanted.items() if value and name not in os.environ}
    os.environ.update(changed)
    if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc":
        tunables = os.environ.get("GLIBC_TUNABLES", "")
        for name, (number, size) in _MALLOC.items():
            variables = {f"MALLOC_{name}", f"MALLOC_{name}_"}
            set_by_user = variables & set(os.environ) or name.lower() in tunables
            if not set_by_user and ctypes.CDLL(None).mallopt(number, size):
                changed[f"M_{name}"] = str(size)
    return changed


def release_free_memory() -> None:
    """Hand back the freed blocks that the tuning has glibc keep, before a rare large allocation."""
    if "M_TRIM_THRESHOLD" in _tune():
        ctypes.CDLL(None).malloc_trim(0)


def mkl_cpu_type(cpu_info: str) -> str:
    """Return MKL's code for the widest kernels of an AMD CPU, and "" for any other CPU."""
    words = set(cpu_info.split())
    if "AuthenticAMD" not in words:
        return ""
    if {"avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"} <= words:
        return "7"
    return "5" if {"avx2", "fma"} <= words else ""


def cpu_name() -> str:
    """Return the processor's name."""
    match = re.search(r"model name\s*: (.*)", _cpu_info())
    return match[1] if match else platform.processor() or platform.machine()


def default_threads() -> int:
    """Return the user's ``OMP_NUM_THREADS``, or else the cores that this process may use."""
    if _USER_THREADS.isdigit() and int(_USER_THREADS) > 0:
        return int(_USER_THREADS)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    cores = cores or 1
    return min(cores, core_limit() or cores)


def _cpu_info() -> str:
    return _read(Path("/proc/cpuinfo")).partition("\n\n")[0]


def _user_threads() -> str:
    value = os.environ.get("OMP_NUM_THREADS", "")
    # Importing Paddle writes a 1 there, which is not the user's wish.
    at_launch = _read(Path("/proc/self/environ")).split("\0")
    written_by_paddle = "paddle" in sys.modules and "OMP_NUM_THREADS=1" not in at_launch
    return "" if value == "1" and written_by_paddle else value


_USER_THREADS = _user_threads()


def nameless_file() -> int:
    """Return the descriptor of an empty file that ends with the last process that has it."""
    if hasattr(os, "memfd_create"):  # Unlike /dev/shm, containers do not cap it at 64 MB.
        return os.memfd_create("parl-algos-memory")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Regions:
    """Maps a file piece by piece. Processes that ask for the same sizes get the same pieces."""

    def __init__(self, file: int) -> None:
        self._file = file
        self._end = 0

    def map_next(self, size: int) -> mmap.mmap:
        """Return the next ``size`` bytes, and grow the file if it ends before them."""
        start = self._end
        padding = -size % mmap.ALLOCATIONGRANULARITY
        self._end += size + padding
        if os.fstat(self._file).st_size < self._end:
            os.ftruncate(self._file, self._end)
        return mmap.mmap(self._file, size, offset=start)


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
    if sys.platform == "win32":
        numbers.append(signal.SIGBREAK)  # Ctrl-Break.
    elif signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
        numbers.append(signal.SIGHUP)  # A terminal that closes, unless under nohup.
    before = {number: signal.signal(number, handle) for number in numbers if in_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def after_fork(renew: Callable[[], object]) -> None:
    """Have a forked child call ``renew``: the thread that holds a lock does not exist there."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=renew)


@contextlib.contextmanager
def sparing_old_objects() -> Iterator[None]:
    """Keep the garbage collector off the objects that exist already, inside the block.

    A rollout's many small objects set off full collections, each of which would walk all of Paddle.
    """
    if gc.get_freeze_count():  # The program does so itself, and would not want it undone.
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
