"""Operational metrics: which fires raise an alarm, after what delay, and how often an alarm is false."""

import math
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from plumeforge.models.metrics import compute_percent
from plumeforge.pipelines.evaluation.frame_metrics import FramePrediction, ThresholdLookup
from plumeforge.pipelines.serving.alarm_pipeline import FrameDetections, replay_alarms
from plumeforge.pipelines.serving.alarm_tracker import AlarmRule
from plumeforge.pipelines.serving.streams import group_streams

SIZE_LIMITS_PX = {"under 32 px": 32, "32 to 96 px": 96, "over 96 px": math.inf}
MAX_GAP_S = 900
"""A longer gap between clear frames doesn't count as footage."""
SECONDS_PER_MINUTE = 60
SECONDS_PER_HOUR = 3600
HOURS_PER_DAY = 24


class SizeRecall(TypedDict):
    frames: int
    recall: float | None


class SequenceMetrics(TypedDict):
    sequence: str | None
    smoke_frames: int
    faint_frames: int
    minutes_to_alarm: float | None
    false_alarms: int
    clear_hours: float


class AlarmMetrics(TypedDict):
    fires: int
    fires_found: int
    fires_found_percent: float | None
    median_minutes_to_alarm: float | None
    false_alarms: int | None
    """None if no clear frame has a time, because alarms are confirmed over consecutive frames."""
    frames_without_time: int
    """These are left out of every metric but `recall_by_size`."""
    clear_hours: float
    false_alarms_per_camera_day: float | None
    recall_by_size: dict[str, SizeRecall]
    sequences: list[SequenceMetrics]


def compute_recall_by_size(predictions: Sequence[FramePrediction], threshold: ThresholdLookup) -> dict[str, SizeRecall]:
    """Return the recall of smoke frames, grouped by the square root of their largest box's area."""
    hits_by_size: dict[str, list[bool]] = {name: [] for name in SIZE_LIMITS_PX}
    for prediction in predictions:
        frame = prediction.frame
        if frame.label == "smoke" and frame.boxes:
            side_px = max(math.sqrt((x1 - x0) * (y1 - y0)) for x0, y0, x1, y1 in frame.boxes)
            size_name = next(name for name, limit_px in SIZE_LIMITS_PX.items() if side_px < limit_px)
            hits_by_size[size_name].append(prediction.exceeds_threshold(threshold))
    return {
        name: SizeRecall(frames=len(hits), recall=compute_percent(sum(hits), len(hits)))
        for name, hits in hits_by_size.items()
    }


def _get_time(prediction: FramePrediction) -> float:
    assert prediction.frame.time is not None
    return prediction.frame.time


def split_streams(predictions: Sequence[FramePrediction]) -> list[list[FramePrediction]]:
    """Return the predictions that have a time as streams, each in time order."""
    timed = [prediction for prediction in predictions if prediction.frame.time is not None]
    streams = [
        [timed[index] for index in stream] for stream in group_streams([prediction.frame for prediction in timed])
    ]
    return sorted(streams, key=lambda stream: (stream[0].frame.sequence or "", stream[0].frame.camera or ""))


def count_footage_hours(stream: Sequence[FramePrediction]) -> float:
    """Return the hours that `stream` spans, without its gaps."""
    gaps_s = np.diff([_get_time(prediction) for prediction in stream])
    return float(gaps_s[gaps_s <= MAX_GAP_S].sum() / SECONDS_PER_HOUR)


def find_alarms(stream: Sequence[FramePrediction], threshold: float, rule: AlarmRule) -> list[np.ndarray]:
    """Return the (N, 5) detections with which `watch` would alarm in each frame of `stream`."""
    frames = [
        FrameDetections(
            camera="",
            time_s=_get_time(prediction),
            size_px=(prediction.frame.width, prediction.frame.height),
            view_id=prediction.view_id,
            offset=prediction.offset,
            changes=[],
            is_frozen=False,
            has_history=prediction.has_history,
            detections_N5=prediction.detections,
        )
        for prediction in stream
    ]
    return [result.alarms_N5 for result in replay_alarms(frames, lambda camera: threshold, rule)]


def _replay_sequence(sequence: list[FramePrediction], threshold: ThresholdLookup, rule: AlarmRule) -> SequenceMetrics:
    with_smoke = [prediction for prediction in sequence if prediction.frame.label != "clear"]
    delay_s = None
    false_alarm_count = 0
    alarms_by_frame = find_alarms(sequence, threshold(sequence[0].frame.camera), rule)
    for prediction, alarms in zip(sequence, alarms_by_frame, strict=True):
        frame = prediction.frame
        if frame.label == "clear":
            false_alarm_count += len(alarms)
        elif delay_s is None and len(alarms) and FramePrediction(frame, alarms, prediction.localised).score > 0:
            since_first_smoke_s = _get_time(prediction) - _get_time(with_smoke[0])
            delay_s = since_first_smoke_s if frame.seconds is None else frame.seconds

    return SequenceMetrics(
        sequence=sequence[0].frame.sequence,
        smoke_frames=sum(prediction.frame.label == "smoke" for prediction in with_smoke),
        faint_frames=sum(prediction.frame.label == "faint" for prediction in with_smoke),
        minutes_to_alarm=None if delay_s is None else delay_s / SECONDS_PER_MINUTE,
        false_alarms=false_alarm_count,
        clear_hours=count_footage_hours([prediction for prediction in sequence if prediction.frame.label == "clear"]),
    )


def compute_alarm_metrics(
    predictions: Sequence[FramePrediction], threshold: ThresholdLookup, rule: AlarmRule
) -> AlarmMetrics:
    """Return the alarm metrics of the frames that have a time."""
    timed = [prediction for prediction in predictions if prediction.frame.time is not None]
    replays = [_replay_sequence(stream, threshold, rule) for stream in split_streams(timed)]

    fires = [replay for replay in replays if replay["smoke_frames"] or replay["faint_frames"]]
    delays_min = [fire["minutes_to_alarm"] for fire in fires if fire["minutes_to_alarm"] is not None]
    false_alarm_count = sum(replay["false_alarms"] for replay in replays)
    clear_hours = sum(replay["clear_hours"] for replay in replays)
    has_timed_clear_frames = any(prediction.frame.label == "clear" for prediction in timed)
    return AlarmMetrics(
        fires=len(fires),
        fires_found=len(delays_min),
        fires_found_percent=compute_percent(len(delays_min), len(fires)),
        median_minutes_to_alarm=float(np.median(delays_min)) if delays_min else None,
        false_alarms=false_alarm_count if has_timed_clear_frames else None,
        frames_without_time=len(predictions) - len(timed),
        clear_hours=clear_hours,
        false_alarms_per_camera_day=HOURS_PER_DAY * false_alarm_count / clear_hours if clear_hours else None,
        recall_by_size=compute_recall_by_size(predictions, threshold),
        sequences=replays,
    )
