"""A lenient parser for numeric text tables, including manually edited files and spreadsheet exports."""

import csv
import math
import re
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ugg4d.io.files import wrap_read_errors
from ugg4d.io.limits import MAX_CAMERAS
from ugg4d.io.text import is_number, make_number_error, read_lines
from ugg4d.runtime.array_types import Float
from ugg4d.runtime.errors import UserError

_MAX_HEADER_LINES, _MAX_COLUMNS = 50, 200
_DELIMITERS = "\t;, "
_PUNCTUATION = str.maketrans("[]'\N{MINUS SIGN}\N{NO-BREAK SPACE}", '  "- ')
_SPREADSHEET_ERROR = r"(?:#(?:N/?[ADVB]|[^\s,;a-z]{2,20}[!?]|#{2,})|Err:\d+)"
"""Spreadsheet error values such as #N/A or #WERT!, in any locale."""
_COMMENT = re.compile(rf"(?:^|\s)(?!{_SPREADSHEET_ERROR}(?![^\s,;]))(?:#|//).*")
_VALUE = re.compile(rf"{_SPREADSHEET_ERROR}|[^\w\s;]*\d(?:[\deE]|[^\w\s;])*")
"""Matches a cell that is intended as a number, even if it does not parse."""


@dataclass
class _Column:
    values: array = field(default_factory=lambda: array("d"))
    has_numbers: bool = False
    first_error: tuple[int, str | None] | None = None
    """(line number, text) of the first non-numeric cell. The text is None if the cell is missing."""

    def add_cell(self, cell: str | None, line_number: int) -> None:
        try:
            self.values.append(float(cell or ""))
            self.has_numbers = True
        except ValueError:
            self.values.append(math.nan)
            self.has_numbers |= _is_value(cell or "")
            self.first_error = self.first_error or (line_number, cell)


@dataclass(frozen=True)
class Table:
    path: Path
    header: tuple[str, ...]
    """The last title and comment lines before the first data row."""
    delimiter: str
    columns: Sequence[_Column]

    @property
    def numeric_indices(self) -> list[int]:
        """Indices of the columns with at least one numeric cell."""
        return [index for index, column in enumerate(self.columns) if column.has_numbers]

    def get_values(self, indices: Sequence[int] | None = None) -> Float[np.ndarray, "N columns"]:
        """Return the columns at `indices`, by default the numeric ones. Only these are validated."""
        columns = [self.columns[index] for index in (self.numeric_indices if indices is None else indices)]
        if errors := [column.first_error for column in columns if column.first_error]:
            line_number, cell = min(errors, key=lambda error: error[0])
            if cell is None:
                raise UserError(f"{self.path}, line {line_number} does not have {len(columns)} values like the others")
            raise make_number_error(cell, f"{self.path}, line {line_number}")
        return np.column_stack([column.values for column in columns])


def read_table(path: Path) -> Table:
    """Read rows delimited by spaces, tabs, commas or semicolons, after any title and comment lines."""
    header: deque[str] = deque(maxlen=_MAX_HEADER_LINES)
    columns: list[_Column] = []
    delimiter, row_count, first_line, header_count = " ", 0, 0, 0
    for line_number, line in read_lines(path):
        with wrap_read_errors(f"{path}, line {line_number}", "a row"):
            text = _COMMENT.sub("", line).translate(_PUNCTUATION)
            cells = split_cells(text, delimiter)
            if not row_count or len(cells) != len(columns) or not all(map(is_number, cells)):
                best_delimiter = max(_DELIMITERS, key=lambda char: sum(map(_is_value, split_cells(text, char))))
                cells = split_cells(text, best_delimiter)
                if not any(cells) or ((not row_count or line[0] == "#") and not _is_data_row(cells)):
                    header_count += not row_count and any(cells)
                    if header_count > _MAX_HEADER_LINES:
                        break
                    if not row_count:
                        header.append(line[:4000])
                    continue
                delimiter = best_delimiter
        if row_count == MAX_CAMERAS or len(cells) > _MAX_COLUMNS:
            raise UserError(f"{path} exceeds the limit of {MAX_CAMERAS:,} rows and {_MAX_COLUMNS} columns")
        first_line = first_line or line_number
        for _ in cells[len(columns) :]:
            first_error = (first_line, None) if row_count else None
            columns.append(_Column(array("d", [math.nan]) * row_count, first_error=first_error))
        for index, column in enumerate(columns):
            column.add_cell(cells[index] if index < len(cells) else None, line_number)
        row_count += 1
    if not row_count:
        raise UserError(f"{path} contains no rows of numbers")
    return Table(path, tuple(header), delimiter, columns)


def split_cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        line = " ".join(word for word in line.split() if word.strip(",;"))
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(error) from None
    return [cell.strip(" \t,;") for cell in cells]


def _is_value(cell: str) -> bool:
    return is_number(cell) or _VALUE.fullmatch(cell) is not None


def _is_data_row(cells: list[str]) -> bool:
    """Accept rows with mistyped values too, so that a first row is not silently skipped as a header."""
    filled = [cell for cell in cells if cell.strip("#")]
    value_count = sum(map(_is_value, filled))
    return 0 < value_count == len(filled) or value_count > min(max(len(filled) / 2, 2), 6)
