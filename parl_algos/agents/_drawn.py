"""Hold the actions that a rollout is given against what its policy draws."""

import numpy as np
from gymnasium import spaces

from parl_algos._acting.heads import ActionHead
from parl_algos._base.nest import leaves
from parl_algos._base.spaces import nest_of_space
from parl_algos._base.types import Nest
from parl_algos._envs.masks import choice_sizes
from parl_algos.errors import InputError

# A normal draw is not clipped to [-1, 1], but it does not stray this far from them.
_FARTHEST_DRAW = 50.0


def check_drawn_actions(actions: Nest, latest: Nest | None, head: ActionHead) -> None:
    """Refuse ``[N, ...]`` that are not in the policy's units. ``latest`` is what ``act`` gave."""
    parts = leaves(nest_of_space(head.space))
    drawn = [None] * len(parts) if latest is None else leaves(latest)
    converted = [None] * len(parts) if latest is None else leaves(head.to_env(latest))
    for part, given, own, in_env in zip(parts, leaves(actions), drawn, converted, strict=True):
        if not _is_in_policy_units(part, given, own, in_env):
            raise InputError(
                "observe takes the actions that act returned, in the policy's units, and not what "
                f"to_env made of them; got {np.ravel(given)!s:.80} for {part!s:.80}"
            )


def _is_in_policy_units(
    space: spaces.Space, given: np.ndarray, drawn: np.ndarray | None, converted: np.ndarray | None
) -> bool:
    given = np.asarray(given)
    if drawn is not None and converted is not None and given.size == drawn.size:
        given = given.reshape(drawn.shape)
        is_clipped = isinstance(space, spaces.Box) and np.allclose(given, drawn.clip(-1, 1))
        if np.allclose(given, drawn) or is_clipped:
            return True
        if np.allclose(given, converted.reshape(drawn.shape)):
            return False
    if isinstance(space, spaces.Box):
        limit = _FARTHEST_DRAW if space.is_bounded() else np.inf
        return bool((abs(given) < limit).all())
    rows = given.reshape(len(given), -1)
    return bool(((rows >= 0) & (rows < choice_sizes(space))).all())
