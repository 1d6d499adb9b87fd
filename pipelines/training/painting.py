"""The stages that derive smoke masks from boxed frames, and train MEF-GAN."""

from operator import attrgetter

import cv2
import numpy as np
import torch

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import Row, write_shard
from plumeforge.cluster.training.batches import sample_batch
from plumeforge.cluster.training.loop import run_training_loop
from plumeforge.cluster.training.step import TrainStepRunner
from plumeforge.errors import InputError
from plumeforge.models.generative.inpainting.base import InpaintingGenerator
from plumeforge.models.generative.inpainting.learner import InpaintingBatch, InpaintingLearner
from plumeforge.models.generative.inpainting.registry import build_generator
from plumeforge.models.generative.perception import VggFeatures
from plumeforge.pipelines.datasets.frames import Frame, read_stored_frames
from plumeforge.pipelines.grouping import group_items
from plumeforge.pipelines.imaging.codecs import encode_png
from plumeforge.pipelines.recipes.training import PainterSettings
from plumeforge.pipelines.serving.metadata import NETWORK_FILE
from plumeforge.pipelines.serving.weights import load_weights, save_weights
from plumeforge.pipelines.training.crops import SequenceBalancedSampler, jitter_image, sample_square_crop
from plumeforge.pipelines.training.previews import GRID_COLUMN_COUNT, draw_image_grid, write_preview

BLUR_SIGMA_PX = 1.5
BACKGROUND_FRAME_COUNT = 3
ROW_MARGIN_PX = 8
MIN_MASK_AREA_PX = 40
# A pixel is smoke if its change exceeds a multiple of the noise, a fraction of the box's peak, and a minimum.
NOISE_FACTOR = 2.5
PEAK_FRACTION = 0.3
PEAK_PERCENTILE = 98
MIN_CHANGE_LEVELS = 3.0

CONTEXT_RATIO = 1.5
"""A window's side divided by its plume's."""
WINDOW_JITTER_RANGE = (0.8, 1.3)
MIN_WINDOW_PX = 32
COLOR_JITTER_STRENGTH = 0.6
INPAINTING_RADIUS_PX = 3
PEAK_OPACITY = 0.6
TEXTURED_OPACITY_PROBABILITY = 0.5
MAX_TEXTURE_GAIN = 1.5
TEXTURE_DAMPING_LEVELS = 15  # Keeps faint smoke from being normalised to full opacity.


