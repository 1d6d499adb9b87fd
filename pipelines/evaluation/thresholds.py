"""Score thresholds, calibrated on clear frames that training never saw. No smoke is needed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, NotRequired, TypedDict

import numpy as np

from plumeforge.pipelines.evaluation.alarm_metrics import (
    HOURS_PER_DAY,
    count_footage_hours,
    find_alarms,
    split_streams,
)
from plumeforge.pipelines.evaluation.frame_metrics import FramePrediction
from plumeforge.pipelines.grouping import group_items
from plumeforge.pipelines.recipes.evaluation import ThresholdSettings
from plumeforge.pipelines.serving.alarm_tracker import AlarmRule
from plumeforge.pipelines.serving.inference import shift_scores

DEFAULT_THRESHOLD = 0.5
MAX_THRESHOLD = 0.95
MIN_ALARM_THRESHOLD = 0.2
THRESHOLD_STEP = 0.005
MIN_FRAME_COUNT = 30
MIN_CAMERA_FRAME_COUNT = 10
CONFIRMATION_HIT_COUNT = 2
CONFIRMATION_WINDOW_FRAME_COUNT = 3

type Stream = list[FramePrediction]


class Calibration(TypedDict):
    """The evidence behind a model's thresholds."""

    frames: int
    hours: dict[str, float]
    """Hours of consecutive footage, by camera."""
    warnings: list[str]


class Thresholds(TypedDict):
    """The fields of `model.json` that calibration sets."""

    threshold: float
    camera_thresholds: dict[str, float]
    calibration: Calibration
    single_frame_offset: NotRequired[float]
    alarm_rule: NotRequired[dict[str, Any]]


def _choose_frame_thresholds(clear: Sequence[FramePrediction], settings: ThresholdSettings) -> Thresholds:
    """Return the thresholds that `settings.false_alarm_percent` of the `clear` frames exceed."""
    calibration = Calibration(frames=len(clear), hours={}, warnings=[])
    if not clear:
        calibration["warnings"].append(
            f"no clear frame was held out, so the threshold is an untested {DEFAULT_THRESHOLD}"
        )
        return Thresholds(threshold=DEFAULT_THRESHOLD, camera_thresholds={}, calibration=calibration)
    if len(clear) < MIN_FRAME_COUNT:
        calibration["warnings"].append(f"the threshold for single frames rests on only {len(clear)} clear frames")

    percentile = 100 - settings.false_alarm_percent
    threshold = float(np.percentile([prediction.score for prediction in clear], percentile))
    scores_by_camera = defaultdict(list)
    for prediction in clear:
        if prediction.frame.camera:
            scores_by_camera[prediction.frame.camera].append(prediction.score)
    camera_thresholds = {
        camera: max(threshold, float(np.percentile(scores, percentile)) + settings.camera_margin)
        for camera, scores in scores_by_camera.items()
    }
    return Thresholds(threshold=threshold, camera_thresholds=camera_thresholds, calibration=calibration)


def find_lowest_threshold(streams: Sequence[Stream], rule: AlarmRule, false_alarms_per_day: float) -> float:
    """Return the lowest threshold down to which one camera's clear `streams` stay within `false_alarms_per_day`."""
    allowed_count = false_alarms_per_day * sum(map(count_footage_hours, streams)) / HOURS_PER_DAY
    top_score = max(prediction.score for stream in streams for prediction in stream)
    # A low threshold can merge false alarms into one standing track, so the count is not monotonic: scan downwards.
    for threshold in np.arange(top_score, MIN_ALARM_THRESHOLD, -THRESHOLD_STEP).tolist():
        if sum(len(alarms) for stream in streams for alarms in find_alarms(stream, threshold, rule)) > allowed_count:
            return threshold + THRESHOLD_STEP
    return MIN_ALARM_THRESHOLD


