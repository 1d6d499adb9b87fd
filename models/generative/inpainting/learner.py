"""MEF-GAN's discriminator and losses, by which every inpainting generator is trained."""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plumeforge.models.generative.inpainting.base import InpaintingGenerator
from plumeforge.models.generative.perception import VggFeatures
from plumeforge.models.learning import Learner, Phases, create_gan_optimiser, get_linear_decay_factor

LEAKY_RELU_SLOPE = 0.2
PIXEL_LOSS_WEIGHT = 2
VGG_LOSS_WEIGHT = 25
FEATURE_MATCHING_WEIGHT = 5
FEATURE_LOSS_SCALE = 1000
MIN_FEATURE_LOSS_CHANNELS = 64


class InpaintingBatch(NamedTuple):
    images: Tensor
    """Real smoke."""
    backgrounds: Tensor
    """The generator's RGB input."""
    masks_B1HW: Tensor
    """1 on smoke and 0 elsewhere."""
    outlines_B1HW: Tensor
    """The generator's conditioning: the mask or, in veil mode, an opacity."""


def _create_discriminator_branch(widths: list[int]) -> nn.ModuleList:
    return nn.ModuleList(
        nn.Conv2d(in_channels, out_channels, 4, stride=2, padding=1) for in_channels, out_channels in pairwise(widths)
    )


class Discriminator(nn.Module):
    """Figure 5: a global and a local branch, each of six convolutions that end in one vector."""

    def __init__(self, width: int = 64):
        super().__init__()
        widths = [3, *(width * factor for factor in (1, 2, 4, 8, 8, 8))]
        self.global_branch = _create_discriminator_branch(widths)
        self.local_branch = _create_discriminator_branch(widths)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, LEAKY_RELU_SLOPE)
        self.output_layer = nn.Linear(2 * widths[-1], 1)

    def forward(self, images: Tensor, masks: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return (B, 1) logits, and the local branch's feature map at each scale."""
        global_features = 2 * images - 1
        local_features = (2 * images - 1) * masks
        local_feature_maps = []
        for global_layer, local_layer in zip(self.global_branch, self.local_branch, strict=True):
            global_features = F.leaky_relu(global_layer(global_features), LEAKY_RELU_SLOPE)
            local_features = F.leaky_relu(local_layer(local_features), LEAKY_RELU_SLOPE)
            local_feature_maps.append(local_features)
        pooled = torch.cat([global_features, local_features], dim=1).mean(dim=(2, 3))
        return self.output_layer(pooled).float(), local_feature_maps


def compute_relativistic_loss(positive_logits: Tensor, negative_logits: Tensor) -> Tensor:
    """Compute the relativistic-average loss, which is low when `positive_logits` exceed `negative_logits`."""
    positive_loss = F.softplus(negative_logits.mean() - positive_logits).mean()
    negative_loss = F.softplus(negative_logits - positive_logits.mean()).mean()
    return (positive_loss + negative_loss) / 2


def compute_feature_loss(fake_maps: list[Tensor], real_maps: list[Tensor]) -> Tensor:
    """Sum the L1 distances of (B, C, H, W) feature maps, each weighted by `FEATURE_LOSS_SCALE` / C^2."""
    losses = []
    for fake, real in zip(fake_maps, real_maps, strict=True):
        weight = FEATURE_LOSS_SCALE / max(fake.shape[1], MIN_FEATURE_LOSS_CHANNELS) ** 2
        losses.append(weight * (fake - real).abs().mean().float())
    return torch.stack(losses).sum()


class InpaintingLearner(Learner[InpaintingBatch]):
    """Trains `generator`, then a discriminator with `width` channels in its first layers."""

    image_fields = ("images", "backgrounds")
    supports_cuda_graphs = True

    def __init__(
        self,
        generator: InpaintingGenerator,
        vgg: VggFeatures,
        *,
        width: int = 64,
        learning_rate: float = 2e-4,
        adversarial_weight: float = 0.003,
    ):
        self.learning_rate = learning_rate
        self.adversarial_weight = adversarial_weight
        self.generator = generator
        self.discriminator = Discriminator(width)
        self.vgg = vgg
        self.networks = nn.ModuleDict({"generator": generator, "discriminator": self.discriminator, "vgg": vgg})

    def create_optimisers(self) -> dict[str, torch.optim.Optimizer]:
        return {
            "generator": create_gan_optimiser(self.learning_rate, self.generator),
            "discriminator": create_gan_optimiser(self.learning_rate, self.discriminator),
        }

    def get_lr_factor(self, progress: float) -> float:
        return get_linear_decay_factor(progress)

    def run_phases(self, batch: InpaintingBatch, progress: float) -> Phases:
        fakes = self.generator(batch.backgrounds, batch.outlines_B1HW)
        fake_logits, fake_maps = self.discriminator(fakes, batch.masks_B1HW)
        real_logits, real_maps = self.discriminator(batch.images, batch.masks_B1HW)  # Used by both phases.
        real_maps = [feature_map.detach() for feature_map in real_maps]
        generator_losses = {
            "pixel": PIXEL_LOSS_WEIGHT * F.l1_loss(fakes, batch.images),
            "vgg": VGG_LOSS_WEIGHT * compute_feature_loss(self.vgg(fakes), self.vgg(batch.images)),
            "feature_matching": FEATURE_MATCHING_WEIGHT * compute_feature_loss(fake_maps, real_maps),
            "adversarial": self.adversarial_weight * compute_relativistic_loss(fake_logits, real_logits.detach()),
        }
        yield "generator", generator_losses
        fake_logits, _ = self.discriminator(fakes.detach(), batch.masks_B1HW)
        yield "discriminator", {"discriminator": compute_relativistic_loss(real_logits, fake_logits)}
