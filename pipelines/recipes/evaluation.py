"""Settings of threshold calibration, and of the check before deploying."""

from typing import Annotated

from pydantic import AfterValidator, Field

from plumeforge.cluster.settings import Settings
from plumeforge.pipelines.recipes.ranges import Fraction, check_range_order
from plumeforge.pipelines.recipes.synthesis import RelativeSize


class ThresholdSettings(Settings):
    false_alarms_per_day: float = Field(default=0.25, ge=0, le=1000)
    """For a detector with history: confirmed false alarms per camera in 24 hours of held-out footage."""
    strong_margin: Fraction = 0.15
    """For a detector with history: a score this far above the threshold alarms at once, without a second frame."""
    false_alarm_percent: float = Field(default=3.0, ge=0, lt=100)
    """Percentage of single clear frames that score above the threshold, when they are scored without history."""
    held_out: float = Field(default=0.2, ge=0, lt=1)
    """Fraction of the backgrounds to calibrate on instead of training: of each camera's days for a detector with
    history, and otherwise the end of every sequence."""
    max_frames: int = Field(default=500, ge=1, le=10_000_000)
    """Held-out frames to calibrate on. Of more footage, clips are sampled."""
    camera_margin: Fraction = 0.03
    """Score added to the percentile of a camera's clear frames to give that camera's threshold."""


class CheckSettings(Settings):
    frames: int = Field(default=250, ge=0, le=1_000_000)
    """Frames to score, in clips of about 12 with up to four fires each. With 0 there is no check."""
    fires: int = Field(default=4, ge=1, le=100_000)
    """Plumes to simulate for the check alone."""
    size: Annotated[tuple[RelativeSize, RelativeSize], AfterValidator(check_range_order)] = (0.04, 0.12)
    """Range of a plume's longer side at the end of its clip, at the skyline and relative to the frame's."""
