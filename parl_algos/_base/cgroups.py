"""The limits that a container or a job scheduler sets for this process."""

from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")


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
        return path.read_text().strip()
    except OSError:
        return ""
