"""Action heads: all that depends on the kind of action space, one class for each kind."""

import abc
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import paddle
from gymnasium import spaces
from paddle import Tensor

from parl_algos._acting.choice_groups import GroupedChoices, group_choices
from parl_algos._base.spaces import as_sample, parts_of
from parl_algos._base.types import Nest
from parl_algos._envs.masks import choice_sizes
from parl_algos._envs.scaling import ActionScaler
from parl_algos._paddle.tensors import constant_like
from parl_algos.data import ArraySpec
from parl_algos.data.specs import SpecNest
from parl_algos.errors import InputError
from parl_algos.ops import (
    Categorical,
    DiagonalNormal,
    Distribution,
    Joint,
    MultiCategorical,
    Policy,
)


class ActionHead(abc.ABC):
    """Stands between a network's outputs and one action space. :func:`action_head` makes one.

    A policy has units of its own, which do not depend on the space's shape, start or bounds:

    ============================== ==================================================
    space                          a batch of the policy's actions
    ============================== ==================================================
    ``Discrete``                   int64 ``[B]``, from 0
    ``MultiDiscrete``              int64 ``[B, K]``, from 0
    ``MultiBinary``                int64 ``[B, K]``, 0 or 1
    ``Box``                        float32 ``[B, D]``; [-1, 1] spans finite bounds
    ``Tuple``, ``Dict``            a tuple or dict of those
    ============================== ==================================================

    Attributes:
        space: The action space.
        width: The network's outputs: each part's logits or means, in the space's order.
        continuous_size: How many of those are means. Each needs a log standard deviation.
        mask_size: The flags of a mask: one for each option of each discrete choice.
        spec: The shape and dtype of one action in the policy's units, or a nest of such.
    """

    spec: SpecNest

    def __init__(self, space: spaces.Space, width: int, continuous_size: int = 0) -> None:
        self.space, self.width, self.continuous_size = space, width, continuous_size
        self.mask_size = sum(choice_sizes(space))

    def distribution(self, policy: Policy, mask: Tensor | None = None) -> Distribution:
        """Return the distribution that a model's ``policy`` stands for.

        Args:
            policy: Float32 ``[B, width]``. If any part is continuous, a pair of that and a log
                standard deviation, ``[continuous_size]`` or ``[B, continuous_size]``.
            mask: Bool ``[B, mask_size]``, true where an option is legal.

        Raises:
            InputError: ``policy`` has another form or width.
        """
        is_pair = isinstance(policy, tuple | list)
        if is_pair != (self.continuous_size > 0):
            wanted = "one tensor" if is_pair else "a mean and a log standard deviation"
            raise InputError(f"the model's policy must give {wanted} for {self.space}")
        output, log_std = policy if is_pair else (policy, None)
        self.check_width(output)
        return self._distribution(output, log_std, mask)

    def check_width(self, output: Tensor) -> None:
        """Raise an ``InputError`` unless ``output`` has the shape ``[B, width]``."""
        if paddle.in_dynamic_mode() and list(output.shape)[1:] != [self.width]:
            raise InputError(
                f"the model's policy must give shape [B, {self.width}] for {self.space}, "
                f"got {list(output.shape)}"
            )

    @abc.abstractmethod
    def uniform(self, count: int, rng: np.random.Generator, mask: np.ndarray | None = None) -> Nest:
        """Draw ``count`` actions evenly from the legal ones, as arrays in the policy's units."""

    @abc.abstractmethod
    def to_env(self, action: Nest) -> Nest:
        """Map a batch of arrays to the environment's units and dtypes, clipped to its bounds."""

    @abc.abstractmethod
    def from_env(self, action: Nest) -> Nest:
        """Map a batch of arrays from the environment's units to the policy's."""

    @abc.abstractmethod
    def tensors_to_env(self, action: Nest) -> Nest:
        """As :meth:`to_env`, by tensor operations that can be exported: int64 or float32."""

    @abc.abstractmethod
    def _distribution(
        self, output: Tensor, log_std: Tensor | None, mask: Tensor | None
    ) -> Distribution: ...


