"""The training loop with each kind of learner: resumption, errors, and real Ray Train workers."""

import sys
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import pytest
import ray.cloudpickle
import torch

from plumeforge.cluster.cache.stages import Stage, StageContext
from plumeforge.cluster.execution.runner import StageRunner
from plumeforge.cluster.execution.session import open_ray_session
from plumeforge.cluster.settings import ComputeSettings, ScheduleSettings
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.training import distributed
from plumeforge.cluster.training.distributed import get_rank_and_world_size
from plumeforge.cluster.training.loop import run_training_loop
from plumeforge.cluster.training.step import TrainStepRunner
from plumeforge.errors import InputError
from plumeforge.models.adaptation.adda import AdaptationLearner
from plumeforge.models.adaptation.classifier import Classifier
from plumeforge.models.detectors.base import DetectionBatch, DetectorLearner
from plumeforge.models.detectors.centernet import CenterNet
from plumeforge.models.generative.cyclegan import CycleGanLearner
from plumeforge.models.generative.inpainting.learner import InpaintingBatch, InpaintingLearner
from plumeforge.models.generative.inpainting.mefgan import MefGanGenerator
from plumeforge.models.generative.perception import VggFeatures
from plumeforge.models.learning import DomainPair, get_trainable_parameters

SCHEDULE = ScheduleSettings(steps=6, batch=4, precision="fp32")
TWO_WORKERS = ComputeSettings(cpus=2, workers=2)


def sample_image(rng):
    return torch.from_numpy(rng.integers(256, size=(64, 64, 3), dtype=np.uint8))


def sample_detection_example(rng):
    return DetectionBatch(sample_image(rng), torch.tensor([[8, 8, 30 + rng.integers(20), 40]], dtype=torch.float32))


def sample_domain_pair(rng):
    return DomainPair(sample_image(rng), sample_image(rng))


def sample_inpainting_example(rng):
    mask = torch.from_numpy(rng.random((1, 64, 64)) < 0.3).float()
    return InpaintingBatch(sample_image(rng), sample_image(rng), mask, mask)


def create_coral_learner():
    """Return a learner of CORAL alone, with SGD, since Adam would hide a gradient of the wrong magnitude."""
    learner = AdaptationLearner(Classifier("test_resnet", frozen=False), adversarial=False, coral_on_features=True)
    learner.create_optimisers = lambda: {"target_encoder": torch.optim.SGD(learner.target_encoder[1].parameters(), 1e7)}
    return learner


def create_sgd_detector_learner():
    learner = DetectorLearner(CenterNet("test_resnet"), 1e-3, 1)
    learner.create_optimisers = lambda: {"detector": torch.optim.SGD(get_trainable_parameters(learner.detector), 1e-2)}
    return learner


LEARNERS = {
    "sgd detector": (create_sgd_detector_learner, sample_detection_example),
    "detector": (lambda: DetectorLearner(CenterNet("test_resnet"), 1e-3, 1), sample_detection_example),
    "cyclegan": (partial(CycleGanLearner, width=2, block_count=1, size_px=64, pool_capacity=3), sample_domain_pair),
    "mefgan": (
        lambda: InpaintingLearner(MefGanGenerator(2, (1, 1)), VggFeatures(None, 1), width=2),
        sample_inpainting_example,
    ),
    "adda": (lambda: AdaptationLearner(Classifier("test_resnet", frozen=False), encoder_rate=1e-4), sample_domain_pair),
    "coral": (create_coral_learner, sample_domain_pair),
}


def train_learner(context, learner_name):
    """Train a learner and write this worker's weights, except the image pools, which differ between workers."""
    torch.manual_seed(0)
    create_learner, sampler = LEARNERS[learner_name]
    learner = create_learner()
    run_training_loop(context, learner, sampler, SCHEDULE, seed=1, learning_rate_key="learning_rate")
    state = learner.networks.state_dict()
    weights = [tensor.flatten().float() for name, tensor in state.items() if not name.startswith("pools")]
    rank, _ = get_rank_and_world_size()
    (context.output_path / f"rank{rank}").write(torch.cat(weights).numpy().tobytes())


def read_weights(output_path, rank=0):
    return np.frombuffer((output_path / f"rank{rank}").read(), np.float32)


