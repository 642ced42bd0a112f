"""A log's column of times: whether its rows run forward, and where they have gaps."""

import itertools
import logging
import re
from collections.abc import Hashable, Sequence
from datetime import datetime

import numpy as np
import pandas as pd

from parl_algos._base.messages import option
from parl_algos.data.cells import as_text, same_name
from parl_algos.errors import InputError

_log = logging.getLogger(__name__)

_NAMES_OF_NUMBERS = ("time", "timestamp")
_CLOCK = r"[0-9]{1,2}:[0-9]{2}(?::[0-9]{2})?"
_DATES = ("%d/%m/%Y", "%m/%d/%Y", "%Y/%m/%d", "%d/%m/%y", "%m/%d/%y", "%d/%b/%Y", "%d/%b/%y")
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_SPELLINGS = list(itertools.product(_DATES, "/.-", _CLOCKS))
_DAY = 86_400
_SAMPLE_ROWS = 200
_MOST = 0.9
"""The share of the steps that must agree, for a log to have a direction or a usual step."""
_GAP = 1.5
"""In usual steps."""


def find_time_columns(unused: pd.DataFrame, names: Sequence[object]) -> list[Hashable]:
    """Return the first column of dates or times among a table's first rows, or a pair of such."""
    texts = {key: as_text(column.head(_SAMPLE_ROWS), lower=False) for key, column in unused.items()}
    filled = {key: text[text != ""] for key, text in texts.items()}
    filled = {key: text for key, text in filled.items() if len(text)}
    clocks = [key for key, text in filled.items() if text.str.fullmatch(_CLOCK).all()]
    for key, text in filled.items():
        if _date_formats(text.iloc[0]):
            return [key] if ":" in text.iloc[0] else [key, *clocks[:1]]
    named = zip(unused, names, strict=True)
    numbers = [key for key, name in named if any(same_name(name, n) for n in _NAMES_OF_NUMBERS)]
    return (clocks or numbers)[:1]


class Times:
    """Reads times, some rows at once: dates, a clock's readings, or numbers."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._formats: list[str] | None = None
        self._is_clock = False
        self._readings: list[np.ndarray] = []

    def add(self, columns: pd.DataFrame) -> None:
        """Read the next rows of one column, or of a date's and a clock's."""
        if columns.shape[1] == 1 and columns.dtypes.iloc[0].kind == "M":
            self._readings.append(_seconds(columns.iloc[:, 0], None)[None])
            return
        first, *others = (as_text(column, lower=False) for _, column in columns.items())
        text = first.str.cat(others, sep=" ") if others else first
        if self._formats is None:
            self._formats = _date_formats(text.iloc[0])
            self._is_clock = bool(text.head(1).str.fullmatch(_CLOCK).all())
        if self._formats:
            readings = [_seconds(text, format) for format in self._formats]
        elif self._is_clock:
            with_seconds = text.where(text.str.count(":") == 2, text + ":00")
            readings = [_seconds(with_seconds, "%H:%M:%S")]
        else:
            readings = [pd.to_numeric(text.str.replace(",", "."), errors="coerce").to_numpy(float)]
        self._readings.append(np.stack(readings))

    def steps(self, order: np.ndarray | slice) -> np.ndarray:
        """Return the seconds from each row to the next, in this ``order``; NaN where unknown."""
        steps = np.diff(np.concatenate(self._readings, axis=1)[:, order])
        if self._is_clock:
            return (steps[0] + _DAY / 2) % _DAY - _DAY / 2
        # Whether 02/03 has its day or its month first shows only in all the rows together.
        return min(steps, key=lambda each: (np.isnan(each).sum(), np.nansum(abs(each))))


def runs_backward(steps: np.ndarray, name: str) -> bool:
    """Say whether the newest rows come first. ``steps`` is NaN from one episode to the next.

    Raises:
        InputError: The rows are in no order of time.
    """
    forward, backward = int((steps > 0).sum()), int((steps < 0).sum())
    if max(forward, backward) < _MOST * (forward + backward):
        raise InputError(
            f"its rows are not in the order of {name}: {backward:,} of {forward + backward:,} "
            f"steps go back in time. Sort it, or name each row's {option('episode', 'COLUMN')}. "
            f"If that is not the time of a step, pass {option('time', 'COLUMN')}, or none"
        )
    if backward > forward:
        _log.warning("By %s, the log has its newest rows first. It is read from its end.", name)
    return backward > forward


def gaps(steps: np.ndarray, name: str, max_gap: float | None) -> np.ndarray:
    """Return which of a forward log's ``steps`` begin a new episode.

    Raises:
        InputError: ``max_gap`` is None, and a log of even steps has others.
    """
    if max_gap is not None:
        return (steps > max_gap) | (steps < 0)
    known = steps[~np.isnan(steps)]
    usual = float(np.median(known)) if len(known) else 0.0
    is_even = usual > 0 and np.isclose(known, usual, rtol=0.25).mean() >= _MOST
    odd = known[(known > _GAP * usual) | (known < 0)]
    if is_even and len(odd):
        raise InputError(
            f"by {name}, a step takes {usual:g} s, but {len(odd):,} of them take from "
            f"{odd.min():g} to {odd.max():g}. If rows are missing there, begin new episodes with "
            f"{option('max_gap', _GAP * usual)}. If each is one step all the same, as over a "
            f"weekend, pass {option('time', 'none')}"
        )
    return np.zeros(len(steps), bool)


def _date_formats(cell: str) -> list[str]:
    """Return the ways in which a cell can be a date. A bare number is none."""
    if re.match(r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[ T]|$)", cell):
        return ["ISO8601"]
    if not re.match(r"[0-9]+[/.-]\w+[/.-][0-9]", cell):
        return []
    formats = [date.replace("/", mark) + clock for date, mark, clock in _SPELLINGS]
    return [format for format in formats if _is_spelled(cell, format)]


def _is_spelled(cell: str, format: str) -> bool:
    try:
        datetime.strptime(cell, format)
    except ValueError:
        return False
    return True


def _seconds(text: pd.Series, format: str | None) -> np.ndarray:
    times = pd.to_datetime(text, format=format, errors="coerce", utc=True)
    return (times - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()
