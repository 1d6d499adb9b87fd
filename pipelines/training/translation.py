"""The stages that train CycleGAN on synthetic and real smoke, and compress its generator."""

import timeit
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.training.batches import Sampler, sample_batch
from plumeforge.cluster.training.loop import run_training_loop
from plumeforge.cluster.training.step import TrainStepRunner
from plumeforge.errors import InputError
from plumeforge.models.backbones import create_pooled_backbone
from plumeforge.models.generative.compression import (
    COST_IMAGE_PX,
    DistillationLearner,
    StudentGenerator,
    count_gmacs,
    sample_widths,
)
from plumeforge.models.generative.cyclegan import CycleGanLearner, ResnetGenerator
from plumeforge.models.generative.perception import compute_fid, compute_kid
from plumeforge.models.learning import DomainPair
from plumeforge.pipelines.datasets.frames import Frame, read_stored_frames
from plumeforge.pipelines.recipes.training import CompressionSettings, CycleGanSettings
from plumeforge.pipelines.serving.metadata import NETWORK_FILE
from plumeforge.pipelines.serving.weights import load_weights, save_weights
from plumeforge.pipelines.training.crops import sample_square_crop
from plumeforge.pipelines.training.previews import GRID_COLUMN_COUNT, draw_image_grid, write_preview

CENTRAL_REGION = (0.3, 0.7)  # As fractions of a frame's width and height.
DRAWS_PER_CANDIDATE = 20
FEATURE_BATCH_SIZE = 16
TIMING_REPEAT_COUNT = 5


def _save_translator(output_path: StoragePath, generator: ResnetGenerator | StudentGenerator) -> None:
    save_weights(output_path, generator.state_dict())
    (output_path / NETWORK_FILE).write_json(generator.description)


def load_translator(model_path: StoragePath) -> nn.Module:
    """Load the generator that `train_cyclegan` or `compress_generator` wrote to `model_path`, in evaluation mode."""
    description = (model_path / NETWORK_FILE).read_json()
    generator_class = StudentGenerator if "widths" in description else ResnetGenerator
    generator = generator_class(**description)
    generator.load_state_dict(load_weights([model_path]) or {})
    return generator.eval()


def _sample_crop(frames: list[Frame], size_px: int, rng: np.random.Generator) -> Tensor:
    """Crop a random frame at its own scale: on its plume if it has a box, else near its centre."""
    frame = frames[rng.integers(len(frames))]
    frame_size = np.array([frame.width, frame.height])
    focus_box = np.array(frame.boxes[0]) if frame.boxes else np.tile(frame_size * rng.uniform(*CENTRAL_REGION, 2), 2)
    scale = max(1, size_px / frame_size.min())
    image = sample_square_crop(frame.read_pixels(), size_px, scale, focus_box, rng)
    column_step = rng.choice([-1, 1])
    return torch.from_numpy(image[:, ::column_step].copy())


def _create_domain_sampler(size_px: int, source: StoragePath, target: StoragePath) -> Sampler[DomainPair]:
    source_frames = [frame for frame in read_stored_frames(source) if frame.label == "smoke"]
    target_frames = list(read_stored_frames(target))
    return lambda rng: DomainPair(_sample_crop(source_frames, size_px, rng), _sample_crop(target_frames, size_px, rng))


def train_cyclegan(
    context: StageContext, settings: CycleGanSettings, seed: int, source: StoragePath, target: StoragePath
) -> None:
    """Train CycleGAN between the smoke frames in `source` and all in `target`. Write the source-to-target generator."""
    torch.manual_seed(seed)
    learner = CycleGanLearner(
        width=settings.width,
        block_count=settings.blocks,
        residual=settings.residual,
        size_px=settings.size_px,
        learning_rate=settings.learning_rate,
        least_squares=settings.least_squares,
        cycle_weight=settings.cycle_weight,
        identity_weight=settings.identity_weight,
        pool_capacity=settings.pool,
    )
    sampler = _create_domain_sampler(settings.size_px, source, target)

    def preview_translations(runner: TrainStepRunner[DomainPair], step: int) -> dict[str, float]:
        batch = runner.move_batch_to_device(sample_batch(sampler, seed + 1, range(GRID_COLUMN_COUNT)))
        write_preview(context, step, draw_image_grid([batch.source, learner.to_target(batch.source), batch.target]))
        return {}

    is_primary = run_training_loop(
        context,
        learner,
        sampler,
        settings,
        seed,
        learning_rate_key="cyclegan.learning_rate",
        validation_hook=preview_translations,
    )
    if is_primary:
        _save_translator(context.output_path, learner.to_target)


