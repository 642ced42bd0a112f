"""Returns and advantages. Each function prepares the inputs of one reverse scan.

Inputs are tensors, arrays or lists. Results are tensors without gradient, on the device of the
first tensor given: float64 if ``rewards`` or ``values`` is a float64 tensor, else float32.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import paddle
from paddle import Tensor

from parl_algos._base.checks import check_number
from parl_algos._base.nest import TensorLike
from parl_algos.errors import InputError
from parl_algos.ops.tensors import as_array, as_tensor

if TYPE_CHECKING:
    from paddle.base.core import Place

_LAST = 2  # StepType.LAST


def gae(
    rewards: TensorLike,
    values: TensorLike,
    next_values: TensorLike,
    terminated: TensorLike,
    truncated: TensorLike,
    gamma: float,
    lam: float,
) -> tuple[Tensor, Tensor]:
    """Compute generalised advantage estimates (Schulman et al., 2016) and their returns.

    A step bootstraps from ``next_values`` unless it terminated. The trace stops at either kind of
    ending. The five arrays have one shape, ``[T]`` or ``[T, ...]``, time first.

    Args:
        rewards: The reward of each step.
        values: The value of each step's observation.
        next_values: The value of each step's true successor: at a time limit, of the episode's
            final observation.
        terminated: True where the episode reached a terminal state.
        truncated: True where it was cut short, as by a time limit.
        gamma: The discount, from 0 to 1.
        lam: The trace's decay, from 0 to 1.

    Returns:
        ``(advantages, returns)``, shaped like ``rewards``; returns are advantages plus values.

    Raises:
        InputError: The shapes differ, T is 0, or ``gamma`` or ``lam`` is out of range.
    """
    gamma = check_number("gamma", gamma, 0, 1)
    lam = check_number("lam", lam, 0, 1)
    given = {
        "rewards": rewards,
        "values": values,
        "next_values": next_values,
        "terminated": terminated,
        "truncated": truncated,
    }
    xp, inputs = _checked_rollout(given)
    advantages, returns = _gae(xp, inputs, gamma, lam)
    dtype, place = _dtype_and_place(given)
    return as_tensor("gae", advantages, dtype, place), as_tensor("gae", returns, dtype, place)


def gae_of_arrays(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    gamma: float,
    lam: float,
) -> tuple[np.ndarray, np.ndarray]:
    """As :func:`gae`, from arrays that are known to fit, to float32 arrays."""
    inputs = {
        "rewards": np.asarray(rewards, np.float32),
        "values": np.asarray(values, np.float32),
        "next_values": np.asarray(next_values, np.float32),
        "terminated": terminated,
        "truncated": truncated,
    }
    return _gae(np, inputs, gamma, lam)


def _gae(
    xp: ModuleType, inputs: Mapping[str, Tensor], gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    with np.errstate(all="ignore"):
        zeros, ended, td_errors = _td_errors(xp, inputs, gamma)
        decay = xp.where(ended, zeros, zeros + gamma * lam)
        advantages = _reverse_scan(td_errors, decay, zeros[0], xp)
        return advantages, advantages + inputs["values"]


def _td_errors(
    xp: ModuleType, inputs: Mapping[str, Tensor], gamma: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return zeros like the values, where an episode ended, and each step's TD error."""
    is_terminal = inputs["terminated"].astype("bool")
    ended = xp.logical_or(is_terminal, inputs["truncated"].astype("bool"))
    zeros = xp.zeros_like(inputs["values"])
    bootstrap = xp.where(is_terminal, zeros, inputs["next_values"])
    return zeros, ended, inputs["rewards"] + gamma * bootstrap - inputs["values"]


