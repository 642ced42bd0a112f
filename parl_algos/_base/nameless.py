"""Memory that processes can share, and that no kill can leave behind."""

import os
import tempfile


def nameless_file() -> int:
    """Return the descriptor of an empty file that ends with the last process that has it."""
    if hasattr(os, "memfd_create"):  # Unlike /dev/shm, containers do not cap it at 64 MB.
        return os.memfd_create("parl-algos-memory")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
