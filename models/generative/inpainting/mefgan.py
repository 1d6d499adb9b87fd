"""MEF-GAN's generator (Huo et al. 2024). Where their text gives no value, it is DMFN's."""

import torch
from torch import Tensor, nn

from plumeforge.models.generative.inpainting.base import (
    InpaintingGenerator,
    create_conv_block,
    create_head,
    create_stem,
)
from plumeforge.models.generative.inpainting.dmfn import DenseFusionBlock


class ChannelAttention(nn.Module):
    """Gates each channel by a 1D convolution across the channels' means and maxima."""

    def __init__(self) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(1, 1, 5, padding=2, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        features_BNC = features.flatten(2).transpose(1, 2)  # `adaptive_max_pool2d` would take a sixth of a GPU step.
        pooled_BC = features_BNC.mean(1) + features_BNC.max(1).values  # The convolution is linear, so add first.
        return features * self.convolution(pooled_BC[:, None]).sigmoid()[:, 0, :, None, None]


class MefBlock(DenseFusionBlock):
    """Figure 3: four dilation rates, fused by addition and by concatenation, then attention."""

    def __init__(self, width: int, attention: bool = True):
        super().__init__(width)
        if attention:
            self.fusion.append(ChannelAttention())


class MefGanGenerator(InpaintingGenerator):
    """Figure 4. `block_counts` is the number of MEF blocks in each of the two stages."""

    def __init__(
        self, width: int = 64, block_counts: tuple[int, int] = (8, 4), attention: bool = True, veil: bool = False
    ):
        super().__init__(veil)
        first_block_count, second_block_count = block_counts
        self.stem = create_stem(width)
        self.first_stage = nn.Sequential(
            create_conv_block(2 * width, 2 * width),
            create_conv_block(2 * width, 4 * width, stride=2),
            *(MefBlock(4 * width, attention) for _ in range(first_block_count)),
            nn.Upsample(scale_factor=2),
            create_conv_block(4 * width, 2 * width),
        )
        second_stage = nn.Sequential(
            create_conv_block(4 * width, 2 * width),
            *(MefBlock(2 * width, attention) for _ in range(second_block_count)),
        )
        self.second_stage = second_stage if second_block_count else None
        self.head = create_head(width)

    def predict_logits(self, inputs_B4HW: Tensor, holes_B1HW: Tensor) -> Tensor:
        stem_features = self.stem(inputs_B4HW)
        features = self.first_stage(stem_features)
        if self.second_stage is not None:
            features = self.second_stage(torch.cat([stem_features, features], dim=1))
        return self.head(features)
