"""Put stored state into a run that is about to start: its own checkpoint, or another's policy."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from parl_algos._base.restore import load_all_or_nothing
from parl_algos._base.types import State
from parl_algos._envs.spaces import space_from_json
from parl_algos._envs.wrappers import WrapperLike
from parl_algos._runs.config import Config
from parl_algos._runs.folder import RunFolder
from parl_algos._runs.policies import StoredPolicy
from parl_algos._runs.stored_memory import StoredMemory
from parl_algos.agents import PolicyAgent
from parl_algos.collect import Feed
from parl_algos.run._environments import warn_of_other_wrappers
from parl_algos.run._match import RecordedEnv, check_spaces_match, warn_of_other_spaces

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


def restore(folder: RunFolder, config: Config, agent: PolicyAgent, feed: Feed) -> Start:
    """Load the latest whole checkpoint into ``agent`` and ``feed``."""
    stored_memory = StoredMemory(folder)

    def load_memory(state: State) -> None:
        trained = [space_from_json(space) for space in state["spaces"]]
        check_spaces_match(trained, (agent.observation_space, agent.action_space))
        if agent.memory is not None:
            stored_memory.load(agent.memory, state)

    # Only reading its parts tells whether a checkpoint is whole.
    state = folder.load_latest(use=load_memory)
    step, notes = state["step"], folder.notes_of(state["step"])
    _warn_of_edits(folder, notes.get("settings", {}), config.fixed_settings())
    load_all_or_nothing(agent, state["agent"], folder.path)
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


def take_policy(
    agent: PolicyAgent, policy: StoredPolicy, env_name: str, wrappers: Sequence[WrapperLike]
) -> None:
    """Give ``agent`` the weights and observation statistics of another run."""
    state = policy.agent
    agent.as_actor().observations.load_state_dict(state["observations"])
    agent.set_weights(state["algorithm"]["model"])
    if hasattr(agent.alg, "sync_target"):
        agent.alg.sync_target(decay=0)
    recorded = RecordedEnv.of(policy.config)
    recorded.warn_if_other(env_name)
    warn_of_other_wrappers(recorded.wrappers, wrappers)
    warn_of_other_spaces(policy.spaces, (agent.observation_space, agent.action_space))


def _warn_of_edits(folder: RunFolder, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for name in then:
        if name in now and repr(then[name]) != repr(now[name]):
            _log.warning(
                "%s has %s=%r, but the run was trained with %r until now.",
                folder.config,
                name,
                now[name],
                then[name],
            )
