"""The resolver of each frame's camera, view, sequence and time: from `frames.csv`, the path, then EXIF."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from plumeforge.errors import InputError
from plumeforge.pipelines.class_names import SmokeClasses, is_class_directory
from plumeforge.pipelines.datasets.file_names import escape_undecodable, normalize_filename
from plumeforge.pipelines.datasets.frames_csv import FrameRow, FrameTable, FrameTableCache
from plumeforge.pipelines.datasets.options import ReadOptions
from plumeforge.pipelines.datasets.path_layout import (
    DATE_DIRECTORY,
    NUMERIC_DIRECTORY,
    DirectoryLayout,
    find_channels,
    find_view_names,
    parse_directories,
)
from plumeforge.pipelines.datasets.timestamps import find_path_time
from plumeforge.pipelines.imaging.codecs import read_exif_time

# A sequence ends at a gap of GAP_INTERVALS times its view's median interval, clamped to these bounds.
GAP_INTERVALS = 10
MIN_GAP_S = 15 * 60
MAX_GAP_S = 3 * 3600
DEFAULT_OPTIONS = ReadOptions()


@dataclass(frozen=True, slots=True)
class FrameOrigin:
    """Where and when a frame was captured. An unknown value is None."""

    camera: str | None = None
    site: str | None = None
    view: str | None = None
    """One fixed framing of the camera."""
    sequence: str | None = None
    time: float | None = None
    """Unix seconds."""
    seconds: float | None = None
    """Since the plume first showed."""
    label: str | None = None
    """As `frames.csv` states it."""
    fire_only: bool = False


class _Directory(NamedTuple):
    layout: DirectoryLayout
    tables: list[FrameTable]
    """The `frames.csv` files that apply, nearest first."""


class OriginResolver:
    """Resolves files under the absolute path `root`, without decoding images or reading label files.

    `class_directories` are additional directory names that are classes, and so name no camera.
    If `use_tables` is false, `frames.csv` is ignored.
    """

    def __init__(
        self,
        root: Path,
        options: ReadOptions = DEFAULT_OPTIONS,
        class_directories: Collection[str] = (),
        *,
        use_tables: bool = True,
    ):
        self.root = root
        self._use_tables = use_tables
        self._zone = options.load_time_zone()
        self._pattern = options.compile_path_pattern()
        self._classes = SmokeClasses(options.smoke_classes)
        self._class_directories = class_directories
        self._tables = FrameTableCache(root, self._zone)
        self._root_length = len(str(root).rstrip("/"))
        undated_root = _remove_date_directories(root)
        self._is_root_dated = any(map(DATE_DIRECTORY.fullmatch, root.parts[len(undated_root.parts) :]))
        self._time_search_index = len(str(undated_root)) if self._is_root_dated else self._root_length

    def resolve(self, path: Path) -> FrameOrigin:
        """Return the origin of one file. `sequence` is None unless `frames.csv` or the path pattern states it.

        A `frames.csv` that changed is read again. An invalid or partly written one raises InputError.
        """
        self._tables.expire_lookups()
        return self._resolve_file(path, self._load_directory(str(path).rpartition("/")[0]))

    def resolve_all(self, paths: Iterable[Path]) -> list[FrameOrigin]:
        """Return the origins of `paths` in order, with the frames of each view split into sequences."""
        self._tables.expire_lookups()
        directories: dict[str, _Directory] = {}
        origins = []
        for path in paths:
            parent = str(path).rpartition("/")[0]
            if parent not in directories:
                directories[parent] = self._load_directory(parent)
            origin = self._resolve_file(path, directories[parent])
            if origin.time is None and origin.sequence is None:
                origin = replace(origin, sequence=self._get_untimed_sequence(path, directories[parent].layout))
            origins.append(origin)
        return assign_sequences(origins)

    def parse_time(self, text: str) -> float | None:
        """Return the Unix time in a date or a file name that is not on the disk, or None if it has none."""
        path_time = find_path_time(text, "", self._zone)
        return path_time.time if path_time else None

    def check_settings_apply(self, paths: Sequence[Path]) -> None:
        """Raise InputError if the path pattern, or a `frames.csv` under the root, applies to none of `paths`."""
        if not paths:
            return
        if self._pattern and not any(self._pattern.match_path(str(path), self._zone) for path in paths):
            raise InputError(f"path_pattern={self._pattern.pattern!r} matches no file, such as {paths[0]}")
        tables = self._tables.list_tables_under_root()
        keys = {normalize_filename(str(path)) for path in paths} if tables else set()
        for table in tables:
            if keys.isdisjoint(table.rows):
                raise InputError(f"{table.path}: none of its files exists; give each path relative to its directory")

    def list_stated_labels(self) -> set[str]:
        """Return the labels in the `frames.csv` files under the root, including those of missing files."""
        tables = self._tables.list_tables_under_root()
        return {row.label for table in tables for row in table.rows.values() if row.label}

    def _load_directory(self, directory: str) -> _Directory:
        names = escape_undecodable(directory[self._root_length :]).split("/")[1:]
        layout = parse_directories(names, self._is_class_directory, self._is_root_dated)
        return _Directory(layout, self._tables.find_tables(directory) if self._use_tables else [])

    def _is_class_directory(self, name: str) -> bool:
        return name in self._class_directories or is_class_directory(name, self._classes)

    @staticmethod
    def _get_untimed_sequence(path: Path, layout: DirectoryLayout) -> str | None:
        return "/".join(filter(None, [layout.sequence, *find_channels(path.stem)])) or None

    def _resolve_file(self, path: Path, directory: _Directory) -> FrameOrigin:
        row = FrameRow()
        if directory.tables:
            key = normalize_filename(str(path))
            row = next((table.rows[key] for table in directory.tables if key in table.rows), row)
        match = self._pattern.match_path(escape_undecodable(str(path)), self._zone) if self._pattern else None
        stated = match.names if match else {}
        inferred_time, onset_offset_s, file_names = self._parse_file_name(path)
        camera = row.camera or stated.get("camera")
        if not camera and directory.layout.names and not row.is_camera_blank:
            camera = directory.layout.names[0]
        sequence = row.sequence or stated.get("sequence")
        stated_view = row.view or stated.get("view")
        if stated_view:
            view_names = [stated_view.removeprefix(f"{camera}/")]
        elif match and camera:  # The pattern accounts for the rest of the path.
            view_names = []
        else:
            view_names = _infer_view_names(directory.layout, file_names, camera, sequence)
        times = (row.time, match.time if match else None, inferred_time)
        time = next((value for value in times if value is not None), None)
        return FrameOrigin(
            camera=camera,
            site=row.site or stated.get("site") or camera,
            view="/".join(dict.fromkeys(filter(None, [camera, *view_names]))) or None,
            sequence=sequence,
            time=read_exif_time(path, self._zone) if time is None else time,
            seconds=onset_offset_s if row.seconds is None else row.seconds,
            label=row.label,
            fire_only=row.fire_only,
        )

    def _parse_file_name(self, path: Path) -> tuple[float | None, float | None, list[str]]:
        """Return the time in `path`, its offset from the plume's onset, and the view names in its file name."""
        text, dot, extension = str(path).rpartition(".")
        stem_index = text.rfind("/") + 1
        stem = escape_undecodable(text[stem_index:])
        path_time = find_path_time(text, dot + extension, self._zone, self._time_search_index)
        if path_time and path_time.end > stem_index:
            prefix = escape_undecodable(text[stem_index : path_time.start])
            suffix = escape_undecodable(text[path_time.end :])
            return path_time.time, path_time.onset_offset_s, find_view_names(prefix, suffix)
        channels = find_channels(stem)
        # A directory's time is shared by its files, so it is not the time of a file that has a counter.
        if path_time and (channels or not any(map(str.isdigit, stem))):
            return path_time.time, None, find_view_names("", stem)
        return None, None, channels


