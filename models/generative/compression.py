"""GAN Compression (Li et al. 2020): a separable student generator, trained as a supernet of narrower subnets."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from plumeforge.models.generative.cyclegan import (
    DISTILLED_ACTIVATION_COUNT,
    ResnetGenerator,
    apply_instance_norm,
    apply_output_activation,
    initialise_output_layer,
    select_distilled_activations,
)
from plumeforge.models.learning import DomainPair, Learner, Phases, create_gan_optimiser, get_linear_decay_factor

WIDTH_FRACTIONS = (0.5, 0.75, 1.0)
MIN_WIDTH = 2
SUPERNET_START_PROGRESS = 0.4  # Until then only the full-width student trains.
OUTPUT_LOSS_WEIGHT = 100
COST_IMAGE_PX = 256
COST_PROBE_PX = 32  # Cost is proportional to area, so it is counted on a small image and scaled.


class StudentWidths(NamedTuple):
    """The channel counts that the search varies. Each third of the residual blocks has its own hidden width."""

    stem: int
    downsampled: int
    block: int
    early_hidden: int
    middle_hidden: int
    late_hidden: int
    upsampled: int
    final: int

    def get_hidden_width(self, block_index: int, block_count: int) -> int:
        """Return the hidden width of residual block `block_index`."""
        return (self.early_hidden, self.middle_hidden, self.late_hidden)[3 * block_index // block_count]


def get_full_widths(width: int) -> StudentWidths:
    """Return the widths of a supernet whose first layer has `width` channels."""
    return StudentWidths._make(width * factor for factor in (1, 2, 4, 4, 4, 4, 2, 1))


def sample_widths(full_widths: StudentWidths) -> StudentWidths:
    """Draw a subnet's widths, with torch's global generator."""
    fractions = [WIDTH_FRACTIONS[int(torch.randint(len(WIDTH_FRACTIONS), ()))] for _ in full_widths]
    return StudentWidths._make(
        max(MIN_WIDTH, round(width * fraction)) for width, fraction in zip(full_widths, fractions, strict=True)
    )


def _apply_sliced_convolution(layer: nn.Module, features: Tensor, out_channels: int) -> Tensor:
    """Apply the slice of a convolution that maps the channels of `features` to `out_channels`."""
    in_channels = features.shape[1]
    if isinstance(layer, nn.ConvTranspose2d):
        weight = layer.weight[:in_channels, :out_channels]
        return F.conv_transpose2d(features, weight, stride=2, padding=1, output_padding=1)
    assert isinstance(layer, nn.Conv2d)
    bias = None if layer.bias is None else layer.bias[:out_channels]
    weight = layer.weight[:out_channels, :in_channels]
    groups = in_channels if layer.groups > 1 else 1
    return F.conv2d(features, weight, bias, layer.stride, layer.padding, groups=groups)


class _SeparableConvNorm(nn.Module):
    def __init__(self, in_channels: int, out_channels: int):
        super().__init__()
        self.depthwise = nn.Conv2d(in_channels, in_channels, 3, padding=1, groups=in_channels, bias=False)
        self.pointwise = nn.Conv2d(in_channels, out_channels, 1, bias=False)

    def forward(self, features: Tensor, out_channels: int) -> Tensor:
        features = _apply_sliced_convolution(self.depthwise, features, features.shape[1])
        return apply_instance_norm(_apply_sliced_convolution(self.pointwise, features, out_channels))


class _SeparableBlock(nn.Module):
    def __init__(self, width: int, hidden_width: int):
        super().__init__()
        self.first = _SeparableConvNorm(width, hidden_width)
        self.second = _SeparableConvNorm(hidden_width, width)

    def forward(self, features: Tensor, hidden_width: int) -> Tensor:
        hidden = self.first(features, hidden_width).relu()
        return features + self.second(hidden, features.shape[1])


class StudentGenerator(nn.Module):
    """A `ResnetGenerator` with separable blocks, which can run on a prefix of each layer's channels."""

    def __init__(self, widths: Sequence[int], block_count: int, residual: bool):
        super().__init__()
        widths = StudentWidths._make(widths)
        self.description = {"widths": list(widths), "block_count": block_count, "residual": residual}
        self.widths = widths
        self.residual = residual
        self.encoder = nn.ModuleList(
            [
                nn.Conv2d(3, widths.stem, 7, padding=3, bias=False),
                nn.Conv2d(widths.stem, widths.downsampled, 3, stride=2, padding=1, bias=False),
                nn.Conv2d(widths.downsampled, widths.block, 3, stride=2, padding=1, bias=False),
            ]
        )
        self.blocks = nn.ModuleList(
            _SeparableBlock(widths.block, widths.get_hidden_width(index, block_count)) for index in range(block_count)
        )
        self.decoder = nn.ModuleList(
            [
                nn.ConvTranspose2d(widths.block, widths.upsampled, 3, bias=False),
                nn.ConvTranspose2d(widths.upsampled, widths.final, 3, bias=False),
            ]
        )
        self.output_layer = nn.Conv2d(widths.final, 3, 7, padding=3)
        initialise_output_layer(self.output_layer, residual)

    def forward_with_activations(self, images: Tensor, widths: StudentWidths) -> tuple[Tensor, list[Tensor]]:
        """Run the subnet of `widths`. Return the translated `images`, and the activations that are distilled."""
        features = 2 * images - 1
        for layer, width in zip(self.encoder, (widths.stem, widths.downsampled, widths.block), strict=True):
            features = apply_instance_norm(_apply_sliced_convolution(layer, features, width)).relu()
        activations = [features]
        for index, block in enumerate(self.blocks):
            features = block(features, widths.get_hidden_width(index, len(self.blocks)))
            activations.append(features)
        for layer, width in zip(self.decoder, (widths.upsampled, widths.final), strict=True):
            features = apply_instance_norm(_apply_sliced_convolution(layer, features, width)).relu()
        logits = _apply_sliced_convolution(self.output_layer, features, 3)
        return apply_output_activation(images, logits, self.residual), select_distilled_activations(activations)

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_with_activations(images, self.widths)[0]

    def extract_subnet(self, widths: StudentWidths) -> StudentGenerator:
        """Copy the subnet of `widths` into a separate network on the same device."""
        subnet = StudentGenerator(widths, len(self.blocks), self.residual)
        supernet_weights = self.state_dict()
        sliced_weights = {
            name: supernet_weights[name][tuple(map(slice, weight.shape))]
            for name, weight in subnet.state_dict().items()
        }
        subnet.load_state_dict(sliced_weights)
        return subnet.to(self.output_layer.weight.device)