def vtrace(
    log_ratios: TensorLike,
    rewards: TensorLike,
    values: TensorLike,
    next_values: TensorLike,
    terminated: TensorLike,
    truncated: TensorLike,
    gamma: float,
    rho_max: float = 1.0,
    c_max: float = 1.0,
    *,
    advantage_rho_max: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute V-trace (Espeholt et al., 2018) for steps that another policy took.

    The six arrays have one shape, ``[T]`` or ``[T, ...]``. Those not named here, and ``gamma``, are
    as for :func:`gae`. With every ratio 1, the targets are its returns at ``lam=1``.

    Args:
        log_ratios: Each action's log-probability under the policy that learns, minus that under
            the one that acted.
        rho_max: The bound on the ratio that weighs a step's TD error.
        c_max: The bound on the ratio that cuts the trace.
        advantage_rho_max: The bound on the ratio that weighs an advantage; by default ``rho_max``.

    Returns:
        ``(targets, advantages)``, shaped like ``rewards``: for the value, and for the policy.

    Raises:
        InputError: The shapes differ, T is 0, ``gamma`` is out of range, or a bound is negative.
    """
    gamma = check_number("gamma", gamma, 0, 1)
    rho_max = check_number("rho_max", rho_max, 0)
    c_max = check_number("c_max", c_max, 0)
    advantage_rho_max = rho_max if advantage_rho_max is None else advantage_rho_max
    advantage_rho_max = check_number("advantage_rho_max", advantage_rho_max, 0)
    given = {
        "log_ratios": log_ratios,
        "rewards": rewards,
        "values": values,
        "next_values": next_values,
        "terminated": terminated,
        "truncated": truncated,
    }
    xp, inputs = _checked_rollout(given)
    with np.errstate(all="ignore"):
        zeros, ended, td_errors = _td_errors(xp, inputs, gamma)
        ratios = xp.exp(inputs["log_ratios"])
        decay = xp.where(ended, zeros, gamma * ratios.clip(max=c_max))
        corrections = _reverse_scan(ratios.clip(max=rho_max) * td_errors, decay, zeros[0], xp)
        targets = inputs["values"] + corrections

        # An advantage bootstraps from the next row's target, where that row is its successor.
        shifted = [*_rows_of(corrections, xp)[1:], zeros[0]]
        next_corrections = xp.where(ended, zeros, xp.stack(shifted))
        advantages = ratios.clip(max=advantage_rho_max) * (td_errors + gamma * next_corrections)
    dtype, place = _dtype_and_place(given)
    return as_tensor("vtrace", targets, dtype, place), as_tensor("vtrace", advantages, dtype, place)


def discounted_return(
    rewards: TensorLike,
    values: TensorLike,
    step_types: TensorLike,
    discounts: TensorLike,
    time_major: bool = True,
) -> Tensor:
    """Compute ``G[t] = r[t+1] + d[t+1] * G[t+1]`` from ``G[T-1] = V[T-1]``; ``V[t]`` on LAST rows.

    Args:
        rewards: ``[T]``, ``[T, B]`` or ``[T, B, ...]``, with T at least 2. Row t+1 holds the
            reward of the step from t to t+1.
        values: Shaped like ``rewards``.
        step_types: FIRST 0, MID 1 or LAST 2. Broadcasts over the trailing axes of ``rewards``.
        discounts: Aligned with ``rewards``, gamma included. Broadcasts likewise.
        time_major: If false, the first two axes are ``[B, T]``, in and out.

    Returns:
        T-1 rows.

    Raises:
        InputError: The shapes do not fit, T is under 2, or a step type is not 0, 1 or 2.
    """
    r, v, last, d = _steps(rewards, values, step_types, discounts, time_major)
    x = paddle.where(last, v[:-1], r[1:])
    c = paddle.where(last, paddle.zeros_like(x), d[1:])
    return _swap(_reverse_scan(x, c, v[-1]), time_major)


def one_step_discounted_return(
    rewards: TensorLike, values: TensorLike, step_types: TensorLike, discounts: TensorLike
) -> Tensor:
    """Compute ``r[t+1] + d[t+1] * V[t+1]``, and ``d[t] * V[t]`` on LAST rows.

    Shapes and errors are those of :func:`discounted_return`, time first.
    """
    r, v, last, d = _steps(rewards, values, step_types, discounts, True)
    discounted = d * v
    return paddle.where(last, discounted[:-1], r[1:] + discounted[1:])


def generalized_advantage_estimation(
    rewards: TensorLike,
    values: TensorLike,
    step_types: TensorLike,
    discounts: TensorLike,
    td_lambda: float = 1.0,
    time_major: bool = True,
) -> Tensor:
    """Compute ``A[t] = r[t+1] + d[t+1] * (V[t+1] + td_lambda * A[t+1]) - V[t]``; 0 on LAST rows.

    The trace starts from ``A[T-1] = 0``, and ``td_lambda`` is from 0 to 1. Shapes and errors are
    those of :func:`discounted_return`.
    """
    td_lambda = check_number("td_lambda", td_lambda, 0, 1)
    r, v, last, d = _steps(rewards, values, step_types, discounts, time_major)
    zeros = paddle.zeros_like(v[1:])
    x = paddle.where(last, zeros, r[1:] + d[1:] * v[1:] - v[:-1])
    c = paddle.where(last, zeros, td_lambda * d[1:])
    return _swap(_reverse_scan(x, c, zeros[0]), time_major)


def _reverse_scan(x: Tensor, c: Tensor, y: Tensor, xp: ModuleType = paddle) -> Tensor:
    """Solve ``y[t] = x[t] + c[t] * y[t+1]`` backwards; ``y`` is the row after the last."""
    rows = []
    for x_t, c_t in zip(_rows_of(x, xp)[::-1], _rows_of(c, xp)[::-1], strict=True):
        y = x_t + c_t * y
        rows.append(y)
    return np.array(rows[::-1]) if xp is np else paddle.stack(rows[::-1])


def _rows_of(x: Tensor, xp: ModuleType) -> list[Tensor]:
    return list(x) if xp is np else paddle.unbind(x)


def _checked_rollout(given: Mapping[str, TensorLike]) -> tuple[ModuleType, dict[str, Tensor]]:
    """Return the library to compute with, and the inputs as its arrays, all of one shape."""
    dtype, place = _dtype_and_place(given)
    # A rollout is small, and on a CPU each of NumPy's operations takes a tenth of Paddle's time.
    xp: ModuleType = np if _is_on_host(place) else paddle
    inputs = {k: as_array(k, v, dtype) for k, v in given.items()} if xp is np else _tensors(**given)
    _check_shapes(inputs, min_steps=1)
    return xp, inputs


def _dtype_and_place(inputs: Mapping[str, TensorLike]) -> tuple[str, "Place | None"]:
    given = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    place = next((tensor.place for tensor in given.values()), None)
    double = any(given[name].dtype == paddle.float64 for name in {"rewards", "values"} & set(given))
    return "float64" if double else "float32", place


def _is_on_host(place: "Place | None") -> bool:
    return paddle.in_dynamic_mode() and (place is None or place.is_cpu_place())


def _tensors(**inputs: TensorLike) -> dict[str, Tensor]:
    dtype, place = _dtype_and_place(inputs)
    detached = {k: v.detach() if isinstance(v, Tensor) else v for k, v in inputs.items()}
    return {name: as_tensor(name, value, dtype, place).detach() for name, value in detached.items()}


def _check_shapes(
    inputs: dict[str, Tensor], min_steps: int, time_axis: int = 0, broadcast: tuple[str, ...] = ()
) -> None:
    shape = list(inputs["rewards"].shape)
    if len(shape) <= time_axis or shape[time_axis] < min_steps:
        layout = "[B, T, ...]" if time_axis else "[T, ...]"
        raise InputError(f"rewards must have shape {layout} with T >= {min_steps}, got {shape}")
    for name, tensor in inputs.items():
        found = list(tensor.shape)
        if name in broadcast and time_axis < len(found) <= len(shape):
            pairs = enumerate(zip(found, shape, strict=False))
            if all(a == b or (a == 1 and axis > time_axis) for axis, (a, b) in pairs):
                continue
        if found != shape:
            part = "the leading axes" if name in broadcast else "the shape"
            raise InputError(f"{name} must have {part} of rewards, {shape}, got {found}")


def _steps(
    rewards: TensorLike,
    values: TensorLike,
    step_types: TensorLike,
    discounts: TensorLike,
    time_major: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return rewards, values, whether each row but the final is LAST, and discounts; time first."""
    inputs = _tensors(rewards=rewards, values=values, step_types=step_types, discounts=discounts)
    _check_shapes(inputs, 2, 0 if time_major else 1, broadcast=("step_types", "discounts"))
    unknown = set(inputs["step_types"].numpy().ravel().tolist()) - {0, 1, _LAST}
    if unknown:
        raise InputError(f"step_types must be 0 (FIRST), 1 (MID) or 2 (LAST), got {min(unknown):g}")
    shape = list(inputs["rewards"].shape)

    def expanded(name: str) -> Tensor:
        tensor = inputs[name]
        trailing_axes = [1] * (len(shape) - tensor.ndim)
        return _swap(tensor.reshape([*tensor.shape, *trailing_axes]).expand(shape), time_major)

    last = expanded("step_types")[:-1] == _LAST
    return expanded("rewards"), expanded("values"), last, expanded("discounts")


def _swap(tensor: Tensor, time_major: bool) -> Tensor:
    return tensor if time_major else tensor.transpose([1, 0, *range(2, tensor.ndim)])
