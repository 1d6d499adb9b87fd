"""Detection of collapse during domain adaptation, without target labels.

ADDA makes the target look like the balanced source. On a camera whose frames are nearly all clear,
it can do so only by classifying clear frames as smoke, including those that it was confident about.
"""

from typing import TypedDict

from torch import Tensor

from plumeforge.models.learning import DomainPair

DECISION_THRESHOLD = 0.5
MAX_SOURCE_ACCURACY_LOSS = 0.03
MAX_SMOKE_FRACTION_SHIFT = 0.15
MAX_CONFIDENT_FLIP_FRACTION = 0.05


class CollapseMetrics(TypedDict):
    """The keys are stored in results and logged to MLflow."""

    source_accuracy_loss: float
    smoke_share_shift: float
    """The change in the fraction of target images that are classified as smoke."""
    sure_flips: float
    """The fraction of the more confident half of target predictions that changed class."""
    collapsed: float
    """1 if any other metric exceeds its limit, else 0."""


def _compute_accuracy(probabilities: Tensor, labels: Tensor) -> Tensor:
    return ((probabilities > DECISION_THRESHOLD) == labels.bool()).float().mean()


def compute_collapse_metrics(before: DomainPair, after: DomainPair, source_labels: Tensor) -> CollapseMetrics:
    """Compare each domain's (N,) probabilities of smoke `before` and `after` adaptation."""
    accuracy_before = _compute_accuracy(before.source, source_labels)
    accuracy_loss = float(accuracy_before - _compute_accuracy(after.source, source_labels))

    was_smoke = before.target > DECISION_THRESHOLD
    is_smoke = after.target > DECISION_THRESHOLD
    smoke_fraction_shift = float(is_smoke.float().mean() - was_smoke.float().mean())
    confidence = (before.target - DECISION_THRESHOLD).abs()
    confident_flip_fraction = float((was_smoke != is_smoke)[confidence >= confidence.median()].float().mean())

    has_collapsed = (
        accuracy_loss > MAX_SOURCE_ACCURACY_LOSS
        or abs(smoke_fraction_shift) > MAX_SMOKE_FRACTION_SHIFT
        or confident_flip_fraction > MAX_CONFIDENT_FLIP_FRACTION
    )
    return CollapseMetrics(
        source_accuracy_loss=accuracy_loss,
        smoke_share_shift=smoke_fraction_shift,
        sure_flips=confident_flip_fraction,
        collapsed=float(has_collapsed),
    )
