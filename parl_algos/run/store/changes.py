"""The plain attributes of an agent that have changed since it was built, such as a learning rate.

An agent's state has no such values, so that restoring it leaves those of a constructor alone. A
checkpoint has the changed ones, and all others go on following the run's settings.
"""

import copy
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from parl_algos._base.attributes import own_attributes
from parl_algos._base.messages import option
from parl_algos._base.nest import State
from parl_algos.agents import PolicyAgent
from parl_algos.agents.actor import GreedyActor
from parl_algos.agents.exploration import Exploration
from parl_algos.core import SGD, Adam, AdamW, Algorithm, Optimizer, RMSProp
from parl_algos.errors import InputError
from parl_algos.memory import Hindsight
from parl_algos.ops.backend import paddle

_DEEPEST_NESTING = 6
# A longer list is a log, which would slow every checkpoint down.
_MOST_ITEMS = 10_000
_SCALARS = (bool, int, float, str, type(None))
_OPTIMIZERS = {kind.__name__: kind for kind in (Adam, AdamW, RMSProp, SGD)}
_HOLDERS = (
    Algorithm,
    Exploration,
    Hindsight,
    Optimizer,
    SimpleNamespace,
    paddle.nn.Layer,
    paddle.optimizer.Optimizer,
    paddle.optimizer.lr.LRScheduler,
)
"""The objects whose attributes count, besides the agent, its algorithm and any dataclass."""


class _Slot(NamedTuple):
    """A plain value, and how to replace it."""

    value: Any
    write: Callable[[Any], object]


class AgentChanges:
    """Compares an agent with how it is now, which must be how it was built.

    Attributes:
        ignored: The names of attributes that are set anew before each update.
    """

    def __init__(self, agent: PolicyAgent) -> None:
        self._agent = agent
        self._built = {path: copy.deepcopy(slot.value) for path, slot in _Walk(agent).slots.items()}
        self.ignored = {"progress"}

    def since_built(self) -> State:
        """Return each changed value by its path, such as ``alg.optimizer.lr``."""
        changes = {}
        for path, (value, _) in _Walk(self._agent).slots.items():
            if path.rpartition(".")[2] in self.ignored or _is_nan(value):
                continue
            if path in self._built and _is_same(value, self._built[path]):
                continue
            change = {"now": copy.deepcopy(value), "is_tuple": isinstance(value, tuple)}
            if path in self._built and isinstance(self._built[path], _SCALARS):
                change["built"] = self._built[path]
            changes[path] = change
        return changes

    def apply(self, changes: Mapping[str, Any]) -> None:
        """Make those changes again. A setting that the user has edited since then wins."""
        walk = _Walk(self._agent)
        for path, change in changes.items():
            value = tuple(change["now"]) if change["is_tuple"] else change["now"]
            if "built" in change and path in self._built:
                if _is_same(self._built[path], value):  # A model that was passed in may have it.
                    self._built[path] = change["built"]
                if not _is_same(self._built[path], change["built"]):
                    continue
            holder_path, _, name = path.rpartition(".")
            if path in walk.slots:
                walk.slots[path].write(value)
            elif holder_path in walk.holders:
                vars(walk.holders[holder_path]).setdefault(name, value)
            if name == "<class>":  # The paths after this one lead into the new optimiser.
                walk = _Walk(self._agent)


def check_nothing_left_out(agent: PolicyAgent, checkpoint: Mapping[str, Any]) -> None:
    """Refuse to train on with an algorithm that has taken only a part of a checkpoint's state."""
    if "changes" not in checkpoint:  # Older checkpoints may hold nothing of containers.
        return
    unmatched = agent.state_dict()["algorithm"].keys() ^ checkpoint["agent"]["algorithm"].keys()
    if unmatched:
        raise InputError(
            f"{type(agent.alg).__name__} and its checkpoint do not both have "
            f"{', '.join(sorted(unmatched))}, so the run would not go on as it was. Give its "
            "lists and dicts the saved entries, in its constructor or at the start of its "
            f"load_state_dict; or start a new run with {option('init_from')}."
        )


