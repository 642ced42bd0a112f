"""A trained policy, wherever it is kept: in a run's folder, a checkpoint, a file or an agent.

That is what acting needs, the environment's name and its numeric arguments. Any other text of the
user's may be a secret or a path, and a hash of one may be guessed, so neither is there.
"""

import copy
import dataclasses
import inspect
import os
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from gymnasium import Space

from parl_algos._base.files import StrPath
from parl_algos._base.nest import State
from parl_algos._base.state_files import (
    CHECKPOINT_KIND,
    load_all_or_nothing,
    load_checkpoint,
    load_state,
    read_header,
    save_state,
)
from parl_algos.agents import PolicyAgent
from parl_algos.algorithms import ReplayAlgorithm
from parl_algos.core import Optimizer, TargetNetwork
from parl_algos.core.agent import AGENT_KIND, AGENT_VERSION, BLUEPRINT_KEY
from parl_algos.core.state import held_by
from parl_algos.data.spaces import space_from_json, space_to_json
from parl_algos.errors import DamagedFileError, InputError, InputTypeError, UserError
from parl_algos.ops.backend import paddle
from parl_algos.run.recipes.base import Recipe
from parl_algos.run.recipes.registry import find_recipe
from parl_algos.run.store.changes import AgentChanges
from parl_algos.run.store.code_names import is_code
from parl_algos.run.store.config import (
    NETWORK_SETTINGS,
    VERSION,
    exact_values,
    read_json,
    without_plain_values,
)
from parl_algos.run.store.folder import RunFolder

_NEEDED_TO_ACT = ("algo", "env", "wrappers", "model", "atari", "versions")
# Whether a run has these decides how it is built and played, but what they say does not.
_BLANKED = ("run_id", "dataset", "demos")
_BLANK = "<left out>"
_TRAINING_METHODS = ("build_feed", "check_spaces", "_settle")

_KIND = "policy"
_VERSION = 2
_POLICY_KEYS = ("agent", "spaces", "changes")
_AGENT_PREFIX = "<agent"


def config_to_share(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``config`` without the user's texts. ``left_out`` names the lacking ``env_kwargs``."""
    shared: dict[str, Any] = {"format_version": VERSION}
    shared |= {key: config[key] for key in _NEEDED_TO_ACT if key in config}
    shared |= _numeric_arguments(config)
    recipe = find_recipe(config["algo"])
    for field in dataclasses.fields(recipe):
        if field.name in config and _may_be_shared(recipe, field, config[field.name]):
            shared[field.name] = config[field.name]
    return shared | {key: _BLANK for key in _BLANKED if config.get(key)}


def _numeric_arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    literals = config.get("env_literals", {})
    kept = {}
    left_out = list(config.get("left_out", ()))
    for key, value in (config.get("env_kwargs") or {}).items():
        try:
            # JSON makes text of a dict's numeric keys, so go by the value that was given.
            is_numeric = _has_no_text(exact_values({key: value}, literals)[key])
        except UserError:
            is_numeric = False
        if is_numeric:
            kept[key] = value
        else:
            left_out.append(key)
    exact = exact_values(kept, literals)
    kept_literals = {key: repr(exact[key]) for key in kept if key in literals}
    return {"env_kwargs": kept, "env_literals": kept_literals, "left_out": left_out}


def _may_be_shared(recipe: type[Recipe], field: "dataclasses.Field[Any]", value: object) -> bool:
    if _has_no_text(value) or field.name in NETWORK_SETTINGS:
        return True
    if is_code(str(value)):
        return False
    own_classes = [kind for kind in recipe.__mro__ if not kind.__module__.startswith("parl_algos.")]
    if any(field.name in inspect.get_annotations(kind) for kind in own_classes):
        return any(field.name in _names_used_to_build(kind) for kind in own_classes)
    return _is_a_choice(field)


def _is_a_choice(field: "dataclasses.Field[Any]") -> bool:
    """Say whether a built-in setting takes only words of ours, such as ``adamw``."""
    try:
        field.metadata["read"](field.name, "any text")
    except UserError:
        return True
    return False


def _names_used_to_build(kind: type) -> set[str]:
    """Return the attributes that the methods read with which a user's recipe builds its agent."""
    names: set[str] = set()
    for name, member in vars(kind).items():
        method = member.fget if isinstance(member, property) else member
        # A dataclass's own methods, such as __eq__, read every field.
        if inspect.isfunction(method) and not name.startswith(("__", *_TRAINING_METHODS)):
            inner = filter(inspect.iscode, method.__code__.co_consts)
            names.update(method.__code__.co_names, *(code.co_names for code in inner))
    return names


def _has_no_text(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_has_no_text, value.items()))
    if isinstance(value, list | tuple):
        return all(map(_has_no_text, value))
    return isinstance(value, int | float | None)


