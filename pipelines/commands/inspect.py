"""The `inspect` command: what is read from a dataset, and what is wrong with it."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from datetime import datetime, tzinfo
from pathlib import Path
from typing import TypedDict

import numpy as np

from plumeforge.cluster.storage import StoragePath
from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.contact_sheets import SHEET_FRAMES, draw_frame_sheet, draw_suspect_sheet
from plumeforge.pipelines.datasets.frames import Frame
from plumeforge.pipelines.datasets.mislabeled import find_mislabeled_negatives
from plumeforge.pipelines.datasets.options import ReadOptions
from plumeforge.pipelines.datasets.origins import compute_median_interval
from plumeforge.pipelines.datasets.path_layout import find_split
from plumeforge.pipelines.datasets.reading import DatasetReader
from plumeforge.pipelines.grouping import group_items
from plumeforge.pipelines.imaging.codecs import encode_png

logger = logging.getLogger(__name__)

UNKNOWN_CAMERA = "unknown"
MIN_CALENDAR_TIME = 1e8
"""A smaller time counts from the start of a video."""


class LabelCounts(TypedDict):
    smoke: int
    faint: int
    clear: int


class CameraTimeline(TypedDict):
    views: int
    sequences: int
    first: str | None
    last: str | None
    interval_s: float | None
    dark: int
    without_time: int


class DatasetReport(LabelCounts):
    format: str
    images: int
    fire_only: int
    boxes: int
    outlined: int
    classes: dict[str, int]
    cameras: dict[str, LabelCounts]
    timelines: dict[str, CameraTimeline]
    box_px: dict[str, dict[str, float]]
    duplicates: int
    duplicates_across_splits: list[list[str]]
    clear_frames_examined: int
    clear_but_may_hold_smoke: list[str]
    problems: list[dict[str, str]]


def inspect(
    dataset: str | Path,
    *,
    smoke_classes: Iterable[str] = (),
    sheet: str | Path | None = None,
    suspects_sheet: str | Path | None = None,
    time_zone: str | None = None,
    path_pattern: str | None = None,
) -> DatasetReport:
    """Report the counts, cameras, box sizes, duplicates, suspect clear frames and problems of `dataset`.

    `sheet` is a new PNG file for a contact sheet, and `suspects_sheet` one for the frames in
    `clear_but_may_hold_smoke`. The other parameters are those of `read_dataset`.
    """
    for path in filter(None, (sheet, suspects_sheet)):
        if Path(path).expanduser().exists():
            raise InputError(f"{path}: already exists and won't be overwritten")
    options = ReadOptions(tuple(smoke_classes), time_zone, path_pattern)
    contents = DatasetReader(dataset, options).read()
    frames = contents.frames
    frames_by_camera = dict(sorted(group_items(frames, lambda frame: frame.camera or UNKNOWN_CAMERA).items()))
    duplicate_groups = [
        group for group in group_items(frames, lambda frame: frame.image_digest).values() if len(group) > 1
    ]
    search = find_mislabeled_negatives(frames)
    if sheet and frames:
        stride = max(1, len(frames) // SHEET_FRAMES)
        StoragePath.parse(sheet).write(encode_png(draw_frame_sheet(frames[::stride])))
    if suspects_sheet and search.suspects:
        StoragePath.parse(suspects_sheet).write(encode_png(draw_suspect_sheet(search.suspects)))
    elif suspects_sheet:
        logger.info("No clear frame seems to hold smoke, so %s is not written", suspects_sheet)
    zone = options.load_time_zone()
    return {
        "format": contents.format,
        "images": len(frames),
        **_count_labels(frames),
        "fire_only": sum(frame.fire_only for frame in frames),
        "boxes": sum(len(frame.boxes) for frame in frames),
        "outlined": sum(frame.has_outline for frame in frames),
        "classes": contents.classes,
        "cameras": {camera: _count_labels(group) for camera, group in frames_by_camera.items()},
        "timelines": {camera: _summarize_timeline(group, zone) for camera, group in frames_by_camera.items()},
        "box_px": _summarize_box_sizes(frames),
        "duplicates": sum(len(group) - 1 for group in duplicate_groups),
        "duplicates_across_splits": [
            [frame.name for frame in group]
            for group in duplicate_groups
            if len({find_split(frame.name) for frame in group}) > 1
        ],
        "clear_frames_examined": search.examined_count,
        "clear_but_may_hold_smoke": [suspect.frame.name for suspect in search.suspects],
        "problems": [asdict(problem) for problem in contents.problems],
    }


def _count_labels(frames: Iterable[Frame]) -> LabelCounts:
    counts = Counter(frame.label for frame in frames)
    return {"smoke": counts["smoke"], "faint": counts["faint"], "clear": counts["clear"]}


def _summarize_timeline(frames: Sequence[Frame], zone: tzinfo) -> CameraTimeline:
    """Summarize one camera's frames. The interval is between frames of one view, as the alarm logic sees them."""
    times = [frame.time for frame in frames if frame.time is not None and frame.time >= MIN_CALENDAR_TIME]
    frames_by_view = group_items(frames, lambda frame: frame.view)
    view_intervals_s = [
        compute_median_interval(frame.time for frame in group if frame.time is not None)
        for group in frames_by_view.values()
    ]
    intervals_s = list(filter(None, view_intervals_s))
    return {
        "views": len(frames_by_view),
        "sequences": len({frame.sequence for frame in frames if frame.sequence}),
        "first": datetime.fromtimestamp(min(times), zone).isoformat(timespec="seconds") if times else None,
        "last": datetime.fromtimestamp(max(times), zone).isoformat(timespec="seconds") if times else None,
        "interval_s": round(float(np.median(intervals_s)), 3) if intervals_s else None,
        "dark": sum(frame.is_dark for frame in frames),
        "without_time": len(frames) - len(times),
    }


def _summarize_box_sizes(frames: Iterable[Frame]) -> dict[str, dict[str, float]]:
    sizes_N2 = np.array([[x1 - x0, y1 - y0] for frame in frames for x0, y0, x1, y1 in frame.boxes])
    if not len(sizes_N2):
        return {}
    percentiles = np.percentile(sizes_N2, [0, 50, 100], axis=0).round(1).T.tolist()
    return {
        side: dict(zip(("least", "median", "most"), values, strict=True))
        for side, values in zip(("width", "height"), percentiles, strict=True)
    }
