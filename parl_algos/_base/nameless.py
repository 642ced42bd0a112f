"""Memory that processes can share, and that no kill can leave behind."""

import mmap
import os
import tempfile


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
