"""The schemas of `results.json` and of the result of `evaluate`. An undefined rate is None."""

from typing import Any, Literal, NotRequired, TypedDict

from plumeforge.pipelines.evaluation.alarm_metrics import AlarmMetrics
from plumeforge.pipelines.evaluation.bootstrap import Interval
from plumeforge.pipelines.studies.clear_footage import FalseAlarmSummary

RESULTS_FORMAT = 1

type ArmResults = dict[str, Any]
"""Mean metrics under the name of every scored set, beside `seeds`, `intervals`, `model` and `ms_per_image`.

Users name the extra sets, so the keys aren't fixed.
"""


class FileProblem(TypedDict):
    """An input file that was left out."""

    file: str
    cause: str


class PairedDifference(TypedDict):
    """The Ra of `arm` minus that of `control`, in percentage points."""

    arm: str
    control: str
    Ra: float
    interval: Interval
    by_seed: list[float]


type Outcome = Literal["found", "late", "missed"]


class CheckedFire(TypedDict):
    x: float
    y: float
    """The source's position, in fractions of the frame."""
    outcome: Outcome
    minutes_to_alarm: float | None
    """From ignition."""


class FireSummary(FalseAlarmSummary):
    fires: int
    fires_found: int
    """These include the late ones."""
    median_minutes_to_alarm: float | None


class CameraCheck(FireSummary):
    footage: Literal["held_out", "training"]
    is_still: bool
    threshold: float
    locations: list[CheckedFire]
    worst_clear_frames: dict[str, float]
    """The highest scores on held-out frames, by frame name."""


class CheckResults(FireSummary):
    """The `check` of `results.json`. False alarms are counted on the footage that set the thresholds."""

    synthetic: Literal[True]
    cameras: dict[str, CameraCheck]
    unchecked_cameras: list[str]
    """Those for which `check.frames` left no clip."""


class StudySummary(TypedDict):
    """The part of `results.json` that is computed from the predictions."""

    format: int
    scored_on: str | None
    """`test`, or else `val`, or None if there is neither."""
    best: str
    arms: dict[str, ArmResults]
    differences: list[PairedDifference]
    fires: NotRequired[int]
    ungrouped: NotRequired[bool]
    """Whether any scored frame has no sequence, and so counts as a separate fire."""


class StudyResults(StudySummary):
    """The contents of `results.json`."""

    recipe: str
    study: Literal["detection", "classification"]
    rendered: bool
    sets: list[str]
    stages: dict[str, dict[str, Any]]
    problems: list[FileProblem]
    check: NotRequired[CheckResults]
    trials: NotRequired[list[dict[str, Any]]]
    best_trial: NotRequired[int]
    objective: NotRequired[str]


class EvaluationResults(TypedDict):
    """The result of `evaluate`. The optional keys are a detector's, then a classifier's."""

    images: int
    Ra: float | None
    Rf: float | None
    Rm: float | None
    AUC: float | None
    AP: NotRequired[float | None]
    AP50: NotRequired[float | None]
    faint_recall: NotRequired[float | None]
    CD: NotRequired[float | None]
    ED: NotRequired[float | None]
    MD: NotRequired[float | None]
    recall: NotRequired[float | None]
    false_positive_rate: NotRequired[float | None]
    tp: float
    fn: float
    fp: float
    tn: float
    intervals: dict[str, Interval]
    alarms: AlarmMetrics
    problems: list[FileProblem]
