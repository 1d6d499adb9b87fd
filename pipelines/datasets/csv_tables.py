"""CSV files as spreadsheets save them: any common delimiter, title rows, decimal commas."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.label_files import read_text

DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 20
MAX_LINES_PER_ROW = 50
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "'")
GROUPED_NUMBER = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class CsvTable:
    path: Path
    lines: list[str]
    first_row_index: int
    delimiter: str
    columns: list[str]
    """Normalized by `normalize_column_name`."""

    def read_rows(self) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield each non-empty row's location, for error messages, and its cells by column."""
        lines = enumerate(self.lines[self.first_row_index :], self.first_row_index + 1)
        for line_number, line in lines:
            location = f"{self.path}, line {line_number}"
            cells = self._split_row(line, (text for _, text in lines), location)
            if any(cells[len(self.columns) :]):
                raise InputError(f"{location}: {len(cells)} cells, but the header has {len(self.columns)}")
            is_repeated_header = all(
                normalize_column_name(cell) == column for cell, column in zip(cells, self.columns, strict=False)
            )
            if any(cells) and not is_repeated_header:
                values = (cell.removeprefix("'") for cell in cells)
                yield location, dict(zip(self.columns, values, strict=False))

    def _split_row(self, line: str, next_lines: Iterator[str], location: str) -> list[str]:
        """Split a row. A quoted cell may continue in `next_lines`, but may not consume a line that looks like a row."""
        for _ in range(MAX_LINES_PER_ROW):
            cells = _split_cells(line, self.delimiter)
            if cells is not None:
                return cells
            next_line = next(next_lines, None)
            if next_line is None or next_line.count(self.delimiter) >= len(self.columns) - 1:
                break
            line = f"{line} {next_line}"
        raise InputError(f"{location}: a quote is not closed")

    def parse_number(self, text: str) -> float:
        """Parse a cell. Raise ValueError if it is not finite, or if its separator may group thousands."""
        decimal_mark = "," if self.delimiter == ";" else "."
        if GROUPED_NUMBER.fullmatch(text) and decimal_mark not in text:
            raise ValueError(f"{text!r} is ambiguous")
        value = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        if not math.isfinite(value):
            raise ValueError(f"{text!r} is not finite")
        return value


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _split_cells(line: str, delimiter: str) -> list[str] | None:
    """Split one line into stripped cells, or return None if a quote is not closed."""
    if '"' not in line:
        return [cell.strip() for cell in line.split(delimiter)]
    try:
        cells = next(csv.reader([f"{line}\n"], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return None
    return None if cells[-1].endswith("\n") else [cell.strip() for cell in cells]


def read_table(path: Path, is_header: Callable[[list[str]], bool]) -> CsvTable | None:
    """Read `path`, or return None if `is_header` accepts the column names of none of its first rows."""
    lines = unicodedata.normalize("NFC", read_text(path)).split("\n")
    for index, line in enumerate(lines[:MAX_TITLE_ROWS]):
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            columns = [normalize_column_name(cell) for cell in line.split(delimiter)]
            if is_header(columns):
                return CsvTable(path, lines, index + 1, delimiter, columns)
    return None


def format_row(cells: Iterable[object]) -> str:
    """Format one CSV line. A leading apostrophe keeps a spreadsheet from evaluating text as a formula."""
    escaped_cells = []
    for cell in cells:
        if isinstance(cell, str):
            cell = " ".join(cell.splitlines())
            cell = f"'{cell}" if cell.startswith(FORMULA_PREFIXES) else cell
        escaped_cells.append(cell)
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(escaped_cells)
    return line.getvalue()
