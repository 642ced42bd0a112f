"""Hyperparameters that change with the count of steps."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

from parl_algos._base.checks import check_count, check_number
from parl_algos.errors import InputError

__all__ = ["LinearDecayScheduler", "PiecewiseScheduler"]


class _Counter:
    cur_step = 0

    def state_dict(self) -> dict[str, Any]:
        """Return the count of steps."""
        return {"step": self.cur_step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a stored count."""
        self.cur_step = check_count("step", state["step"], low=0)

    def _advance(self, step_num: int) -> int:
        self.cur_step += check_count("step_num", step_num)
        return self.cur_step


class PiecewiseScheduler(_Counter):
    """A value that jumps at given steps.

    Args:
        scheduler_list: Pairs ``(step, value)`` with rising steps. Each value holds from its step
            on, and the first also before.
    """

    def __init__(self, scheduler_list: Sequence[tuple[float, Any]]) -> None:
        self.scheduler_list = list(scheduler_list)
        pairs = all(isinstance(p, Sequence) and len(p) == 2 for p in self.scheduler_list)
        steps = [check_number("a step", p[0]) for p in self.scheduler_list] if pairs else []
        if not steps or steps != sorted(set(steps)):
            raise InputError(
                "scheduler_list must be pairs (step, value) with rising steps, such as "
                f"[(0, 1e-3), (10000, 5e-4)], got {scheduler_list!r:.120}"
            )
        self._steps = steps

    @property
    def cur_value(self) -> Any:
        """The value at the present step."""
        return self.scheduler_list[max(0, bisect.bisect(self._steps, self.cur_step) - 1)][1]

    def step(self, step_num: int = 1) -> Any:
        """Advance by ``step_num`` steps, and return the value there."""
        self._advance(step_num)
        return self.cur_value


class LinearDecayScheduler(_Counter):
    """A value that falls in a line from ``start_value`` to 0 at ``max_steps``, and stays there."""

    def __init__(self, start_value: float, max_steps: float) -> None:
        self.start_value = check_number("start_value", start_value)
        self.max_steps = check_number("max_steps", max_steps, 0, above=True)

    def step(self, step_num: int = 1) -> float:
        """Advance by ``step_num`` steps, and return the value there."""
        return self.start_value * max(0.0, 1.0 - self._advance(step_num) / self.max_steps)
