"""From what earlier releases stored to what is stored now. docs/formats.md lists the versions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from parl_algos._base.nest import Nest, leaves, pack, stack_rows, take_rows
from parl_algos.data.actions import MASK
from parl_algos.data.experience import EPISODE_OVER, RECURRENT_STATE, Experience
from parl_algos.data.teams import AGENTS, GLOBAL_STATE, PRESENT, REWARDS, STATE, TERMINATED

OLDER_DEFAULTS = {
    "center_frames": False,
    "any_image_layout": False,
    "images_by_bounds": False,
    "eval_seed": None,
    "strict_rows": False,
    "normalize_values": False,
    "policy_checkpoints": False,
    "bc_alpha": None,
    "cql_weight": None,
}
"""Each of these settings as it was for the runs that are older than it."""

_PACKED_MASK = {"observation.observation": "observation", f"observation.{MASK}": f"extras.{MASK}"}
_PACKED_TEAM = {
    f"observation.{AGENTS}": "observation",
    f"observation.{STATE}": f"extras.{GLOBAL_STATE}",
    **{f"observation.{name}": f"extras.{name}" for name in (PRESENT, REWARDS, TERMINATED)},
}


def unpacked_names(saved: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """Return today's names for the leaves of a saved memory's observations.

    Before a memory had columns, agents packed masks and a team's rewards into its observations.
    ``wanted`` are the leaves of the memory that is to take the rows.
    """
    names = list(saved)
    for packing in (_PACKED_MASK, _PACKED_TEAM):
        own = {name for name in names if not name.startswith("extras.")}
        if own == {name for name in wanted if not name.startswith("extras.")}:
            break
        if all(_renamed(name, packing) for name in own):
            names = [_renamed(name, packing) or name for name in names]
    return names


def _renamed(name: str, prefixes: Mapping[str, str]) -> str | None:
    for old, new in prefixes.items():
        if name == old or name.startswith(f"{old}."):
            return new + name.removeprefix(old)
    return None


def steps_of_episodes(
    state: Mapping[str, Any], obs: Nest, action: Nest, state_size: int
) -> list[Experience]:
    """Return REINFORCE's ``running`` and ``finished`` episodes as steps of all copies.

    ``obs`` and ``action`` are nests of the same structure as a step's.
    """
    if not any([*state["running"], *state["finished"]]):
        return []
    lanes = [_episode_rows(columns, obs, action, state_size) for columns in state["running"]]
    lanes = lanes or [[]]
    for columns in state["finished"]:
        rows = _episode_rows(columns, obs, action, state_size)
        rows[-1] = rows[-1]._replace(last=True, extras={**rows[-1].extras, EPISODE_OVER: True})
        lanes[0] = rows + lanes[0]
    longest = max(lanes, key=len)
    padding = longest[0]._replace(
        last=False, extras={**longest[0].extras, PRESENT: [False], EPISODE_OVER: True}
    )
    padded = [[padding] * (len(longest) - len(lane)) + lane for lane in lanes]
    return [stack_rows(rows) for rows in zip(*padded, strict=True)]


def _episode_rows(
    columns: list[np.ndarray], obs: Nest, action: Nest, state_size: int
) -> list[Experience]:
    if not columns:
        return []
    has_mask = len(columns) > len(leaves((obs, action))) + 1
    episode = pack((obs, action, None, {MASK: None} if has_mask else {}), columns)
    rows = []
    for step in range(len(columns[0])):
        its_obs, its_action, reward, extras = take_rows(episode, step)
        extras |= {PRESENT: [True], EPISODE_OVER: False}
        if state_size:  # Only an episode's first is used, which is zero.
            extras[RECURRENT_STATE] = np.zeros(state_size, np.float32)
        rows.append(Experience(its_obs, its_action, reward, np.float32(1), its_obs, False, extras))
    return rows
