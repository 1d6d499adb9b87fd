"""Comparing an export's scores and boxes with its original's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class ParityCriterion(NamedTuple):
    """How closely an export must match its original on each input's best `candidate_count` candidates."""

    candidate_count: int
    use_mean: bool
    """Whether the limits apply to the mean difference, and not to the largest."""
    max_score_gap: float
    max_box_gap: float
    """The limit on an edge's displacement, as a fraction of the box's longer side."""

    def reduce_gaps(self, gaps: np.ndarray) -> float:
        """Return the statistic of `gaps` that the limits apply to."""
        return float(gaps.mean() if self.use_mean else gaps.max())


PARITY_CRITERIA = {
    "fp32": ParityCriterion(candidate_count=20, use_mean=False, max_score_gap=1e-3, max_box_gap=0.01),
    "int8": ParityCriterion(candidate_count=1, use_mean=True, max_score_gap=0.03, max_box_gap=0.1),
}


def _compare_candidates(expected_N5: np.ndarray, actual_N5: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the score gaps and the box gaps of the best `count` expected candidates."""
    best_K5 = expected_N5[np.argsort(expected_N5[:, 4])[-count:]]
    score_gaps_K = np.abs(np.sort(actual_N5[:, 4])[-count:] - best_K5[:, 4])
    # Nearly equal scores can swap ranks, so each box is paired with the candidate nearest in position and score.
    long_sides_K = np.maximum((best_K5[:, 2:4] - best_K5[:, :2]).max(axis=1), 1)
    differences_KN5 = np.abs(actual_N5 - best_K5[:, None])
    box_gaps_KN = differences_KN5[..., :4].max(axis=2) / long_sides_K[:, None]
    nearest_K = (box_gaps_KN + differences_KN5[..., 4]).argmin(axis=1)
    return score_gaps_K, box_gaps_KN[np.arange(len(best_K5)), nearest_K]


def measure_gaps(
    expected_outputs: Sequence[np.ndarray], actual_outputs: Sequence[np.ndarray], criterion: ParityCriterion
) -> tuple[float, float]:
    """Return the score gap and the box gap between two networks' outputs. A classifier's box gap is 0."""
    if expected_outputs[0].ndim == 1:
        return criterion.reduce_gaps(np.abs(np.subtract(actual_outputs, expected_outputs))), 0.0
    pairs = zip(expected_outputs, actual_outputs, strict=True)
    gaps = [_compare_candidates(expected[0], actual[0], criterion.candidate_count) for expected, actual in pairs]
    score_gaps, box_gaps = zip(*gaps, strict=True)
    return criterion.reduce_gaps(np.array(score_gaps)), criterion.reduce_gaps(np.array(box_gaps))