@pytest.mark.parametrize("learner_name", LEARNERS)
def test_resumed_training_equals_uninterrupted_training(learner_name, tmp_path):
    uninterrupted_path = StoragePath.parse(tmp_path / "uninterrupted")
    resumed_path = StoragePath.parse(tmp_path / "resumed")
    reported_steps = []

    def interrupt_at_step_4(step, step_count):
        reported_steps.append(step)
        if step == 4:
            raise KeyboardInterrupt

    train_learner(StageContext(uninterrupted_path), learner_name)
    context = StageContext(resumed_path, ComputeSettings(checkpoint_s=1e-6), report_progress=interrupt_at_step_4)
    with pytest.raises(KeyboardInterrupt):
        train_learner(context, learner_name)
    train_learner(context, learner_name)
    assert reported_steps == [1, 2, 3, 4, 5, 6]
    assert np.array_equal(read_weights(uninterrupted_path), read_weights(resumed_path))


def test_weight_average_is_exponential_and_survives_resumption(tmp_path):
    def train_weight(name, averaging, report_progress):
        torch.manual_seed(0)
        learner = create_sgd_detector_learner()
        bias = learner.detector.head.bias
        context = StageContext(
            StoragePath.parse(tmp_path / name),
            ComputeSettings(checkpoint_s=1e-6),
            report_progress=lambda step, _: report_progress(step, bias.detach().clone()),
        )
        schedule = SCHEDULE.model_copy(update={"averaging": averaging})
        run_training_loop(context, learner, sample_detection_example, schedule, seed=1, learning_rate_key="")
        return bias.detach()

    def interrupt_at_step_3(step, bias):
        if step == 3:
            raise KeyboardInterrupt

    biases = []
    train_weight("plain", 0, lambda step, bias: biases.append(bias))
    expected = reduce(lambda average, bias: average.lerp(bias, 1 - np.exp(-1 / 3)), biases)
    with pytest.raises(KeyboardInterrupt):
        train_weight("averaged", 0.5, interrupt_at_step_3)
    torch.testing.assert_close(train_weight("averaged", 0.5, interrupt_at_step_3), expected)
    assert not torch.allclose(expected, biases[-1])


def train_every_learner(context):
    distributed.BUCKET_BYTES = 2**16  # Several buckets, even for these small networks.
    for name in LEARNERS:
        train_learner(replace(context, output_path=context.output_path / name), name)


def test_three_workers_with_unequal_shards_reach_the_weights_of_one_worker(tmp_path):
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    cache = StoragePath.parse(tmp_path)
    stage = Stage("every learner", train_every_learner, trains=True)
    with open_ray_session():
        StageRunner(cache, ComputeSettings(cpus=3, workers=3, checkpoint_s=1e6)).run([stage])
    output_path = stage.get_output_path(cache)
    for name in LEARNERS:
        for rank in (1, 2):
            assert np.array_equal(read_weights(output_path / name), read_weights(output_path / name, rank))
    for name in ("sgd detector", "adda", "coral"):  # The detector's weights include batch normalisation's statistics.
        train_learner(StageContext(cache / name), name)
        assert read_weights(output_path / name) == pytest.approx(read_weights(cache / name), abs=3e-4)


def test_only_declared_fields_are_converted_as_images():
    learner = DetectorLearner(CenterNet("test_resnet"), 1e-3, 1)
    runner = TrainStepRunner(learner, torch.device("cpu"), mixed_precision=False)
    images = torch.tensor([0, 51, 255], dtype=torch.uint8).repeat(1, 2, 4, 1)
    boxes = torch.tensor([[[0, 0, 4, 2]]], dtype=torch.uint8)
    batch = runner.move_batch_to_device(DetectionBatch(images, boxes))
    assert batch.images.shape == (1, 3, 2, 4)
    assert batch.images[0, :, 0, 0].tolist() == pytest.approx([0, 0.2, 1])
    assert torch.equal(batch.boxes_BM4, boxes)


def test_divergence_error_names_the_learning_rate_key(tmp_path):
    context = StageContext(StoragePath.parse(tmp_path))
    learner = DetectorLearner(CenterNet("test_resnet"), 1e30, 1)
    with pytest.raises(InputError, match=r"diverged at step \d.*lower detector\.learning_rate"):
        run_training_loop(
            context, learner, sample_detection_example, SCHEDULE, seed=0, learning_rate_key="detector.learning_rate"
        )


def fail_on_primary_worker(context):
    rank, _ = get_rank_and_world_size()
    if rank == 0:
        raise InputError("invalid input on rank 0")
    train_learner(context, "detector")


@pytest.mark.slow
def test_input_error_on_one_worker_does_not_block_the_other(tmp_path):
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with open_ray_session(), pytest.raises(InputError, match="invalid input on rank 0"):
        StageRunner(StoragePath.parse(tmp_path), TWO_WORKERS).run([Stage("", fail_on_primary_worker, trains=True)])
