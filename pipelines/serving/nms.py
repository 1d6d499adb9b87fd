"""Non-maximum suppression."""

import numpy as np

MAX_BOX_COUNT = 20
OVERLAP_THRESHOLD = 0.5


def _compute_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:4] - boxes[..., :2]).prod(axis=-1)


def apply_nms(candidates_N5: np.ndarray) -> np.ndarray:
    """Return at most `MAX_BOX_COUNT` rows of x0, y0, x1, y1, score, by descending score. Ties keep their order.

    Overlap is the intersection over the smaller area, not IoU, because a tile often sees only a part of a plume.
    """
    remaining = candidates_N5[np.argsort(-candidates_N5[:, 4], kind="stable")]
    kept: list[np.ndarray] = []
    while len(remaining) and len(kept) < MAX_BOX_COUNT:
        best = remaining[0]
        kept.append(best)
        overlap_sides = np.minimum(best[2:4], remaining[:, 2:4]) - np.maximum(best[:2], remaining[:, :2])
        intersections = overlap_sides.clip(0).prod(axis=1)
        smaller_areas = np.minimum(_compute_areas(remaining), _compute_areas(best))
        remaining = remaining[intersections < OVERLAP_THRESHOLD * smaller_areas]
    return np.reshape(kept, (-1, 5))
