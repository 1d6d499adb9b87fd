"""A bounded sample of an archive's clips, spread over cameras, days and hours.

Clips lie on a fixed grid in time and are ranked by hashes, so a few more frames change little of the sample.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import NamedTuple

from plumeforge.cluster.cache.hashing import hash_value
from plumeforge.pipelines.datasets.frames import Frame
from plumeforge.pipelines.datasets.origins import compute_median_interval
from plumeforge.pipelines.grouping import group_items
from plumeforge.pipelines.studies.archive import ArchiveItem, FrameArchive

HISTORY_CLIP_LENGTH = 16
"""At one frame a minute, this is twice the age of a detector's baseline reference."""
MIN_INTERVAL_S = 45
THINNED_INTERVAL_S = 60
GRID_UNIT_S = 80
"""Intervals are rounded up to this times a power of two. No usual interval is near a step, so jitter has no effect."""


class _Clip(NamedTuple):
    items: list[ArchiveItem]
    sequence: str | None
    day: int | None
    rank: str


def _cut_timed_clips(archive: FrameArchive, view_items: list[ArchiveItem], clip_length: int) -> list[_Clip]:
    """Cut one view's frames into clips, with at most about one frame a minute."""
    items = sorted(view_items, key=lambda item: item.time or 0)
    interval_s = compute_median_interval(item.time or 0 for item in items) or THINNED_INTERVAL_S
    if interval_s < MIN_INTERVAL_S:
        periods = group_items(items, lambda item: (item.time or 0) // THINNED_INTERVAL_S)
        items = [period[0] for period in periods.values()]
    duration_s = clip_length * GRID_UNIT_S * 2 ** max(0, math.ceil(math.log2(interval_s / GRID_UNIT_S)))

    clips = []
    for grid_index, clip_items in group_items(items, lambda item: int((item.time or 0) // duration_s)).items():
        first = clip_items[0]
        day = archive.get_day(first)
        # The frames of a sequence must be consecutive to serve as footage. Single frames are grouped by day.
        sequence = f"{first.view or first.camera or 'clip'}/{grid_index if clip_length > 1 else day}"
        clips.append(_Clip(clip_items, sequence, day, hash_value([first.camera, first.view, grid_index])))
    return clips


def _rank_clips(archive: FrameArchive, items: Sequence[ArchiveItem], clip_length: int) -> list[_Clip]:
    """Order the clips so that any prefix has about as many frames of every camera, from as many days as possible."""
    ranked = []
    for camera, camera_items in group_items(items, lambda item: item.camera).items():
        clips = [
            _Clip([item], item.sequence, None, hash_value(item.name)) for item in camera_items if item.time is None
        ]
        timed_items = (item for item in camera_items if item.time is not None)
        for view_items in group_items(timed_items, lambda item: item.view).values():
            clips += _cut_timed_clips(archive, view_items, clip_length)

        clips_by_day = group_items(sorted(clips, key=lambda clip: clip.rank), lambda clip: clip.day)
        days = sorted(clips_by_day, key=lambda day: hash_value([camera, day]))
        frame_count = 0
        for clip in chain.from_iterable(zip_longest(*(clips_by_day[day] for day in days))):
            if clip:
                ranked.append((frame_count, clip))
                frame_count += len(clip.items)
    return [clip for _, clip in sorted(ranked, key=lambda pair: (pair[0], pair[1].rank))]


def sample_frames(
    archive: FrameArchive, items: Sequence[ArchiveItem], max_count: int, clip_length: int = 1
) -> list[Frame]:
    """Return the usable frames of `items` or, if there are more than `max_count` items, a sample of that size.

    The sample consists of clips of about `clip_length` or more consecutive frames. Of the other clips, at most one
    frame is decoded, to tell whether it is dark.
    """
    if len(items) <= max_count:
        return archive.read_frames(items)
    remaining_clips = deque(_rank_clips(archive, items, clip_length))
    frames: list[Frame] = []
    while remaining_clips and len(frames) < max_count:
        # Clips are decoded in batches, which use every core.
        batch = []
        missing_count = max_count - len(frames)
        while remaining_clips and missing_count > 0:
            batch.append(remaining_clips.popleft())
            missing_count -= len(batch[-1].items)
        probes = [clip.items[len(clip.items) // 2] for clip in batch]
        archive.decode_items(probes)
        batch = [clip for clip, probe in zip(batch, probes, strict=True) if archive.is_usable(probe)]
        archive.decode_items(item for clip in batch for item in clip.items)
        for clip in batch:
            frames += [replace(frame, sequence=clip.sequence) for frame in archive.read_frames(clip.items)]
    return sorted(frames[:max_count], key=lambda frame: (frame.camera or "", frame.time or 0, frame.name))
