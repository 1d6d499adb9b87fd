"""Box overlap, and rates in percent as the two papers define them. A rate with a zero denominator is NaN."""

import math

import numpy as np

HIT_IOU = 0.1
"""The IoU at which a detection counts as finding a plume, whose outline is too diffuse for the usual 0.5."""
MIN_UNION_AREA = 1e-9


def compute_iou(first_N4: np.ndarray, second_M4: np.ndarray) -> np.ndarray:
    """Return the (N, M) intersection over union of two sets of x0, y0, x1, y1 boxes."""
    first = np.reshape(first_N4, (-1, 1, 4))
    second = np.reshape(second_M4, (1, -1, 4))
    top_left = np.maximum(first[..., :2], second[..., :2])
    bottom_right = np.minimum(first[..., 2:], second[..., 2:])
    intersection = (bottom_right - top_left).clip(0).prod(-1)
    first_area = (first[..., 2:] - first[..., :2]).prod(-1)
    second_area = (second[..., 2:] - second[..., :2]).prod(-1)
    return intersection / np.maximum(first_area + second_area - intersection, MIN_UNION_AREA)


def compute_percent(numerator: float, denominator: float) -> float:
    """Return the ratio in percent, or NaN if `denominator` is 0."""
    return 100 * numerator / denominator if denominator else math.nan


def compute_alarm_rates(tp: float, fn: float, fp: float, tn: float) -> dict[str, float]:
    """Return Huo et al.'s false-alarm rate Rf, miss rate Rm, and accuracy Ra as on a balanced set."""
    false_alarm_rate = compute_percent(fp, fp + tn)
    miss_rate = compute_percent(fn, tp + fn)
    return {"Ra": 100 - (false_alarm_rate + miss_rate) / 2, "Rf": false_alarm_rate, "Rm": miss_rate}


def compute_classification_rates(tp: float, fn: float, fp: float, tn: float) -> dict[str, float]:
    """Return the rates of Mao et al., equations 10 to 12. MD is divided by the clear images, as they print it."""
    return {
        "CD": compute_percent(tp + tn, tp + tn + fp + fn),
        "ED": compute_percent(fp, tp + fp),
        "MD": compute_percent(fn, tn + fp),
        "recall": compute_percent(tp, tp + fn),
        "false_positive_rate": compute_percent(fp, fp + tn),
    }


def match_detections(detections_N5: np.ndarray, true_boxes_M4: np.ndarray, min_iou: float) -> np.ndarray:
    """Return an (N,) mask of one frame's true positives, given its detections in descending order of score.

    A detection takes the unmatched true box that it overlaps most, if their IoU is at least `min_iou`.
    """
    iou_NM = compute_iou(detections_N5[:, :4], true_boxes_M4)
    is_true_positive = np.zeros(len(detections_N5), bool)
    if not iou_NM.size:
        return is_true_positive
    for index, iou_M in enumerate(iou_NM):
        if iou_M.max() >= min_iou:
            is_true_positive[index] = True
            iou_NM[:, iou_M.argmax()] = 0
    return is_true_positive


def compute_average_precision(scores_N: np.ndarray, is_true_positive_N: np.ndarray, true_box_count: int) -> float:
    """Return the area under the interpolated precision-recall curve, in percent, as in Pascal VOC 2010."""
    ranked = is_true_positive_N[np.argsort(-scores_N, kind="stable")]
    precision = np.cumsum(ranked) / np.arange(1, len(ranked) + 1)
    interpolated_precision = np.maximum.accumulate(precision[::-1])[::-1]
    return compute_percent(float(interpolated_precision @ ranked), true_box_count)
