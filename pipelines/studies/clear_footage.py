"""The false alarms that a calibrated model raises on each camera's clear footage."""

from collections.abc import Sequence
from typing import TypedDict

from plumeforge.pipelines.evaluation.alarm_metrics import compute_alarm_metrics
from plumeforge.pipelines.evaluation.frame_metrics import FramePrediction, ThresholdLookup
from plumeforge.pipelines.serving.alarm_tracker import AlarmRule


class FalseAlarmSummary(TypedDict):
    hours: float
    """Hours of consecutive clear footage."""
    false_alarms: int | None
    """None if no frame has a time."""
    false_alarms_per_day: float | None


def summarise_false_alarms(
    predictions: Sequence[FramePrediction], threshold: ThresholdLookup, rule: AlarmRule
) -> FalseAlarmSummary:
    """Replay clear `predictions` through the alarm rule. The rate is per 24 hours of one camera's footage."""
    metrics = compute_alarm_metrics(predictions, threshold, rule)
    return FalseAlarmSummary(
        hours=metrics["clear_hours"],
        false_alarms=metrics["false_alarms"],
        false_alarms_per_day=metrics["false_alarms_per_camera_day"],
    )
