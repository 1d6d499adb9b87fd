"""Dividing clear footage into frames to train on and frames to calibrate thresholds on."""

import math
import statistics
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain, islice
from typing import NamedTuple

from plumeforge.cluster.cache.hashing import hash_value
from plumeforge.pipelines.datasets.frames import Frame
from plumeforge.pipelines.grouping import group_items
from plumeforge.pipelines.recipes.evaluation import ThresholdSettings
from plumeforge.pipelines.studies.archive import ArchiveItem, FrameArchive, select_evenly
from plumeforge.pipelines.studies.clip_sampling import HISTORY_CLIP_LENGTH, sample_frames

MIN_PERIOD_FRAME_COUNT = 12
"""A day or a block with fewer daylight frames cannot calibrate a camera."""
SUFFICIENT_FRAME_COUNT = 100
MIN_DAY_LENGTH_RATIO = 0.5
GAP_S = 1800
MAX_SINGLE_FRAME_COUNT = 100
MIN_ABSOLUTE_TIME_S = 10**8
"""A smaller time is an offset into a video, and identifies no frame."""


class BackgroundSplit(NamedTuple):
    training: list[Frame]
    held_out: list[Frame]


class _HeldOutPeriod(NamedTuple):
    items: list[ArchiveItem]
    gap_s: float
    """Frames this near to the period resemble it too much to be trained on."""


def split_held_out(frames: Sequence[Frame], fraction: float) -> BackgroundSplit:
    """Hold out the latest `fraction` of every sequence."""
    ordered = sorted(frames, key=lambda frame: (frame.time or 0, frame.name))
    held_out = []
    for sequence in group_items(ordered, lambda frame: frame.sequence).values():
        training_count = max(1, math.floor(len(sequence) * (1 - fraction)))
        held_out += sequence[training_count:]
    return _separate_frames(frames, held_out)


def _separate_frames(frames: Sequence[Frame], held_out: list[Frame]) -> BackgroundSplit:
    """Remove the images of `held_out` from `frames`. If none would remain, hold out nothing."""
    held_out_digests = {frame.image_digest for frame in held_out}
    training = [frame for frame in frames if frame.image_digest not in held_out_digests]
    return BackgroundSplit(training, held_out) if training else BackgroundSplit(list(frames) or held_out, [])


def get_capture_key(frame: Frame) -> tuple[str | None, float] | None:
    """Return the camera and time of `frame`, which survive re-encoding, or None if it has no absolute time."""
    if frame.time is None or frame.time < MIN_ABSOLUTE_TIME_S:
        return None
    return frame.camera, frame.time


def drop_copies(frames: Sequence[Frame], originals: Sequence[Frame]) -> list[Frame]:
    """Return `frames` without the clear ones that have the image, or the camera and time, of one of `originals`."""
    digests = {frame.image_digest for frame in originals}
    capture_keys = {get_capture_key(frame) for frame in originals} - {None}
    return [
        frame
        for frame in frames
        if frame.image_digest not in digests and (frame.label != "clear" or get_capture_key(frame) not in capture_keys)
    ]


def create_untimed_copies(frames: Sequence[Frame]) -> list[Frame]:
    """Return some of the timed `frames` without their times, so that they are also scored without history."""
    timed_frames = [frame for frame in frames if frame.time is not None]
    return [replace(frame, time=None) for frame in select_evenly(timed_frames, MAX_SINGLE_FRAME_COUNT)]


def _select_days(archive: FrameArchive, camera_items: list[ArchiveItem], fraction: float) -> _HeldOutPeriod | None:
    """Return about `fraction` of a camera's days, or None unless it has two days with daylight."""
    items_by_day = group_items(camera_items, archive.get_day)
    min_length = MIN_DAY_LENGTH_RATIO * statistics.median(map(len, items_by_day.values()))
    days = [day for day, items in items_by_day.items() if len(items) >= max(min_length, MIN_PERIOD_FRAME_COUNT)]
    days.sort(key=lambda day: hash_value([camera_items[0].camera, day]))

    def has_daylight(day: int | None) -> bool:
        counts = accumulate(map(len, archive.iterate_daylight(items_by_day[day])))
        return any(count >= MIN_PERIOD_FRAME_COUNT for count in counts)

    # One day with daylight goes to each side. The other days need not be opened.
    daylight_days = list(islice(filter(has_daylight, days), 2))
    if len(daylight_days) < 2:
        return None
    candidates = [daylight_days[0], *(day for day in days if day not in daylight_days)]
    held_out_days = candidates[: max(1, round(fraction * len(days)))]
    return _HeldOutPeriod([item for day in held_out_days for item in items_by_day[day]], GAP_S)


