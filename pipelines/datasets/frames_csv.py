"""`frames.csv`: each frame's label, camera, site, view, sequence and time."""

import os
import re
from dataclasses import dataclass
from datetime import datetime, tzinfo
from pathlib import Path
from typing import NamedTuple

from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.csv_tables import CsvTable, read_table
from plumeforge.pipelines.datasets.file_names import normalize_filename

FILE_NAME = "frames.csv"
FILE_NAME_SPELLINGS = (FILE_NAME, "Frames.csv", "frames.CSV", "Frames.CSV", "FRAMES.csv", "FRAMES.CSV")
COLUMNS = ("label", "camera", "site", "sequence", "time", "seconds", "view", "fire_only")
PARENT_SEARCH_DEPTH = 3
SPREADSHEET_DAYS = range(36_526, 55_000)  # The years 2000 to 2050.
MIN_UNIX_MILLISECONDS = 1e11
MAX_UNIX_SECONDS = 1e10
YEAR_FIRST_DATE = re.compile(r"(\d{4})[-/.:](\d\d?)[-/.:](\d\d?)(?:[T _]+(\d\d?)(?=:))?")
COMPACT_TIME = re.compile(r"((?:19|20)\d{6})T?(\d{6})")
LABEL_SYNONYMS = {"labels", "class", "classname", "category", "target", "smoke", "hassmoke", "issmoke"}
TRUE_VALUES = ("1", "true", "yes")


class FrameRow(NamedTuple):
    label: str | None = None
    camera: str | None = None
    site: str | None = None
    view: str | None = None
    sequence: str | None = None
    time: float | None = None
    seconds: float | None = None
    fire_only: bool = False
    is_camera_blank: bool = False
    """Whether the file has a camera column that is empty in this row, which states that the camera is unknown."""


@dataclass(frozen=True)
class FrameTable:
    path: Path
    rows: dict[str, FrameRow]
    """By normalized absolute path."""


class FrameTableCache:
    """The `frames.csv` files under `root` and up to PARENT_SEARCH_DEPTH directories above it."""

    def __init__(self, root: Path, zone: tzinfo):
        self._root = root
        self._zone = zone
        self._top_directory = str([root, *root.parents[:PARENT_SEARCH_DEPTH]][-1]).rstrip("/")
        self._tables: dict[str, tuple[tuple[int, int], FrameTable]] = {}
        self._tables_by_directory: dict[str, list[FrameTable]] = {}

    def expire_lookups(self) -> None:
        """Make the next lookups check the file system. An unchanged file is not parsed again."""
        self._tables_by_directory.clear()

    def find_tables(self, directory: str) -> list[FrameTable]:
        """Return the tables that can describe files in `directory`, nearest first."""
        if directory not in self._tables_by_directory:
            is_top = len(directory) <= len(self._top_directory)
            inherited = [] if is_top else self.find_tables(directory.rpartition("/")[0])
            table = self._load_table(directory)
            self._tables_by_directory[directory] = [table, *inherited] if table else inherited
        return self._tables_by_directory[directory]

    def list_tables_under_root(self) -> list[FrameTable]:
        """Return the non-empty tables loaded so far that are not above the root."""
        return [table for _, table in self._tables.values() if table.rows and table.path.is_relative_to(self._root)]

    def _load_table(self, directory: str) -> FrameTable | None:
        candidates = (f"{directory}/{name}" for name in FILE_NAME_SPELLINGS)
        path = next(filter(os.path.isfile, candidates), None)
        if path is None:
            return None
        try:
            status = os.stat(path)
            version = (status.st_mtime_ns, status.st_size)
            if path not in self._tables or self._tables[path][0] != version:
                self._tables[path] = (version, read_frame_table(Path(path), self._zone))
        except (ValueError, OSError) as error:
            raise InputError(f"{path}: {error}") from error
        return self._tables[path][1]


def read_frame_table(path: Path, zone: tzinfo) -> FrameTable:
    """Parse a `frames.csv`. Times without a UTC offset are in `zone`."""
    table = read_table(path, lambda columns: "file" in columns)
    if table is None:
        raise InputError(f"{path}: no header row with a `file` column")
    for column in ("file", *COLUMNS):
        if table.columns.count(column) > 1:
            raise InputError(f"{path}: the header has more than one `{column}` column")
    synonyms = LABEL_SYNONYMS.intersection(table.columns)
    if synonyms and "label" not in table.columns:
        raise InputError(f"{path}: the column `{min(synonyms)}` is not read; name it `label` and write smoke or clear")
    directory = str(path.parent)
    rows: dict[str, FrameRow] = {}
    for location, cells in table.read_rows():
        if not cells.get("file"):
            continue
        row = _parse_row(table, cells, location, zone)
        key = normalize_filename(os.path.normpath(os.path.join(directory, cells["file"].replace("\\", "/"))))
        if rows.setdefault(key, row) != row:
            raise InputError(f"{location}: {cells['file']} is listed again with other values")
    times = [row.time for row in rows.values() if row.time is not None]
    if times and min(times) >= SPREADSHEET_DAYS.start and max(times) < SPREADSHEET_DAYS.stop:
        raise InputError(f"{path}: time {times[0]:g} looks like a spreadsheet's count of days; format it as a date")
    return FrameTable(path, rows)


def _parse_row(table: CsvTable, cells: dict[str, str], location: str, zone: tzinfo) -> FrameRow:
    try:
        time = _parse_time(table, cells["time"], zone) if cells.get("time") else None
    except (ValueError, OverflowError) as error:
        raise InputError(
            f"{location}: time is {cells['time']!r}; write Unix seconds or a date like 2024-07-31 14:05"
        ) from error
    try:
        seconds = table.parse_number(cells["seconds"]) if cells.get("seconds") else None
    except ValueError as error:
        raise InputError(f"{location}: seconds is {cells['seconds']!r}; write a number with no grouping") from error
    return FrameRow(
        label=cells.get("label", "").lower() or None,
        camera=cells.get("camera") or None,
        site=cells.get("site") or None,
        view=cells.get("view") or None,
        sequence=cells.get("sequence") or None,
        time=time,
        seconds=seconds,
        fire_only=cells.get("fireonly", "").lower() in TRUE_VALUES,
        is_camera_blank="camera" in table.columns and not cells.get("camera"),
    )


def _parse_time(table: CsvTable, text: str, zone: tzinfo) -> float:
    if date := YEAR_FIRST_DATE.match(text):
        year, month, day, hour = date.groups()
        clock = f"T{hour:0>2}" if hour else ""
        text = f"{year}-{month:0>2}-{day:0>2}{clock}{text[date.end() :]}".upper().replace(" UTC", "Z")
    elif compact := COMPACT_TIME.match(text):
        text = f"{compact[1]}T{compact[2]}{text[compact.end() :]}"
    else:
        return _parse_unix_time(table, text)
    timestamp = datetime.fromisoformat(text)
    return timestamp.replace(tzinfo=timestamp.tzinfo or zone).timestamp()


def _parse_unix_time(table: CsvTable, text: str) -> float:
    if "e" in text.lower():
        raise ValueError("a spreadsheet rounded the time, as in 1.53E+09")
    time = table.parse_number(text)
    if time >= MIN_UNIX_MILLISECONDS:
        time /= 1000
    if abs(time) >= MAX_UNIX_SECONDS:
        raise ValueError("the time is out of range")
    return time