@torch.no_grad()
def _measure_cost(generator: nn.Module) -> dict[str, float]:
    """Move `generator` to the CPU, and return its size and its cost for one image."""
    generator.cpu()
    image = torch.rand(1, 3, COST_IMAGE_PX, COST_IMAGE_PX).contiguous(memory_format=torch.channels_last)
    durations_s = timeit.repeat(lambda: generator(image), repeat=TIMING_REPEAT_COUNT, number=1)
    parameter_count = sum(parameter.numel() for parameter in generator.parameters())
    return {"gmacs": count_gmacs(generator), "parameters": parameter_count, "cpu_ms": 1000 * min(durations_s)}


def _sample_candidate_subnets(supernet: StudentGenerator, settings: CompressionSettings) -> list[StudentGenerator]:
    """Draw random subnets, and return the `settings.candidates` most expensive within `settings.budget_gmacs`."""
    sampled_widths = {sample_widths(supernet.widths) for _ in range(DRAWS_PER_CANDIDATE * settings.candidates)}
    gmacs = {widths: count_gmacs(supernet.extract_subnet(widths)) for widths in sorted(sampled_widths)}
    candidate_widths = [widths for widths in gmacs if gmacs[widths] <= settings.budget_gmacs]
    if not candidate_widths:
        raise InputError(
            f"compression.budget_gmacs is {settings.budget_gmacs}, "
            f"but the narrowest student costs {min(gmacs.values()):.2f}"
        )
    candidate_widths.sort(key=lambda widths: gmacs[widths], reverse=True)
    return [supernet.extract_subnet(widths) for widths in candidate_widths[: settings.candidates]]


@torch.no_grad()
def _extract_features(backbone: nn.Module, images_NHWC: Tensor, translator: nn.Module | None = None) -> np.ndarray:
    """Return the (N, D) features that `backbone` gives uint8 images, after `translator` if there is one."""
    device = next(backbone.parameters()).device
    features = []
    for pixels in images_NHWC.split(FEATURE_BATCH_SIZE):
        images = pixels.to(device).permute(0, 3, 1, 2) / 255
        if translator is not None:
            images = translator(images).clamp(0, 1)
        features.append(backbone(images))
    return torch.cat(features).cpu().numpy()


def compress_generator(
    context: StageContext,
    settings: CompressionSettings,
    size_px: int,
    seed: int,
    teacher: StoragePath,
    source: StoragePath,
    target: StoragePath,
    weights: list[StoragePath],
) -> dict[str, Any] | None:
    """Distil `teacher` into a supernet, and write the subnet with the lowest KID within the budget.

    Returns:
        On the primary worker, the FID, KID and cost of teacher and student, on crops that the search did not use.
    """
    torch.manual_seed(seed)
    generator = load_translator(teacher)
    assert isinstance(generator, ResnetGenerator)
    learner = DistillationLearner(generator, settings.width, settings.learning_rate)
    sampler = _create_domain_sampler(size_px, source, target)
    is_primary = run_training_loop(
        context, learner, sampler, settings, seed, learning_rate_key="compression.learning_rate"
    )
    if not is_primary:
        return None
    device = learner.student.output_layer.weight.device
    backbone = create_pooled_backbone(settings.features, load_weights(weights)).eval().to(device)

    search_batch = sample_batch(sampler, seed + 1, range(settings.images))
    real_features = _extract_features(backbone, search_batch.target)
    student = min(
        _sample_candidate_subnets(learner.student, settings),
        key=lambda subnet: compute_kid(_extract_features(backbone, search_batch.source, subnet), real_features),
    )
    _save_translator(context.output_path, student)

    test_batch = sample_batch(sampler, seed + 2, range(settings.images))
    real_features = _extract_features(backbone, test_batch.target)
    summary: dict[str, Any] = {"features": settings.features}
    for name, translator in {"untranslated": None, "teacher": generator, "student": student}.items():
        features = _extract_features(backbone, test_batch.source, translator)
        summary[name] = {"fid": compute_fid(features, real_features), "kid": compute_kid(features, real_features)}
        if translator is not None:
            summary[name] |= _measure_cost(translator)
    return summary
