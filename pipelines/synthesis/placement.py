"""Sampling a plume's position and size in a scene, and computing what occludes it."""

from dataclasses import dataclass

import cv2
import numpy as np

from plumeforge.pipelines.imaging.scenes import Scene
from plumeforge.pipelines.recipes.ranges import Region, sample_log_uniform

# The least distance of a foot below the skyline, as a fraction of the frame's height. It covers the skyline's error.
FOOT_CLEARANCE = 0.006
MIN_SIDE_PX = 4
MIN_SKY_HEIGHT_PX = 2
OCCLUDING_RIDGE_CHOICES = (0, 0, 1, 2)
FOREGROUND_SIZE_GAIN = 1.2
ASPECT_JITTER_RANGE = (0.9, 1.6)
OCCLUDED_HEIGHT_RANGE = (0.08, 0.35)
GROUND_FADE_FRACTION = 0.07

Shape = tuple[int, ...]
Window = tuple[slice, slice]
"""The rows and columns of a rectangle in a frame."""


@dataclass(frozen=True)
class Placement:
    """A plume's rectangle in frame pixels, which may extend past the frame. Datasets store these fields."""

    left: int
    top: int
    width: int
    height: int
    mirrored: bool
    nearness: float
    """0 on the skyline, 1 at the bottom of the frame."""
    foot: tuple[int, int]
    """x and y of the plume's source."""
    ridge: int | None = None
    """The index in `Scene.ridges` of the ridge that occludes the foot."""

    def get_window(self, frame_shape: Shape) -> Window:
        """Return the part of the rectangle that lies inside the frame."""
        return (
            slice(max(self.top, 0), max(min(self.top + self.height, frame_shape[0]), 0)),
            slice(max(self.left, 0), max(min(self.left + self.width, frame_shape[1]), 0)),
        )

    def resample_to_window(self, layers: np.ndarray, frame_shape: Shape) -> np.ndarray:
        """Resize and mirror a plume's (H, W) or (H, W, C) `layers`, and crop them to the window."""
        while layers.shape[1] > 2 * self.width and min(layers.shape[:2]) > 3:
            layers = cv2.pyrDown(layers)
        layers = cv2.resize(layers, (self.width, self.height))
        if self.mirrored:
            layers = cv2.flip(layers, 1)
        rows, columns = self.get_window(frame_shape)
        return layers[
            rows.start - self.top : rows.stop - self.top, columns.start - self.left : columns.stop - self.left
        ]


def get_ridge_rows(scene: Scene, ridge_index: int, columns: np.ndarray | int, frame_shape: Shape) -> np.ndarray:
    """Return the ridge's y in frame pixels at `columns`."""
    ridge = scene.ridges[ridge_index]
    positions = (columns + 0.5) / frame_shape[1] * len(ridge) - 0.5
    return np.asarray(np.interp(positions, np.arange(len(ridge)), ridge) * frame_shape[0])


def sample_plume_placement(
    scene: Scene,
    frame_shape: Shape,
    aspect_ratio: float,
    foot_fraction: float,
    size_fraction: float,
    occlusion_probability: float,
    rng: np.random.Generator,
) -> Placement:
    """Sample a placement whose foot is on land. Most land lies near the skyline, and plumes there are smaller.

    `aspect_ratio` is the rendered plume's width over its height, and `foot_fraction` its source's x over its width.
    `size_fraction` is its long side on the skyline, over the frame's. `occlusion_probability` is the probability that
    the foot is behind a ridge.
    """
    frame_height, frame_width = frame_shape[:2]
    foot_x = int(rng.integers(frame_width))
    skyline_y = float(get_ridge_rows(scene, 0, foot_x, frame_shape))
    has_sky = skyline_y > MIN_SKY_HEIGHT_PX
    land_height = max(frame_height - skyline_y, 1)
    clearance_px = FOOT_CLEARANCE * frame_height

    ridge = None
    if rng.random() < occlusion_probability and has_sky:
        ridge = int(rng.choice(OCCLUDING_RIDGE_CHOICES))
        foot_y = float(get_ridge_rows(scene, ridge, foot_x, frame_shape))
    else:
        skyline_bias = 5 if has_sky else 1
        foot_y = skyline_y + max(clearance_px, land_height * 0.9 * rng.random() ** skyline_bias)
    nearness = min((foot_y - skyline_y) / land_height, 1.0)

    long_side = size_fraction * max(frame_height, frame_width) * (1 + FOREGROUND_SIZE_GAIN * nearness)
    aspect_ratio *= sample_log_uniform(rng, ASPECT_JITTER_RANGE)
    width = max(MIN_SIDE_PX, round(long_side * min(aspect_ratio, 1)))
    height = max(MIN_SIDE_PX, round(long_side * min(1 / aspect_ratio, 1)))
    if ridge is not None:
        foot_y += max(clearance_px, height * rng.uniform(*OCCLUDED_HEIGHT_RANGE))
    mirrored = bool(rng.random() < 0.5)
    return Placement(
        left=round(foot_x - width * (1 - foot_fraction if mirrored else foot_fraction)),
        top=round(foot_y) - height,
        width=width,
        height=height,
        mirrored=mirrored,
        nearness=nearness,
        foot=(foot_x, round(foot_y)),
        ridge=ridge,
    )


