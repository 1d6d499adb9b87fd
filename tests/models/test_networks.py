"""The networks and their learners, at tiny sizes."""

import json
from functools import partial

import pytest
import torch

from plumeforge.cluster.training.step import TrainStepRunner
from plumeforge.errors import InputError
from plumeforge.models.adaptation.adda import AdaptationLearner
from plumeforge.models.adaptation.classifier import (
    ClassificationBatch,
    Classifier,
    PretrainingLearner,
    compute_smoke_probability,
)
from plumeforge.models.adaptation.collapse import compute_collapse_metrics
from plumeforge.models.detectors.base import DetectionBatch, DetectorLearner
from plumeforge.models.detectors.registry import BACKBONE_DETECTORS, NATIVE_DETECTORS, build_detector
from plumeforge.models.detectors.yolo import read_layout
from plumeforge.models.generative.compression import (
    DistillationLearner,
    StudentGenerator,
    StudentWidths,
    count_gmacs,
    get_full_widths,
)
from plumeforge.models.generative.cyclegan import CycleGanLearner, ImagePool, ResnetGenerator
from plumeforge.models.generative.inpainting.contextual_attention import attend_to_context
from plumeforge.models.generative.inpainting.learner import Discriminator, InpaintingBatch, InpaintingLearner
from plumeforge.models.generative.inpainting.medfe import PartialConvolution
from plumeforge.models.generative.inpainting.mefgan import ChannelAttention, MefBlock, MefGanGenerator
from plumeforge.models.generative.inpainting.registry import GENERATOR_TITLES, build_generator
from plumeforge.models.generative.perception import VggFeatures
from plumeforge.models.learning import DomainPair

TOKEN_WIDTH = 96  # That of timm's test_resnet.

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
on_every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_gpu)])


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def create_images(count, size_px):
    return torch.randint(256, (count, size_px, size_px, 3), dtype=torch.uint8)


def train_on_batch(learner, batch, step_count, device="cpu", mixed_precision=False):
    """Repeat `batch` for a whole schedule of `step_count` steps, and return each step's losses."""
    runner = TrainStepRunner(learner, torch.device(device), mixed_precision=mixed_precision)
    history = []
    for step in range(step_count):
        losses = runner.run_step(batch, (step + 0.5) / step_count)
        history.append({name: float(loss) for name, loss in losses.items()})
    assert all(parameter.isfinite().all() for parameter in learner.networks.parameters())
    return history


def create_detector_learner(model):
    return DetectorLearner(build_detector(model, "test_resnet"), 1e-3, 1)


@on_every_device
@pytest.mark.parametrize("model", [*BACKBONE_DETECTORS, "yolov8n.yaml", "yolo26n.yaml"])
def test_trained_detector_is_rebuilt_from_its_description_with_equal_outputs(model, device):
    learner = create_detector_learner(model)
    detector = learner.detector
    first_weight = next(parameter for parameter in detector.parameters() if parameter.requires_grad)
    initial_weight = first_weight.detach().clone()
    boxes = torch.zeros(2, 2, 4)
    boxes[0, 0] = torch.tensor([10, 20, 60, 50])
    for batch_boxes in (boxes, torch.zeros_like(boxes)):
        train_on_batch(learner, DetectionBatch(create_images(2, 128), batch_boxes), 1, device, mixed_precision=True)
    assert not torch.equal(first_weight.cpu(), initial_weight)

    rebuilt = build_detector(**json.loads(json.dumps(detector.description)))
    rebuilt.load_state_dict(detector.state_dict())
    images = torch.rand(1, 3, 128, 160)
    with torch.no_grad():
        expected, actual = (
            network.to("cpu", memory_format=torch.channels_last).eval()(images) for network in (detector, rebuilt)
        )
    assert actual.shape[::2] == (1, 5)
    assert torch.equal(actual, expected)
    assert actual[..., 4].min() >= 0 and actual[..., 4].max() <= 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": "print(1)"}, "unsupported activation"),
        ({"activation": "nn.ReLU(print(1))"}, "unsupported activation"),
        ({"backbone": [[-1, 1, "make_divisible", [8, 8]]]}, "not a permitted model layer"),
    ],
)
def test_layout_that_names_a_function_is_rejected(change, message):
    with pytest.raises(InputError, match=message):
        build_detector("custom.yaml", layout=read_layout("yolov8n.yaml") | change)


