"""Choosing a single-frame detector's crops: their frame, scale, window, flip, boxes and colour jitter.

It runs for every example, and so computes on Python floats, which for a few values is faster than NumPy.
"""

import json
import math
from collections.abc import Iterable, Sequence

import numpy as np

from plumeforge.cluster.training.batches import Sampler
from plumeforge.errors import InputError
from plumeforge.models.color_jitter import sample_color_jitter
from plumeforge.pipelines.datasets.frames import Frame
from plumeforge.pipelines.imaging.codecs import select_jpeg_reduction
from plumeforge.pipelines.recipes.ranges import sample_log_uniform
from plumeforge.pipelines.recipes.training import DetectorSettings
from plumeforge.pipelines.training.crops import (
    DECOY_PARAMETER,
    FLIP_PROBABILITY,
    SequenceBalancedSampler,
    sample_window_bounds,
)
from plumeforge.pipelines.training.device_crops import CropPlan
from plumeforge.pipelines.training.pixel_cache import PixelCache

MAX_BOX_COUNT = 8
MIN_BOX_SIDE_PX = 2
MAX_BOX_TO_CROP_RATIO = 1.5
SYNTHETIC_NEGATIVE_FRACTION = 0.5
PLUME_HEIGHT_NEGATIVE_FRACTION = 0.5

# At strength 1.
LOG_ZOOM_RANGE = (-0.35, 0.3)
STRETCH_STD = 0.07


def transform_boxes(
    boxes: Iterable[Sequence[float]],
    origin: Sequence[float],
    scale: Sequence[float],
    crop_px: tuple[int, int],
    is_flipped: bool,
) -> np.ndarray:
    """Return the (MAX_BOX_COUNT, 4) boxes of a crop, padded with zeros. Those that it leaves too small are dropped.

    `origin` is the crop's top left corner in the pixels of `boxes`, and `scale` its pixels for each of those.
    """
    width, _ = crop_px
    kept_boxes = []
    for box in boxes:
        x0, y0, x1, y1 = (
            min(max((value - origin[axis]) * scale[axis], 0), crop_px[axis])
            for axis, value in zip((0, 1, 0, 1), box, strict=True)
        )
        if min(x1 - x0, y1 - y0) >= MIN_BOX_SIDE_PX:
            kept_boxes.append((width - x1, y0, width - x0, y1) if is_flipped else (x0, y0, x1, y1))
    return np.array((kept_boxes + [(0, 0, 0, 0)] * MAX_BOX_COUNT)[:MAX_BOX_COUNT], np.float32)


def _sample_focus_box(frame: Frame, focus_point: Sequence[float] | None, rng: np.random.Generator) -> list[float]:
    if frame.boxes:
        return frame.boxes[rng.integers(len(frame.boxes))]
    if decoy_box := json.loads(frame.parameters or "{}").get(DECOY_PARAMETER):
        return decoy_box
    x, y = focus_point or rng.random(2).tolist()
    return [x * frame.width, y * frame.height] * 2


def _fit_scale_to_box(
    scale: Sequence[float], box: Sequence[float], crop_px: tuple[int, int], min_scale: float
) -> list[float]:
    """Zoom out from a `box` that is much larger than the crop, but not beyond `min_scale`."""
    fit_factors = (
        MAX_BOX_TO_CROP_RATIO * crop_px[axis] / scale[axis] / (box[axis + 2] - box[axis] + 1) for axis in (0, 1)
    )
    factor = min(1.0, max(min_scale / max(scale), *fit_factors))
    return [value * factor for value in scale]


def plan_detection_crop(
    frame: Frame,
    focus_point: Sequence[float] | None,
    settings: DetectorSettings,
    rng: np.random.Generator,
    pixel_cache: PixelCache,
) -> CropPlan:
    """Choose a crop on one of the frame's boxes or, if it has none, on its decoy or `focus_point`.

    `focus_point` is x, y as fractions of the frame's size, or None for a random point.
    """
    input_width, input_height = settings.input_px
    # Prediction sees a frame at this scale, and in tiles at scales up to 1.
    fit_scale = min(1.0, input_width / frame.width, input_height / frame.height)
    base_scale = sample_log_uniform(rng, (fit_scale, 1))
    log_zoom = rng.uniform(*LOG_ZOOM_RANGE)
    scale = [base_scale * math.exp(settings.augmentation * rng.normal(log_zoom, STRETCH_STD)) for _ in "xy"]
    focus_box = _sample_focus_box(frame, focus_point, rng)
    scale = _fit_scale_to_box(scale, focus_box, settings.crop_px, fit_scale)

    image = pixel_cache.read_frame(frame, select_jpeg_reduction(1 / max(scale)))
    height, width, _ = image[0].pixels.shape
    decode_scale = width / frame.width
    window = sample_window_bounds(
        (width, height),
        settings.crop_px,
        [value / decode_scale for value in scale],
        [value * decode_scale for value in focus_box],
        rng,
    )
    is_flipped = rng.random() < FLIP_PROBABILITY
    origin = [value / decode_scale for value in window[:2]]
    boxes_M4 = transform_boxes(frame.boxes, origin, scale, settings.crop_px, is_flipped)
    return CropPlan([image], window, is_flipped, boxes_M4, sample_color_jitter(settings.augmentation, rng)[None])


class _MixedFrameSampler:
    """Samples synthetic frames with probability `synthetic_fraction`, or whichever kind exists if only one does."""

    def __init__(self, real: list[Frame], synthetic: list[Frame], synthetic_fraction: float):
        self.real = SequenceBalancedSampler(real)
        self.synthetic = SequenceBalancedSampler(synthetic)
        self.synthetic_fraction = synthetic_fraction

    def __bool__(self) -> bool:
        return bool(self.real or self.synthetic)

    def sample_frame(self, rng: np.random.Generator) -> Frame:
        if rng.random() < self.synthetic_fraction:
            return (self.synthetic or self.real).sample_frame(rng)
        return (self.real or self.synthetic).sample_frame(rng)


def create_crop_sampler(
    settings: DetectorSettings, real: list[Frame], synthetic: list[Frame], pixel_cache: PixelCache
) -> Sampler[CropPlan]:
    """Return a sampler of crops with and without smoke, real and synthetic, in the fractions that `settings` give."""
    positives = _MixedFrameSampler(
        [frame for frame in real if frame.boxes],
        [frame for frame in synthetic if frame.boxes],
        settings.synthetic_share,
    )
    negatives = _MixedFrameSampler(
        [frame for frame in real if frame.label == "clear"],
        [frame for frame in synthetic if frame.label == "clear"],
        SYNTHETIC_NEGATIVE_FRACTION,
    )
    if not positives:
        raise InputError(f"the training set has no smoke boxes in its {len(real) + len(synthetic)} frames")

    def sample_example(rng: np.random.Generator) -> CropPlan:
        frame = positives.sample_frame(rng)
        focus_point = None
        if negatives and rng.random() > settings.smoke_share:
            if rng.random() < PLUME_HEIGHT_NEGATIVE_FRACTION:  # Hard negatives lie at the same height as plumes.
                focus_point = (rng.random(), frame.boxes[0][1] / frame.height)
            frame = negatives.sample_frame(rng)
        return plan_detection_crop(frame, focus_point, settings, rng, pixel_cache)

    return sample_example
