"""Where a memory's arrays live: pages that take RAM only once written, private or shared."""

import contextlib
import ctypes
import math
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from parl_algos._base.machine import Regions, after_fork, nameless_file
from parl_algos.errors import InputError

if sys.platform != "win32":
    import fcntl

# Without it, Linux refuses address space beyond its RAM. Python names it only from 3.13.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000) if sys.platform == "linux" else 0
_HUGE_PAGE = 2 << 20


_Pages = mmap.mmap | memoryview

if sys.platform == "win32":
    _MEM_COMMIT, _MEM_RESERVE, _MEM_RELEASE, _PAGE_READWRITE = 0x1000, 0x2000, 0x8000, 4
    _KERNEL = ctypes.WinDLL("kernel32", use_last_error=True)
    _KERNEL.VirtualAlloc.restype = ctypes.c_void_p

    def _virtual_alloc(address: int | None, size: int, kind: int) -> int:
        span = ctypes.c_void_p(address), ctypes.c_size_t(size)
        if start := _KERNEL.VirtualAlloc(*span, kind, _PAGE_READWRITE):
            return start
        raise ctypes.WinError(ctypes.get_last_error())

    def _reserve_pages(size: int, lanes: int) -> _Pages:
        kind = ctypes.c_ubyte * size  # This refuses a size that no address can hold.
        start = _virtual_alloc(None, size, _MEM_RESERVE)
        pages = kind.from_address(start)
        whole = ctypes.c_void_p(start), ctypes.c_size_t(0), _MEM_RELEASE
        weakref.finalize(pages, _KERNEL.VirtualFree, *whole).atexit = False
        return memoryview(pages)


class _Descriptor(Protocol):
    """What ``multiprocessing`` sends to another process for a file descriptor."""

    def detach(self) -> int: ...


class Arena:
    """Hands out zeroed arrays to one process, and a lock that its threads take to use them."""

    def __init__(self) -> None:
        self.lock: contextlib.AbstractContextManager[object] = threading.Lock()
        self._arrays: list[np.ndarray] = []

    def zeros(self, lanes: int, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Return an array of ``[lanes, *shape]``."""
        return self._array(self._map, lanes, shape, dtype)

    def reserve(self, lanes: int, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """As :meth:`zeros`, but no part may be read or written before it is given to ``commit``.

        Windows counts pages against its limit once they may be used, and not once they are.
        """
        if sys.platform == "win32":
            return self._array(_reserve_pages, lanes, shape, dtype)
        return self.zeros(lanes, shape, dtype)

    def commit(self, part: np.ndarray) -> None:
        """Allow the use of a contiguous part of a reserved array. What it holds stays."""
        if sys.platform == "win32" and part.nbytes:
            try:
                _virtual_alloc(part.ctypes.data, part.nbytes, _MEM_COMMIT)
            except OSError as error:
                raise MemoryError(
                    f"the system has no more RAM for the memory ({error}); lower max_size"
                ) from error

    def _array(
        self,
        get_pages: Callable[[int, int], _Pages],
        lanes: int,
        shape: tuple[int, ...],
        dtype: DTypeLike,
    ) -> np.ndarray:
        count = lanes * math.prod(shape)
        size = max(count * np.dtype(dtype).itemsize, 1)
        try:
            pages = get_pages(size, lanes)
        except (OSError, OverflowError) as error:
            raise InputError(
                f"the system refused {size / 1e9:,.1f} GB of address space for the memory "
                f"({error}); lower max_size, or lift the limit (ulimit -v)"
            ) from error
        self._arrays.append(np.frombuffer(pages, dtype, count).reshape(lanes, *shape))
        return self._arrays[-1]

    def owns(self, array: np.ndarray) -> bool:
        """Say whether ``array`` is a view of one of this arena's."""
        return any(np.may_share_memory(array, own) for own in self._arrays)

    def _map(self, size: int, lanes: int) -> mmap.mmap:
        if sys.platform == "win32":
            return mmap.mmap(-1, size)
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE)
        # Huge pages speed up random reads, but each lane's first row takes a whole one.
        if sys.platform == "linux" and size // lanes >= _HUGE_PAGE:
            with contextlib.suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
        return pages


class SharedArena(Arena):
    """Hands out parts of a file that has no name, so it ends with the last process that has it.

    A copy in another process gets the same arrays by asking for them in the same order.
    """

    def __init__(self, handed_over: "_Descriptor | None" = None) -> None:
        if sys.platform == "win32":
            raise InputError("shared=True needs Linux or macOS; on Windows, use WSL")
        super().__init__()
        self._file = nameless_file() if handed_over is None else handed_over.detach()
        os.set_inheritable(self._file, False)
        weakref.finalize(self, os.close, self._file)
        self._regions = Regions(self._file)
        self.lock = _FileLock(self._file)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedArena, (reduction.DupFd(self._file),)

    def _map(self, size: int, lanes: int) -> mmap.mmap:
        return self._regions.map_next(size)


class _FileLock:
    """Excludes other threads and processes. The kernel releases it when its holder dies."""

    def __init__(self, file: int) -> None:
        self._file = file
        self._open()
        _LOCKS.add(self)

    def _open(self) -> None:
        self._threads = threading.Lock()
        if sys.platform == "linux":
            # flock belongs to an opening of the file, so each process needs its own. lockf does
            # not, but is dropped whenever the process closes any descriptor of the file.
            self._own, self._call = os.open(f"/proc/self/fd/{self._file}", os.O_RDWR), fcntl.flock
        else:
            self._own, self._call = os.dup(self._file), fcntl.lockf
        self._close = weakref.finalize(self, os.close, self._own)

    def reopen(self) -> None:
        """Give up the parent's opening, which would keep a killed parent's lock held."""
        self._close()
        self._open()

    def __enter__(self) -> None:
        self._threads.acquire()
        try:
            self._call(self._own, fcntl.LOCK_EX)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._call(self._own, fcntl.LOCK_UN)
        finally:
            self._threads.release()


_LOCKS: "weakref.WeakSet[_FileLock]" = weakref.WeakSet()


def _reopen_locks() -> None:
    for lock in list(_LOCKS):
        lock.reopen()


after_fork(_reopen_locks)
