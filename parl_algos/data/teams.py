"""The records of several agents. A team is one environment, whose spaces are dicts by agent.

Gymnasium's interface has one reward and one ending for a step, so each agent's come with the
team's next observation. :func:`as_columns` makes them columns, with an axis for the agents.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from parl_algos._base.nest import Nest
from parl_algos.data.experience import Experience
from parl_algos.data.spaces import map_space, parts_of, start_of

AGENTS = "agents"
"""Each agent's own observation, by name. That of an agent which is away is blank."""
STATE = "state"
"""The environment's ``state()``, if it has one."""
PRESENT = "present"
"""For each agent, in the order of their names: whether it acts on this observation."""
REWARDS = "rewards"
"""Likewise, its reward for the step that led here, even if it was away."""
TERMINATED = "terminated"
"""Likewise, whether that step was terminal for it."""
NEXT_PRESENT = "next_present"
GLOBAL_STATE = "global_state"
"""The column of ``state()``. Where there is none, critics get all agents' observations."""
NEXT_GLOBAL_STATE = "next_global_state"
AGENT_RETURNS = "agent_returns"
"""In an episode's last info and an evaluation's result: each agent's return, by name."""


def team_space(observation_spaces: Mapping[str, Space], state_space: Space | None) -> spaces.Dict:
    """Return the observation space of a team."""
    count = len(observation_spaces)
    parts: dict[str, Space] = {
        AGENTS: spaces.Dict(sorted(observation_spaces.items())),
        PRESENT: spaces.MultiBinary(count),
        REWARDS: spaces.Box(-np.inf, np.inf, (count,)),
        TERMINATED: spaces.MultiBinary(count),
    }
    return spaces.Dict(parts if state_space is None else {**parts, STATE: state_space})


def is_team(observed: object) -> bool:
    """Say whether an observation, or an observation space, is a team's."""
    parts = parts_of(observed) if isinstance(observed, Space) else observed
    keys = set(parts) if isinstance(parts, Mapping) else set()
    return keys - {STATE} == {AGENTS, PRESENT, REWARDS, TERMINATED}


def global_state(observed: Any) -> Any:
    """Return the environment's state or else all agents' observations; of a space, its space."""
    return observed[STATE] if STATE in observed.keys() else observed[AGENTS]  # noqa: SIM118


def as_columns(step: Experience) -> Experience:
    """Return a team's steps with the agents' own observations, and all else in the extras."""
    obs = step.obs
    next_obs = step.next_obs
    extras = {
        **dict(step.extras),
        PRESENT: obs[PRESENT] > 0,
        NEXT_PRESENT: next_obs[PRESENT] > 0,
        REWARDS: next_obs[REWARDS],
        TERMINATED: next_obs[TERMINATED] > 0,
    }
    if STATE in obs:
        extras[GLOBAL_STATE] = obs[STATE]
        extras[NEXT_GLOBAL_STATE] = next_obs[STATE]
    return step._replace(obs=obs[AGENTS], next_obs=next_obs[AGENTS], extras=extras)


def is_of_team(extras: Mapping[str, object]) -> bool:
    """Say whether these columns are those of :func:`as_columns`."""
    return extras.keys() >= {PRESENT, NEXT_PRESENT, REWARDS, TERMINATED}


def present_rows(step: Experience) -> np.ndarray | None:
    """Return bool ``[N]``: the rows of one agent's step that are steps. None stands for all."""
    if PRESENT not in step.extras or is_of_team(step.extras):
        return None
    return np.asarray(step.extras[PRESENT], bool).reshape(len(step.last))


def has_future(extras: Mapping[str, np.ndarray]) -> np.ndarray:
    """Say which agents go on from ``next_obs``: those that act on it, and those just cut off."""
    return extras[NEXT_PRESENT] | (extras[PRESENT] & ~extras[TERMINATED])


def blank(space: Space) -> Nest:
    """Return the observation of an agent that is away: as near to zero as its space allows."""

    def leaf(part: Any) -> np.ndarray:
        if isinstance(part, spaces.Box):
            return np.zeros(part.shape, part.dtype).clip(part.low, part.high)
        return np.zeros(part.shape, part.dtype) + start_of(part)

    return map_space(leaf, space)
