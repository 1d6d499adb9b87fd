"""Time the loop's optimised training step against an eager fp32 step of the same networks.

It needs only torch, torchvision and timm, and uses a GPU if there is one. `steps paper` uses the papers' sizes.
Run it with MALLOC_MMAP_THRESHOLD_ and MALLOC_TRIM_THRESHOLD_ set to 1073741824, as they are on workers.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.timing import measure_interleaved
from plumeforge.cluster.training.batches import pin_tensor
from plumeforge.cluster.training.cuda_graphs import WARMUP_STEP_COUNT
from plumeforge.cluster.training.step import TrainStepRunner, has_fast_bfloat16
from plumeforge.models.adaptation.adda import AdaptationLearner
from plumeforge.models.adaptation.classifier import Classifier
from plumeforge.models.detectors.base import DetectionBatch, DetectorLearner
from plumeforge.models.detectors.centernet import CenterNet
from plumeforge.models.generative.compression import COST_IMAGE_PX, StudentGenerator, count_gmacs
from plumeforge.models.generative.cyclegan import CycleGanLearner, ResnetGenerator
from plumeforge.models.generative.inpainting.learner import InpaintingBatch, InpaintingLearner
from plumeforge.models.generative.inpainting.mefgan import MefGanGenerator
from plumeforge.models.generative.perception import VggFeatures
from plumeforge.models.learning import DomainPair, Learner

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PAPER_BATCH_SIZE = 16 if DEVICE.type == "cuda" else 2
ROUND_COUNT = 21 if DEVICE.type == "cuda" else 3


class Workload(NamedTuple):
    create_learner: Callable[[], Learner]
    batch_size: int
    size_px: int


SMALL_WORKLOADS = {
    "CenterNet": Workload(lambda: DetectorLearner(CenterNet("convnext_atto"), 1e-3, 1), 16, 160),
    "CycleGAN": Workload(lambda: CycleGanLearner(width=16, block_count=3, size_px=64, identity_weight=5), 4, 64),
    "MEF-GAN": Workload(
        lambda: InpaintingLearner(MefGanGenerator(16, (3, 1), veil=True), VggFeatures(None, 3), width=16), 8, 64
    ),
}
PAPER_WORKLOADS = {
    "CenterNet": Workload(lambda: DetectorLearner(CenterNet("resnet50"), 1e-3, 1), PAPER_BATCH_SIZE, 544),
    "CycleGAN": Workload(CycleGanLearner, 1, 256),
    "ADDA with CORAL": Workload(
        lambda: AdaptationLearner(Classifier("resnet50", frozen=False)), 2 * PAPER_BATCH_SIZE, 256
    ),
    "MEF-GAN": Workload(lambda: InpaintingLearner(MefGanGenerator(), VggFeatures(None)), PAPER_BATCH_SIZE, 256),
}


def create_batch(learner, batch_size, size_px):
    images = torch.randint(256, (batch_size, size_px, size_px, 3), dtype=torch.uint8)
    if isinstance(learner, DetectorLearner):
        return DetectionBatch(images, torch.tensor([8.0, 8, 40, 40]).repeat(batch_size, 1, 1))
    if isinstance(learner, InpaintingLearner):
        masks = torch.rand(batch_size, 1, size_px, size_px).round()
        return InpaintingBatch(images, images, masks, masks)
    return DomainPair(images, images)


def create_step_function(workload, optimised):
    """Return a function that runs one training step of `workload`, already warmed up."""
    learner = workload.create_learner()
    batch = create_batch(learner, workload.batch_size, workload.size_px)
    batch = batch._make(map(pin_tensor, batch))
    mixed_precision = optimised and has_fast_bfloat16(DEVICE)
    runner = TrainStepRunner(learner, DEVICE, mixed_precision=mixed_precision, optimised=optimised)

    def run_step():
        torch.backends.cudnn.benchmark = optimised
        return [float(loss) for loss in runner.run_step(batch, 0.5).values()]  # Reading a loss waits for the GPU.

    for _ in range(WARMUP_STEP_COUNT):
        run_step()
    return run_step


def benchmark_steps(workloads):
    for name, workload in workloads.items():
        step_functions = {optimised: create_step_function(workload, optimised) for optimised in (False, True)}
        eager_s, optimised_s = measure_interleaved(step_functions, ROUND_COUNT).values()
        print(
            f"{name} on {DEVICE}: eager {1000 * eager_s:.1f} ms, optimised {1000 * optimised_s:.1f} ms, "
            f"speed-up {eager_s / optimised_s:.2f}",
            flush=True,
        )


@torch.no_grad()
def benchmark_generators():
    image = torch.rand(1, 3, COST_IMAGE_PX, COST_IMAGE_PX).contiguous(memory_format=torch.channels_last)
    generators = {
        "paper-size": ResnetGenerator(),
        "compressed": StudentGenerator([16, 48, 96, 96, 96, 96, 32, 24], block_count=9, residual=False),
    }
    for generator in generators.values():
        generator.to(memory_format=torch.channels_last)
    durations_s = measure_interleaved({name: partial(generator, image) for name, generator in generators.items()})
    for name, generator in generators.items():
        print(f"{name} generator: {count_gmacs(generator):.2f} GMACs, {1000 * durations_s[name]:.0f} ms on the CPU")


if __name__ == "__main__":
    benchmark_steps(PAPER_WORKLOADS if sys.argv[1:] == ["paper"] else SMALL_WORKLOADS)
    benchmark_generators()