class _ChoiceHead(ActionHead):
    """One discrete choice, or an array of them."""

    def __init__(self, space: spaces.Space, width: int, start: np.ndarray) -> None:
        super().__init__(space, width)
        self._start, self._sizes = start, choice_sizes(space)
        self._shape = (len(self._sizes),) if start.ndim else ()
        self.spec = ArraySpec(self._shape, np.int64)

    def uniform(self, count: int, rng: np.random.Generator, mask: np.ndarray | None = None) -> Nest:
        scores = rng.random((count, self.mask_size))
        if mask is not None:
            scores[~mask] = -1
        choices = np.split(scores, np.cumsum(self._sizes)[:-1], axis=1)
        action = np.stack([options.argmax(1) for options in choices], axis=1)
        return action.reshape(count, *self._shape)

    def to_env(self, action: Nest) -> np.ndarray:
        shaped = _batch_of(action, self._start.shape)
        return (shaped + self._start).astype(self.space.dtype, copy=False)

    def from_env(self, action: Nest) -> np.ndarray:
        shaped = _batch_of(action, self._start.shape)
        return (shaped.astype(np.int64) - self._start).reshape(len(action), *self._shape)

    def tensors_to_env(self, action: Tensor) -> Tensor:
        shaped = action.reshape([-1, *self._start.shape])
        return shaped + constant_like(self._start[None], action) if self._start.any() else shaped


class _DiscreteHead(_ChoiceHead):
    def __init__(self, space: spaces.Discrete) -> None:
        super().__init__(space, int(space.n), np.asarray(space.start, np.int64))

    def _distribution(
        self, output: Tensor, log_std: Tensor | None, mask: Tensor | None
    ) -> Distribution:
        return Categorical(output, mask)


class _MultiDiscreteHead(_ChoiceHead):
    def __init__(self, space: spaces.MultiDiscrete) -> None:
        super().__init__(space, sum(choice_sizes(space)), space.start.astype(np.int64))
        self._groups = group_choices(np.array(self._sizes))

    def _distribution(
        self, output: Tensor, log_std: Tensor | None, mask: Tensor | None
    ) -> Distribution:
        if len(self._groups) == 1:
            return self._groups[0].distribution(output, mask)
        return GroupedChoices(self._groups, output, mask)


class _MultiBinaryHead(_ChoiceHead):
    """One logit for each bit. Its mask has two flags: for off, and for on."""

    def __init__(self, space: spaces.MultiBinary) -> None:
        super().__init__(space, math.prod(space.shape), np.zeros(space.shape, np.int64))

    def _distribution(
        self, output: Tensor, log_std: Tensor | None, mask: Tensor | None
    ) -> Distribution:
        off_and_on = paddle.stack([paddle.zeros_like(output), output], axis=2)
        legal = None if mask is None else mask.reshape([-1, self.width, 2])
        return MultiCategorical(off_and_on, legal)


class _BoxHead(ActionHead):
    def __init__(self, space: spaces.Box) -> None:
        size = math.prod(space.shape)
        super().__init__(space, size, continuous_size=size)
        self._shape, self._scaler = space.shape, ActionScaler(space)
        self._is_whole = space.low.dtype.kind != "f"
        self.spec = ArraySpec(size, np.float32)

    def uniform(self, count: int, rng: np.random.Generator, mask: np.ndarray | None = None) -> Nest:
        return rng.uniform(-1, 1, (count, self.width)).astype(np.float32)

    def to_env(self, action: Nest) -> np.ndarray:
        return self._scaler.to_env(_batch_of(action, self._shape))

    def from_env(self, action: Nest) -> np.ndarray:
        scaled = self._scaler.from_env(_batch_of(action, self._shape))
        return scaled.reshape(len(action), self.width)

    def tensors_to_env(self, action: Tensor) -> Tensor:
        def row(array: np.ndarray) -> Tensor:
            # Paddle's graph file is JSON, which has no infinity.
            return constant_like(np.nan_to_num(array).reshape(1, -1), action)

        scaler = self._scaler
        scaled = action.reshape([-1, self.width]) * row(scaler.half_range) + row(scaler.center)
        if self._is_whole:
            scaled = paddle.round(scaled)
        clipped = paddle.minimum(paddle.maximum(scaled, row(scaler.low)), row(scaler.high))
        shaped = clipped.reshape([-1, *self._shape])
        return shaped.astype("int64") if self._is_whole else shaped

    def _distribution(
        self, output: Tensor, log_std: Tensor | None, mask: Tensor | None
    ) -> Distribution:
        return DiagonalNormal(output, log_std)


