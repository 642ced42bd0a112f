"""Conversion between trajectories, transitions and experience, of one step or of several."""

from typing import Any

import numpy as np

from parl_algos._base.checks import check_count, check_number
from parl_algos._base.nest import Nest, NestLike, leaves, map_nest, named_leaves, pack
from parl_algos.data.experience import (
    Experience,
    PolicyStep,
    StepType,
    TimeStep,
    Trajectory,
    Transition,
)
from parl_algos.data.specs import (
    FLAG,
    SCALAR,
    ArraySpec,
    SpecNest,
    as_numbers,
    check_specs,
    fit_array,
    fit_discount,
    select,
)
from parl_algos.errors import InputError, InputTypeError


def check_gamma(gamma: float | None, steps_name: str, steps: int) -> float:
    """Return the discount factor between ``steps`` rewards. Only a single step needs none."""
    if gamma is not None:
        return check_number("gamma", gamma, 0, 1)
    if steps > 1:
        raise InputError(
            f"{steps_name}={steps} sums discounted rewards, so it needs gamma; pass the one that "
            "your target uses, such as gamma=0.99"
        )
    return 1.0


def fold_steps(
    rewards: np.ndarray, discounts: np.ndarray, stops: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sum ``[B, n, ...]`` rewards up to and including the first step at which ``stops`` is true.

    Returns:
        The reward; the discount, which lacks one power of gamma, as that of a single step does;
        and the index ``[B]`` of the final step.
    """
    final = np.where(stops.any(axis=1), stops.argmax(axis=1), stops.shape[1] - 1)
    reward, discount = rewards[:, 0].astype(np.float64), discounts[:, 0].astype(np.float64)
    for step in range(1, final.max(initial=0) + 1):
        going = final >= step
        # Transposed, so that [B] broadcasts over whatever trailing axes the fields have.
        reward = np.where(going, reward.T + gamma * discount.T * rewards[:, step].T, reward.T).T
        discount = np.where(going, gamma * discount.T * discounts[:, step].T, discount.T).T
    return (
        reward.astype(np.result_type(rewards, np.float32), order="C"),
        discount.astype(np.result_type(discounts, np.float32), order="C"),
        final,
    )


class DataContext:
    """The specs of an agent's data, and conversion that is checked against them.

    Args:
        time_step_spec: A :class:`TimeStep` of specs, such as :func:`time_step_spec` makes.
        action_spec: A spec or a nest of specs.
        info_spec: The specs of the policy's ``info``, or ``()``.

    Attributes:
        trajectory_spec: The :class:`Trajectory` of those specs.
        transition_spec: The :class:`Transition` of those specs.

    Raises:
        InputTypeError: An argument holds something that is not a spec.
    """

    def __init__(
        self, time_step_spec: TimeStep, action_spec: SpecNest, info_spec: SpecNest = ()
    ) -> None:
        if not isinstance(time_step_spec, tuple) or len(time_step_spec) != len(TimeStep._fields):
            raise InputTypeError(
                f"time_step_spec must be a TimeStep of specs, got {time_step_spec!r}"
            )
        step = TimeStep(*time_step_spec)
        check_specs("time_step_spec", step)
        check_specs("action_spec", action_spec)
        check_specs("info_spec", info_spec)
        self.time_step_spec, self.action_spec, self.info_spec = step, action_spec, info_spec
        self.trajectory_spec = Trajectory(
            step_type=step.step_type,
            observation=step.observation,
            action=action_spec,
            policy_info=info_spec,
            next_step_type=step.step_type,
            reward=step.reward,
            discount=step.discount,
        )
        self.transition_spec = Transition(step, PolicyStep(action_spec, (), info_spec), step)

    def as_transition(
        self, value: tuple, n: int = 1, gamma: float | None = None, squeeze_time_dim: bool = True
    ) -> Transition:
        """Check ``value`` against the specs, drop dict keys that they lack, and convert it.

        An n-step transition sums up to n discounted rewards and stops at the episode's end.
        Having summed k, its discount is ``gamma ** (k - 1)`` times their discounts. A trajectory
        does not say what led to a row, so ``time_step`` gets reward 0 and discount 1.

        Args:
            value: A :class:`Trajectory` of ``[B, T, ...]``, a :class:`Transition` in the shape
                of the result, or plain tuples laid out like either.
            n: The steps to fold into one. The trajectory must be n + 1 long.
            gamma: The discount factor between those steps. An ``n`` above 1 needs it.
            squeeze_time_dim: Whether the result is ``[B, ...]``. Otherwise it has a time axis:
                with ``n=1``, a trajectory of any length T gives ``[B, T - 1, ...]``.

        Raises:
            InputTypeError: ``value`` has another type or structure.
            InputError: A field has the wrong shape or dtype, the length is wrong, or ``gamma`` is
                missing.
        """
        n = check_count("n", n)
        is_folded = _is_like(value, Transition)
        gamma = check_gamma(gamma, "n", 1 if is_folded else n)
        if is_folded:
            return _validate("transition", value, self.transition_spec, 2 - bool(squeeze_time_dim))
        if not _is_like(value, Trajectory):
            raise InputTypeError(
                "value must be a Transition, a Trajectory, or a plain tuple of their 3 or 7 "
                f"fields, got {type(value).__name__}"
            )
        steps = _validate("trajectory", value, self.trajectory_spec, 2)
        length = steps.step_type.shape[1]
        if n == 1 and not squeeze_time_dim:
            now = map_nest(lambda leaf: leaf[:, :-1], steps)
            return _transition(now, map_nest(lambda leaf: leaf[:, 1:], steps.observation))
        if length != n + 1:
            raise InputError(
                f"trajectory must be {n + 1} steps long for n={n}, got {length}; to keep the "
                "time axis, pass n=1 and squeeze_time_dim=False"
            )
        result = _n_step_transition(steps, gamma)
        return result if squeeze_time_dim else map_nest(lambda leaf: leaf[:, None], result)


def as_experience(value: tuple) -> Experience:
    """Convert any record of steps to an :class:`Experience` of ``[B, ...]``.

    Batch and time axes are merged. A row that leads from one episode's final observation to
    the next one's first is dropped, and so is a trajectory's final row, which has no successor.

    Args:
        value: An :class:`Experience` or a :class:`Transition`, of ``[B, ...]`` or
            ``[B, T, ...]``, or a :class:`Trajectory` of ``[B, T, ...]``. Plain tuples of three
            fields count as a transition.

    Raises:
        InputTypeError: ``value`` has another type.
        InputError: Its fields disagree on their leading axes, or no step is left.
    """
    if isinstance(value, Experience):
        return _flatten_experience(value)
    if isinstance(value, Trajectory):
        rows, keep = _rows_of_trajectory(value)
    elif _is_like(value, Transition) and all(isinstance(part, tuple) for part in value):
        rows, keep = _rows_of_transition(value)
    else:
        raise InputTypeError(
            f"expected an Experience, a Transition or a Trajectory, got {type(value).__name__}"
        )
    if not keep.any():
        raise InputError(
            f"the {type(value).__name__} holds no step within an episode; a trajectory needs "
            "at least two rows, the first of which is not of type LAST"
        )
    return map_nest(lambda leaf: leaf[keep], rows)


def _is_like(value: object, record: type[Transition | Trajectory]) -> bool:
    return isinstance(value, record) or (type(value) is tuple and len(value) == len(record._fields))


def _validate(name: str, value: tuple, spec: SpecNest, outer_rank: int) -> Any:
    arrays: list[np.ndarray] = []
    fields = named_leaves(select(name, value, spec, prune=True), name)
    for (path, given), leaf in zip(fields, leaves(spec), strict=True):
        array = as_numbers(path, given)
        outer = (arrays[0] if arrays else array).shape[:outer_rank]
        if len(outer) < outer_rank or array.shape != outer + leaf.shape:
            axes = [*(outer if arrays else "BT"[:outer_rank]), *leaf.shape]
            raise InputError(
                f"{path} must have shape [{', '.join(map(str, axes))}], got {list(array.shape)}"
            )
        if isinstance(given, list):  # A list has no dtype of its own to object to.
            array = fit_array(path, array, leaf, outer)
        if array.dtype != leaf.dtype:
            raise InputError(f"{path} must have dtype {leaf.dtype}, got {array.dtype}")
        arrays.append(array)
    return pack(spec, arrays)


def _transition(now: Trajectory, next_observation: Nest) -> Transition:
    reward, discount = map_nest(np.zeros_like, now.reward), map_nest(np.ones_like, now.discount)
    return Transition(
        TimeStep(now.step_type, reward, discount, now.observation),
        PolicyStep(now.action, (), now.policy_info),
        TimeStep(now.next_step_type, now.reward, now.discount, next_observation),
    )


def _n_step_transition(steps: Trajectory, gamma: float) -> Transition:
    stops = (steps.next_step_type != StepType.MID) | (steps.step_type == StepType.LAST)
    folded = [
        fold_steps(reward[:, :-1], steps.discount[:, :-1], stops[:, :-1], gamma)
        for reward in leaves(steps.reward)
    ]
    _, discount, final = folded[0]
    batch = np.arange(len(final))
    now = map_nest(lambda leaf: leaf[:, 0], steps)._replace(
        next_step_type=steps.next_step_type[batch, final],
        reward=pack(steps.reward, [reward for reward, _, _ in folded]),
        discount=discount,
    )
    return _transition(now, map_nest(lambda leaf: leaf[batch, final + 1], steps.observation))


def _with_axes(name: str, nest: NestLike, outer: tuple[int, ...]) -> Any:
    """Return the nest as arrays, each of which starts with the axes ``outer``."""
    arrays = []
    for path, leaf in named_leaves(nest, name):
        arrays.append(as_numbers(path, leaf))
        if arrays[-1].shape[: len(outer)] != outer:
            raise InputError(f"{path} must start with the axes {outer}, got {arrays[-1].shape}")
    return pack(nest, arrays)


def _step_types(name: str, value: object, outer: tuple[int, ...]) -> np.ndarray:
    types = fit_array(name, value, ArraySpec((), np.int32), outer)
    if not np.isin(types, list(StepType)).all():
        raise InputError(f"{name} must hold 0 (FIRST), 1 (MID) or 2 (LAST), got {np.unique(types)}")
    return types


def _rows_of_transition(value: tuple) -> tuple[Experience, np.ndarray]:
    if (len(value[0]), len(value[2])) != (4, 4) or not 1 <= len(value[1]) <= 3:
        raise InputTypeError("a transition must hold a TimeStep, a PolicyStep and a TimeStep")
    before, after = TimeStep(*value[0]), TimeStep(*value[2])
    outer = np.shape(before.step_type)
    discount = fit_discount("next_time_step.discount", after.discount, outer)
    following = _step_types("next_time_step.step_type", after.step_type, outer)
    rows = Experience(
        obs=_with_axes("time_step.observation", before.observation, outer),
        action=_with_axes("action_step.action", value[1][0], outer),
        reward=fit_array("next_time_step.reward", after.reward, SCALAR, outer),
        discount=discount,
        next_obs=_with_axes("next_time_step.observation", after.observation, outer),
        last=(following == StepType.LAST) | (discount == 0),
    )
    types = _step_types("time_step.step_type", before.step_type, outer)
    return rows, (types != StepType.LAST) & (following != StepType.FIRST)


def _rows_of_trajectory(steps: Trajectory) -> tuple[Experience, np.ndarray]:
    outer = np.shape(steps.step_type)
    if len(outer) != 2:
        raise InputError(f"trajectory.step_type must have shape [B, T], got {list(outer)}")
    types = _step_types("trajectory.step_type", steps.step_type, outer)
    following = _step_types("trajectory.next_step_type", steps.next_step_type, outer)
    discount = fit_discount("trajectory.discount", steps.discount, outer)
    obs = _with_axes("trajectory.observation", steps.observation, outer)

    # Some recordings leave out the LAST row. The step before it then has no successor, which
    # matters only if it has to bootstrap.
    times = np.arange(outer[1])
    cut = (np.roll(types, -1, axis=1) == StepType.FIRST) | (following == StepType.FIRST)
    dropped = (types == StepType.LAST) | (following == StepType.FIRST) | (cut & (discount != 0))
    dropped[:, -1:] = False
    successor = np.where(cut, times, np.minimum(times + 1, outer[1] - 1))
    rows = Experience(
        obs=obs,
        action=_with_axes("trajectory.action", steps.action, outer),
        reward=fit_array("trajectory.reward", steps.reward, SCALAR, outer),
        discount=discount,
        next_obs=map_nest(lambda leaf: leaf[np.arange(outer[0])[:, None], successor], obs),
        last=(following == StepType.LAST) | (discount == 0) | np.roll(dropped, -1, axis=1),
    )
    return rows, ~dropped & (times < outer[1] - 1)


def _flatten_experience(rows: Experience) -> Experience:
    outer = tuple(np.shape(rows.last))
    if len(outer) != 2:
        return rows
    inputs = leaves((rows.obs, rows.action))
    has_time = all(np.shape(leaf)[:2] == outer for leaf in inputs)
    if outer[1] == 1 and not (has_time and any(np.ndim(leaf) > 2 for leaf in inputs)):
        # Columns of [B, 1], as PARL's agents make them, rather than sequences of one step.
        return rows._replace(
            reward=fit_array("reward", rows.reward, SCALAR, outer[:1]),
            discount=fit_discount("discount", rows.discount, outer[:1]),
            last=fit_array("last", rows.last, FLAG, outer[:1]),
        )
    merged = outer[0] * outer[1]
    return map_nest(lambda a: a.reshape(merged, *a.shape[2:]), _with_axes("", rows, outer))