def _select_block(archive: FrameArchive, camera_items: list[ArchiveItem], fraction: float) -> _HeldOutPeriod | None:
    """Return the last `fraction` of a camera's daylight, or None if it has a single frame."""
    items = sorted(chain.from_iterable(archive.iterate_daylight(camera_items)), key=lambda item: item.time or 0)
    count = math.ceil(fraction * len(items))
    if len(items) >= 2 * MIN_PERIOD_FRAME_COUNT:
        count = max(count, MIN_PERIOD_FRAME_COUNT)
    block = items[max(1, len(items) - count) :]
    if not block:
        return None
    start_s = block[0].time or 0
    # The gap takes at most half as long as the block, and at most half of the time before it.
    durations_s = ((block[-1].time or 0) - start_s, start_s - (items[0].time or 0))
    return _HeldOutPeriod(block, min(GAP_S, min(durations_s) / 2))


def _exclude_period(items: list[ArchiveItem], period: _HeldOutPeriod) -> list[ArchiveItem]:
    """Return the `items` that are further than `period.gap_s` from every frame of `period`."""
    times_s = sorted(item.time or 0 for item in period.items)

    def is_near(time_s: float) -> bool:
        index = bisect_left(times_s, time_s - period.gap_s)
        return index < len(times_s) and times_s[index] <= time_s + period.gap_s

    return [item for item in items if not is_near(item.time or 0)]


def _split_timed_items(
    archive: FrameArchive, items: list[ArchiveItem], fraction: float
) -> tuple[list[ArchiveItem], list[ArchiveItem]]:
    """Return the items to train on and those held out: whole days or, if they are too few, blocks as well."""
    if not fraction:
        return items, []
    items_by_camera = group_items(items, lambda item: item.camera)
    periods = {camera: _select_days(archive, group, fraction) for camera, group in items_by_camera.items()}
    day_frame_count = sum(len(period.items) for period in periods.values() if period)
    needs_blocks = day_frame_count < min(SUFFICIENT_FRAME_COUNT, fraction * len(items) / 2)

    training = []
    held_out = []
    for camera, group in items_by_camera.items():
        period = periods[camera]
        if period is None and needs_blocks:
            period = _select_block(archive, group, fraction)
        training += _exclude_period(group, period) if period else group
        held_out += period.items if period else []
    return training, held_out


def split_backgrounds(
    archive: FrameArchive, max_count: int, settings: ThresholdSettings, *, uses_history: bool
) -> BackgroundSplit:
    """Return at most `max_count` frames of `archive` to train on, and those to calibrate on."""
    items = archive.items
    if not uses_history:
        training, held_out = split_held_out(sample_frames(archive, items, max_count), settings.held_out)
        return BackgroundSplit(training, select_evenly(held_out, settings.max_frames))

    if len(items) <= max_count:
        archive.decode_items(items)
        items = list(filter(archive.is_usable, items))
    timed_items = [item for item in items if item.time is not None]
    training_items, held_out_items = _split_timed_items(archive, timed_items, settings.held_out)
    training_items += [item for item in items if item.time is None]
    frames = sample_frames(archive, training_items, max_count, HISTORY_CLIP_LENGTH)
    held_out = sample_frames(archive, held_out_items, settings.max_frames, HISTORY_CLIP_LENGTH)
    untimed = split_held_out([frame for frame in frames if frame.time is None], settings.held_out)
    untimed_count = max(settings.max_frames - len(held_out), MAX_SINGLE_FRAME_COUNT)
    return _separate_frames(frames, held_out + select_evenly(untimed.held_out, untimed_count))