class _NestedHead(ActionHead):
    """A tuple or dict of spaces. Outputs, deviations and masks hold the parts side by side."""

    def __init__(self, space: spaces.Tuple | spaces.Dict) -> None:
        children = parts_of(space) or {}
        self._parts = {key: action_head(child) for key, child in children.items()}
        heads = self._parts.values()
        width = sum(head.width for head in heads)
        super().__init__(space, width, sum(head.continuous_size for head in heads))
        self._deviations = _consecutive(head.continuous_size for head in heads)
        self._flags = _consecutive(head.mask_size for head in heads)
        self.spec = self._pack(head.spec for head in heads)

    def uniform(self, count: int, rng: np.random.Generator, mask: np.ndarray | None = None) -> Nest:
        return self._pack(
            head.uniform(count, rng, _columns(mask, flags))
            for head, flags in zip(self._parts.values(), self._flags, strict=True)
        )

    def to_env(self, action: Nest) -> Nest:
        return self._pack(head.to_env(action[key]) for key, head in self._parts.items())

    def from_env(self, action: Nest) -> Nest:
        return self._pack(head.from_env(action[key]) for key, head in self._parts.items())

    def tensors_to_env(self, action: Nest) -> Nest:
        return self._pack(head.tensors_to_env(action[key]) for key, head in self._parts.items())

    def _distribution(
        self, output: Tensor, log_std: Tensor | None, mask: Tensor | None
    ) -> Distribution:
        if log_std is not None and log_std.shape[-1] != self.continuous_size:
            raise InputError(
                f"the model's policy must give {self.continuous_size} log standard deviations, one "
                f"for each continuous number of {self.space}, got shape {list(log_std.shape)}"
            )
        # Not a slice for each part, whose gradient would be as wide as all of them.
        outputs = paddle.split(output, [head.width for head in self._parts.values()], axis=1)
        parts = []
        for i, head in enumerate(self._parts.values()):
            its_log_std = _columns(log_std, self._deviations[i])
            its_mask = _columns(mask, self._flags[i])
            parts.append(head._distribution(outputs[i], its_log_std, its_mask))
        return Joint(self._pack(parts))

    def _pack(self, values: Iterable[object]) -> Any:
        return as_sample(self.space, dict(zip(self._parts, values, strict=True)))


def _batch_of(action: Nest, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(action).reshape(len(action), *shape)


def _consecutive(sizes: Iterable[int]) -> list[slice]:
    slices, start = [], 0
    for size in sizes:
        slices.append(slice(start, start + size))
        start += size
    return slices


def _columns(rows: Tensor | np.ndarray | None, columns: slice) -> Any:
    return None if rows is None or columns.start == columns.stop else rows[..., columns]


def action_head(space: spaces.Space) -> ActionHead:
    """Return the :class:`ActionHead` of one copy's action space.

    Raises:
        InputError: No algorithm can use the space.
    """
    if isinstance(space, spaces.Discrete):
        return _DiscreteHead(space)
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.size:
        return _MultiDiscreteHead(space)
    if isinstance(space, spaces.MultiBinary):
        return _MultiBinaryHead(space)
    if isinstance(space, spaces.Box) and space.low.size:
        return _BoxHead(space)
    if isinstance(space, spaces.Tuple | spaces.Dict) and len(space):
        return _NestedHead(space)
    raise InputError(
        "action_space must be Discrete, MultiDiscrete, MultiBinary or a Box, or a Tuple or Dict "
        f"of those, and not empty, got {space}; wrap the environment so that it takes one of those"
    )
