"""A data set's rows as an agent takes them: in the policy's units, and with their masks."""

from typing import TYPE_CHECKING

import numpy as np
from gymnasium import Space, spaces

from parl_algos._base.nest import Nest, join_rows, leaves, take_rows
from parl_algos.agents.action_checks import check_recorded_actions
from parl_algos.data import ArraySpec, Experience
from parl_algos.data.actions import MASK, NEXT_MASK, ActionScaler, MaskLayout, choice_sizes
from parl_algos.data.experience import CLONE_ONLY
from parl_algos.data.spaces import map_space
from parl_algos.data.specs import fit_array
from parl_algos.errors import InputError
from parl_algos.ops.heads import ActionHead

if TYPE_CHECKING:
    from parl_algos.agents.policy import PolicyAgent

_ROWS_AT_ONCE = 1024


def in_policy_units(
    rows: Experience, head: ActionHead, *, uses_masks: bool, strict: bool
) -> Experience:
    """Convert consecutive rows ``[N, ...]``. Of the extras, masks and ``clone_only`` stay.

    Raises:
        InputError: The actions are in other units than the environment's or, if ``strict``, one
            is illegal under its own row's mask.
    """
    check_recorded_actions(rows.action, head.space, strict=strict)
    action = map_space(_within_bounds, head.space, head.from_env(rows.action))
    extras = {}
    if uses_masks and head.mask_size and MASK in rows.extras:
        extras = _both_masks(rows, MaskLayout(head.space))
        if strict:
            _check_legal(action, extras[MASK], head.space)
    if CLONE_ONLY in rows.extras:
        extras[CLONE_ONLY] = rows.extras[CLONE_ONLY]
    return rows._replace(action=action, extras=extras)


def best_actions(agent: "PolicyAgent", obs: Nest, mask: np.ndarray | None) -> Nest:
    """Return what ``agent.predict`` does for any number of rows, some at a time."""
    actions = []
    for start in range(0, len(leaves(obs)[0]), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        its_mask = None if mask is None else mask[part]
        actions.append(agent.predict(take_rows(obs, part), action_mask=its_mask))
    return join_rows(actions)


def _within_bounds(space: Space, action: np.ndarray) -> np.ndarray:
    if not isinstance(space, spaces.Box):
        return action
    scaler = ActionScaler(space)
    if scaler.bounded:
        return np.clip(action, -1, 1)
    return np.clip(action, *(scaler.from_env(end).ravel() for end in (scaler.low, scaler.high)))


def _both_masks(rows: Experience, layout: MaskLayout) -> dict[str, np.ndarray]:
    """Without ``next_action_mask``, the next row's mask serves."""
    outer = (len(rows.reward),)
    mask = layout.read(MASK, rows.extras[MASK], outer)
    if NEXT_MASK in rows.extras:
        spec = ArraySpec(layout.size, np.bool_)
        next_mask = fit_array(NEXT_MASK, rows.extras[NEXT_MASK], spec, outer).copy()
    else:
        next_mask = np.roll(mask, -1, axis=0)
        next_mask[np.asarray(rows.last, bool)] = next_mask[-1] = True
    next_mask[~next_mask.any(axis=1)] = True  # Many tasks allow nothing in a final state.
    return {MASK: mask, NEXT_MASK: next_mask}


def _check_legal(action: Nest, mask: np.ndarray, space: Space) -> None:
    choices: list[np.ndarray] = []

    def collect(part: Space, column: np.ndarray) -> None:
        if choice_sizes(part):
            choices.append(column.reshape(len(column), -1))

    map_space(collect, space, action)
    first_flags = np.cumsum([0, *choice_sizes(space)[:-1]])
    flags = np.concatenate(choices, axis=1) + first_flags
    is_illegal = ~np.take_along_axis(mask, flags, axis=1).all(axis=1)
    if is_illegal.any():
        raise InputError(
            f"{is_illegal.sum():,} of the data set's actions are illegal under their own row's "
            f"{MASK}, first in row {is_illegal.argmax():,}. A mask must be true for each legal "
            "action, and belong to the observation in its row"
        )
