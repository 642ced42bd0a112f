"""Every way into Ray, with its reports and probes off. All use of its private names is here.

Left alone, Ray 2.61 contacts addresses that nobody named:

- Any of its Python processes may learn its own address by a route probe to a public DNS server.
  The variable for "no clusters" stops that, but ``ray start`` then refuses to join a head.
- The head's dashboard process, which runs even without a dashboard, asks three cloud metadata
  services where it is, and reports usage. With usage statistics off, it reports that they are off.
- A node with TPUs asks a metadata service about them.
"""

import importlib
import os
from collections.abc import Sequence
from types import ModuleType
from unittest import mock

from parl_algos._base.checks import require
from parl_algos.errors import MissingPackageError

_RELEASE = "2.61"
_SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, each actor would install packages.
}


def import_ray() -> ModuleType:
    """Return ``ray``. This process and its children then make no route probe.

    Raises:
        MissingPackageError: Ray is absent, or of a release whose probes are not known.
    """
    os.environ.update(_SWITCHES)
    ray = require("ray", "ray", "A cluster, on Python 3.11 or later,")
    if not ray.__version__.startswith(f"{_RELEASE}."):
        raise MissingPackageError(
            f"a cluster needs Ray {_RELEASE}, the release whose network probes parl-algos can turn "
            f'off, got {ray.__version__}. In the parl-algos folder, run: pip install ".[ray]"'
        )
    # The program may have imported Ray before the variables were set.
    constants = ray._private.ray_constants
    constants.ENABLE_RAY_CLUSTER = constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    return ray


def start_node(ip: str, flags: Sequence[str]) -> None:
    """Do ``ray start`` on the machine whose address is ``ip``, and exit as it does."""
    # The learner waits for actors, which Ray would run at a low priority.
    os.environ.setdefault("RAY_worker_niceness", "0")
    import_ray()
    # Each of these fails, and so nothing starts, if Ray no longer has the name.
    for name, stand_in in {
        "ray_constants.ENABLE_RAY_CLUSTER": True,
        "services.node_ip_address_from_perspective": lambda address=None: ip,
        "node.Node.start_api_server": lambda *args, **kwargs: None,
        "node.Node.start_ray_client_server": lambda *args, **kwargs: None,
        "accelerators.tpu._get_tpu_metadata": lambda key: None,
    }.items():
        mock.patch(f"ray._private.{name}", stand_in).start()
    command = importlib.import_module("ray.scripts.scripts").start
    command.main(["--node-ip-address", ip, *flags], prog_name="python -m parl_algos.cluster")


def has_local_node(ray: ModuleType) -> bool:
    """Say whether a node runs on this machine. Without one, ``ray.init`` waits for a minute."""
    return bool(ray._private.services.find_node_ids())


def forget_token(ray: ModuleType) -> None:
    """Have Ray read its authentication token anew."""
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()
