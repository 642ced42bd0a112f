"""Load the real PARL 2.2.1 on today's Paddle, without its cluster and its network probe."""

import contextlib
import importlib
import importlib.util
import logging
import multiprocessing
import os
import sys
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import parl_algos
from parl_algos._base.attributes import own_attributes
from parl_algos._base.checks import has_method, require
from parl_algos.compat.aliases import is_parl_alias
from parl_algos.errors import InputError, MissingPackageError
from parl_algos.utils.machine_info import get_ip_address


def load_parl() -> ModuleType:
    """Import the real ``parl`` package and return it. Later, ``import parl`` gives it too.

    Its models, algorithms, agents and replay memory work, and its ``Agent`` also accepts our
    algorithms. Its cluster, xparl, is left out, and its ``get_ip_address`` is replaced by one that
    contacts nothing.

    Raises:
        MissingPackageError: PARL, or a package that it imports, is not installed.
        InputError: The program runs under ``parl-algos run``, where ``parl`` is this package.
    """
    if is_parl_alias():
        raise InputError(
            "load_parl() cannot be used under `parl-algos run`, where `import parl` gives "
            "parl-algos; start this program with python"
        )
    if not has_method(sys.modules.get("parl"), "Model"):
        _import_parl()
    for name, module in list(sys.modules.items()):
        if name.startswith("parl.") and "get_ip_address" in own_attributes(module):
            vars(module)["get_ip_address"] = get_ip_address
    parl = sys.modules["parl"]
    # Only Agent's isinstance check reads this name.
    vars(parl.core.paddle.agent)["Algorithm"] = (parl.Algorithm, parl_algos.Algorithm)
    return parl


def _import_parl() -> None:
    _forget_parl()  # A plain `import parl` fails half way, and leaves submodules behind.
    if importlib.util.find_spec("parl") is None:
        raise MissingPackageError(
            "PARL is not installed. Its pinned dependencies no longer install, so in the "
            'parl-algos folder run: pip install ".[parl]" && pip install --no-deps parl==2.2.1'
        )
    for package in ("scipy.signal", "six", "termcolor"):
        require(package, "parl", "PARL")
    importlib.import_module("parl_algos.ops.backend")
    remote = sys.modules["parl.remote"] = ModuleType("parl.remote")
    vars(remote).update({name: _forwarded(name) for name in ("remote_class", "connect")})
    try:
        with _paddle_assumed():
            vars(importlib.import_module("parl"))["remote"] = remote
    except BaseException:
        _forget_parl()
        raise


@contextlib.contextmanager
def _paddle_assumed() -> Iterator[None]:
    """Answer PARL's search for a framework, which forks twice and looks for ``paddle.fluid``."""
    found = {"_HAS_FLUID": False, "_HAS_PADDLE": True, "_HAS_TORCH": False}
    log = logging.getLogger("PARL")
    with (
        mock.patch.dict(os.environ, PARL_BACKEND="paddle"),
        mock.patch.object(multiprocessing, "Manager", lambda: SimpleNamespace(dict=found.copy)),
        mock.patch.object(multiprocessing, "Process"),
        mock.patch.object(log, "disabled", True),  # It greets on standard output.
    ):
        yield


def _forwarded(name: str) -> Any:
    return lambda *args, **kwargs: getattr(parl_algos, name)(*args, **kwargs)


def _forget_parl() -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == "parl"]:
        del sys.modules[name]
