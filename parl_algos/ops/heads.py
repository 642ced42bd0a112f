"""Action heads: from a network's outputs to a distribution, for each kind of action space.

The choices of a group are padded to its widest, and so computed together.
"""

import abc
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import paddle
from gymnasium import spaces
from paddle import Tensor

from parl_algos._base.nest import Nest, NestLike, leaves, map_nest
from parl_algos.data import ArraySpec
from parl_algos.data.actions import ActionScaler, choice_sizes
from parl_algos.data.spaces import as_sample, nest_of_space, parts_of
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
from parl_algos.ops.distributions import as_choices, draw_choices
from parl_algos.ops.private_api import to_tensor
from parl_algos.ops.tape.purity import Constant
from parl_algos.ops.tensors import as_tensor, constant_like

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

    def its_own(self, actions: np.ndarray | Tensor) -> np.ndarray | Tensor:
        """Return the group's columns of all choices, ``[B, K]``."""
        if isinstance(actions, np.ndarray):
            return actions[:, self.choices]
        return paddle.gather(actions, constant_like(self.choices, actions), axis=1)

    def _padded(self, rows: Tensor) -> Tensor:
        columns = constant_like(self._columns, rows)
        # Transposed: along the other axis, Paddle 3.0's gather gives every row the first row's
        # gradient. And that of index_select crashes on a device without a kernel for it.
        chosen = paddle.gather(rows.transpose([1, 0]), columns).transpose([1, 0])
        return chosen.reshape([-1, *self._exists.shape])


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
        choices = as_choices(actions, self._shape)
        return self._joint.log_prob(tuple(group.its_own(choices) for group in self._groups))

    def entropy(self) -> Tensor:
        return self._joint.entropy()


class ActionHead(Constant, abc.ABC):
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
        policy = self.checked(policy)
        output, log_std = policy if isinstance(policy, tuple) else (policy, None)
        return self._distribution(output, log_std, mask)

    def checked(self, policy: Policy) -> Policy:
        """Return a model's ``policy`` in float32, or raise as :meth:`distribution` does."""
        is_pair = isinstance(policy, tuple | list)
        if is_pair != (self.continuous_size > 0):
            wanted = "one tensor" if is_pair else "a mean and a log standard deviation"
            raise InputError(f"the model's policy must give {wanted} for {self.space}")
        output = as_tensor("the model's policy", policy[0] if is_pair else policy)
        self.check_width(output)
        return (output, as_tensor("log_std", policy[1], like=output)) if is_pair else output

    def on_host(self, policy: Nest, mask: np.ndarray | None) -> Distribution:
        """As :meth:`distribution`, from arrays, and on the CPU."""
        host = paddle.CPUPlace()
        tensors = map_nest(lambda array: to_tensor(np.asarray(array, np.float32), host), policy)
        flags = None if mask is None else to_tensor(np.asarray(mask, np.bool_), host)
        return self.distribution(tensors, flags)

    def sample(self, policy: Nest, mask: np.ndarray | None, rng: np.random.Generator) -> Nest:
        """Draw actions from what :meth:`checked` gave, as arrays in and out."""
        return self.on_host(policy, mask).sample(rng)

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

    def sample(self, policy: Any, mask: np.ndarray | None, rng: np.random.Generator) -> Nest:
        return draw_choices(policy, mask, rng)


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
        return self._scaler.batch_to_env(_batch_of(action, self._shape))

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
    array = np.asarray(action)
    return array if array.shape[1:] == shape else array.reshape(len(array), *shape)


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


def is_bounded_box(space: spaces.Space) -> bool:
    """Say whether ``space`` is one ``Box`` with finite bounds."""
    return isinstance(space, spaces.Box) and ActionScaler(space).bounded


def check_bounded_box(space: spaces.Space, algorithm: str) -> None:
    """Refuse any other action space, in the name of ``algorithm``."""
    if not is_bounded_box(space):
        raise refusal(space, algorithm, "continuous actions with finite bounds")


def refusal(space: spaces.Space, algorithm: str, needs: str) -> InputError:
    """Return the error of an ``algorithm`` that ``needs`` another kind of action space."""
    action_head(space)  # A space that no algorithm takes gets that error, and no advice.
    others = "a2c, ppo or reinforce"
    if all(choice_sizes(part) or is_bounded_box(part) for part in leaves(nest_of_space(space))):
        others = "a2c, ppo or sac"
    if isinstance(space, spaces.Discrete):
        others = "a2c, dqn, ppo or sac"
    elif is_bounded_box(space):
        others = "td3, sac, ddpg or ppo"
    return InputError(
        f"{algorithm} needs {needs}, but the action space is {space}. Use {others}, which take it."
    )