class _Walk:
    """Finds an agent's plain values, and the objects that hold them, by path."""

    def __init__(self, agent: PolicyAgent) -> None:
        self.slots: dict[str, _Slot] = {}
        self.holders: dict[str, object] = {}
        self._seen: set[int] = set()
        self._visit("alg", agent.alg, 0)
        actor = agent.as_actor()
        if isinstance(actor, GreedyActor) and actor.exploration is not None:
            self._visit("exploration", actor.exploration, 0)
        self._visit("agent", agent, 0)

    def _visit(self, path: str, holder: Any, depth: int) -> None:
        if id(holder) in self._seen:
            return
        self._seen.add(id(holder))
        self.holders[path] = holder
        if isinstance(holder, paddle.optimizer.Optimizer):
            self._visit_paddle_optimizer(path, holder, depth)
            return
        attributes = vars(holder)
        for name, value in attributes.items():
            if isinstance(holder, paddle.nn.Layer) and name.startswith("_"):
                continue
            if _is_scalar(value) or (_is_plain(value) and _keeps_containers(path, name)):
                write = functools.partial(operator.setitem, attributes, name)
                plain = value.item() if isinstance(value, np.generic) else value
                self.slots[f"{path}.{name}"] = _Slot(plain, write)
            else:
                self._search(f"{path}.{name}", attributes, name, depth + 1)
        if isinstance(holder, paddle.nn.Layer):
            for name, parameter in holder.named_parameters(include_sublayers=False):
                freeze = functools.partial(setattr, parameter, "stop_gradient")
                self.slots[f"{path}.{name}.stop_gradient"] = _Slot(parameter.stop_gradient, freeze)
            for name, layer in holder.named_children():
                self._visit(f"{path}.{name}", layer, depth)

    def _visit_paddle_optimizer(
        self, path: str, optimizer: paddle.optimizer.Optimizer, depth: int
    ) -> None:
        rate = vars(optimizer)["_learning_rate"]
        if isinstance(rate, paddle.optimizer.lr.LRScheduler):
            self._visit(f"{path}.scheduler", rate, depth + 1)
        else:
            self.slots[f"{path}.lr"] = _Slot(optimizer.get_lr(), optimizer.set_lr)

    def _search(self, path: str, container: Any, key: object, depth: int) -> None:
        """Look for holders at ``container[key]``."""
        value = container[key]
        if depth > _DEEPEST_NESTING or _is_too_long(value):
            return
        if type(value) in _OPTIMIZERS.values() and not isinstance(container, tuple):
            replace = functools.partial(_replace_optimizer, container, key)
            self.slots[f"{path}.<class>"] = _Slot(type(value).__name__, replace)
        if isinstance(value, _HOLDERS) or _is_dataclass_instance(value):
            self._visit(path, value, depth)
        elif type(value) in (dict, list, tuple):
            for inner_key in _keys(value):
                self._search(f"{path}.{inner_key}", value, inner_key, depth + 1)


def _replace_optimizer(container: Any, key: object, class_name: str) -> None:
    container[key] = _OPTIMIZERS[class_name].like(container[key])


def _keeps_containers(holder_path: str, name: str) -> bool:
    """Say whether an array, a list or a dict there counts. Ours hold a rollout or a config."""
    return holder_path == "alg" or (holder_path != "agent" and not name.startswith("_"))


def _keys(container: dict | list | tuple) -> Iterator[object]:
    return iter(container if isinstance(container, dict) else range(len(container)))


def _is_too_long(value: Any) -> bool:
    return type(value) in (dict, list, tuple) and len(value) > _MOST_ITEMS


def _is_dataclass_instance(value: object) -> bool:
    return dataclasses.is_dataclass(type(value)) and bool(own_attributes(value))


def _is_scalar(value: object) -> bool:
    return type(value) in _SCALARS or isinstance(value, np.bool_ | np.integer | np.floating)


def _is_plain(value: Any, depth: int = 0) -> bool:
    """Say whether a checkpoint can give the value back as it is."""
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf"
    if depth > _DEEPEST_NESTING or _is_too_long(value):
        return False
    if type(value) is dict:
        return all(type(key) is str and _is_plain(value[key], depth + 1) for key in value)
    if type(value) is list or (type(value) is tuple and depth == 0):
        return all(_is_plain(item, depth + 1) for item in value)
    return _is_scalar(value)


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _is_same(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second, equal_nan=True)
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_is_same(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return bool(first == second)
