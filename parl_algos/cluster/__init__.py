"""Collectors, the replay memory and PARL's remote objects, hosted on Ray.

Ray is imported only when something connects. ``python -m parl_algos.cluster`` starts a node.
"""

from parl_algos._ray.actors import RemoteError
from parl_algos._ray.session import connect, disconnect
from parl_algos.cluster._remote import Future, remote_class
from parl_algos.cluster._replay import ReplayClient, ReplayServer

__all__ = [
    "Future",
    "RemoteError",
    "ReplayClient",
    "ReplayServer",
    "connect",
    "disconnect",
    "remote_class",
]
