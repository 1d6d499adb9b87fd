"""The stage that trains a detector on real frames, synthetic frames, or both."""

import math
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.training.batches import sample_examples
from plumeforge.cluster.training.loop import get_local_device, run_training_loop
from plumeforge.cluster.training.step import TrainStepRunner
from plumeforge.errors import InputError
from plumeforge.models.backbones import create_feature_backbone
from plumeforge.models.detectors.base import DetectionBatch, Detector, DetectorLearner
from plumeforge.models.detectors.efficientdet import count_trainable_levels
from plumeforge.models.detectors.registry import BACKBONE_DETECTORS, ULTRALYTICS_HEADS
from plumeforge.pipelines.datasets.frames import read_stored_frames
from plumeforge.pipelines.evaluation.frame_metrics import FramePrediction, compute_roc_auc
from plumeforge.pipelines.imaging.drawing import draw_boxes, draw_contact_sheet
from plumeforge.pipelines.plugins import import_plugin, is_plugin_name
from plumeforge.pipelines.recipes.training import DetectorSettings
from plumeforge.pipelines.serving.inference import Predictor
from plumeforge.pipelines.serving.metadata import NETWORK_FILE, ModelMetadata
from plumeforge.pipelines.serving.runtimes import create_detector
from plumeforge.pipelines.serving.weights import load_weights, save_weights
from plumeforge.pipelines.training.detection_crops import create_crop_sampler
from plumeforge.pipelines.training.device_crops import assemble_crops
from plumeforge.pipelines.training.history_crops import create_history_sampler
from plumeforge.pipelines.training.pixel_cache import PixelCache
from plumeforge.pipelines.training.pretrained import LAYOUT_FILE, check_backbone
from plumeforge.pipelines.training.previews import write_preview

VALIDATION_SAMPLE_COUNT = 40
PREVIEW_CROP_COUNT = 16
MIN_PREVIEW_SCORE = 0.2


@cache
def _measure_feature_widths(name: str, crop_px: tuple[int, int]) -> list[int]:
    """Return the backbone's channel counts. Raise InputError unless it gives channels-first maps for a crop."""
    try:
        with torch.no_grad():
            backbone, feature_widths = create_feature_backbone(name.partition(".")[0], None)
            widths = [features.shape[1] for features in backbone(torch.zeros(2, 3, *reversed(crop_px)))]
    except (AssertionError, RuntimeError, TypeError, IndexError) as error:
        raise InputError(f"detector.trunk: {name} can't give feature maps for a crop of {crop_px}: {error}") from error
    if widths != list(feature_widths):
        raise InputError(f"detector.trunk: {name} gives no channels-first feature maps; use a convolutional backbone")
    return widths


def check_detector(settings: DetectorSettings) -> DetectorSettings:
    """Validate `settings.model`, and return the settings that determine its training.

    An unused backbone is removed, and a YAML is read into `layout`, since workers may not have the file.
    """
    if settings.head_width != 1 and settings.model not in ULTRALYTICS_HEADS:
        raise InputError(f"detector.head_width applies only to {', '.join(ULTRALYTICS_HEADS)}; got {settings.model}")
    layout = None
    if settings.model in BACKBONE_DETECTORS:
        check_backbone(settings.trunk)
        feature_widths = _measure_feature_widths(str(settings.trunk), settings.crop_px)
        if settings.model in ULTRALYTICS_HEADS:
            from plumeforge.models.detectors.yolo import create_backbone_layout

            layout = create_backbone_layout(settings.model, feature_widths, settings.head_width)
        elif settings.model == "efficientdet-d1":
            layout = {"level_count": count_trainable_levels(settings.crop_px)}
        return settings.model_copy(update={"layout": layout})
    if is_plugin_name(settings.model):
        import_plugin(settings.model, Detector)
        return settings
    if settings.model.endswith((".yaml", ".yml")):
        from plumeforge.models.detectors.yolo import (
            check_layout_is_usable,
            read_layout,
        )  # Other detectors run without ultralytics.

        try:
            layout = read_layout(settings.model)
        except FileNotFoundError as error:
            raise InputError(
                f"detector.model: {settings.model} is neither a file nor one of ultralytics' YAMLs"
            ) from error
        check_layout_is_usable(settings.model, layout)
    elif not settings.model.endswith(".pt"):
        raise InputError(
            f"detector.model: {settings.model!r} isn't one of {', '.join(BACKBONE_DETECTORS)}, a .yaml, a .pt "
            "or module:Class"
        )
    return settings.model_copy(update={"trunk": None, "layout": layout})


