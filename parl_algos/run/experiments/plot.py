"""Learning curves of several runs: any quantity that they recorded, against steps or time."""

import logging
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter
from matplotlib.transforms import offset_copy

from parl_algos._base.checks import suggestion
from parl_algos._base.files import StrPath, atomic_path, check_output
from parl_algos.errors import InputError
from parl_algos.run.experiments.groups import (
    FoundRun,
    Labels,
    RunDirs,
    each_seed_once,
    find_runs,
    grouped,
    name_groups,
)
from parl_algos.run.recipes.base import GAME_COLUMNS
from parl_algos.run.recipes.values import choice
from parl_algos.run.store.code_names import NO_ENV, bare_name, is_code
from parl_algos.run.store.folder import RunFolder
from parl_algos.run.store.metrics import read_events
from parl_algos.run.store.tables import HELD_OUT_ERROR, column_names, has_column, read_curve

_WINDOW = 0.05
_CLOCKS = ("step", "seconds")

_log = logging.getLogger(__name__)
_POINTS = 400
_COLUMNS = 3
# In inches, and in characters that fit a panel's width even if most are capitals.
_PANEL_WIDTH, _PANEL_HEIGHT, _LEGEND_LINE = 5.2, 3.4, 0.2
_LEGEND_WIDTH, _TITLE_WIDTH, _MOST_LINES = 52, 38, 8


class Curve(NamedTuple):
    """Values in order of ``x``, which may come from evaluations."""

    x: np.ndarray
    y: np.ndarray
    is_evaluation: bool = False


def quantities(folder: RunFolder) -> list[str]:
    """Return the names that :func:`read_quantity` knows for this run."""
    tables = folder.metrics, folder.evaluations, folder.logged
    filled = [table for table in tables if len(read_curve(table, "step")[0])]
    names = [name for table in filled for name in column_names(table) if name not in _CLOCKS]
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


class _Line(NamedTuple):
    run: FoundRun
    curve: Curve


class _Panel(NamedTuple):
    """One quantity on one environment. Each group of runs has a name."""

    env: str
    quantity: str | None
    groups: list[tuple[str, list[_Line]]]


class _Picture(type(Path())):  # type: ignore[misc]  # Path takes subclasses only from Python 3.12.
    """A path that a notebook shows as its picture."""

    def _repr_png_(self) -> bytes | None:
        return self.read_bytes() if self.suffix.lower() == ".png" and self.is_file() else None

    def _repr_svg_(self) -> str | None:
        return self.read_text("utf-8") if self.suffix.lower() == ".svg" and self.is_file() else None


def plot(
    run_dirs: RunDirs,
    out: StrPath = "curves.png",
    *,
    y: str | Sequence[str] | None = None,
    x: str = "step",
    labels: Labels = None,
) -> Path:
    """Draw learning curves, with a panel for each environment and quantity.

    Runs of one task and one total of ``steps`` that differ only in their seed share a curve: the
    mean of the seeds, each counted once, in a band from the lowest to the highest. Both span only
    the steps that all of them reached; beyond, each longer run goes on as a thin line. The values
    of a run's episodes are averaged over a window of 5% of its steps. A run with nothing to show is
    left out with a warning.

    Args:
        run_dirs: Runs' folders, or folders with runs at any depth; or one such folder.
        out: A ``.png``, ``.svg`` or ``.pdf`` file.
        y: One or more columns of a run's tables, such as ``mean_return`` or ``success_rate`` of the
            evaluations, or TensorBoard tags such as ``loss/entropy``. By default the return of
            episodes; or of evaluations, for a run that has no episodes; or else the held-out error.
            For self-play, the rates of wins, draws and losses against random play, and the rating.
        x: ``"step"``, or ``"seconds"`` of wall time.
        labels: A name for each of ``run_dirs``, in the place of its algorithm.

    Returns:
        The file's path, which a notebook shows as the picture.

    Raises:
        InputError: A folder holds no run, a table is damaged (the message names the line), there
            is nothing to draw, or ``out`` cannot be written.
    """
    path = check_output("out", out, (".png", ".svg", ".pdf"))
    figure = draw(run_dirs, y, choice("step", "seconds")("x", x), labels)
    with atomic_path(path) as scratch:
        figure.savefig(scratch, dpi=130, format=path.suffix[1:].lower())
    return _Picture(path)


def draw(run_dirs: RunDirs, y: str | Sequence[str] | None, x: str, labels: Labels) -> Figure:
    """Return the figure that :func:`plot` saves."""
    runs = find_runs(run_dirs, labels)
    panels = []
    named: Sequence[str | None] | None = [y] if isinstance(y, str) else y
    if not named and all(has_column(run.folder.evaluations, "elo") for run in runs):
        named = GAME_COLUMNS  # In self-play, the return of episodes shows no progress.
    if not named and all(_has_only_held_out_errors(run.folder) for run in runs):
        named = [HELD_OUT_ERROR]
    for quantity in named or [None]:
        for lines in grouped(_read_lines(runs, quantity, x), lambda line: line.run.task):
            panels.append(_Panel(lines[0].run.env, quantity, _named_groups(lines, quantity)))
    return _figure(panels, x)


def _has_only_held_out_errors(folder: RunFolder) -> bool:
    has_errors = has_column(folder.logged, HELD_OUT_ERROR)
    return has_errors and not len(read_curve(folder.evaluations, "mean_return")[0])


