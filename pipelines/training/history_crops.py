"""Sampling and augmenting the stored samples on which a detector with history trains."""

import numpy as np

from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import Row, read_rows
from plumeforge.cluster.training.batches import Sampler
from plumeforge.errors import InputError
from plumeforge.models.color_jitter import GAINS, sample_color_jitter
from plumeforge.pipelines.imaging.codecs import select_jpeg_reduction
from plumeforge.pipelines.recipes.training import DetectorSettings
from plumeforge.pipelines.training.crops import FLIP_PROBABILITY
from plumeforge.pipelines.training.detection_crops import transform_boxes
from plumeforge.pipelines.training.device_crops import CropPlan, Layer
from plumeforge.pipelines.training.pixel_cache import PixelCache

FRAME_COUNT = 3
DIM_PROBABILITY = 0.15
DIM_GAIN_RANGE = (0.5, 0.9)
ONE_REFERENCE_PROBABILITY = 0.08


def plan_history_crop(
    row: Row, settings: DetectorSettings, rng: np.random.Generator, pixel_cache: PixelCache
) -> CropPlan:
    """Choose the augmentation of the sample `row`, which is resized to `settings.crop_px`.

    The frame and its references get the same jitter and flip. Missing references are black.
    """
    blobs = [row[column] for column in ("image", "recent", "baseline") if row[column]]
    if len(blobs) > 1 and rng.random() < ONE_REFERENCE_PROBABILITY:  # As in a view's second frame.
        blobs[2] = blobs[1]
    scale = (settings.crop_px[0] / row["width"], settings.crop_px[1] / row["height"])
    shrink = select_jpeg_reduction(1 / max(scale))
    images = [[Layer(pixel_cache.read_own_jpeg(blob, shrink))] for blob in blobs] + [[]] * (FRAME_COUNT - len(blobs))
    height, width, _ = images[0][0].pixels.shape

    jitter_F6 = np.tile(sample_color_jitter(settings.augmentation, rng), (FRAME_COUNT, 1))
    jitter_F6[len(blobs) :, GAINS] = 0
    if rng.random() < DIM_PROBABILITY * settings.augmentation:
        jitter_F6[:, GAINS] *= rng.uniform(*DIM_GAIN_RANGE)
    is_flipped = rng.random() < FLIP_PROBABILITY
    boxes_M4 = transform_boxes(row["boxes"], (0, 0), scale, settings.crop_px, is_flipped)
    return CropPlan(images, (0, 0, width, height), is_flipped, boxes_M4, jitter_F6)


def create_history_sampler(
    settings: DetectorSettings, real: list[StoragePath], synthetic: list[StoragePath], pixel_cache: PixelCache
) -> Sampler[CropPlan]:
    """Return a sampler of the rows that the sample stages wrote, in the fractions that `settings` give."""
    real_rows = [row for path in real for row in read_rows(path)]
    synthetic_rows = [row for path in synthetic for row in read_rows(path)]
    positives = [[row for row in rows if row["boxes"]] for rows in (real_rows, synthetic_rows)]
    negatives = [[row for row in rows if not row["boxes"]] for rows in (real_rows, synthetic_rows)]
    if not any(positives):
        raise InputError(
            f"none of the {len(real_rows) + len(synthetic_rows)} training samples shows smoke; "
            "check that the backgrounds show land, and synthesis.exclude and synthesis.contrast"
        )

    def sample_example(rng: np.random.Generator) -> CropPlan:
        is_negative = any(negatives) and rng.random() > settings.smoke_share
        real_pool, synthetic_pool = negatives if is_negative else positives
        is_synthetic = rng.random() < settings.synthetic_share
        pool = (synthetic_pool or real_pool) if is_synthetic else (real_pool or synthetic_pool)
        return plan_history_crop(pool[rng.integers(len(pool))], settings, rng, pixel_cache)

    return sample_example
