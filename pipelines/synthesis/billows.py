"""Detail at the frame's own resolution for painted smoke, whose outline and generator are much coarser."""

import cv2
import numpy as np

from plumeforge.models.physics.compositing import scale_optical_depth
from plumeforge.pipelines.simulation.outlines import sample_fractal_noise

CELL_COUNTS = (6, 12, 24, 48, 96)  # Along the plume's longer side, per octave.
MIN_CELL_PX = 3
DISPLACEMENT_FRACTION = 0.014
DEPTH_LOG_STD = 0.2
FOOT_DEPTH_GAIN = 1.5
SHADOW_FRACTION = 0.03
SHADING_GREY_LEVELS = 60


def add_billows(opacity_HW: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a plume's opacity with ragged edges, an uneven inside, and a dense foot."""
    side_px = max(opacity_HW.shape)
    cell_counts = [count for count in CELL_COUNTS if count * MIN_CELL_PX <= side_px] or CELL_COUNTS[:1]
    x_noise, y_noise, depth_noise = (
        sample_fractal_noise(opacity_HW.shape, side_px, cell_counts, rng) for _ in range(3)
    )
    y, x = np.indices(opacity_HW.shape, np.float32)
    displacement_px = DISPLACEMENT_FRACTION * side_px
    warped = cv2.remap(opacity_HW, x + displacement_px * x_noise, y + displacement_px * y_noise, cv2.INTER_LINEAR)
    depth_factor = np.exp(DEPTH_LOG_STD * depth_noise) * (1 + FOOT_DEPTH_GAIN * (y / len(opacity_HW)) ** 4)
    return scale_optical_depth(warped, depth_factor)


def shade_billows(pixels_HW3: np.ndarray, opacity_HW: np.ndarray) -> np.ndarray:
    """Brighten the uint8 pixels where the smoke thins out above them, and darken those under denser smoke."""
    shadow_px = max(1, round(SHADOW_FRACTION * max(opacity_HW.shape)))
    opacity_above = np.pad(opacity_HW, ((shadow_px, 0), (0, 0)))[:-shadow_px]
    exposure = (opacity_HW - cv2.blur(opacity_above, (shadow_px, shadow_px))) / (opacity_HW.max() + 1e-6)
    shading = SHADING_GREY_LEVELS * exposure * opacity_HW
    return (pixels_HW3 + shading[..., None] + 0.5).clip(0, 255).astype(np.uint8)