def test_layout_can_set_the_activation():
    layout = read_layout("yolov8n.yaml") | {"activation": "torch.nn.LeakyReLU(0.1)"}
    assert build_detector("custom.yaml", layout=layout).net.model[0].act.negative_slope == 0.1


@pytest.mark.parametrize("model", NATIVE_DETECTORS)
def test_detector_overfits_one_batch_and_predicts_its_boxes(model):
    boxes = torch.tensor([[[8, 16, 40, 48]], [[30, 4, 58, 36]]])
    images = create_images(2, 64) // 4
    for image, (x0, y0, x1, y1) in zip(images, boxes[:, 0], strict=True):
        image[y0:y1, x0:x1] += 150
    learner = DetectorLearner(build_detector(model, "test_resnet"), 5e-3, 1)
    train_on_batch(learner, DetectionBatch(images, boxes.float()), 30)
    with torch.no_grad():
        candidates = learner.detector(images.permute(0, 3, 1, 2) / 255)
    best_boxes = candidates[range(2), candidates[..., 4].argmax(dim=1), :4]
    assert (best_boxes - boxes[:, 0]).abs().max() < 6


@on_every_device
@pytest.mark.parametrize(("model", "veil"), [("mefgan", True), *((model, False) for model in GENERATOR_TITLES)])
def test_generator_learns_with_empty_full_and_border_masks_and_paints_only_inside(model, veil, device):
    masks = torch.zeros(3, 1, 64, 64)
    masks[1] = 1
    masks[2, :, :20, -9:] = 1
    generator = build_generator(model, 4, (1, 1), True, veil)
    learner = InpaintingLearner(generator, VggFeatures(None, 2), width=4, learning_rate=1e-2)
    backgrounds = create_images(3, 64)
    images = torch.where(masks.bool().permute(0, 2, 3, 1), 220, backgrounds)
    history = train_on_batch(learner, InpaintingBatch(images, backgrounds, masks, masks), 6, device)
    assert history[-1]["pixel"] < 0.9 * history[0]["pixel"]

    backgrounds = torch.rand(3, 3, 64, 64)
    is_changed = (generator.cpu()(backgrounds, masks) != backgrounds).any(dim=1, keepdim=True)
    assert torch.equal(is_changed, masks.bool())


def test_contextual_attention_copies_only_from_outside_the_hole():
    holes = torch.zeros(1, 1, 12, 12)
    holes[..., 4:8, 4:8] = 1
    features = torch.cat([1 - holes, 5 * holes], dim=1)
    assert attend_to_context(features, holes)[:, 1].max() == 0
    assert attend_to_context(features, 0 * holes)[0, 1, 5, 5] > 4


def test_partial_convolution_ignores_the_hole_and_shrinks_it():
    layer = PartialConvolution(1, 3)
    torch.nn.init.constant_(layer.convolution.weight, 1 / 9)
    valid = torch.ones(1, 1, 7, 7)
    valid[..., 2:5, 2:5] = 0
    filled, new_valid = layer(2 + 100 * (1 - valid), valid)
    assert (new_valid == 0).nonzero().tolist() == [[0, 0, 3, 3]]
    torch.testing.assert_close(filled, 2 * new_valid)


def test_veil_colour_is_grey_bluish_or_brown_and_never_green_or_pink():
    generator = MefGanGenerator(4, (1, 1), veil=True)
    colour, _ = generator.predict_layers(torch.rand(2, 3, 64, 64), torch.rand(2, 1, 64, 64))
    red, green, blue = colour.unbind(1)
    assert ((red - green) * (green - blue) >= 0).all()
    assert 0 < (red - blue).abs().max() < 0.125


