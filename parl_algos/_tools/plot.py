"""Learning curves of several runs."""

import dataclasses
import json
import logging
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from parl_algos._base.atomic import StrPath, atomic_path
from parl_algos._base.outputs import check_output
from parl_algos._recipes.base import Recipe
from parl_algos._recipes.registry import recipes
from parl_algos._runs.code_names import is_code
from parl_algos._runs.config import read_json
from parl_algos._runs.folder import RunFolder
from parl_algos._runs.tables import read_curve
from parl_algos.errors import InputError

_log = logging.getLogger(__name__)
_WINDOW, _POINTS, _COLUMNS = 0.05, 400, 3
_NOT_SETTINGS = ("format_version", "run_id", "algo", "env", "atari", "versions", "seed")


@dataclasses.dataclass
class _Curve:
    """One run. ``settings`` are those in which the runs of a group must agree."""

    env: str
    algo: str
    seed: object
    settings: dict[str, Any]
    evaluated: bool
    steps: np.ndarray
    returns: np.ndarray


def plot(run_dirs: StrPath | Iterable[StrPath], out: StrPath = "curves.png") -> Path:
    """Draw learning curves, with a panel for each environment, and return the file's path.

    Runs that differ only in their seed, or in settings that a resumed run may change, share a
    curve: their mean, in a band from the lowest to the highest. Both span only the steps that all
    of them reached; beyond, each longer run goes on as a thin line. A run's episode returns are
    averaged over a window of 5% of its steps. A run with no episodes, such as an offline one,
    shows its evaluations, and one with neither is left out with a warning.

    Args:
        run_dirs: The runs' folders, or one folder. Each needs ``config.json`` and ``metrics.csv``.
        out: A ``.png``, ``.svg`` or ``.pdf`` file.

    Raises:
        InputError: A folder holds no run, a table is damaged (the message names the line), there
            is nothing to draw, or ``out`` cannot be written.
    """
    path = check_output("out", out, (".png", ".svg", ".pdf"))
    figure = _figure(_read_runs(run_dirs))
    with atomic_path(path) as scratch:
        figure.savefig(scratch, dpi=130, format=path.suffix[1:].lower())
    return path


def _read_runs(run_dirs: StrPath | Iterable[StrPath]) -> list[_Curve]:
    folders = map(RunFolder, [run_dirs] if isinstance(run_dirs, str | os.PathLike) else run_dirs)
    distinct = {folder.path.resolve(): folder for folder in folders}.values()
    if not distinct:
        raise InputError("run_dirs must name at least one run's folder, got none")
    curves = {folder.path: _read_run(folder) for folder in distinct}
    empty = [str(path) for path, curve in curves.items() if not len(curve.steps)]
    if len(empty) == len(curves):
        raise InputError(
            f"there is nothing to draw: no episode or evaluation has ended in {', '.join(empty)}; "
            "train for longer"
        )
    for name in empty:
        _log.warning("%s is left out: no episode or evaluation has ended there yet.", name)
    return [curve for curve in curves.values() if len(curve.steps)]


def _read_run(folder: RunFolder) -> _Curve:
    folder.check_holds_run()
    # Not as a Config: a run of an algorithm that is not registered here has curves too.
    config = read_json(folder.config)
    algo, env = config.get("algo"), config.get("env")
    if not (isinstance(algo, str) and isinstance(env, str)):
        raise InputError(f"{folder.config} lacks 'algo' or 'env', so it is not a run's config.json")
    if not (folder.metrics.exists() or folder.evaluations.exists()):
        raise InputError(f"{folder.path} has no metrics.csv; copy it there, or leave the run out")
    fields = dataclasses.fields(recipes().get(algo.lower(), Recipe))
    # A setting that is newer than the run had its default there.
    defaults = json.loads(json.dumps({field.name: field.default for field in fields}, default=str))
    ignored = {*_NOT_SETTINGS, *(field.name for field in fields if field.metadata["resumable"])}
    settings = {**defaults, **config, "env_kwargs": config.get("env_kwargs") or None}
    settings = {k: v for k, v in settings.items() if k not in ignored and v is not None}
    steps, returns = read_curve(folder.metrics, "episode_return")
    evaluated = not len(steps)
    if evaluated:
        steps, returns = read_curve(folder.evaluations, "mean_return")
    else:
        steps, returns = _smoothed(steps, returns)
    return _Curve(env, algo.upper(), config.get("seed"), settings, evaluated, steps, returns)


