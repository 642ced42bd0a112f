"""Read a run's tables back, even after a spreadsheet has saved them."""

import codecs
import csv
import math
import re
from pathlib import Path

import numpy as np

from parl_algos.errors import InputError

_AMBIGUOUS = r"[+-]?[1-9]\d{0,2}([.,]\d{3})"
_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"


def read_curve(path: Path, column: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps and the values of ``column``, in order of step; none if there is no file."""
    delimiter, cells = _cells(path, column) if path.exists() else (",", [])
    mark, rows = _decimal_mark([value for _, _, value in cells]), []
    for line, step, value in cells:
        row = _number(step, mark), _number(value, mark)
        doubtful = mark is None and re.fullmatch(_AMBIGUOUS, step)
        if doubtful or not (row[0] >= 0 and row[0].is_integer()):
            raise InputError(
                f"{path}, line {line}: step must be a whole number without separators, such as "
                f"12000, got {step!r}; mend or delete that line"
            )
        # Where spreadsheets part cells by semicolons, a point may as well group thousands.
        doubtful = mark is None and delimiter == ";" and re.fullmatch(_AMBIGUOUS, value)
        if doubtful or not math.isfinite(row[1]):
            raise InputError(
                f"{path}, line {line}: {column} must be a plain number, such as -1234.5, got "
                f"{value!r}; mend or delete that line"
            )
        rows.append(row)
    table = np.array(sorted(rows), np.float64).reshape(-1, 2)
    return table[:, 0], table[:, 1]


def _decimal_mark(values: list[str]) -> str | None:
    """Return the mark on which all values agree that, unlike "1,234", can be read only one way."""
    clear = [value for value in values if not re.fullmatch(_AMBIGUOUS, value)]
    found = [re.findall("[.,]", value) for value in clear]
    marks = {each[-1] for each in found if each and each.count(each[-1]) == 1}
    return marks.pop() if len(marks) == 1 else None


def _number(text: str, mark: str | None) -> float:
    """Return NaN for what is not a number. Thousands may be grouped only if ``mark`` is known."""
    if mark:
        gap = f"[{'.' if mark == ',' else ','} '\u00a0\u202f]"
        if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}({gap}\d{{3}})+([{mark}]\d*)?", text):
            text = re.sub(gap, "", text)
        elif re.search(gap, text):
            return math.nan
        text = text.replace(mark, ".")
    return float(text) if re.fullmatch(_NUMBER, text) else math.nan


def _cells(path: Path, column: str) -> tuple[str, list[tuple[int, str, str]]]:
    """Return the delimiter, and each row's line, step and value."""
    lines = _text(path).replace("\u2212", "-").splitlines(keepends=True)
    if not any(line.strip() for line in lines):
        return ",", []
    start, delimiter, names = _header(path, lines, column)
    wanted, found = (names.index("step"), names.index(column)), []
    width = max(i for i, name in enumerate(names) if name) + 1
    for number, line in enumerate(lines[start + 1 :], start + 2):
        row = _split(line, delimiter)
        if not any(row) or row[0].startswith(("#", "```")) or _names(row) == names:
            continue
        if len(row) < width and not line.endswith(("\n", "\r")):
            continue  # The run is writing this line, or was killed while it did.
        if len(row) < width or any(row[len(names) :]):
            raise InputError(
                f"{path}, line {number}: expected {width} fields, got {len(row)} in "
                f"{line.strip()!r:.80}; mend or delete that line"
            )
        found.append((number, row[wanted[0]], row[wanted[1]]))
    return delimiter, found


def _header(path: Path, lines: list[str], column: str) -> tuple[int, str, list[str]]:
    for start, line in enumerate(lines[:50]):
        for delimiter in ",;\t|":
            names = _names(_split(line, delimiter))
            if names.count("step") == names.count(column) == 1:
                return start, delimiter, names
    raise InputError(
        f"{path} needs a header that names the columns step and {column}, once each, but begins "
        f"with {lines[0].strip()!r:.80}; restore the header"
    )


def _split(line: str, delimiter: str) -> list[str]:
    try:
        row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        row = [line]
    return [cell.strip() for cell in row]


def _names(row: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.lower()) for cell in row]


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); check the path") from error
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # A power cut can leave zeros at the end.
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace").rstrip("\0\x1a")
