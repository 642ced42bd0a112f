"""Put stored state into a run that is about to start: its own checkpoint, or another's policy."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gymnasium import Space

from parl_algos._base.restore import load_all_or_nothing
from parl_algos._base.spelling import option
from parl_algos._base.types import State
from parl_algos._envs.spaces import space_from_json
from parl_algos._runs.changes import AgentChanges, check_nothing_left_out
from parl_algos._runs.code_names import is_code, may_be_same
from parl_algos._runs.config import Config, with_older_defaults, without_plain_values
from parl_algos._runs.folder import RunFolder
from parl_algos._runs.policies import StoredPolicy
from parl_algos._runs.stored_memory import StoredMemory
from parl_algos.agents import PolicyAgent
from parl_algos.collect import Feed
from parl_algos.errors import InputError
from parl_algos.run._identity import TASK_KEYS, another_task, other_arguments
from parl_algos.run._match import check_spaces_match, is_same_environment, other_bounds
from parl_algos.run._settle import OBJECTIVES

_log = logging.getLogger(__name__)


class Start(NamedTuple):
    """What a run's loop and files go on from. The defaults are those of a new run."""

    seconds: float = 0.0
    losses: Mapping[str, float] = {}
    curves: Mapping[str, Any] = {}
    evaluation_due: bool = False
    notes: Mapping[str, Any] = {}
    stored_memory: StoredMemory | None = None


def has_started(folder: RunFolder) -> bool:
    """Say whether there is anything to resume. A kill may come before the first checkpoint."""
    has_curve = folder.metrics.exists() and len(folder.metrics.read_bytes().splitlines()) > 1
    return bool(folder.numbered()) or has_curve


def restore(
    folder: RunFolder,
    config: Config,
    agent: PolicyAgent,
    feed: Feed,
    changes: AgentChanges,
    same_task: bool,
) -> Start:
    """Load the latest whole checkpoint into ``agent`` and ``feed``.

    One that was trained on another task is refused, unless the user says it is the ``same_task``.
    """
    stored_memory = StoredMemory(folder)
    spaces = agent.observation_space, agent.action_space
    where = f"the run in {folder.path}"

    def load_memory(state: State) -> None:
        trained = [space_from_json(space) for space in state["spaces"]]
        check_spaces_match(trained, spaces)
        if not same_task and (difference := other_bounds(trained, spaces)):
            raise another_task(where, {"env": difference})
        if agent.memory is not None:
            stored_memory.load(agent.memory, state)

    # Only reading its parts tells whether a checkpoint is whole.
    state = folder.load_latest(use=load_memory)
    step, notes = state["step"], folder.notes_of(state["step"])
    then = with_older_defaults(type(config.recipe), without_plain_values(notes.get("settings", {})))
    now = config.fixed_settings()
    if not same_task and (edits := _task_edits(then, now)):
        raise another_task(where, edits)
    if "settings" in notes:
        _warn_of_edits(folder, then, now)
    changes.apply(state.get("changes", {}))
    load_all_or_nothing(agent, state["agent"], folder.path)
    check_nothing_left_out(agent, state)
    feed.load_state_dict(state["feed"])
    folder.set_aside_after(step)
    is_due = state.get("evaluation_due", step >= config.recipe.steps)
    return Start(
        seconds=state["seconds"],
        losses=state.get("losses", {}),
        curves=state.get("curves", {}),
        evaluation_due=is_due and config.recipe.eval_every > 0,
        notes=notes,
        stored_memory=stored_memory,
    )


def take_policy(agent: PolicyAgent, policy: StoredPolicy, config: Config) -> None:
    """Give ``agent`` the weights and the statistics of another run."""
    try:
        agent.start_from(policy.agent)
    except InputError as error:
        raise InputError(f"the policy of {option('init_from')} does not fit: {error}") from error
    _warn_of_transfer(policy, config, (agent.observation_space, agent.action_space))


def _warn_of_transfer(policy: StoredPolicy, config: Config, spaces: Sequence[Space]) -> None:
    """Name what is new to the policy. A new task is what ``init_from`` is for, so it is allowed."""
    trained_on = policy.config.get("env", config.env)
    if not is_same_environment(trained_on, config.env):
        _log.warning("The first policy was trained on %s, and this is %s.", trained_on, config.env)
    wrappers = policy.config.get("wrappers", [])
    if len(wrappers) != len(config.wrappers) or not all(
        map(may_be_same, wrappers, config.wrappers)
    ):
        _log.warning(
            "The first policy was trained with the wrappers [%s], and these are [%s].",
            ", ".join(wrappers),
            ", ".join(config.wrappers),
        )
    if difference := other_bounds(policy.spaces, spaces):
        _log.warning("The first policy meets other bounds or types: %s.", difference)


def _task_edits(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Say how config.json has another task than a checkpoint was trained on."""
    edits = {}
    if "env" in then and not is_same_environment(then["env"], now["env"]):
        edits["env"] = f"its env was {then['env']}, and config.json has {now['env']}"
    if keys := other_arguments(then.get("env_kwargs", now["env_kwargs"]), now["env_kwargs"]):
        edits["env_kwargs"] = f"the env_kwargs in config.json have changed in {keys}"
    return edits


def _warn_of_edits(folder: RunFolder, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for name, before in then.items():
        is_settled = name in (*TASK_KEYS, *OBJECTIVES) or is_code(str(before))
        if name in now and not is_settled and repr(before) != repr(now[name]):
            _log.warning(
                "%s has %s=%r, but the run was trained with %r until now.",
                folder.config,
                name,
                now[name],
                before,
            )