class StoredPolicy(NamedTuple):
    """What it takes to build an agent again."""

    path: Path
    run_dir: Path | None
    config: dict[str, Any]
    spaces: list[Space]
    agent: State
    left_out: Collection[str] = ()
    """The keys of the algorithm's state that only learning needs, and a policy file lacks."""
    changes: Mapping[str, Any] = {}
    """The agent's plain attributes that a run's hooks changed."""

    def load_into(self, agent: PolicyAgent) -> None:
        """Give ``agent`` this state."""
        AgentChanges(agent).apply(self.changes)
        fresh = agent.state_dict()["algorithm"]
        unlearned = {key: fresh[key] for key in self.left_out if key in fresh}
        state = {**self.agent, "algorithm": {**self.agent["algorithm"], **unlearned}}
        load_all_or_nothing(agent, state, self.path)
        if self.left_out and _is_built_in(agent.alg) and isinstance(agent.alg, ReplayAlgorithm):
            agent.alg.sync_target(decay=0)


PolicyLike: TypeAlias = StrPath | PolicyAgent | StoredPolicy
"""A run's folder, a file that holds a policy, or the policy itself."""


def read_policy(source: PolicyLike, checkpoint: str = "latest") -> StoredPolicy:
    """Read a run's policy, leaving any replay memory on disk; or the one policy of a file."""
    if checkpoint not in ("latest", "best"):
        raise InputError(f"checkpoint must be 'latest' or 'best', got {checkpoint!r}")
    if isinstance(source, StoredPolicy):
        return source
    if isinstance(source, PolicyAgent):
        return _policy_of(source)
    path = Path(source).expanduser()
    header = read_header(path) if path.is_file() else None
    if not path.is_file() and (path.is_dir() or path.suffix != ".safetensors"):
        folder = RunFolder(path)
        folder.check_holds_run()
        state = (folder.load_best if checkpoint == "best" else folder.load_latest)(_POLICY_KEYS)
    elif header and header.kind == CHECKPOINT_KIND:
        folder, state = _run_of(path, header.notes), load_checkpoint(path, _POLICY_KEYS)
    elif header and header.kind == AGENT_KIND:
        return _read_agent_file(path)
    else:
        return _read_policy_file(path)
    config = without_plain_values(read_json(folder.config))
    changes = state.get("changes", {})
    return StoredPolicy(path, folder.path, config, _spaces(state), state["agent"], changes=changes)


def as_start(init_from: PolicyLike | None) -> StrPath | StoredPolicy | None:
    """Return ``init_from`` as another process can take it: a path, or a copy of an agent."""
    if isinstance(init_from, PolicyAgent):
        return _policy_of(init_from)
    if not isinstance(init_from, str | os.PathLike | StoredPolicy | None):
        raise InputTypeError(
            "init_from must be a run's folder, a policy's file, or an agent from train or load, "
            f"got {type(init_from).__name__}"
        )
    return init_from


def name_start(start: StrPath | StoredPolicy) -> str:
    """Return how a config records what :func:`as_start` gave."""
    return str(start.path if isinstance(start, StoredPolicy) else start)


