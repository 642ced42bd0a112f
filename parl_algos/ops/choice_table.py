"""A table with an entry for each combination of an action's discrete choices."""

import functools
import math
from typing import NamedTuple

import numpy as np
import paddle
from gymnasium import spaces
from paddle import Tensor
from paddle.nn import functional

from parl_algos._base.nest import Nest
from parl_algos.data.actions import choice_sizes
from parl_algos.data.spaces import map_space
from parl_algos.ops.distributions import Categorical
from parl_algos.ops.heads import action_head
from parl_algos.ops.tape.purity import Constant

MOST_COMBINATIONS = 1024


class _Leaf(NamedTuple):
    """One part of the action space, and where its outputs begin."""

    start: int
    width: int
    sizes: list[int]
    is_binary: bool


class ChoiceTable(Constant):
    """Lays out a critic's values, so that its expectation over the discrete choices is exact.

    A critic gives one value for each combination of choices. Beyond 1,024 of them, the choices
    are split into groups with a table each, and an action's value is the sum of its entries.

    Attributes:
        size: The entries of all tables.
        sizes: The options of each choice, in the space's order.
        continuous_size: The continuous numbers of an action.
    """

    def __init__(self, space: spaces.Space) -> None:
        self._space = space
        self._leaves: list[_Leaf] = []
        map_space(self._add_leaf, space)
        self.sizes = choice_sizes(space)
        self.continuous_size = action_head(space).continuous_size
        self._groups: list[list[int]] = []
        for choice, size in enumerate(self.sizes):
            if self._groups and self._combinations(self._groups[-1]) * size <= MOST_COMBINATIONS:
                self._groups[-1].append(choice)
            else:
                self._groups.append([choice])
        self.size = max(sum(map(self._combinations, self._groups)), 1)

    def split_policy(
        self, output: Tensor, mask: Tensor | None
    ) -> tuple[list[Categorical], Tensor | None]:
        """Return each choice's distribution, and the means, from a policy's ``[B, width]``."""
        logits = []
        means = []
        for leaf in self._leaves:
            own = output[:, leaf.start : leaf.start + leaf.width]
            if leaf.is_binary:
                bits = own.split(leaf.width, axis=1)
                logits += [paddle.concat([paddle.zeros_like(bit), bit], axis=1) for bit in bits]
            elif leaf.sizes:
                logits += own.split(leaf.sizes, axis=1)
            else:
                means.append(own)
        masks = [None] * len(logits) if mask is None else mask.split(self.sizes, axis=1)
        choices = [Categorical(*pair) for pair in zip(logits, masks, strict=True)]
        return choices, paddle.concat(means, axis=1) if means else None

    def split_action(self, action: Nest) -> tuple[list[Tensor], Tensor | None]:
        """Return each choice, int64 ``[B]``, and the continuous numbers, ``[B, D]``."""
        choices: list[Tensor] = []
        numbers = []

        def collect(leaf: spaces.Space, part: Tensor) -> None:
            if count := len(choice_sizes(leaf)):
                choices.extend(part.reshape([-1, count]).unbind(axis=1))
            else:
                numbers.append(part)

        map_space(collect, self._space, action)
        return choices, paddle.concat(numbers, axis=1) if numbers else None

    def expectation(self, values: Tensor, probabilities: list[Tensor]) -> Tensor:
        """Return the mean value ``[B]`` of tables ``[B, size]``, under independent choices."""
        if not self._groups:
            return values.flatten()
        joint = [
            functools.reduce(_outer_product, [probabilities[choice] for choice in group])
            for group in self._groups
        ]
        return (paddle.concat(joint, axis=1) * values).sum(axis=1)

    def value_of(self, values: Tensor, choices: list[Tensor]) -> Tensor:
        """Return the value ``[B]`` of the ``choices`` that were made."""
        certain = [functional.one_hot(*pair) for pair in zip(choices, self.sizes, strict=True)]
        return self.expectation(values, certain)

    def soft_maximum(self, values: Tensor) -> Tensor:
        """Return the log of the sum of ``exp(value)`` over all combinations, ``[B]``."""
        tables = values.split([self._combinations(group) for group in self._groups] or [1], axis=1)
        return paddle.add_n([paddle.logsumexp(table, axis=1) for table in tables])

    def most_entropy(self, mask: np.ndarray | None) -> float:
        """Return the mean entropy of uniform choices among those that ``[B, mask_size]`` allows."""
        if mask is None or not self.sizes:
            return float(np.log(self.sizes).sum())
        starts = np.cumsum([0, *self.sizes[:-1]])
        return float(np.log(np.add.reduceat(mask, starts, axis=1, dtype=int)).sum(axis=1).mean())

    def _combinations(self, group: list[int]) -> int:
        return math.prod(self.sizes[choice] for choice in group)

    def _add_leaf(self, leaf: spaces.Space) -> None:
        start = sum(each.width for each in self._leaves)
        is_binary = isinstance(leaf, spaces.MultiBinary)
        self._leaves.append(_Leaf(start, action_head(leaf).width, choice_sizes(leaf), is_binary))


def _outer_product(first: Tensor, second: Tensor) -> Tensor:
    return (first.unsqueeze(2) * second.unsqueeze(1)).reshape(
        [-1, first.shape[1] * second.shape[1]]
    )
