"""Refuse an allocation that the machine, or the container, cannot hold."""

import psutil

from parl_algos._base.cgroups import memory_limit
from parl_algos.errors import InputError

_BYTES_PER_PROCESS = 30 * 2**20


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


def check_processes_fit(what: str, count: int) -> None:
    """Refuse more Python processes than there is memory for."""
    check_fits_in_ram(what, count * _BYTES_PER_PROCESS, "use fewer processes")


def _spell(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