def _choose_alarm_thresholds(clear: Sequence[FramePrediction], settings: ThresholdSettings) -> Thresholds:
    """Return thresholds for the whole path of a detector with history, and the offset for frames without it."""
    rule = AlarmRule(CONFIRMATION_HIT_COUNT, CONFIRMATION_WINDOW_FRAME_COUNT, settings.strong_margin)
    single_frames = [prediction for prediction in clear if not prediction.has_history]
    single = _choose_frame_thresholds(single_frames, settings)
    history_streams = split_streams([prediction for prediction in clear if prediction.has_history])
    streams_by_camera = group_items(history_streams, lambda stream: stream[0].frame.camera or "")
    lowest_by_camera = {
        camera: find_lowest_threshold(streams, rule, settings.false_alarms_per_day)
        for camera, streams in streams_by_camera.items()
        if sum(map(len, streams)) >= MIN_CAMERA_FRAME_COUNT
    }
    warnings = single["calibration"]["warnings"]
    if not lowest_by_camera:
        warnings.append(
            f"no camera has {MIN_CAMERA_FRAME_COUNT} consecutive held-out frames with times, "
            "so the threshold is set on single frames and the false alarms a day are unknown"
        )
        return single | {"alarm_rule": asdict(rule)}

    hours = {camera: sum(map(count_footage_hours, streams_by_camera[camera])) for camera in lowest_by_camera}
    total_hours = sum(hours.values())
    if settings.false_alarms_per_day * total_hours < HOURS_PER_DAY:
        warnings.append(
            f"{total_hours:.1f} hours of footage cannot show a rate as low as {settings.false_alarms_per_day:g} false "
            "alarms a day, so expect more; run `plumeforge calibrate` on more days"
        )
    # The general threshold suits a typical camera. One with a harder view has its own, and does not slow the others.
    lowest = float(np.median(list(lowest_by_camera.values())))
    threshold = lowest + settings.camera_margin
    camera_thresholds = {
        camera: max(threshold, own_lowest + settings.camera_margin)
        for camera, own_lowest in lowest_by_camera.items()
        if camera
    }
    levels = np.clip([threshold, single["threshold"]], MIN_ALARM_THRESHOLD, MAX_THRESHOLD)
    alarm_logit, single_logit = np.log(levels / (1 - levels))
    return Thresholds(
        threshold=threshold,
        camera_thresholds=camera_thresholds,
        calibration=Calibration(frames=len(clear), hours=hours, warnings=warnings),
        single_frame_offset=float(alarm_logit - single_logit),
        alarm_rule=asdict(rule),
    )


def _cap_thresholds(thresholds: Thresholds) -> Thresholds:
    """Keep every threshold low enough to alarm, and warn of each one that had to be lowered."""
    camera_thresholds = thresholds["camera_thresholds"]
    for name, threshold in {"any camera": thresholds["threshold"], **camera_thresholds}.items():
        if threshold > MAX_THRESHOLD:
            thresholds["calibration"]["warnings"].append(
                f"the clear frames of {name} need a threshold of {threshold:.2f}, which would miss most fires, so "
                f"it is {MAX_THRESHOLD}; check those frames for smoke"
            )
    return thresholds | {
        "threshold": min(thresholds["threshold"], MAX_THRESHOLD),
        "camera_thresholds": {camera: min(value, MAX_THRESHOLD) for camera, value in camera_thresholds.items()},
    }


def choose_thresholds(
    predictions: Sequence[FramePrediction], settings: ThresholdSettings, *, uses_history: bool = False
) -> Thresholds:
    """Calibrate on the clear, daylight frames of `predictions`, whose scores must have no `single_frame_offset`.

    A detector with history is calibrated in false alarms per camera-day, and any other in false positives per frame.
    """
    clear = [
        prediction for prediction in predictions if prediction.frame.label == "clear" and not prediction.frame.is_dark
    ]
    choose = _choose_alarm_thresholds if uses_history else _choose_frame_thresholds
    return _cap_thresholds(choose(clear, settings))


def apply_single_frame_offset(predictions: Sequence[FramePrediction], thresholds: Thresholds) -> list[FramePrediction]:
    """Return `predictions` with the scores that the calibrated model gives."""
    offset = thresholds.get("single_frame_offset")
    shifted = []
    for prediction in predictions:
        if offset and not prediction.has_history:
            boxes_N4, scores_N1 = np.hsplit(prediction.detections, [4])
            prediction = replace(prediction, detections=np.hstack([boxes_N4, shift_scores(scores_N1, offset)]))
        shifted.append(prediction)
    return shifted
