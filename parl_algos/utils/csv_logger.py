"""Rows of results in a CSV file."""

import csv
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from parl_algos._base.files import as_cell
from parl_algos.errors import InputError

__all__ = ["CSVLogger"]


class CSVLogger:
    """Write a row for each dict to ``output_file``, which the first row replaces."""

    def __init__(self, output_file: str | os.PathLike[str]) -> None:
        self._path = Path(output_file).absolute()
        self._columns: list[str] | None = None
        self._lock = threading.Lock()

    def log_dict(self, result: Mapping[str, Any]) -> None:
        """Write a row at once. The keys of the first are the columns.

        Text that a spreadsheet would run as a formula, such as ``=1+1``, gets a leading apostrophe.

        Raises:
            InputError: The keys differ from those of the first row.
        """
        with self._lock:
            first, columns = self._columns is None, self._columns or list(result)
            if set(result) != set(columns):
                raise InputError(f"result must have the keys {columns}, got {list(result)}")
            with self._path.open("w" if first else "a", newline="", encoding="utf-8") as file:
                writer = csv.writer(file)
                if first:
                    writer.writerow(map(as_cell, columns))
                writer.writerow(as_cell(result[column]) for column in columns)
            self._columns = columns

    def flush(self) -> None:
        """Do nothing: no row is ever pending."""

    def close(self) -> None:
        """Do nothing: the file is closed after each row."""
