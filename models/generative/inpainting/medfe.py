"""The mutual encoder-decoder with feature equalisations (Liu et al. 2020)."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import SqueezeExcitation

from plumeforge.models.generative.inpainting.base import (
    InpaintingGenerator,
    create_conv_block,
    create_head,
    create_stem,
)

LEVEL_WIDTH_FACTORS = (2, 4, 4, 8)  # At strides 2 to 16. The first two levels hold texture, and the others structure.
FILLING_STRIDE = 8
FILLING_KERNEL_SIZES = (3, 5, 7)
FILLING_DEPTH = 2
SPATIAL_SIGMA = 1.5
RANGE_WINDOW = 3


class PartialConvolution(nn.Module):
    """Convolves only the valid pixels, and returns the mask of those whose window had any."""

    def __init__(self, width: int, kernel_size: int):
        super().__init__()
        self.convolution = nn.Conv2d(width, width, kernel_size, padding=kernel_size // 2, bias=False)

    def forward(self, features: Tensor, valid_B1HW: Tensor) -> tuple[Tensor, Tensor]:
        size = self.convolution.kernel_size[0]
        valid_fraction = F.avg_pool2d(valid_B1HW, size, stride=1, padding=size // 2)
        filled = self.convolution(features * valid_B1HW) / valid_fraction.clamp(min=1 / size**2)
        return filled.relu(), (valid_fraction > 0).float()


class MultiScaleFilling(nn.Module):
    """Fills the hole from its edge, in parallel streams of partial convolutions."""

    def __init__(self, in_channels: int, width: int):
        super().__init__()
        self.projection = nn.Conv2d(in_channels, width, 1)
        self.layers = nn.ModuleList(
            PartialConvolution(width, size) for size in FILLING_KERNEL_SIZES for _ in range(FILLING_DEPTH)
        )
        self.fusion = nn.Conv2d(len(FILLING_KERNEL_SIZES) * width, width, 1)

    def forward(self, features: Tensor, valid_B1HW: Tensor) -> Tensor:
        projected = self.projection(features)
        streams = []
        for start in range(0, len(self.layers), FILLING_DEPTH):
            stream = projected
            valid = valid_B1HW
            for layer in self.layers[start : start + FILLING_DEPTH]:
                stream, valid = layer(stream, valid)
            streams.append(stream)
        return projected + self.fusion(torch.cat(streams, dim=1))


def propagate_bilaterally(features_BCHW: Tensor) -> Tensor:
    """Return (B, 2 C, H, W): the Gaussian mean around each pixel, and its neighbours' mean weighted by similarity."""
    height, width = features_BCHW.shape[-2:]
    positions = torch.arange(height * width, device=features_BCHW.device)
    coordinates_N2 = torch.stack([positions // width, positions % width], dim=1)
    squared_distances_NN = ((coordinates_N2 - coordinates_N2[:, None]) ** 2).sum(dim=2)
    features_BCN = features_BCHW.flatten(2)
    spatial_BCN = features_BCN @ torch.softmax(-squared_distances_NN / (2 * SPATIAL_SIGMA**2), dim=0)
    neighbours_BCKN = F.unfold(features_BCHW, RANGE_WINDOW, padding=1).unflatten(1, (-1, RANGE_WINDOW**2))
    weights_B1KN = (neighbours_BCKN * features_BCN[:, :, None]).mean(dim=1, keepdim=True).softmax(dim=2)
    range_BCN = (weights_B1KN * neighbours_BCKN).sum(dim=2)
    return torch.cat([spatial_BCN, range_BCN], dim=1).unflatten(2, (height, width))


class MedfeGenerator(InpaintingGenerator):
    """A U-Net whose skip connections also receive the filled and equalised texture and structure features."""

    def __init__(self, width: int = 64, veil: bool = False):
        super().__init__(veil)
        widths = [factor * width for factor in LEVEL_WIDTH_FACTORS]
        filling_width = 2 * width
        self.encoder = nn.ModuleList(
            [create_stem(width), *(create_conv_block(*pair, stride=2) for pair in pairwise(widths))]
        )
        self.texture_branch = MultiScaleFilling(sum(widths[:2]), filling_width)
        self.structure_branch = MultiScaleFilling(sum(widths[2:]), filling_width)
        self.channel_equalisation = nn.Sequential(
            nn.Conv2d(2 * filling_width, filling_width, 1), SqueezeExcitation(filling_width, width // 2)
        )
        self.skip_projections = nn.ModuleList(nn.Conv2d(2 * filling_width, level_width, 1) for level_width in widths)
        self.decoder = nn.ModuleList(create_conv_block(fine + coarse, fine) for fine, coarse in pairwise(widths))
        self.head = create_head(width)

    def _equalise_features(self, levels: list[Tensor], holes_B1HW: Tensor) -> Tensor:
        valid_B1HW = 1 - F.max_pool2d(holes_B1HW, FILLING_STRIDE)
        resized = [F.interpolate(level, valid_B1HW.shape[-2:], mode="bilinear") for level in levels]
        texture = self.texture_branch(torch.cat(resized[:2], dim=1), valid_B1HW)
        structure = self.structure_branch(torch.cat(resized[2:], dim=1), valid_B1HW)
        return propagate_bilaterally(self.channel_equalisation(torch.cat([texture, structure], dim=1)))

    def predict_logits(self, inputs_B4HW: Tensor, holes_B1HW: Tensor) -> Tensor:
        levels = []
        features = inputs_B4HW
        for layer in self.encoder:
            features = layer(features)
            levels.append(features)
        equalised = self._equalise_features(levels, holes_B1HW)
        skips = [
            level + F.interpolate(projection(equalised), level.shape[-2:], mode="bilinear")
            for level, projection in zip(levels, self.skip_projections, strict=True)
        ]
        features = skips.pop()
        for layer in reversed(self.decoder):
            features = layer(torch.cat([skips.pop(), F.interpolate(features, scale_factor=2)], dim=1))
        return self.head(features)