def _infer_view_names(
    layout: DirectoryLayout, file_names: list[str], camera: str | None, stated_sequence: str | None
) -> list[str]:
    """Return the names in a path that tell one view of `camera` from its others."""
    first_index = layout.names.index(camera) + 1 if camera in layout.names else 0
    names = [*layout.names[first_index:], layout.channel, *file_names]
    if not layout.names:  # Sequences that share one directory may be simultaneous.
        names.append(stated_sequence)
    return list(filter(None, names))


def _remove_date_directories(path: Path) -> Path:
    """Remove the trailing numeric directories of a path such as north/2024/07, and Dahua's `jpg` among them."""
    while NUMERIC_DIRECTORY.fullmatch(path.name) or path.name.lower() == "jpg":
        path = path.parent
    return path


def assign_sequences(origins: Sequence[FrameOrigin]) -> list[FrameOrigin]:
    """Give a sequence to each origin that has a time and no sequence, splitting each view at gaps in time."""
    times_by_view: dict[str | None, dict[int, float]] = defaultdict(dict)
    for index, origin in enumerate(origins):
        if origin.time is not None and origin.sequence is None:
            times_by_view[origin.view][index] = origin.time
    assigned = list(origins)
    for view, times in times_by_view.items():
        runs = _split_at_gaps(times)
        for run in runs:
            start = datetime.fromtimestamp(times[run[0]], UTC).strftime("%Y%m%dT%H%M%SZ")
            sequence = view if view and len(runs) == 1 else "/".join(filter(None, [view, start]))
            for index in run:
                assigned[index] = replace(origins[index], sequence=sequence)
    return assigned


def compute_median_interval(times: Iterable[float]) -> float | None:
    """Return the median of the seconds between consecutive distinct `times`, or None if there is only one."""
    intervals = [later - earlier for earlier, later in pairwise(sorted(set(times)))]
    return statistics.median_low(intervals) if intervals else None


def _split_at_gaps(times: dict[int, float]) -> list[list[int]]:
    """Group the keys of `times` into runs, each in time order."""
    interval_s = compute_median_interval(times.values()) or 0
    max_gap_s = min(max(GAP_INTERVALS * interval_s, MIN_GAP_S), MAX_GAP_S)
    runs: list[list[int]] = []
    for index in sorted(times, key=times.__getitem__):
        if not runs or times[index] - times[runs[-1][-1]] > max_gap_s:
            runs.append([])
        runs[-1].append(index)
    return runs
