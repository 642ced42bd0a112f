"""Read any quantity that a run has recorded, against its steps or its time."""

from typing import NamedTuple

import numpy as np

from parl_algos._runs.folder import RunFolder
from parl_algos._runs.metrics import read_events
from parl_algos._runs.tables import column_names, has_column, read_curve
from parl_algos.errors import InputError

_WINDOW = 0.05
_CLOCKS = ("step", "seconds")


class Curve(NamedTuple):
    """Values in order of ``x``, which may come from evaluations."""

    x: np.ndarray
    y: np.ndarray
    is_evaluation: bool = False


def quantities(folder: RunFolder) -> list[str]:
    """Return the names that :func:`read_quantity` knows for this run."""
    tables = folder.metrics, folder.evaluations, folder.logged
    names = [name for table in tables for name in column_names(table) if name not in _CLOCKS]
    return list(dict.fromkeys([*names, *_scalars(folder)]))


def read_quantity(folder: RunFolder, name: str | None, x: str) -> Curve:
    """Return a column of one of the run's tables, or a TensorBoard scalar; empty if it has none.

    Without a name, that is the return of episodes, or else of evaluations. The values of episodes
    are averaged over a window.
    """
    if name is None:
        if not (folder.metrics.exists() or folder.evaluations.exists()):
            raise InputError(
                f"{folder.path} has no metrics.csv; copy it there, or leave the run out"
            )
        curve = Curve(*_smoothed(*read_curve(folder.metrics, "episode_return")))
        if not len(curve.x):
            curve = Curve(*read_curve(folder.evaluations, "mean_return"), True)
    elif name == "is_success" and has_column(folder.metrics, name):
        # The episodes before the first that had this key have an empty cell, and had no success.
        steps, _ = read_curve(folder.metrics, "step")
        reported, flags = read_curve(folder.metrics, name, may_lack=True)
        curve = Curve(*_smoothed(steps, np.isin(steps, reported[flags > 0])))
    elif has_column(folder.metrics, name):
        curve = Curve(*_smoothed(*read_curve(folder.metrics, name, may_lack=True)))
    elif has_column(folder.evaluations, name):
        curve = Curve(*read_curve(folder.evaluations, name, may_lack=True), True)
    elif has_column(folder.logged, name):
        curve = Curve(*read_curve(folder.logged, name, may_lack=True))
    else:
        points = np.reshape(_scalars(folder).get(name, []), (-1, 2))
        curve = Curve(*points[np.isfinite(points[:, 1])].T)
    return curve._replace(x=_seconds_at(folder, curve.x)) if x == "seconds" else curve


def _smoothed(steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Average, at each step, the episodes that ended in the window around it."""
    at, reach = np.unique(steps), _WINDOW * steps.max(initial=0) / 2
    first, end = np.searchsorted(steps, at - reach), np.searchsorted(steps, at + reach, "right")
    sums = np.concatenate([[0.0], np.cumsum(values)])
    return at, (sums[end] - sums[first]) / (end - first)


def _scalars(folder: RunFolder) -> dict[str, list[tuple[float, float]]]:
    scalars: dict[str, list[tuple[float, float]]] = {}
    for event, _ in read_events(folder.events.read_bytes() if folder.events.is_file() else b""):
        for value in event.summary.value:
            scalars.setdefault(value.tag, []).append((event.step, value.simple_value))
    return scalars


def _seconds_at(folder: RunFolder, steps: np.ndarray) -> np.ndarray:
    tables = folder.metrics, folder.evaluations, folder.logged
    clocks = [read_curve(table, "seconds") for table in tables]
    known_steps, seconds = (
        np.concatenate([[0.0], *column]) for column in zip(*clocks, strict=True)
    )
    order = np.argsort(known_steps, kind="stable")
    return np.interp(steps, known_steps[order], seconds[order])
