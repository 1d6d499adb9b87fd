"""Random crops of frames, augmented with the variations of light and colour that cameras show."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from plumeforge.models.color_jitter import apply_color_jitter, sample_color_jitter
from plumeforge.pipelines.datasets.frames import Frame
from plumeforge.pipelines.grouping import group_items
from plumeforge.pipelines.imaging.resizing import resize_image

DECOY_PARAMETER = "decoy"
"""The key in a clear synthetic frame's `parameters` of a box on which to crop it."""

FLIP_PROBABILITY = 0.5


class SequenceBalancedSampler:
    """Samples frames so that every sequence is equally likely, whatever its length. False if it has no frames."""

    def __init__(self, frames: Iterable[Frame]):
        self.sequences = list(group_items(frames, lambda frame: frame.sequence or frame.name).values())

    def __bool__(self) -> bool:
        return bool(self.sequences)

    def sample_frame(self, rng: np.random.Generator) -> Frame:
        """Draw a sequence uniformly, then one of its frames."""
        sequence = self.sequences[rng.integers(len(self.sequences))]
        return sequence[rng.integers(len(sequence))]


def jitter_image(image: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Return an (H, W, 3) uint8 image with random colour jitter. `strength` 0 changes nothing."""
    return (255 * apply_color_jitter(image / np.float32(255), sample_color_jitter(strength, rng)) + 0.5).astype(
        np.uint8
    )


def sample_window_bounds(
    image_px: Sequence[int],
    size_px: Sequence[int],
    scale: Sequence[float],
    focus_box: Sequence[float],
    rng: np.random.Generator,
) -> tuple[int, int, int, int]:
    """Return x0, y0, x1, y1 of a random window that contains as much of `focus_box` as it can.

    Args:
        image_px: The image's width and height. A larger window extends beyond its right or bottom edge.
        size_px: The width and height to which the window will be resized.
        scale: Output pixels per image pixel, in x and y.
        focus_box: x0, y0, x1, y1 in image pixels.
    """

    def sample_span(axis: int) -> tuple[int, int]:
        length = max(round(size_px[axis] / scale[axis]), 1)
        min_start, max_start = sorted([focus_box[axis + 2] - length, focus_box[axis]])
        start = int(max(min(rng.uniform(min_start, max_start), image_px[axis] - length), 0))
        return start, start + length

    x0, x1 = sample_span(0)
    y0, y1 = sample_span(1)
    return x0, y0, x1, y1


def sample_square_crop(
    image: np.ndarray, size_px: int, scale: float, focus_box: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Cut a window from `sample_window_bounds` out of an (H, W, C) `image`, and resize it. Beyond it is black."""
    x0, y0, x1, y1 = sample_window_bounds(image.shape[1::-1], [size_px] * 2, [scale] * 2, focus_box.tolist(), rng)
    window = image[y0:y1, x0:x1]
    height, width = window.shape[:2]
    padded_window = cv2.copyMakeBorder(window, 0, y1 - y0 - height, 0, x1 - x0 - width, cv2.BORDER_CONSTANT)
    return resize_image(padded_window, size_px, size_px)
