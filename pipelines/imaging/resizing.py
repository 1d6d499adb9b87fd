"""Image resizing."""

import cv2
import numpy as np

# Bilinear interpolation aliases when it shrinks by more than this factor.
MAX_BILINEAR_REDUCTION = 1.5


def resize_image(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize an (H, W) or (H, W, C) `image` to `width` by `height` pixels."""
    needs_antialiasing = MAX_BILINEAR_REDUCTION * width < image.shape[1]
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if needs_antialiasing else cv2.INTER_LINEAR)


def resize_to_max_side(image: np.ndarray, max_side_px: int) -> np.ndarray:
    """Shrink `image` so that its longer side is `max_side_px`. An image that already fits is returned, not copied."""
    height, width = image.shape[:2]
    scale = max_side_px / max(height, width)
    if scale >= 1:
        return image
    return resize_image(image, max(1, round(width * scale)), max(1, round(height * scale)))
