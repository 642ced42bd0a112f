"""Reinforcement learning for PaddlePaddle, in PARL's Model / Algorithm / Agent layers."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parl_algos._base.machine import tune_process
    from parl_algos.cluster import connect, remote_class
    from parl_algos.core import Agent, Algorithm, Model
    from parl_algos.run import Learner, compare, estimate, evaluate, load, train, tune

__version__ = "0.1.0"
__all__ = [
    "Agent",
    "Algorithm",
    "Learner",
    "Model",
    "compare",
    "connect",
    "estimate",
    "evaluate",
    "load",
    "remote_class",
    "train",
    "tune",
    "tune_process",
]

# Names load on first use, so that environment processes and --help never wait for Paddle.
_HOMES = {
    "Agent": "core",
    "Algorithm": "core",
    "Learner": "run",
    "Model": "core",
    "compare": "run",
    "connect": "cluster",
    "estimate": "run",
    "evaluate": "run",
    "load": "run",
    "remote_class": "cluster",
    "train": "run",
    "tune": "run",
    "tune_process": "_base.machine",
}
_PACKAGES = (
    *("agents", "algorithms", "cluster", "collect", "compat", "core", "data", "env"),
    *("errors", "memory", "models", "ops", "run", "utils"),
)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(
        f"parl_algos has no {name!r}. If that is a PARL name, parl-algos does not provide it; "
        'the manual\'s page "Coming from PARL" lists those that it does.'
    )


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_PACKAGES})
