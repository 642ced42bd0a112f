"""Read named columns from a CSV file, as a spreadsheet or a plant's historian saves it."""

import csv
import io
import itertools
import json
import numbers
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from parl_algos._base.messages import option
from parl_algos.data.cells import (
    CellError,
    as_flags,
    as_labels,
    as_numbers,
    decimal_mark,
    find_column,
    is_blank,
    same_name,
)
from parl_algos.data.log_times import Times, find_time_columns
from parl_algos.errors import InputError

_SEPARATORS = (",", ";", "\t", "|")
_HEAD_LINES = 200
_HEAD_BYTES = 1 << 22
_SAMPLE_ROWS = 20_000
_CHUNK_CELLS = 2_000_000
_FEWEST_SUMMANDS = 4
_RARE = 0.2


class _Header(NamedTuple):
    """Where a table begins, and how it is parted."""

    line: int
    separator: str
    names: list[str]
    widest_row: int


class CsvLog:
    """A file whose header has the columns ``wanted``. A title above the header is passed over.

    Raises:
        InputError: The file cannot be read, or has no such header.
    """

    def __init__(self, path: Path, wanted: Sequence[str]) -> None:
        self._path = path
        try:
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
        except OSError as error:
            raise InputError(f"it cannot be read ({error.strerror}); check the path") from error
        self._encoding = json.detect_encoding(head)
        text = io.StringIO(head.decode(self._encoding, "backslashreplace"), newline=None)
        self._header = _find_header(list(itertools.islice(text, _HEAD_LINES)), wanted)
        self._open_ended: set[int] = set()

    def read(
        self,
        numeric: Sequence[str],
        flags: Sequence[str],
        label: str | None,
        time: Sequence[str] | None,
        decimal: str | None,
    ) -> tuple[dict[str, np.ndarray], np.ndarray | None, Times | None]:
        """Return the ``numeric`` columns as float64, a number for each ``label``, and the times.

        The ``flags`` among them become bool. If ``time`` is None, its columns are looked for.

        Raises:
            InputError: A cell is empty, or holds no certain number. It names the line and column.
        """
        names = self._header.names
        positions = {name: find_column(name, names) for name in numeric}
        label_position = None if label is None else find_column(label, names)
        parts: dict[str, list[np.ndarray]] = {name: [] for name in numeric}
        label_parts = []
        known_labels: dict[object, int] = {}
        try:
            used = list(positions.values())
            decimal = decimal or self._decimal_mark(used)
            time_positions = self._time_positions(time, [*used, label_position])
            times = Times(" and ".join(repr(names[each]) for each in time_positions))
            for chunk in self._chunks(decimal, label_position):
                last_row = chunk.index[-1]
                if time_positions:
                    times.add(chunk[time_positions])
                for name, position in positions.items():
                    convert = as_flags if name in flags else as_numbers
                    parts[name].append(convert(chunk[position], decimal))
                if label_position is not None:
                    label_parts.append(as_labels(chunk[label_position], known_labels))
            self._check_no_cell_is_lacking()
        except CellError as error:
            place = f"line {self._line_of(error.row)}"
            if isinstance(error.column, numbers.Integral):
                place += f", column {names[int(error.column)]!r}"
            raise InputError(f"{place}: {error}") from None
        except (pd.errors.ParserError, csv.Error) as error:
            raise InputError(f"it is not a table ({str(error).strip()}); mend it there") from error
        if not parts[numeric[0]]:
            raise InputError(f"it has no rows below its header, on line {self._header.line}")
        columns = {name: np.concatenate(parts.pop(name)) for name in positions}
        if _ends_in_totals([columns[name] for name in numeric if name not in flags]):
            raise InputError(
                f"line {self._line_of(last_row)} holds the sums of the rows above it, and is no "
                "step; delete it"
            )
        labels = np.concatenate(label_parts) if label_parts else None
        return columns, labels, times if time_positions else None

    def _sample(self, rows: int) -> pd.DataFrame:
        with self._open() as file:
            return pd.read_csv(file, dtype=str, nrows=rows, **self._layout())

    def _decimal_mark(self, positions: list[int]) -> str:
        # Where semicolons part the cells, a point may as well group thousands.
        return decimal_mark(
            self._sample(_SAMPLE_ROWS)[positions], doubts_points=self._header.separator == ";"
        )

    def _time_positions(self, time: Sequence[str] | None, used: list[int | None]) -> list[Any]:
        names = self._header.names
        if time is not None:
            return [find_column(name, names) for name in time]
        unused = [position for position in range(len(names)) if position not in used]
        return find_time_columns(
            self._sample(_HEAD_LINES)[unused], [names[position] for position in unused]
        )

    def _chunks(self, decimal: str, label_position: int | None) -> Iterator[pd.DataFrame]:
        """Yield the rows that are not empty. Only one chunk's text is in memory at a time."""
        width = len(self._header.names)
        with self._open() as file:
            for chunk in pd.read_csv(
                file,
                decimal="." if decimal == self._header.separator else decimal,
                dtype=str if decimal == self._header.separator else {label_position: str},
                chunksize=max(_CHUNK_CELLS // width, 1),
                low_memory=False,
                **self._layout(),
            ):
                is_too_long = ~is_blank(chunk.iloc[:, width:])
                if is_too_long.any():
                    raise CellError(
                        chunk.index[is_too_long][0],
                        None,
                        f"it has more than the header's {width} cells. Put any cell that holds "
                        f"{self._header.separator!r} into double quotes",
                    )
                self._check_no_cell_holds_rows(chunk)
                rows = chunk[~is_blank(chunk)]
                if len(rows):
                    self._note_open_ends(rows)
                    yield rows

    def _check_no_cell_holds_rows(self, chunk: pd.DataFrame) -> None:
        """Two stray quotes make one cell of all the lines between them."""
        separator = self._header.separator
        in_a_row = len(self._header.names) - 1
        for position, column in chunk.select_dtypes(exclude=["number", "bool"]).items():
            for row, cell in zip(column.index, column.to_numpy(object), strict=True):
                has_lines = isinstance(cell, str) and "\n" in cell
                if has_lines and separator != " " and cell.count(separator) >= in_a_row:
                    problem = "a quote opens here, and takes in the rows below it. Remove it"
                    raise CellError(row, position, problem)

    def _note_open_ends(self, rows: pd.DataFrame) -> None:
        """A row that lacks a cell has its later ones in the wrong columns, and none in the last."""
        is_open = rows[len(self._header.names) - 1].isna()
        if is_open.mean() <= _RARE:
            self._open_ended.update(rows.index[is_open])

    def _check_no_cell_is_lacking(self) -> None:
        width = len(self._header.names)
        with self._open() as file:
            reader = csv.reader(file, delimiter=self._header.separator, skipinitialspace=True)
            lines = itertools.islice(reader, max(self._open_ended, default=-1) + 1)
            for row, cells in enumerate(lines):
                if row in self._open_ended and len(cells) < width:
                    problem = f"it has {len(cells)} cells, and the header {width}. Add the others"
                    raise CellError(row, None, problem)

    def _layout(self) -> dict[str, object]:
        return {
            "sep": self._header.separator,
            "header": None,
            # With a column to spare, a row that is too long shows.
            "names": range(self._header.widest_row + 1),
            "skipinitialspace": True,
            "skip_blank_lines": False,  # So that a row's index tells its line.
            "keep_default_na": False,
            "na_values": [""],
        }

    def _open(self) -> io.TextIOWrapper:
        """Return the text below the header."""
        file = self._path.open(encoding=self._encoding, errors="backslashreplace")
        for _ in range(self._header.line):
            file.readline()
        return file

    def _line_of(self, row: int) -> int:
        """Return the line on which a row begins. A quoted cell before it may span several."""
        with self._open() as file:
            reader = csv.reader(file, delimiter=self._header.separator, skipinitialspace=True)
            try:
                for _ in itertools.islice(reader, row):
                    pass
            except csv.Error:  # A cell is longer than this reader takes.
                return self._header.line + row + 1
            return self._header.line + reader.line_num + 1


def _ends_in_totals(columns: list[np.ndarray]) -> bool:
    """Say whether each column's last number is the sum of its others, beyond a coincidence."""
    are_sums = all(np.isclose(column[:-1].sum(), column[-1], rtol=1e-4) for column in columns)
    return are_sums and any(np.count_nonzero(column) > _FEWEST_SUMMANDS for column in columns)


def _find_header(lines: list[str], wanted: Sequence[str]) -> _Header:
    """Return the first line with all of ``wanted``, or name what the closest line lacks."""
    most_found = 0
    closest: list[str] = []
    numbered = list(enumerate(lines, 1))
    # Spaces come last, since the words of a title may be the columns' names.
    trials = [*itertools.product(numbered, _SEPARATORS), *itertools.product(numbered, " ")]
    for (number, line), separator in trials:
        names = _cells(line, separator)
        found = sum(any(same_name(name, each) for each in names) for name in wanted)
        if found == len(wanted):
            widest_row = max(len(_cells(row, separator)) for row in lines[number - 1 :])
            return _Header(number, separator, names, widest_row)
        if found > most_found:
            most_found = found
            closest = names
    if not closest:
        first_line = next((line.strip() for line in lines if line.strip()), "")
        raise InputError(
            f"it needs a header with the columns {', '.join(wanted)}, within its first "
            f"{_HEAD_LINES} lines, but begins with {first_line!r:.200}. It must be a CSV file, and "
            f"{option('obs')} and {option('action')} must name its columns"
        )
    for name in wanted:
        find_column(name, closest)
    raise InputError(f"its header must have the columns {', '.join(wanted)}")


def _cells(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]
