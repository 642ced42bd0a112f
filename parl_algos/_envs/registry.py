"""Carry the ids that a program has registered to a process that has not run that program."""

import contextlib
import copy
import importlib
import pickle
import sys
from collections.abc import MutableMapping
from types import ModuleType
from typing import NamedTuple

import cloudpickle
from gymnasium.envs.registration import EnvSpec, load_env_creator

from parl_algos._envs.legacy_gym import legacy_gym


class Registration(NamedTuple):
    """An id in the registry of ``gymnasium`` or of ``gym``."""

    library: str
    id: str
    package: str | None
    """The loaded package that holds the environment's code, and may register the id itself."""
    pickled_spec: bytes


def registry_of(library: ModuleType) -> MutableMapping[str, EnvSpec]:
    """Return the specs of Gymnasium, or of any release of gym, by id."""
    registry = library.envs.registry
    return registry if isinstance(registry, dict) else registry.env_specs


def portable(spec: EnvSpec) -> EnvSpec:
    """Return a spec that also works in a process whose ``__main__`` is another."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        spec = copy.copy(spec)
        spec.entry_point = load_env_creator(str(spec.entry_point))
    return spec


def registrations() -> list[Registration]:
    """Describe this process's ids."""
    found = []
    for library in filter(None, (sys.modules["gymnasium"], legacy_gym())):
        for env_id, spec in registry_of(library).items():
            # An id that cannot travel must not stop a program that uses another.
            with contextlib.suppress(Exception):
                pickled = cloudpickle.dumps(portable(spec))
                found.append(Registration(library.__name__, env_id, _package(spec), pickled))
    return found


def register_missing(wanted: list[Registration]) -> None:
    """Add those of another process's ids that this one lacks."""
    for each in wanted:
        with contextlib.suppress(Exception):  # Whoever needs the id is told that it is unknown.
            registry = registry_of(importlib.import_module(each.library))
            if each.id not in registry and each.package:
                # Imported later, the package would warn that its ids are taken.
                importlib.import_module(each.package)
            if each.id not in registry:
                registry[each.id] = pickle.loads(each.pickled_spec)  # From our parent process.


def _package(spec: EnvSpec) -> str | None:
    entry = spec.entry_point
    module = entry.partition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", "")
    package = module.partition(".")[0]
    return package if package in sys.modules else None
