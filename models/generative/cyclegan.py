"""CycleGAN (Zhu et al. 2017), as Mao et al. use it: equations 1 to 4. Images are (B, 3, H, W) in [0, 1]."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plumeforge.models.learning import DomainPair, Learner, Phases, create_gan_optimiser, get_linear_decay_factor

LEAKY_RELU_SLOPE = 0.2
MAX_RESIDUAL = 0.5
POOL_SWAP_PROBABILITY = 0.5
DISTILLED_ACTIVATION_COUNT = 4


def apply_instance_norm(features: Tensor) -> Tensor:
    """Normalise each image of (B, C, H, W) `features` separately, as a batch norm of one image.

    torch 2.16's `instance_norm` drops the channels-last layout, which makes a CPU training step a quarter slower.
    """
    return torch.cat([F.batch_norm(image, None, None, training=True) for image in features.split(1)])


class _InstanceNorm(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return apply_instance_norm(features)


def _create_conv_norm(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> list[nn.Module]:
    padding_mode: Literal["reflect", "zeros"] = "reflect" if stride == 1 else "zeros"
    convolution = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, kernel_size // 2, padding_mode=padding_mode, bias=False
    )
    return [convolution, _InstanceNorm()]


def _create_upsampling_norm(in_channels: int, out_channels: int) -> list[nn.Module]:
    convolution = nn.ConvTranspose2d(in_channels, out_channels, 3, stride=2, padding=1, output_padding=1, bias=False)
    return [convolution, _InstanceNorm()]


def initialise_output_layer(layer: nn.Conv2d, residual: bool) -> None:
    """Initialise a generator's last `layer`. A `residual` one starts near the identity, which a short run needs."""
    nn.init.normal_(layer.weight, std=0.001 if residual else 0.02)


def apply_output_activation(images: Tensor, logits: Tensor, residual: bool) -> Tensor:
    """Convert a generator's `logits` to images. If `residual`, they are a change to its input `images`."""
    activations = logits.float().tanh()
    return images + MAX_RESIDUAL * activations if residual else (activations + 1) / 2


def select_distilled_activations(activations: list[Tensor]) -> list[Tensor]:
    """Return evenly spaced `activations`, from the first residual block's input to the last one's output."""
    block_count = len(activations) - 1
    interval_count = DISTILLED_ACTIVATION_COUNT - 1
    return [activations[round(block_count * index / interval_count)] for index in range(DISTILLED_ACTIVATION_COUNT)]


