"""The process-wide settings that make Paddle fast on a CPU."""

import ctypes
import functools
import os
import platform
import re
import sys
from pathlib import Path

from parl_algos._base.cgroups import core_limit

# glibc's names for mallopt's parameters: their numbers, and the values that we ask for.
_MALLOC = {"TRIM_THRESHOLD": (-1, 1 << 30), "MMAP_THRESHOLD": (-3, 32 << 20), "ARENA_MAX": (-8, 1)}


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
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = cores or 1
    return min(cores, core_limit() or cores)


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def _cpu_info() -> str:
    return _read("/proc/cpuinfo").partition("\n\n")[0]


def _user_threads() -> str:
    value = os.environ.get("OMP_NUM_THREADS", "")
    # Importing Paddle writes a 1 there, which is not the user's wish.
    at_launch = _read("/proc/self/environ").split("\0")
    written_by_paddle = "paddle" in sys.modules and "OMP_NUM_THREADS=1" not in at_launch
    return "" if value == "1" and written_by_paddle else value


_USER_THREADS = _user_threads()
