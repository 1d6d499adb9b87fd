"""Outlines of shapes, as flat lists of coordinates: x, y, x, y, ..."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from plumeforge.pipelines.imaging.codecs import MAX_PIXELS

ELLIPSE_VERTEX_COUNT = 32


def create_rectangle(x0: float, y0: float, x1: float, y1: float) -> list[float]:
    return [x0, y0, x1, y0, x1, y1, x0, y1]


def create_ellipse(center_x: float, center_y: float, radius_x: float, radius_y: float) -> list[float]:
    angles = np.linspace(0, 2 * np.pi, ELLIPSE_VERTEX_COUNT, endpoint=False)
    vertices = np.column_stack([center_x + radius_x * np.cos(angles), center_y + radius_y * np.sin(angles)])
    return vertices.ravel().tolist()


def rotate_points(points: list[float], angle_deg: float, center: Sequence[float] | None = None) -> list[float]:
    """Rotate `points` clockwise about `center`, which defaults to their mean."""
    if not angle_deg:
        return points
    vertices = np.reshape(points, (-1, 2))
    origin = vertices.mean(axis=0) if center is None else np.array(center)
    cosine = math.cos(math.radians(angle_deg))
    sine = math.sin(math.radians(angle_deg))
    return ((vertices - origin) @ np.array([[cosine, sine], [-sine, cosine]]) + origin).ravel().tolist()


def trace_outlines(mask: np.ndarray, left: float = 0, top: float = 0) -> list[list[float]]:
    """Return the outer outlines of an (H, W) mask whose first pixel is at (`left`, `top`)."""
    contours, _ = cv2.findContours(np.ascontiguousarray(mask, np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return [(contour + np.array([left, top], float)).ravel().tolist() for contour in contours]


def check_mask_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise ValueError(f"a {width}x{height} mask is empty or over the limit of {MAX_PIXELS:,} pixels")


def decode_run_lengths(run_lengths: Sequence[int], height: int, width: int) -> np.ndarray:
    """Decode alternating runs of 0 and 1 into a (`height`, `width`) mask, row by row."""
    check_mask_size(height, width)
    if sum(run_lengths) != height * width or min(run_lengths) < 0:
        raise ValueError(f"the run lengths of a mask do not add up to {width}x{height}")
    values = (np.arange(len(run_lengths)) % 2).astype(np.uint8)
    return np.repeat(values, run_lengths).reshape(height, width)
