"""Keep a spreadsheet from running the text of a CSV file as a formula."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

from parl_algos._base.atomic import atomic_path

_FORMULA_STARTS = ("=", "+", "-", "@")
_NUMBER = re.compile(r"[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|-inf")


def as_cell(value: object) -> object:
    """Return ``value``, behind an apostrophe if its text would be taken for a formula."""
    text = str(value)
    is_formula = text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula and not _NUMBER.fullmatch(text) else value


def from_cell(cell: str) -> str:
    """Undo :func:`as_cell`."""
    return cell[1:] if as_cell(cell[1:]) == cell and cell else cell


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """Write a whole table atomically, with no cell that is taken for a formula."""
    with (
        atomic_path(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file, lineterminator="\n").writerows(map(as_cell, row) for row in rows)