def _draw_detections(batch: DetectionBatch, candidates_BN5: Tensor) -> np.ndarray:
    """Draw a contact sheet of the batch's crops, with their true boxes and the highest-scoring candidate."""
    images = []
    crops_BHWC, boxes_BM4, _ = (tensor.cpu().numpy() for tensor in batch)
    for image, boxes, candidates in zip(crops_BHWC, boxes_BM4, candidates_BN5, strict=True):
        best_candidate = candidates[candidates[:, 4].argmax()].tolist()
        detections = [best_candidate] if best_candidate[4] > MIN_PREVIEW_SCORE else []
        images.append(draw_boxes(np.ascontiguousarray(image[..., :3]), boxes[boxes.any(axis=1)], detections))
    return draw_contact_sheet(images)


def _compute_validation_auc(predictor: Predictor, frames_path: StoragePath) -> float:
    """Return the ROC AUC on up to `VALIDATION_SAMPLE_COUNT` evenly spaced frames, or 0 if it is undefined."""
    frames = [frame for frame in read_stored_frames(frames_path) if frame.label != "faint"]
    stride = math.ceil(len(frames) / VALIDATION_SAMPLE_COUNT)
    predictions = [FramePrediction(frame, predictor.find_candidates(frame.read_pixels())) for frame in frames[::stride]]
    return float(np.nan_to_num(compute_roc_auc(predictions)))


def train_detector(
    context: StageContext,
    settings: DetectorSettings,
    seed: int,
    real: list[StoragePath],
    synthetic: list[StoragePath],
    weights: list[StoragePath],
) -> None:
    """Train a detector on the stored frames in `real` and `synthetic`, and write its weights and metadata.

    With `settings.history`, those are tables of samples. `weights` holds the output of `store_weights`, or
    is empty for random initialisation.
    """
    torch.manual_seed(seed)
    layout = (weights[0] / LAYOUT_FILE).read_json() if settings.model.endswith(".pt") else settings.layout
    detector = create_detector(
        settings.model, settings.trunk, load_weights(weights), layout=layout, history=settings.history
    )
    metadata = ModelMetadata(task="detection", network=dict(detector.description), input_px=settings.input_px)
    if settings.history:
        sampler = create_history_sampler(settings, real, synthetic, PixelCache.from_settings(context.compute))
    else:
        synthetic_frames = list(read_stored_frames(*synthetic))
        pixel_cache = PixelCache.from_settings(context.compute, synthetic_frames)
        sampler = create_crop_sampler(settings, list(read_stored_frames(*real)), synthetic_frames, pixel_cache)
    collate_crops = partial(assemble_crops, crop_px=settings.crop_px, device=get_local_device())
    preview_batch = collate_crops(sample_examples(sampler, seed + 1, range(PREVIEW_CROP_COUNT)))

    def validate_detector(runner: TrainStepRunner[DetectionBatch], step: int) -> dict[str, float]:
        candidates_BN5 = detector(runner.move_batch_to_device(preview_batch).images).cpu()
        write_preview(context, step, _draw_detections(preview_batch, candidates_BN5))
        if not context.validation:
            return {}

        def run_network(images: np.ndarray) -> np.ndarray:
            return detector(torch.from_numpy(images).to(runner.device)).cpu().numpy()

        predictor = Predictor(context.output_path, metadata, run_network)
        with runner.enable_autocast():
            return {"val_AUC": _compute_validation_auc(predictor, context.validation)}

    learner = DetectorLearner(detector, settings.learning_rate, settings.trunk_rate if weights else 1.0)
    is_primary = run_training_loop(
        context,
        learner,
        sampler,
        settings,
        seed,
        learning_rate_key="detector.learning_rate",
        collate_examples=collate_crops,
        validation_hook=validate_detector,
    )
    if is_primary:
        save_weights(context.output_path, detector.state_dict())
        metadata.write_file(context.output_path / NETWORK_FILE)
