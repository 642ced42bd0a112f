"""Read a run's tables back, even after a spreadsheet has saved them."""

import contextlib
import csv
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from parl_algos._base.checks import suggestion
from parl_algos._base.files import from_cell
from parl_algos._base.messages import option
from parl_algos.errors import InputError

HELD_OUT_ERROR = "held_out_error"
"""A column of ``logged.csv``, in a run that keeps some of its data set out of training."""

_DELIMITERS = ",;\t"
_TITLE_LINES, _HEAD_BYTES = 50, 1 << 20
_NO_VALUE = ("", "nan", "inf", "-inf")
_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_AMBIGUOUS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"  # 1,234 may be a thousand and more, or one and a bit.

_Columns = tuple[Sequence[float], Sequence[float]]


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


class _Row(NamedTuple):
    line: int
    step: str
    value: str


def column_names(path: Path) -> list[str]:
    """Return the names in a table's header; none if there is no file."""
    lines = _read_lines(path, _HEAD_BYTES) if path.exists() else []
    return _find_header(path, lines, "step").names if any(map(str.strip, lines)) else []


def has_column(path: Path, column: str) -> bool:
    """Say whether :func:`read_curve` would find ``column``."""
    return bool(_positions(column_names(path), column))


def read_curve(path: Path, column: str, *, may_lack: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps and the values of ``column``, in order of step; none if there is no file.

    If the column ``may_lack`` values, rows in which it is empty or not finite are left out.
    """
    steps, values = _read_columns(path, column, may_lack)
    order = np.argsort(steps, kind="stable")
    return np.asarray(steps, np.float64)[order], np.asarray(values, np.float64)[order]


def value_at(path: Path, column: str, step: int) -> float | None:
    """Return the value of ``column`` in the row of ``step``, if there is one."""
    if not has_column(path, column):
        return None
    steps, values = read_curve(path, column, may_lack=True)
    return dict(zip(steps.tolist(), values.tolist(), strict=True)).get(step)


def read_scores(evaluations: Path, column: str) -> list[tuple[int, float]]:
    """Return the step and the value of each evaluation that has ``column``, as the last one must.

    Raises:
        InputError: The last evaluation has no number there.
    """
    every_step, _ = read_curve(evaluations, "mean_return")
    if not len(every_step):
        return []
    values: dict[float, float] = {}
    if has_column(evaluations, column):
        if column == "success_rate":  # An environment may have is_success only where it is true.
            values = dict.fromkeys(every_step, 0.0)
        values.update(zip(*read_curve(evaluations, column, may_lack=True), strict=True))
    if every_step[-1] not in values:
        others = [name for name in column_names(evaluations) if name not in ("step", column)]
        remedy = suggestion(column, others)
        if column.startswith("info/") and not remedy:
            logged = option("log_info", [column.removeprefix("info/")])
            remedy = f" It takes {logged}, and that number in an episode's last info."
        raise InputError(
            f"the last evaluation in {evaluations} has no finite number for {column}; the other "
            f"columns are {', '.join(others)}.{remedy}"
        )
    return [(int(step), float(value)) for step, value in values.items()]


def _read_columns(path: Path, column: str, may_lack: bool) -> _Columns:
    lines = _read_lines(path) if path.exists() else []
    if not any(line.strip() for line in lines):
        return [], []
    header = _find_header(path, lines, column)
    found = _read_rows(path, lines, header, column)
    rows = [row for row in found if not (may_lack and row.value.lower() in _NO_VALUE)]
    if header.delimiter == ",":
        with contextlib.suppress(ValueError, OverflowError):  # As a run writes its numbers.
            plain = np.array([(int(row.step), float(row.value)) for row in rows], np.float64)
            if rows and np.isfinite(plain).all() and plain[:, 0].min() >= 0:
                return plain[:, 0].tolist(), plain[:, 1].tolist()
    mark = _decimal_mark([row.value for row in rows])
    steps: list[float] = []
    values: list[float] = []
    for row in rows:
        step = _number(row.step, mark, may_group=True)
        if not (step >= 0 and step.is_integer()):
            expected = "step must be a whole number without separators, such as 12000"
            raise _line_error(path, row.line, f"{expected}, got {row.step!r}")
        # Where spreadsheets part cells by semicolons, a point may as well group thousands.
        value = _number(row.value, mark, may_group=header.delimiter == ";")
        if not math.isfinite(value):
            expected = f"{column} must be a plain number, such as -1234.5"
            if may_lack and not values:
                raise InputError(
                    f"{column} in {path} holds text, such as {row.value!r:.80}, not numbers"
                )
            raise _line_error(path, row.line, f"{expected}, got {row.value!r}")
        steps.append(step)
        values.append(value)
    return steps, values


def _read_lines(path: Path, most_bytes: int = -1) -> list[str]:
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes)
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); check the path") from error
    text = data.decode(json.detect_encoding(data), errors="replace")
    return text.rstrip("\0").splitlines(keepends=True)  # A power cut can leave zeros at the end.


def _find_header(path: Path, lines: list[str], column: str) -> _Header:
    for number, line in enumerate(lines[:_TITLE_LINES], 1):
        for delimiter in _DELIMITERS:
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            except csv.Error:
                continue
            names = [from_cell(cell.strip()) for cell in cells]
            if len(_positions(names, "step")) == len(_positions(names, column)) == 1:
                return _Header(number, delimiter, names)
    raise InputError(
        f"{path} needs a header that names the columns step and {column}, once each, but begins "
        f"with {lines[0].strip()!r:.80}; restore the header"
    )


def _positions(names: Sequence[str], column: str) -> list[int]:
    """Return where ``column`` is, as it is spelled or else as a person may have retyped it."""
    exact = [i for i, name in enumerate(names) if name == column]
    wanted = column.lower().replace(" ", "_")
    return exact or [i for i, name in enumerate(names) if name.lower().replace(" ", "_") == wanted]


def _read_rows(path: Path, lines: list[str], header: _Header, column: str) -> Iterator[_Row]:
    [step_index], [value_index] = _positions(header.names, "step"), _positions(header.names, column)
    # A spreadsheet may add empty columns on the right.
    width = max(i for i, name in enumerate(header.names) if name) + 1
    reader = csv.reader(
        lines[header.line :], delimiter=header.delimiter, skipinitialspace=True, strict=True
    )
    number = header.line
    try:
        for record in reader:
            number = header.line + reader.line_num
            line = lines[number - 1]
            cells = [cell.strip() for cell in record]
            # The run is writing this line, or was killed while it did.
            unfinished = len(cells) < width and not line.endswith(("\n", "\r"))
            if unfinished or not any(cells):
                continue
            if len(cells) < width or any(cells[len(header.names) :]):
                problem = f"expected {width} fields, got {len(cells)} in {line.strip()!r:.80}"
                raise _line_error(path, number, problem)
            yield _Row(number, cells[step_index], cells[value_index])
    except csv.Error as error:
        raise _line_error(path, number + 1, f"it is not CSV ({error})") from error


def _decimal_mark(values: list[str]) -> str | None:
    """Return the mark on which all values agree that can be read only one way."""
    marks = set()
    for value in values:
        found = re.findall("[.,]", value)
        # A mark that comes twice groups thousands.
        if found and found.count(found[-1]) == 1 and not re.fullmatch(_AMBIGUOUS, value):
            marks.add(found[-1])
    return marks.pop() if len(marks) == 1 else None


def _number(text: str, mark: str | None, *, may_group: bool) -> float:
    """Return NaN for what is not a number, or is one that can be read in two ways.

    Args:
        text: A cell.
        mark: The table's decimal mark. Only if it is known can thousands be grouped.
        may_group: Whether, without a known mark, ``1.234`` is doubtful.
    """
    text = text.replace("\u2212", "-")  # The minus sign of some spreadsheets' languages.
    if mark is not None:
        gap = "[. '\u00a0\u202f]" if mark == "," else "[, '\u00a0\u202f]"
        if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}({gap}\d{{3}})+([{mark}]\d*)?", text):
            text = re.sub(gap, "", text)
        elif re.search(gap, text):
            return math.nan
        text = text.replace(mark, ".")
    elif may_group and re.fullmatch(_AMBIGUOUS, text):
        return math.nan
    return float(text) if re.fullmatch(_NUMBER, text) else math.nan


def _line_error(path: Path, line: int, problem: str) -> InputError:
    return InputError(f"{path}, line {line}: {problem}; mend or delete that line")


def describe_scores(scores: Mapping[str, Any]) -> str:
    """Return the mean return, its deviation, and any agents' returns, success rate and infos."""
    text = f"return {scores['mean_return']:.2f} +/- {scores['std_return']:.2f}"
    if "agent_returns" in scores:
        each = ", ".join(f"{name} {mean:.2f}" for name, mean in scores["agent_returns"].items())
        text += f" ({each})"
    if "win_rate" in scores:
        text += ", wins {win_rate:.1%}, draws {draw_rate:.1%}, losses {loss_rate:.1%}".format(
            **scores
        )
    if "elo" in scores:
        text += f", Elo {scores['elo']:.0f}"
    if "success_rate" in scores:
        text += f", success {scores['success_rate']:.0%}"
    for name, mean in scores.items():
        if name.startswith("info/"):
            text += f", {name} {mean:.4g}"
    return text