def sample_distractor_placement(
    scene: Scene, frame_shape: Shape, aspect_ratio: float, kind: str, rng: np.random.Generator
) -> Placement:
    """Sample a placement above the skyline for a cloud, or along it, wider than a young plume, for fog or haze."""
    frame_height, frame_width = frame_shape[:2]
    centre_x = int(rng.integers(frame_width))
    skyline_y = float(get_ridge_rows(scene, 0, centre_x, frame_shape))
    if kind == "cloud":
        altitude = rng.random() ** 2
        width = frame_width * sample_log_uniform(rng, (0.025, 0.25)) * (1 + altitude)
        height = width / aspect_ratio * rng.uniform(0.5, 1.3)
        bottom = (skyline_y - 0.025 * frame_height) * (1 - 0.8 * altitude)
        ridge = 0
    else:
        width = frame_width * rng.uniform(0.7, 1.6)
        height = frame_height * rng.uniform(0.03, 0.07) * (3 if kind == "haze" else 1)
        bottom = skyline_y + height * rng.uniform(0.5, 1.2)
        ridge = len(scene.ridges) - 1
    return Placement(
        left=round(centre_x - width / 2),
        top=round(bottom - height),
        width=max(MIN_SIDE_PX, round(width)),
        height=max(MIN_SIDE_PX, round(height)),
        mirrored=bool(rng.random() < 0.5),
        nearness=0.0,
        foot=(centre_x, round(bottom)),
        ridge=ridge,
    )


def compute_valid_mask(scene: Scene, excluded_regions: list[Region], window: Window, frame_shape: Shape) -> np.ndarray:
    """Return a mask of `window` that is False on the lens's black corners and in `excluded_regions`."""
    frame_height, frame_width = frame_shape[:2]
    mask_height, mask_width = scene.valid_pixel_mask.shape
    rows, columns = (np.arange(span.start, span.stop) for span in window)
    mask = scene.valid_pixel_mask[rows * mask_height // frame_height][:, columns * mask_width // frame_width]
    for x0, y0, x1, y1 in excluded_regions:
        is_excluded_row = (rows + 1 > y0 * frame_height) & (rows < y1 * frame_height)
        is_excluded_column = (columns + 1 > x0 * frame_width) & (columns < x1 * frame_width)
        mask &= ~(is_excluded_row[:, None] & is_excluded_column)
    return mask


def compute_occlusion_mask(scene: Scene, placement: Placement, frame_shape: Shape) -> np.ndarray:
    """Return the visibility of the window's pixels: 0 behind the ridge or the vegetation at the foot, up to 1."""
    rows, columns = (np.arange(span.start, span.stop, dtype=np.float32) for span in placement.get_window(frame_shape))
    height_above_foot = placement.top + placement.height - 1 - rows
    ground_fade = (height_above_foot / (1 + GROUND_FADE_FRACTION * placement.height)).clip(0, 1)[:, None]
    if placement.ridge is None:
        return ground_fade
    ridge_rows = get_ridge_rows(scene, placement.ridge, columns, frame_shape).astype(np.float32)
    ridge_fade = ((ridge_rows - rows[:, None]) / (3 * scene.blur_px) + 0.6).clip(0, 1)
    return ground_fade * ridge_fade
