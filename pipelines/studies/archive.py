"""Directories of clear footage, listed without decoding. A frame is decoded on first use, and only once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from plumeforge.cluster.cache.hashing import hash_value
from plumeforge.pipelines.datasets.file_index import ReadError
from plumeforge.pipelines.datasets.frames import Dataset, Frame
from plumeforge.pipelines.datasets.options import ReadOptions
from plumeforge.pipelines.datasets.origins import FrameOrigin
from plumeforge.pipelines.datasets.reading import DatasetEntry, DatasetReader
from plumeforge.pipelines.grouping import group_items

DAYLIGHT_PROBE_INTERVAL_S = 1200


@dataclass(eq=False, slots=True)
class ArchiveItem:
    """One frame of an archive, which may not be decoded yet."""

    directory_index: int
    name: str
    camera: str | None
    view: str | None
    sequence: str | None
    time: float | None
    pending_entry: DatasetEntry | None = None
    frame: Frame | None = None
    """None until `pending_entry` is decoded, and afterwards if it is unreadable."""


def select_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` evenly spaced `items`."""
    count = min(max_count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


class FrameArchive:
    """The frames under `paths`, except those under `skip`. Videos and Parquet tables are decoded at once.

    With several paths, a frame whose own path names no camera takes its directory's name as its camera.
    """

    def __init__(self, paths: Sequence[Path], options: ReadOptions, skip: Path | None = None):
        self._paths = paths
        self._zone = options.load_time_zone()
        self._readers = [DatasetReader(path, options, skip) for path in paths]
        self._datasets: list[Dataset] = []
        self._problems: list[dict[ReadError, None]] = []
        self.items: list[ArchiveItem] = []
        listed_paths: set[Path] = set()
        for index, reader in enumerate(self._readers):
            entries = [entry for entry in reader.entries if entry.path not in listed_paths]
            listed_paths.update(entry.path for entry in entries)
            self._add_directory(index, entries)

        self._includes_dark = False
        # An archive of nothing but night is used as it is.
        self._includes_dark = not any(self.iterate_daylight(self.items))

    def __str__(self) -> str:
        return ", ".join(map(str, self._paths))

    def _add_directory(self, index: int, entries: list[DatasetEntry]) -> None:
        dataset = self._readers[index].read(entry for entry in entries if entry.kind != "image")
        self._datasets.append(dataset)
        self._problems.append(dict.fromkeys(dataset.problems))
        for entry in entries:
            if entry.kind == "image":
                self._add_item(index, entry.name, entry.origin).pending_entry = entry
        for frame in dataset.frames:
            self._set_frame(self._add_item(index, frame.name, frame), frame)

    def _add_item(self, directory_index: int, name: str, origin: FrameOrigin | Frame) -> ArchiveItem:
        camera = origin.camera
        if camera is None and len(self._paths) > 1:
            camera = self._datasets[directory_index].root.name
        item = ArchiveItem(directory_index, name, camera, origin.view, origin.sequence, origin.time)
        self.items.append(item)
        return item

    @staticmethod
    def _set_frame(item: ArchiveItem, frame: Frame | None) -> None:
        item.pending_entry = None
        item.frame = frame and replace(frame, camera=item.camera)

    def decode_items(self, items: Iterable[ArchiveItem]) -> None:
        """Decode those `items` that have not been decoded."""
        pending = (item for item in items if item.pending_entry)
        for index, group in group_items(pending, lambda item: item.directory_index).items():
            dataset = self._readers[index].read(item.pending_entry for item in group if item.pending_entry)
            self._problems[index] |= dict.fromkeys(dataset.problems)
            frames_by_name = {frame.name: frame for frame in dataset.frames}
            for item in group:
                self._set_frame(item, frames_by_name.get(item.name))

    def is_usable(self, item: ArchiveItem, *, includes_dark: bool = False) -> bool:
        """Return whether `item` is readable, clear and, unless `includes_dark` or all frames are dark, in daylight."""
        self.decode_items([item])
        frame = item.frame
        if frame is None or frame.label != "clear" or frame.fire_only:
            return False
        return includes_dark or self._includes_dark or not frame.is_dark

    def read_frames(self, items: Sequence[ArchiveItem], *, includes_dark: bool = False) -> list[Frame]:
        """Return the frames of the usable `items`."""
        self.decode_items(items)
        return [item.frame for item in items if item.frame and self.is_usable(item, includes_dark=includes_dark)]

    def iterate_daylight(self, items: Iterable[ArchiveItem]) -> Iterator[list[ArchiveItem]]:
        """Yield the periods of `items` whose first, middle or last frame is usable, in an order set by a hash."""

        def get_period(item: ArchiveItem) -> tuple[str | None, float | str]:
            return item.camera, item.name if item.time is None else item.time // DAYLIGHT_PROBE_INTERVAL_S

        periods = group_items(items, get_period)
        for key in sorted(periods, key=hash_value):
            period = periods[key]
            if any(self.is_usable(period[index]) for index in (len(period) // 2, 0, -1)):
                yield period

    def get_day(self, item: ArchiveItem) -> int | None:
        """Return the ordinal of the local date of `item`, or None if it has no time."""
        return None if item.time is None else datetime.fromtimestamp(item.time, self._zone).toordinal()

    def list_datasets(self) -> list[Dataset]:
        """Return, for each directory, the frames decoded so far and the problems met."""
        decoded = group_items(self.items, lambda item: item.directory_index)
        return [
            replace(dataset, frames=[item.frame for item in decoded[index] if item.frame], problems=list(problems))
            for index, (dataset, problems) in enumerate(zip(self._datasets, self._problems, strict=True))
            if index in decoded
        ]