class ResnetGenerator(nn.Module):
    """Two downsampling steps, `block_count` residual blocks of 4 * `width` channels, and two upsampling steps."""

    def __init__(self, width: int = 64, block_count: int = 9, residual: bool = False):
        super().__init__()
        self.description = {"width": width, "block_count": block_count, "residual": residual}
        self.residual = residual
        self.block_width = 4 * width
        self.encoder = nn.Sequential(
            *_create_conv_norm(3, width, 7),
            nn.ReLU(),
            *_create_conv_norm(width, 2 * width, 3, stride=2),
            nn.ReLU(),
            *_create_conv_norm(2 * width, self.block_width, 3, stride=2),
            nn.ReLU(),
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(
                *_create_conv_norm(self.block_width, self.block_width, 3),
                nn.ReLU(),
                *_create_conv_norm(self.block_width, self.block_width, 3),
            )
            for _ in range(block_count)
        )
        self.decoder = nn.Sequential(
            *_create_upsampling_norm(self.block_width, 2 * width),
            nn.ReLU(),
            *_create_upsampling_norm(2 * width, width),
            nn.ReLU(),
        )
        self.output_layer = nn.Conv2d(width, 3, 7, padding=3, padding_mode="reflect")
        initialise_output_layer(self.output_layer, residual)

    def forward_with_activations(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the translated `images`, and the activations that a student learns from."""
        activations = [self.encoder(2 * images - 1)]
        for block in self.blocks:
            activations.append(activations[-1] + block(activations[-1]))
        logits = self.output_layer(self.decoder(activations[-1]))
        return apply_output_activation(images, logits, self.residual), select_distilled_activations(activations)

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_with_activations(images)[0]


def create_patch_discriminator(width: int) -> nn.Sequential:
    """Return the PatchGAN discriminator with a 70 px receptive field and `width` channels in its first layer."""
    layers: list[nn.Module] = [nn.Conv2d(3, width, 4, stride=2, padding=1), nn.LeakyReLU(LEAKY_RELU_SLOPE)]
    for channels, stride in ((width, 2), (2 * width, 2), (4 * width, 1)):
        convolution = nn.Conv2d(channels, 2 * channels, 4, stride, padding=1, bias=False)
        layers += [convolution, _InstanceNorm(), nn.LeakyReLU(LEAKY_RELU_SLOPE)]
    return nn.Sequential(*layers, nn.Conv2d(8 * width, 1, 4, padding=1))


def compute_cycle_loss(
    source: Tensor, reconstructed_source: Tensor, target: Tensor, reconstructed_target: Tensor
) -> Tensor:
    """Compute equation 1 per pixel. The factor 2 converts it to CycleGAN's pixel range of [-1, 1]."""
    return 2 * (F.l1_loss(reconstructed_source, source) + F.l1_loss(reconstructed_target, target))


def compute_gan_loss(logits: Tensor, is_real: bool, least_squares: bool) -> Tensor:
    """Compute the log loss, or the least-squares loss, of a discriminator's `logits` against the label `is_real`."""
    logits = logits.float()
    if least_squares:
        return ((logits - float(is_real)) ** 2).mean()
    return F.softplus(-logits if is_real else logits).mean()


def compute_adversarial_loss(real_logits: Tensor, fake_logits: Tensor, least_squares: bool = False) -> Tensor:
    """Compute a discriminator's loss. With the log loss it is the negative of equation 2 or 3."""
    return compute_gan_loss(real_logits, True, least_squares) + compute_gan_loss(fake_logits, False, least_squares)


class ImagePool(nn.Module):
    """A history of generated images that replace half of the new ones. They are buffers, so checkpoints keep them."""

    images: Tensor
    image_count: Tensor

    def __init__(self, capacity: int, size_px: int):
        super().__init__()
        self.register_buffer("images", torch.zeros(capacity, 3, size_px, size_px))
        self.register_buffer("image_count", torch.tensor(0))

    def forward(self, fakes: Tensor) -> Tensor:
        outputs = fakes.detach().clone()
        capacity = len(self.images)
        if capacity == 0:
            return outputs
        # Branches are tensor operations, so that Python never synchronises with the GPU.
        for image in outputs.split(1):
            has_space = self.image_count < capacity
            index = torch.where(has_space, self.image_count, torch.randint(capacity, (1,), device=fakes.device))
            should_swap = ~has_space & (torch.rand((), device=fakes.device) < POOL_SWAP_PROBABILITY)
            stored_image = self.images[index]
            self.images.index_copy_(0, index, torch.where(has_space | should_swap, image, stored_image))
            image.copy_(torch.where(should_swap, stored_image, image))
            self.image_count += has_space
        return outputs


class CycleGanLearner(Learner[DomainPair]):
    """Trains both generators, then both discriminators. The defaults are the paper's."""

    image_fields = DomainPair._fields
    supports_cuda_graphs = True

    def __init__(
        self,
        *,
        width: int = 64,
        block_count: int = 9,
        residual: bool = False,
        size_px: int = 256,
        learning_rate: float = 2e-4,
        least_squares: bool = False,
        cycle_weight: float = 10.0,
        identity_weight: float = 0.0,
        pool_capacity: int = 50,
    ):
        self.learning_rate = learning_rate
        self.least_squares = least_squares
        self.cycle_weight = cycle_weight
        self.identity_weight = identity_weight
        self.to_target = ResnetGenerator(width, block_count, residual)
        self.discriminators = nn.ModuleDict({"target": create_patch_discriminator(width)})
        self.to_source = ResnetGenerator(width, block_count, residual)
        self.discriminators["source"] = create_patch_discriminator(width)
        self.pools = nn.ModuleDict({domain: ImagePool(pool_capacity, size_px) for domain in self.discriminators})
        self.networks = nn.ModuleDict(
            {
                "to_target": self.to_target,
                "to_source": self.to_source,
                "discriminators": self.discriminators,
                "pools": self.pools,
            }
        )

    def create_optimisers(self) -> dict[str, torch.optim.Optimizer]:
        return {
            "generators": create_gan_optimiser(self.learning_rate, self.to_target, self.to_source),
            "discriminators": create_gan_optimiser(self.learning_rate, self.discriminators),
        }

    def get_lr_factor(self, progress: float) -> float:
        return get_linear_decay_factor(progress)

    def _compute_generator_losses(self, reals: DomainPair, fakes: DomainPair) -> dict[str, Tensor]:
        """Compute the terms of equation 4, and the optional identity loss."""
        source, target = reals
        cycle_loss = compute_cycle_loss(source, self.to_source(fakes.target), target, self.to_target(fakes.source))
        target_loss = compute_gan_loss(self.discriminators["target"](fakes.target), True, self.least_squares)
        source_loss = compute_gan_loss(self.discriminators["source"](fakes.source), True, self.least_squares)
        losses = {"adversarial": target_loss + source_loss, "cycle": self.cycle_weight * cycle_loss}
        if self.identity_weight:
            identity_loss = compute_cycle_loss(source, self.to_source(source), target, self.to_target(target))
            losses["identity"] = self.identity_weight * identity_loss
        return losses

    def _compute_discriminator_loss(self, domain: str, reals: Tensor, fakes: Tensor) -> Tensor:
        images = torch.cat([reals, self.pools[domain](fakes)])
        real_logits, fake_logits = self.discriminators[domain](images).chunk(2)
        return compute_adversarial_loss(real_logits, fake_logits, self.least_squares) / 2

    def run_phases(self, batch: DomainPair, progress: float) -> Phases:
        fakes = DomainPair(target=self.to_target(batch.source), source=self.to_source(batch.target))
        yield "generators", self._compute_generator_losses(batch, fakes)
        discriminator_losses = {
            "judge_target": self._compute_discriminator_loss("target", batch.target, fakes.target),
            "judge_source": self._compute_discriminator_loss("source", batch.source, fakes.source),
        }
        yield "discriminators", discriminator_losses
