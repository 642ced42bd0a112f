"""Keep a spreadsheet from running the text of a CSV file as a formula."""

import re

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