def _read_lines(runs: Sequence[FoundRun], quantity: str | None, x: str) -> list[_Line]:
    lines = [_Line(run, read_quantity(run.folder, quantity, x)) for run in runs]
    empty = [str(line.run.folder.path) for line in lines if not len(line.curve.x)]
    lack = "no episode or evaluation has ended" if quantity is None else f"{quantity} has no value"
    if len(empty) == len(lines):
        remedy = "train for longer"
        if quantity is not None:
            known = quantities(runs[0].folder)
            remedy = f"there are {', '.join(known)}.{suggestion(quantity, set(known) - {quantity})}"
        raise InputError(f"there is nothing to draw: {lack} in {', '.join(empty):.300}; {remedy}")
    for name in empty:
        _log.warning("%s is left out: %s there yet.", name, lack)
    return [line for line in lines if len(line.curve.x)]


def _named_groups(lines: list[_Line], quantity: str | None) -> list[tuple[str, list[_Line]]]:
    groups = [
        each_seed_once(alike, lambda line: line.run, lambda line: line.curve.x[-1])
        for alike in grouped(lines, lambda line: (line.run.kind, line.curve.is_evaluation))
    ]
    names = name_groups([[line.run for line in group] for group in groups])
    named = []
    for name, group in zip(names, groups, strict=True):
        needs_source = group[0].curve.is_evaluation and quantity is None
        named.append((f"{name}, evaluations" if needs_source else name, group))
    return named


def _legend_entry(name: str, group: list[_Line]) -> str:
    return _wrapped(f"{name} ({len(group)} seeds)" if len(group) > 1 else name, _LEGEND_WIDTH)


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(text, width, max_lines=_MOST_LINES, placeholder=" ...")


def _figure(panels: list[_Panel], x: str) -> Figure:
    columns = 2 if len(panels) == 4 else min(len(panels), _COLUMNS)
    rows = math.ceil(len(panels) / columns)
    legends = [[_legend_entry(*group) for group in panel.groups] for panel in panels]
    legend_lines = max(len("\n".join(legend).splitlines()) for legend in legends)
    height = _PANEL_HEIGHT + _LEGEND_LINE * legend_lines
    # Not through pyplot, which would choose a backend for the whole process.
    figure = Figure((_PANEL_WIDTH * columns, height * rows), layout="constrained")
    colors: dict[str, int] = {}  # The same kind of run has the same colour in every panel.
    for index, (panel, legend) in enumerate(zip(panels, legends, strict=True), 1):
        axes = figure.add_subplot(rows, columns, index)
        handles = []
        for name, group in panel.groups:
            number = colors.setdefault(name, len(colors))
            style: dict[str, Any] = {
                "color": colormaps["tab10"](number % 10),
                "ls": ("-", "--", ":")[number // 10 % 3],
            }
            _draw(axes, [line.curve for line in group], style)
            handles.append(Line2D([], [], lw=1.8, **style))
        _name_axes(axes, panel, x)
        _add_legend(figure, axes, handles, legend)
    return figure


def _add_legend(figure: Figure, axes: Axes, handles: list[Line2D], entries: list[str]) -> None:
    """Hang it below the panel, where it hides no curve however long it is."""
    legend = axes.legend(
        handles,
        ["-"] * len(handles),
        loc="upper left",
        bbox_to_anchor=(0, 0),
        bbox_transform=offset_copy(axes.transAxes, figure, x=-0.3, y=-0.45),
        frameon=False,
        fontsize="small",
    )
    # Set afterwards, since Matplotlib drops an entry that starts with an underscore.
    for text, entry in zip(legend.get_texts(), entries, strict=True):
        text.set(text=entry, parse_math=False)


def _name_axes(axes: Axes, panel: _Panel, x: str) -> None:
    offline = {"dataset" in line.run.settings for _, group in panel.groups for line in group}
    units = ["updates" if each else "environment steps" for each in sorted(offline)]
    axes.set_xlabel("seconds" if x == "seconds" else " or ".join(units))
    axes.set_ylabel(_wrapped(_quantity_label(panel), _TITLE_WIDTH), parse_math=False)
    axes.set_title(_wrapped(_title(panel.env), _TITLE_WIDTH), parse_math=False)
    axes.set_xlim(left=0)
    if x == "step":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _quantity_label(panel: _Panel) -> str:
    """Say where a quantity is from, if both the episodes and the evaluations have its column."""
    quantity = panel.quantity or "return"
    curves = [line.curve for _, group in panel.groups for line in group]
    if quantity.startswith(("info/", "return/")) and not any(c.is_evaluation for c in curves):
        return f"{quantity}, in training"
    return quantity


def _title(env: str) -> str:
    if env == NO_ENV:
        return "a data set"
    return bare_name(env) if is_code(env) else env


def _draw(axes: Axes, group: list[Curve], style: dict[str, Any]) -> None:
    every_x = np.unique(np.concatenate([curve.x for curve in group]))

    def sampled(curve: Curve, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
        grid = every_x[np.searchsorted(every_x, low) : np.searchsorted(every_x, high, "right")]
        grid = np.linspace(low, high, _POINTS) if len(grid) > _POINTS else grid
        return grid, np.interp(grid, curve.x, curve.y)

    # A mean over whichever seeds are left would jump where one of them ends.
    start, end = max(curve.x[0] for curve in group), min(curve.x[-1] for curve in group)
    if start <= end:
        grids, values = zip(*(sampled(curve, start, end) for curve in group), strict=True)
        marker = "o" if start == end else None
        axes.plot(grids[0], np.mean(values, 0), lw=1.8, marker=marker, **style)
        if len(group) > 1:
            band = np.min(values, 0), np.max(values, 0)
            axes.fill_between(grids[0], *band, color=style["color"], alpha=0.2, lw=0)
    for curve in group:
        first, last = curve.x[[0, -1]]
        for low, high in [(first, start), (end, last)] if start <= end else [(first, last)]:
            if low < high or start > end:
                marker = "." if low == high else None
                axes.plot(*sampled(curve, low, high), lw=0.7, alpha=0.7, marker=marker, **style)