def count_gmacs(generator: nn.Module) -> float:
    """Return the billions of multiply-accumulates that `generator` spends on a square image of `COST_IMAGE_PX`."""
    probe = torch.zeros(1, 3, COST_PROBE_PX, COST_PROBE_PX, device=next(generator.parameters()).device)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        generator(probe)
    probe_macs = counter.get_total_flops() / 2
    return probe_macs * (COST_IMAGE_PX / COST_PROBE_PX) ** 2 / 1e9


class DistillationLearner(Learner[DomainPair]):
    """Trains a student, and later its random subnets, to match the teacher's output and inner activations."""

    image_fields = DomainPair._fields

    def __init__(self, teacher: ResnetGenerator, width: int, learning_rate: float):
        self.teacher = teacher.requires_grad_(False)
        self.learning_rate = learning_rate
        self.student = StudentGenerator(get_full_widths(width), len(teacher.blocks), teacher.residual)
        self.adapters = nn.ModuleList(
            nn.Conv2d(self.student.widths.block, teacher.block_width, 1) for _ in range(DISTILLED_ACTIVATION_COUNT)
        )
        self.networks = nn.ModuleDict({"teacher": teacher, "student": self.student, "adapters": self.adapters})

    def create_optimisers(self) -> dict[str, torch.optim.Optimizer]:
        return {"student": create_gan_optimiser(self.learning_rate, self.student, self.adapters)}

    def get_lr_factor(self, progress: float) -> float:
        return get_linear_decay_factor(progress)

    def run_phases(self, batch: DomainPair, progress: float) -> Phases:
        teacher_images, teacher_activations = self.teacher.forward_with_activations(batch.source)
        widths = self.student.widths if progress < SUPERNET_START_PROGRESS else sample_widths(self.student.widths)
        student_images, student_activations = self.student.forward_with_activations(batch.source, widths)
        activation_losses = [
            F.mse_loss(_apply_sliced_convolution(adapter, actual, self.teacher.block_width), expected)
            for adapter, actual, expected in zip(self.adapters, student_activations, teacher_activations, strict=True)
        ]
        losses = {
            "output": OUTPUT_LOSS_WEIGHT * F.l1_loss(student_images, teacher_images),
            "activations": torch.stack(activation_losses).mean(),
        }
        yield "student", losses
