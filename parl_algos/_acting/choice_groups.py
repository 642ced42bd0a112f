"""Many discrete choices of unequal sizes, in a few calls and in time linear in their options.

The choices of a group are padded to its widest, and so computed together.
"""

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.nest import leaves
from parl_algos._base.types import NestLike
from parl_algos._paddle.tensors import as_array, constant_like
from parl_algos.errors import InputError
from parl_algos.ops import Distribution, Joint, MultiCategorical

_MOST_PADDING = 4  # A padded group's size, as a multiple of its options.


class ChoiceGroup:
    """The choices at the positions ``choices``, among all those of ``sizes``."""

    def __init__(self, sizes: np.ndarray, choices: np.ndarray) -> None:
        self.choices = choices
        first_columns = (np.cumsum(sizes) - sizes)[choices, None]
        own_sizes = sizes[choices, None]
        options = np.arange(own_sizes.max())
        self._exists = (options < own_sizes).astype(np.float32)
        self._columns = (first_columns + np.minimum(options, own_sizes - 1)).ravel()

    def distribution(self, logits: Tensor, mask: Tensor | None) -> MultiCategorical:
        """Return the group's distribution, from all choices' logits and mask, ``[B, options]``."""
        legal = paddle.ones_like(logits) if mask is None else mask.astype("float32")
        legal = self._padded(legal) * constant_like(self._exists[None], logits)
        return MultiCategorical(self._padded(logits), legal > 0)

    def _padded(self, rows: Tensor) -> Tensor:
        columns = constant_like(self._columns, rows)
        # Not gather: along this axis, Paddle 3.0 gives every row the first row's gradient.
        return paddle.index_select(rows, columns, axis=1).reshape([-1, *self._exists.shape])


def group_choices(sizes: np.ndarray) -> list[ChoiceGroup]:
    """Split choices into groups. Each is over four times as wide as the next, so they are few."""
    groups = []
    waiting = np.argsort(-sizes, kind="stable")
    while len(waiting):
        padded = sizes[waiting[0]] * np.arange(1, len(waiting) + 1)
        count = np.count_nonzero(padded <= _MOST_PADDING * np.cumsum(sizes[waiting]))
        groups.append(ChoiceGroup(sizes, np.sort(waiting[:count])))
        waiting = waiting[count:]
    return groups


class GroupedChoices(Distribution):
    """All the groups' choices, with actions ``[B, K]`` in their first order."""

    def __init__(self, groups: list[ChoiceGroup], logits: Tensor, mask: Tensor | None) -> None:
        self._groups = groups
        self._joint = Joint(tuple(group.distribution(logits, mask) for group in groups))
        self._order = np.argsort(np.concatenate([group.choices for group in groups]))
        self._shape = [logits.shape[0], len(self._order)]

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        by_group = leaves(self._joint.sample(rng))
        return np.concatenate(by_group, axis=1)[:, self._order]

    def mode(self) -> Tensor:
        by_group = paddle.concat(list(self._joint.mode()), axis=1)
        return paddle.gather(by_group, constant_like(self._order, by_group), axis=1)

    def log_prob(self, actions: NestLike) -> Tensor:
        indices = as_array("actions", actions, "int64")
        if list(indices.shape) != self._shape:
            raise InputError(f"actions must have shape {self._shape}, got {list(indices.shape)}")
        return self._joint.log_prob(tuple(indices[:, group.choices] for group in self._groups))

    def entropy(self) -> Tensor:
        return self._joint.entropy()
