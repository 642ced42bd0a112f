"""Refuse an allocation that the machine, or the container, cannot hold."""

from pathlib import Path

import psutil

from parl_algos.errors import InputError

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def check_room(what: str, needed: int, remedy: str) -> None:
    """Raise an ``InputError`` with both sizes unless ``needed`` more bytes fit in RAM."""
    room = psutil.virtual_memory().available
    limits = _cgroup_limits()
    if limits:
        # A cgroup's own count of its usage includes the page cache, which it would give up.
        room = min(room, max(min(limits) - psutil.Process().memory_info().rss, 0))
    if needed > room:
        raise InputError(
            f"{what} needs {_spell(needed)} of RAM, and {_spell(room)} is available; {remedy}"
        )


def _spell(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def _cgroup_limits() -> list[int]:
    """Return the memory limits of this process's cgroups and their parents, v1 and v2."""
    limits = []
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, name = _CGROUPS, "memory.max"
        elif "memory" in controllers.split(","):
            root, name = _CGROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        folder = Path(group.lstrip("/"))
        limits += [_read(root / level / name) for level in (folder, *folder.parents)]
    return [int(limit) for limit in limits if limit.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
