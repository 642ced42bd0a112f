"""Facts about this machine, found without contacting any other."""

import socket

import psutil

__all__ = ["get_gpu_count", "get_ip_address", "is_gpu_available"]


def get_gpu_count() -> int:
    """Return the number of GPUs that Paddle can use."""
    import parl_algos.ops.backend  # noqa: F401

    import paddle  # isort: skip

    return paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0


def is_gpu_available() -> bool:
    """Say whether Paddle can use a GPU."""
    return get_gpu_count() > 0


def get_ip_address() -> str:
    """Return the first IPv4 address of a network interface that is up, else ``"127.0.0.1"``."""
    stats = psutil.net_if_stats()
    for interface, addresses in psutil.net_if_addrs().items():
        for entry in addresses if interface in stats and stats[interface].isup else ():
            if entry.family == socket.AF_INET and not entry.address.startswith("127."):
                return entry.address
    return "127.0.0.1"