def test_mefgan_has_the_papers_shapes():
    block_shapes = []
    with torch.device("meta"):
        generator = MefGanGenerator()
        discriminator = Discriminator()
        images = torch.zeros(1, 3, 256, 256)
        masks = torch.zeros(1, 1, 256, 256)
    for module in generator.modules():
        if isinstance(module, MefBlock):
            module.register_forward_hook(lambda _, inputs, output: block_shapes.append(output.shape[1:]))
    assert generator(images, masks).shape == images.shape
    assert block_shapes == [(256, 64, 64)] * 8 + [(128, 128, 128)] * 4
    _, feature_maps = discriminator(images, masks)
    assert len(feature_maps) == 6
    assert discriminator.output_layer.in_features == 2 * 512


def test_mefgan_ablations_remove_the_second_stage_and_attention():
    generator = MefGanGenerator(4, (1, 0), attention=False)
    assert generator.second_stage is None
    assert not any(isinstance(module, ChannelAttention) for module in generator.modules())


@on_every_device
def test_cyclegan_reduces_cycle_loss_and_student_approaches_teacher(device):
    batch = DomainPair(create_images(2, 32) // 4, create_images(2, 32) // 4 + 40)
    learner = CycleGanLearner(
        width=4, block_count=3, size_px=32, learning_rate=1e-2, identity_weight=5, pool_capacity=2
    )
    history = train_on_batch(learner, batch, 8, device, mixed_precision=True)
    assert history[-1]["cycle"] < 0.7 * history[0]["cycle"]
    history = train_on_batch(DistillationLearner(learner.to_target, 4, 1e-2), batch, 12, device, mixed_precision=True)
    assert history[-1]["output"] < 0.8 * history[0]["output"]


def create_random_batch(learner_name, step):
    images, other_images = (create_images(4, 64) >> step % 3 for _ in range(2))
    if learner_name == "cyclegan":
        return DomainPair(images, other_images)
    if learner_name == "mefgan":
        masks = torch.rand(4, 1, 64, 64).round()
        return InpaintingBatch(images, other_images, masks, masks)
    return DetectionBatch(images, torch.tensor([4.0, 8, 30, 40]) + 20 * torch.rand(4, 1, 1))


CUDA_GRAPH_LEARNERS = {
    "mefgan": lambda: InpaintingLearner(MefGanGenerator(4, (1, 1), veil=True), VggFeatures(None, 2), width=4),
    "cyclegan": partial(CycleGanLearner, width=4, block_count=3, size_px=64, pool_capacity=0),
    **{model: partial(create_detector_learner, model) for model in ("centernet", "efficientdet-d1", "yolo")},
}


@requires_gpu
@pytest.mark.parametrize("learner_name", CUDA_GRAPH_LEARNERS)
def test_cuda_graph_steps_match_eager_steps(learner_name):
    def train_learner(use_cuda_graphs):
        torch.manual_seed(0)
        learner = CUDA_GRAPH_LEARNERS[learner_name]()
        learner.supports_cuda_graphs = use_cuda_graphs
        runner = TrainStepRunner(learner, torch.device("cuda"), mixed_precision=False)
        history = []
        for step in range(8):
            torch.manual_seed(step)
            history.append(runner.run_step(create_random_batch(learner_name, step), step / 8))
        weights = torch.cat([parameter.detach().flatten() for parameter in learner.networks.parameters()])
        return runner, [float(loss) for losses in history for loss in losses.values()], weights

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        runner, graph_losses, graph_weights = train_learner(use_cuda_graphs=True)
        _, eager_losses, eager_weights = train_learner(use_cuda_graphs=False)
    assert bool(runner.compute_gradients.graphs) == (learner_name != "yolo")  # Its loss has data-dependent shapes.
    assert graph_losses == pytest.approx(eager_losses, rel=0.02)
    assert (graph_weights - eager_weights).abs().mean() < 1e-4


def test_full_image_pool_returns_an_earlier_image_half_of_the_time():
    pool = ImagePool(capacity=4, size_px=1)
    outputs = [float(pool(torch.full((1, 3, 1, 1), float(index))).mean()) for index in range(200)]
    assert outputs[:4] == [0, 1, 2, 3]
    assert 70 < sum(output < index for index, output in enumerate(outputs)) < 130


def test_extracted_subnet_matches_the_supernet_at_a_twentieth_of_the_teachers_cost():
    supernet = StudentGenerator(get_full_widths(32), 9, residual=False)
    widths = StudentWidths(16, 32, 64, 96, 64, 64, 32, 16)
    subnet = supernet.extract_subnet(widths)
    images = torch.rand(1, 3, 32, 32)
    expected, _ = supernet.forward_with_activations(images, widths)
    assert torch.allclose(subnet(images), expected, atol=1e-5)
    teacher = ResnetGenerator()
    assert sum(parameter.numel() for parameter in teacher.parameters()) == pytest.approx(11.4e6, rel=0.01)
    assert count_gmacs(subnet) < count_gmacs(teacher) / 20


def create_token_domain(smoke_fraction):
    """Return 512 examples of Gaussian tokens, in which smoke shifts the first 12 channels."""
    labels = (torch.rand(512) < smoke_fraction).long()
    shift = torch.where(torch.arange(TOKEN_WIDTH) < 12, 2, 0)
    return ClassificationBatch(torch.randn(512, 2, TOKEN_WIDTH) + labels[:, None, None] * shift, labels)


def run_adaptation(target_smoke_fraction, encoder_rate):
    """Pre-train on a balanced source, adapt, and return the collapse metrics and the target's recall."""
    classifier = Classifier("test_resnet", frozen=True)
    source = create_token_domain(0.5)
    target = create_token_domain(target_smoke_fraction)
    train_on_batch(PretrainingLearner(classifier, 1e-2), source, 60)
    learner = AdaptationLearner(classifier, encoder_rate=encoder_rate, discriminator_rate=1e-3)
    runner = TrainStepRunner(learner, torch.device("cpu"), mixed_precision=False)
    for step in range(200):
        indices = torch.randint(512, (64,))
        runner.run_step(DomainPair(source.inputs[indices], target.inputs[indices]), step / 200)

    @torch.no_grad()
    def predict_domains(encoder):
        logits = (learner.head(encoder(domain.inputs)) for domain in (source, target))
        return DomainPair._make(map(compute_smoke_probability, logits))

    before = predict_domains(learner.source_encoder)
    after = predict_domains(learner.target_encoder)
    recall = (after.target[target.labels == 1] > 0.5).float().mean()
    return compute_collapse_metrics(before, after, source.labels), recall


def test_adaptation_between_identical_domains_keeps_recall_and_reports_no_collapse():
    metrics, recall = run_adaptation(target_smoke_fraction=0.5, encoder_rate=1e-4)
    assert recall > 0.97
    assert not metrics["collapsed"]


@pytest.mark.parametrize("target_statistics", [False, True])
def test_only_the_target_encoder_may_take_the_targets_batch_statistics(target_statistics):
    learner = AdaptationLearner(Classifier("test_resnet", frozen=False), target_statistics=target_statistics)
    batch = DomainPair(create_images(4, 32), create_images(4, 32) // 4)
    train_on_batch(learner, batch, 60)
    assert not learner.source_encoder[1].conv1[1].running_mean.any()
    normaliser, network = learner.target_encoder
    target_mean = network.conv1[0](normaliser(batch.target.permute(0, 3, 1, 2) / 255)).mean(dim=(0, 2, 3))
    torch.testing.assert_close(network.conv1[1].running_mean, target_statistics * target_mean, atol=0.02, rtol=0)


def test_collapse_on_a_95_percent_clear_target_is_detected_without_labels():
    metrics, recall = run_adaptation(target_smoke_fraction=0.05, encoder_rate=1e-3)
    assert recall < 0.9
    assert metrics["collapsed"]