def names_an_agent(recorded: object) -> bool:
    """Say whether a config's ``init_from`` stands for an agent, which no file holds."""
    return isinstance(recorded, str) and recorded.startswith(_AGENT_PREFIX)


def attach_run(agent: PolicyAgent, run_dir: Path | None, config: dict[str, Any]) -> None:
    """Tell ``agent`` which run it is from, and what its ``save`` is to write of that."""
    agent.run_dir = run_dir
    agent.run_config = config
    spaces = [space_to_json(space) for space in (agent.observation_space, agent.action_space)]
    agent.blueprint = {"config": config_to_share(config), "spaces": spaces}


def write_policy_file(agent: PolicyAgent, path: Path) -> None:
    """Write all that ``predict`` and ``sample`` depend on, with the spaces and the settings."""
    if agent.blueprint is None:
        raise InputError(
            "a policy file holds a run's settings, so the agent must come from train or load; "
            "for one that you built, use its save"
        )
    if (header := read_header(path)) and header.kind != _KIND:
        raise InputError(f"{path} holds a {header.kind}, which would be lost; choose another path")
    state = agent.state_dict()
    left_out = sorted(_learning_only(agent.alg) & state["algorithm"].keys())
    state["algorithm"] = {k: v for k, v in state["algorithm"].items() if k not in left_out}
    state.pop("waiting", None)  # Those are steps of the user's task.
    content = {**agent.blueprint, "agent": state, "left_out": left_out}
    save_state(path, content, kind=_KIND, version=_VERSION)


def _policy_of(agent: PolicyAgent) -> StoredPolicy:
    """Return a copy of an agent's state, named by a checksum of its weights."""
    weights = b"".join(array.tobytes() for array in agent.get_weights().values())
    name = Path(f"{_AGENT_PREFIX} {zlib.crc32(weights):08x}>")
    spaces = [agent.observation_space, agent.action_space]
    state = copy.deepcopy(agent.state_dict())
    # Of an agent that was built by hand, only its state tells anything.
    config = agent.run_config or {"normalize_obs": bool(state["observations"])}
    return StoredPolicy(name, None, config, spaces, state)


def _read_policy_file(path: Path) -> StoredPolicy:
    state = load_state(path, kind=_KIND, version=_VERSION)
    try:
        config = without_plain_values(dict(state["config"]))
        agent = dict(state["agent"])
        return StoredPolicy(path, None, config, _spaces(state), agent, list(state["left_out"]))
    except (KeyError, TypeError) as error:
        raise DamagedFileError(f"{path} is damaged ({error!r}); use another copy") from error


def _read_agent_file(path: Path) -> StoredPolicy:
    state = load_state(path, kind=AGENT_KIND, version=AGENT_VERSION)
    blueprint = state.pop(BLUEPRINT_KEY, None)
    if blueprint is None:
        raise InputError(
            f"{path} holds an agent's state, but no run's settings to build the agent from. Build "
            "it as before, or load its run, and then call its restore with this file."
        )
    return StoredPolicy(path, None, blueprint["config"], _spaces(blueprint), state)


def _run_of(checkpoint: Path, notes: dict[str, Any]) -> RunFolder:
    folder = RunFolder(checkpoint.absolute().parent.parent)
    if not folder.config.is_file() or notes.get("run_id") != folder.run_id:
        raise InputError(
            f"{checkpoint} is a checkpoint, and needs its run's folder around it. For one file "
            "that opens anywhere: parl-algos export RUN policy.safetensors"
        )
    return folder


def _spaces(state: State) -> list[Space]:
    return [space_from_json(space) for space in state["spaces"]]


def _learning_only(algorithm: object) -> set[str]:
    """Return the keys of optimisers and target networks. A user's own may act on its targets."""
    kind = Optimizer | paddle.optimizer.Optimizer
    if _is_built_in(algorithm):
        kind |= TargetNetwork
    return {held.path.lstrip("_") for held in held_by(algorithm, kind)}


def _is_built_in(algorithm: object) -> bool:
    return type(algorithm).__module__.startswith("parl_algos.")
