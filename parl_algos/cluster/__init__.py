"""Collectors, the replay memory and PARL's remote objects, hosted on Ray.

Ray is imported only when something connects. ``python -m parl_algos.cluster`` starts a node.
"""

from parl_algos.cluster.remote import Future, remote_class
from parl_algos.cluster.replay import ReplayClient, ReplayServer
from parl_algos.cluster.session import RemoteError, connect, disconnect

__all__ = [
    "Future",
    "RemoteError",
    "ReplayClient",
    "ReplayServer",
    "connect",
    "disconnect",
    "remote_class",
]