def _smoothed(steps: np.ndarray, returns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Average, at each step, the episodes that ended in the window around it."""
    at, reach = np.unique(steps), _WINDOW * steps[-1] / 2
    first, end = np.searchsorted(steps, at - reach), np.searchsorted(steps, at + reach, "right")
    sums = np.concatenate([[0.0], np.cumsum(returns)])
    return at, (sums[end] - sums[first]) / (end - first)


def _figure(curves: list[_Curve]) -> Figure:
    panels = _grouped(curves, lambda c: c.env if is_code(c.env) else c.env.casefold())
    columns = 2 if len(panels) == 4 else min(len(panels), _COLUMNS)
    rows = math.ceil(len(panels) / columns)
    # Not through pyplot, which would choose a backend for the whole process.
    figure = Figure((4.2 * columns + 1.6, 3.6 * rows), layout="constrained")
    colors: dict[str, int] = {}  # The same kind of run has the same colour in every panel.
    for index, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, index)
        groups = _grouped(panel, lambda curve: (curve.algo, curve.settings, curve.evaluated))
        for group in groups:
            name = _name(group[0], panel)
            number = colors.setdefault(name, len(colors))
            style = {
                "color": colormaps["tab10"](number % 10),
                "ls": ("-", "--", ":")[number // 10 % 3],
            }
            kind = "seeds" if len({str(curve.seed) for curve in group}) == len(group) else "runs"
            _draw(axes, group, f"{name} ({len(group)} {kind})" if len(group) > 1 else name, style)
        offline = {"dataset" in curve.settings for curve in panel}
        units = ["updates" if each else "environment steps" for each in sorted(offline)]
        axes.set(xlabel=" or ".join(units), ylabel="return")
        axes.set_title(panel[0].env, parse_math=False)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        for text in axes.legend(loc="best", frameon=False, fontsize="small").get_texts():
            text.set_parse_math(False)
    return figure


def _grouped(curves: list[_Curve], key: Callable[[_Curve], object]) -> list[list[_Curve]]:
    keys = [key(curve) for curve in curves]
    distinct = [each for i, each in enumerate(keys) if each not in keys[:i]]
    return [[c for c, k in zip(curves, keys, strict=True) if k == each] for each in distinct]


def _name(curve: _Curve, panel: list[_Curve]) -> str:
    """Return the algorithm, and the settings in which its runs in this panel differ."""
    rivals = [other.settings for other in panel if other.algo == curve.algo]
    words = [curve.algo]
    for name in sorted({name for settings in rivals for name in settings}):
        value = curve.settings.get(name)
        if any(settings.get(name) != value for settings in rivals):
            text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
            words.append(f"{name}={'none' if value is None else text}")
    words += ["evaluations"] if curve.evaluated else []
    # Three to a line, so that a legend stays inside its panel.
    return ",\n".join(", ".join(words[i : i + 3]) for i in range(0, len(words), 3))


def _draw(axes: Axes, group: list[_Curve], label: str, style: dict[str, Any]) -> None:
    def sampled(curve: _Curve, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
        grid = np.unique(np.concatenate([[low, high], *(each.steps for each in group)]))
        grid = grid[(low <= grid) & (grid <= high)]
        grid = np.linspace(low, high, _POINTS) if len(grid) > _POINTS else grid
        return grid, np.interp(grid, curve.steps, curve.returns)

    # A mean over whichever seeds are left would jump where one of them ends.
    start, end = max(c.steps[0] for c in group), min(c.steps[-1] for c in group)
    if start <= end:
        grids, returns = zip(*(sampled(curve, start, end) for curve in group), strict=True)
        marker = "o" if start == end else None
        axes.plot(grids[0], np.mean(returns, 0), label=label, lw=1.8, marker=marker, **style)
        if len(group) > 1:
            band = np.min(returns, 0), np.max(returns, 0)
            axes.fill_between(grids[0], *band, color=style["color"], alpha=0.2, lw=0)
    else:
        axes.plot([], [], label=label, lw=0.7, **style)
    for curve in group:
        first, last = curve.steps[[0, -1]]
        for low, high in [(first, start), (end, last)] if start <= end else [(first, last)]:
            if low < high or start > end:
                marker = "." if low == high else None
                axes.plot(*sampled(curve, low, high), lw=0.7, alpha=0.7, marker=marker, **style)