def _blur_image(image: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(image.astype(np.float32), (0, 0), BLUR_SIGMA_PX)


def changed_in_box(image: np.ndarray, background: np.ndarray, box: list[float]) -> np.ndarray:
    """Return an (H, W) mask of where a fixed camera's `image` differs from its clear `background`, inside `box`.

    Each row's median change outside the box is subtracted, which cancels a change of exposure.
    """
    height, width = image.shape[:2]
    x0, y0, x1, y1 = map(round, box)
    rows = slice(max(y0 - ROW_MARGIN_PX, 0), y1 + ROW_MARGIN_PX)
    outside_columns = np.r_[: max(x0, 1), min(x1, width - 1) : width]
    difference = _blur_image(image)[rows] - _blur_image(background)[rows]
    exposure_shift = np.median(difference[:, outside_columns], axis=1, keepdims=True)
    change = np.abs(difference - exposure_shift).mean(axis=2)

    box_change = change[y0 - rows.start : y1 - rows.start, x0:x1]
    noise_level = np.median(change[:, outside_columns])
    peak_level = np.percentile(box_change, PEAK_PERCENTILE)
    mask = np.zeros((height, width), np.uint8)
    mask[y0:y1, x0:x1] = box_change > max(NOISE_FACTOR * noise_level, PEAK_FRACTION * peak_level, MIN_CHANGE_LEVELS)
    kernel = np.ones((3, 3), np.uint8)
    return cv2.morphologyEx(cv2.morphologyEx(mask, cv2.MORPH_OPEN, kernel), cv2.MORPH_CLOSE, kernel) > 0


def _create_mask_rows(sequence: list[Frame], clear_frames: list[Frame]) -> list[Row]:
    """Return a row with a mask for each boxed frame of `sequence` that has no mask and a large enough change."""
    latest_clear_frames = sorted(clear_frames, key=lambda frame: frame.time or 0)[-BACKGROUND_FRAME_COUNT:]
    background = np.median([frame.read_pixels() for frame in latest_clear_frames], axis=0)
    rows = []
    for frame in sequence:
        if frame.label == "smoke" and frame.boxes and not frame.has_outline:
            image = frame.read_pixels()
            mask = np.any([changed_in_box(image, background, box) for box in frame.boxes], axis=0)
            if mask.sum() >= MIN_MASK_AREA_PX:
                rows.append(frame.to_row() | {"mask": encode_png(mask)})
    return rows


def derive_masks(context: StageContext, frames: StoragePath) -> dict[str, int]:
    """Write model-labelled masks for the boxed `frames` whose sequence also has clear frames. Return their count."""
    sequences = group_items(read_stored_frames(frames), attrgetter("sequence", "width", "height"))
    mask_count = 0
    for shard_index, sequence in enumerate(sequences.values()):
        clear_frames = [frame for frame in sequence if frame.label == "clear"]
        if sequence[0].sequence and clear_frames:
            rows = _create_mask_rows(sequence, clear_frames)
            write_shard(context.output_path, shard_index, rows)
            mask_count += len(rows)
    return {"masks": mask_count}


def remove_smoke(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Estimate the background behind the (H, W) `mask` in the uint8 `image`, by Telea's inpainting."""
    return cv2.inpaint(image, mask.astype(np.uint8), INPAINTING_RADIUS_PX, cv2.INPAINT_TELEA)


def estimate_opacity(mask: np.ndarray) -> np.ndarray:
    """Estimate an (H, W) opacity from `mask` alone: 0 at its boundary, rising to `PEAK_OPACITY` furthest inside."""
    distance_px = cv2.distanceTransform(np.pad(mask, 1).astype(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
    return (PEAK_OPACITY * np.sqrt(distance_px / max(distance_px.max(), 1))).astype(np.float32)


def _sample_plume_crop(frame: Frame, size_px: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return an augmented square crop of one of the frame's plumes, and its boolean mask."""
    box = np.array(frame.boxes[rng.integers(len(frame.boxes))])
    window_px = (box[2:] - box[:2]).max() * CONTEXT_RATIO * rng.uniform(*WINDOW_JITTER_RANGE)
    window_px = min(max(window_px, MIN_WINDOW_PX), frame.width, frame.height)
    rgba = np.dstack([frame.read_pixels(), frame.read_opacity()])
    crop = sample_square_crop(rgba, size_px, size_px / window_px, box, rng)
    column_step = rng.choice([-1, 1])
    crop = crop[:, ::column_step]
    image = jitter_image(np.ascontiguousarray(crop[..., :3]), COLOR_JITTER_STRENGTH, rng)
    return image, crop[..., 3] > 127


def _sample_inpainting_example(frame: Frame, settings: PainterSettings, rng: np.random.Generator) -> InpaintingBatch:
    image, mask = _sample_plume_crop(frame, settings.size_px, rng)
    background = image
    outline = mask.astype(np.float32)
    if settings.veil:
        background = remove_smoke(image, mask)
        outline = estimate_opacity(mask)
        if rng.random() < TEXTURED_OPACITY_PROBABILITY:  # The simulated opacity that it is later given has texture.
            change = _blur_image(cv2.absdiff(image, background).mean(axis=2))
            outline = np.minimum(MAX_TEXTURE_GAIN * outline, change / (change.max() + TEXTURE_DAMPING_LEVELS))
    return InpaintingBatch(
        images=torch.from_numpy(image),
        backgrounds=torch.from_numpy(background),
        masks_B1HW=torch.from_numpy(mask[None]).float(),
        outlines_B1HW=torch.from_numpy(outline[None]),
    )


def load_painter(model_path: StoragePath) -> tuple[InpaintingGenerator, int]:
    """Load the generator that `train_painter` wrote to `model_path`, and return it with its input side in pixels."""
    description = (model_path / NETWORK_FILE).read_json()
    size_px = description.pop("size_px")
    generator = build_generator(**description)
    generator.load_state_dict(load_weights([model_path]) or {})
    return generator.eval(), size_px


def train_painter(
    context: StageContext, settings: PainterSettings, seed: int, frames: list[StoragePath], weights: list[StoragePath]
) -> None:
    """Train `settings.model` on the masked smoke in `frames`, each set equally often. `weights` holds VGG-16's."""
    frame_samplers = []
    for path in frames:
        masked_frames = [frame for frame in read_stored_frames(path) if frame.has_outline and frame.boxes]
        if masked_frames:
            frame_samplers.append(SequenceBalancedSampler(masked_frames))
    if not frame_samplers:
        raise InputError("MEF-GAN needs smoke with masks or polygons, or boxed sequences that have clear frames too")
    torch.manual_seed(seed)
    description = settings.model_dump(include={"model", "width", "blocks", "attention", "veil"})
    generator = build_generator(**description)
    learner = InpaintingLearner(
        generator,
        VggFeatures(load_weights(weights), settings.vgg_depth),
        width=settings.width,
        learning_rate=settings.learning_rate,
        adversarial_weight=settings.adversarial_weight,
    )

    def sample_example(rng: np.random.Generator) -> InpaintingBatch:
        frame = frame_samplers[rng.integers(len(frame_samplers))].sample_frame(rng)
        return _sample_inpainting_example(frame, settings, rng)

    def preview_inpainting(runner: TrainStepRunner[InpaintingBatch], step: int) -> dict[str, float]:
        batch = runner.move_batch_to_device(sample_batch(sample_example, seed + 1, range(GRID_COLUMN_COUNT)))
        fakes = generator(batch.backgrounds, batch.outlines_B1HW)
        write_preview(context, step, draw_image_grid([batch.outlines_B1HW.expand_as(fakes), fakes, batch.images]))
        return {}

    is_primary = run_training_loop(
        context,
        learner,
        sample_example,
        settings,
        seed,
        learning_rate_key="painter.learning_rate",
        validation_hook=preview_inpainting,
    )
    if is_primary:
        save_weights(context.output_path, generator.state_dict())
        (context.output_path / NETWORK_FILE).write_json(description | {"size_px": settings.size_px})
