"""The cells of a log's table: its columns' names, and numbers as people and programs spell them."""

import unicodedata
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from parl_algos._base.checks import suggestion
from parl_algos._base.messages import option
from parl_algos.errors import InputError

_FLAGS = {"true": "1", "yes": "1", "on": "1", "false": "0", "no": "0", "off": "0"}
_NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?"
_DOUBTFUL = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"  # 1,234 is over a thousand, or just over one.
_GAPS = " '\u2019\u00a0\u202f"
_OTHER_MARK = {".": ",", ",": "."}


class CellError(InputError):
    """A cell cannot be used. Whoever knows the table says where ``row`` and ``column`` are."""

    def __init__(self, row: int, column: Hashable, problem: str) -> None:
        super().__init__(problem)
        self.row = row
        self.column = column


def same_name(first: object, second: object) -> bool:
    """Say whether two names differ at most in letter case, and in spaces for underscores."""
    return _plain(first) == _plain(second)


def find_column(name: str, names: Sequence[object]) -> int:
    """Return the position of a column: as it is spelled, or else as it may have been retyped."""
    exact = [i for i, each in enumerate(names) if each == name]
    found = exact or [i for i, each in enumerate(names) if same_name(name, each)]
    if len(found) > 1:
        raise InputError(f"{len(found)} columns are named {name!r}; rename all but one")
    if not found:
        known = [str(each) for each in names if each != ""]
        hint = suggestion(name, known)
        if any("\\x" in each for each in known):
            hint += " The header is not UTF-8; save the file as CSV UTF-8."
        raise InputError(f"it has no column {name!r}, only {', '.join(known):.500}.{hint}")
    return found[0]


def is_blank(table: pd.DataFrame) -> np.ndarray:
    """Return bool ``[N]``: which rows have nothing but white space."""
    blank = table.select_dtypes("number").isna().all(axis=1).to_numpy(copy=True)
    for _, column in table.select_dtypes(exclude="number").items():
        blank[blank] = (as_text(column[blank]) == "").to_numpy()
    return blank


def decimal_mark(table: pd.DataFrame, *, doubts_points: bool) -> str:
    """Return the mark of the first number in a table of text that can be read only one way.

    Raises:
        CellError: There is none, and a number could be read in two.
    """
    doubt = None
    for name, column in table.items():
        text = as_text(column)
        is_doubtful = text.str.fullmatch(_DOUBTFUL)
        for mark, other in _OTHER_MARK.items():
            with_mark = rf"[+-]?[0-9{other}{_GAPS}]*[{mark}][0-9]+(?:e[+-]?[0-9]+)?"
            if (text.str.fullmatch(with_mark) & ~is_doubtful).any():
                return mark
        if not doubts_points:
            is_doubtful &= text.str.contains(",")
        if doubt is None and is_doubtful.any():
            row = is_doubtful.idxmax()
            doubt = CellError(
                row,
                name,
                f"{text[row]!r} may have decimals or thousands, and no other number tells which. "
                f"Name the decimal mark: {option('decimal', ',')} or {option('decimal', '.')}",
            )
    if doubt is not None:
        raise doubt
    return "."


def as_numbers(column: pd.Series, decimal: str) -> np.ndarray:
    """Return finite float64 ``[N]``. True, yes and on are 1, and false, no and off are 0.

    Raises:
        CellError: A cell holds anything else.
    """
    if pd.api.types.is_numeric_dtype(column):
        numbers = column.to_numpy(np.float64, na_value=np.nan)
    else:
        numbers = _parse(as_text(column), decimal)
    is_wrong = ~np.isfinite(numbers)
    if is_wrong.any():
        first = int(is_wrong.argmax())
        cell = as_text(column.iloc[[first]], lower=False).iloc[0]
        problem = f"expected a number such as -12{decimal}5, got {cell!r:.80}"
        if not cell:
            problem = "the number is missing"
        remedy = "Mend it, or delete the row, and begin a new episode at the gap"
        if is_wrong.sum() > max(len(column) / 2, 1):
            remedy = "Most of the column is like that. Give each label a number, and remove units"
        elif is_wrong.sum() > 1:
            remedy += f". At least {is_wrong.sum() - 1:,} more cells of the column hold no number"
        raise CellError(column.index[first], column.name, f"{problem}. {remedy}")
    return numbers


def as_flags(column: pd.Series, decimal: str) -> np.ndarray:
    """Return bool ``[N]``.

    Raises:
        CellError: A cell is neither true nor false.
    """
    numbers = as_numbers(column, decimal)
    is_wrong = (numbers != 0) & (numbers != 1)
    if is_wrong.any():
        first = int(is_wrong.argmax())
        problem = f"expected true, false, 1 or 0, got {numbers[first]:g}"
        raise CellError(column.index[first], column.name, problem)
    return numbers == 1


def as_labels(column: pd.Series, known: dict[object, int]) -> np.ndarray:
    """Return int64 ``[N]``: each label's number in ``known``, which gains those that are new.

    Raises:
        CellError: A cell is empty.
    """
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    labels = as_text(pd.Series(distinct), lower=False).tolist()
    if "" in labels:
        row = column.index[(codes == labels.index("")).argmax()]
        raise CellError(row, column.name, "the episode is missing. Name it in every row")
    numbers = np.array([known.setdefault(label, len(known)) for label in labels], np.int64)
    return numbers[codes]


def _plain(name: object) -> str:
    text = unicodedata.normalize("NFKC", str(name)).casefold()
    return "_".join(text.split())


def as_text(column: pd.Series, *, lower: bool = True) -> pd.Series:
    """Return each cell without its padding, and an empty one as ``""``."""
    text = column.astype(object).where(column.notna(), "").astype(str).str.strip()
    if not lower:
        return text
    return text.str.lower().str.replace("\u2212", "-")  # Some spreadsheets' minus sign.


def _parse(text: pd.Series, decimal: str) -> np.ndarray:
    """Return NaN for what is no number with this ``decimal`` mark."""
    gap = f"[{_OTHER_MARK[decimal]}{_GAPS}]"
    in_thousands = rf"[+-]?[1-9][0-9]{{0,2}}(?:{gap}[0-9]{{3}})+(?:[{decimal}][0-9]*)?"
    has_gap = text.str.contains(gap)
    is_misplaced = has_gap & ~text.str.fullmatch(in_thousands)
    plain = text.str.replace(gap, "", regex=True).str.replace(decimal, ".").replace(_FLAGS)
    is_number = plain.str.fullmatch(_NUMBER) & ~is_misplaced
    return plain.where(is_number, "nan").to_numpy(object).astype(np.float64)
