"""A model's detections in labelled frames, and the per-frame metrics computed from them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from plumeforge.models import metrics
from plumeforge.pipelines.datasets.frames import Frame

CONFUSION_COLUMNS = ("tp", "fn", "fp", "tn")
AP50_IOU = 0.5
JSON_DECIMALS = 4

type ThresholdLookup = Callable[[str | None], float]
"""Maps a camera's name to its score threshold."""
type Metrics = dict[str, float]
"""Rates in percent and confusion counts, by name. Detectors and classifiers have different names."""


@dataclass(frozen=True)
class FramePrediction:
    """A labelled frame and a model's candidate detections in it."""

    frame: Frame
    detections: np.ndarray
    """(N, 5): x0, y0, x1, y1 and score, in descending order of score."""
    localised: bool = True
    """Whether a detection must overlap a true box to count. False for a classifier."""
    has_history: bool = False
    view_id: int | None = 0
    """The view that was recognised in the frame. None if the frame cannot alarm, being dark or without a time."""
    offset: tuple[float, float] = (0.0, 0.0)
    """The frame's displacement from its view, in fractions of its size."""

    @cached_property
    def score(self) -> float:
        """The highest score of any detection on a clear frame, or of one that overlaps the smoke."""
        detections = self.detections
        if self.localised and self.frame.boxes:
            best_iou = metrics.compute_iou(detections[:, :4], np.array(self.frame.boxes)).max(axis=1)
            detections = detections[best_iou >= metrics.HIT_IOU]
        return float(detections[:, 4].max(initial=0))

    def exceeds_threshold(self, threshold: ThresholdLookup) -> bool:
        """Return whether `score` is above the threshold of the frame's camera."""
        return self.score > threshold(self.frame.camera)


def to_json_numbers(value: Any) -> Any:
    """Return a copy of nested `value` with floats rounded, and None for NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {name: to_json_numbers(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_numbers(item) for item in value]
    if isinstance(value, float):
        return round(float(value), JSON_DECIMALS) if math.isfinite(value) else None
    return value


def compute_confusion_counts(predictions: Sequence[FramePrediction], threshold: ThresholdLookup) -> np.ndarray:
    """Return (N, 4) one-hot rows in the order of CONFUSION_COLUMNS. A faint frame's row is zero."""
    is_positive = np.array([prediction.exceeds_threshold(threshold) for prediction in predictions], bool)
    is_smoke = np.array([prediction.frame.label == "smoke" for prediction in predictions], bool)
    is_clear = np.array([prediction.frame.label == "clear" for prediction in predictions], bool)
    columns = [is_smoke & is_positive, is_smoke & ~is_positive, is_clear & is_positive, is_clear & ~is_positive]
    return np.stack(columns, axis=1).astype(float)


def compute_dataset_ap(predictions: Sequence[FramePrediction], min_iou: float) -> float:
    """Return the average precision, in percent, over the clear frames and the smoke frames that have boxes."""
    scores = []
    matches = []
    true_box_count = 0
    for prediction in predictions:
        frame = prediction.frame
        if frame.label == "clear" or (frame.label == "smoke" and frame.boxes):
            scores.append(prediction.detections[:, 4])
            matches.append(metrics.match_detections(prediction.detections, np.array(frame.boxes), min_iou))
            true_box_count += len(frame.boxes)
    if not scores:
        return math.nan
    return metrics.compute_average_precision(np.concatenate(scores), np.concatenate(matches), true_box_count)


def compute_roc_auc(predictions: Sequence[FramePrediction]) -> float:
    """Return the probability, in percent, that a smoke frame outscores a clear one. A tie counts half."""
    smoke_scores = [prediction.score for prediction in predictions if prediction.frame.label == "smoke"]
    clear_scores = np.sort([prediction.score for prediction in predictions if prediction.frame.label == "clear"])
    lower_count = np.searchsorted(clear_scores, smoke_scores, "left").sum()
    lower_or_equal_count = np.searchsorted(clear_scores, smoke_scores, "right").sum()
    return metrics.compute_percent((lower_count + lower_or_equal_count) / 2, len(smoke_scores) * len(clear_scores))


def compute_metrics(predictions: Sequence[FramePrediction], threshold: ThresholdLookup) -> Metrics:
    """Return the rates, AUC and confusion counts, with AP for a detector or Mao et al.'s rates for a classifier."""
    counts = compute_confusion_counts(predictions, threshold).sum(axis=0).tolist()
    results = metrics.compute_alarm_rates(*counts) | {"AUC": compute_roc_auc(predictions)}
    if predictions[0].localised:
        faint = [prediction for prediction in predictions if prediction.frame.label == "faint"]
        faint_hit_count = sum(prediction.exceeds_threshold(threshold) for prediction in faint)
        results |= {
            "AP": compute_dataset_ap(predictions, metrics.HIT_IOU),
            "AP50": compute_dataset_ap(predictions, AP50_IOU),
            "faint_recall": metrics.compute_percent(faint_hit_count, len(faint)),
        }
    else:
        results |= metrics.compute_classification_rates(*counts)
    return results | dict(zip(CONFUSION_COLUMNS, counts, strict=True))
