"""TD7's rule for policy checkpoints (Fujimoto et al., 2023): trust the worst episode."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from parl_algos._base.nest import State
from parl_algos.data import Experience
from parl_algos.data.teams import present_rows

LONG_ASSESSMENTS_FROM = 750_000
LONG_ASSESSMENT = 20
_DISCOUNT_OF_BEST = 0.1
"""The lowest of 20 returns is lower than one alone, so the score to beat falls by this share."""
_LONGEST_EPISODE = 2000
"""A longer one is judged in pieces, or a task without an end would never get a new policy."""


class Assessment:
    """Judges one policy after another by its lowest return, in episodes that it played alone.

    One episode is enough at first, and 20 are needed from 750,000 updates on. A policy fails as
    soon as one is below the checkpoint's lowest.
    """

    def __init__(self) -> None:
        self._best: float | None = None
        self._scores: list[float] = []
        self._needed = 1
        # Of each copy's episode under way. It is the policy's own if no other has played in it.
        self._returns: np.ndarray = np.zeros(0)
        self._lengths: np.ndarray = np.zeros(0, np.int64)
        self._is_own: np.ndarray = np.zeros(0, bool)

    def add(self, step: Experience, first_copy: int, updates: int) -> bool | None:
        """Take in a step, ``[N]``. Return whether the policy has passed, or None until known."""
        missing = first_copy + len(step.last) - len(self._returns)
        if missing > 0:
            self._returns = np.pad(self._returns, (0, missing))
            self._lengths = np.pad(self._lengths, (0, missing))
            self._is_own = np.pad(self._is_own, (0, missing), constant_values=True)
        present = present_rows(step)
        rows = np.arange(len(step.last)) if present is None else np.flatnonzero(present)
        copies = first_copy + rows
        self._returns[copies] += step.reward[rows]
        self._lengths[copies] += 1
        ended = copies[step.last[rows] | (self._lengths[copies] >= _LONGEST_EPISODE)]
        if not len(ended):
            return None
        self._scores += self._returns[ended[self._is_own[ended]]].tolist()
        self._returns[ended] = self._lengths[ended] = 0
        self._is_own[ended] = True
        verdict = self._verdict(updates)
        if verdict is not None:
            self._scores = []
            self._is_own = self._lengths == 0
        return verdict

    def restart(self) -> None:
        """Forget the episodes under way."""
        self._returns[:] = self._lengths[:] = 0
        self._is_own[:] = True

    def state_dict(self) -> State:
        """Return the scores, and the episodes under way."""
        return {name.lstrip("_"): _copied(value) for name, value in vars(self).items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned."""
        vars(self).update({name: _copied(state[name.lstrip("_")]) for name in vars(self)})

    def _verdict(self, updates: int) -> bool | None:
        if not self._scores:
            return None
        if not updates:  # The warm-up's actions are not the policy's.
            return False
        if updates >= LONG_ASSESSMENTS_FROM and self._needed == 1:
            self._needed = LONG_ASSESSMENT
            self._best = self._best and self._best - _DISCOUNT_OF_BEST * abs(self._best)
        if self._best is not None and min(self._scores) < self._best:
            return False
        if len(self._scores) < self._needed:
            return None
        self._best = min(self._scores)
        return True


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray | list) else value
