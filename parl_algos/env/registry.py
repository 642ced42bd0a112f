"""Registered ids: carry them to another process, and name the successor of a retired one."""

import contextlib
import copy
import importlib
import pickle
import pkgutil
import sys
from collections.abc import MutableMapping
from types import ModuleType
from typing import NamedTuple

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, parse_env_id

from parl_algos._base.attributes import module_of
from parl_algos.env.legacy_gym import legacy_gym
from parl_algos.errors import InputError


class Registration(NamedTuple):
    """An id in the registry of ``gymnasium`` or of ``gym``."""

    library: str
    id: str
    module: str | None
    """A loaded module around the environment's code, which may register the id itself."""
    pickled_spec: bytes


def registry_of(library: ModuleType) -> MutableMapping[str, EnvSpec]:
    """Return the specs of Gymnasium, or of any release of gym, by id."""
    registry = library.envs.registry
    return registry if isinstance(registry, dict) else registry.env_specs


def portable(spec: EnvSpec) -> EnvSpec:
    """Return a spec that also works in a process whose ``__main__`` is another."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        spec = copy.copy(spec)
        spec.entry_point = pkgutil.resolve_name(str(spec.entry_point))
    return spec


def registrations() -> list[Registration]:
    """Describe this process's ids."""
    found = []
    for library in filter(None, (sys.modules["gymnasium"], legacy_gym())):
        for env_id, spec in registry_of(library).items():
            # An id that cannot travel must not stop a program that uses another.
            with contextlib.suppress(Exception):
                pickled = cloudpickle.dumps(portable(spec))
                found.append(Registration(library.__name__, env_id, _loaded_module(spec), pickled))
    return found


def register_missing(wanted: list[Registration]) -> None:
    """Add those of another process's ids that this one lacks."""
    for each in wanted:
        with contextlib.suppress(Exception):  # Whoever needs the id is told that it is unknown.
            registry = registry_of(importlib.import_module(each.library))
            if each.id not in registry and each.module:
                # Imported later, the module would warn that its ids are taken.
                importlib.import_module(each.module)
            if each.id not in registry:
                registry[each.id] = pickle.loads(each.pickled_spec)  # From our parent process.


def _loaded_module(spec: EnvSpec) -> str | None:
    entry = spec.entry_point
    module = entry.partition(":")[0] if isinstance(entry, str) else module_of(entry)
    while module and module not in sys.modules:
        module = module.rpartition(".")[0]
    return module or None


def is_placeholder(spec: EnvSpec) -> bool:
    """Gymnasium keeps some old ids only to raise an error, from a function of its own."""
    return module_of(spec.entry_point) == "gymnasium.envs"


def check_not_retired(env_id: str) -> None:
    """Refuse an id that is absent or a placeholder, if a later version of it exists."""
    spec = gymnasium.registry.get(env_id)
    if (spec is None or is_placeholder(spec)) and (error := retirement(env_id)):
        raise error


def retirement(env_id: str) -> InputError | None:
    """Return the refusal of an id that cannot be made, if it has a later version."""
    try:
        namespace, name, version = parse_env_id(env_id)
    except gymnasium.error.Error:
        return None
    later = [
        spec
        for spec in gymnasium.registry.values()
        if (spec.namespace, spec.name) == (namespace, name)
        and version is not None
        and (spec.version or 0) > version
        and not str(spec.entry_point).startswith("ale_py.")  # Their versions are variants.
    ]
    if not later:
        return None
    newest = max(later, key=lambda spec: spec.version or 0)
    return InputError(
        f"{env_id!r} is retired, and cannot be made. Did you mean {newest.id!r}? Scores may "
        "differ between versions."
    )
