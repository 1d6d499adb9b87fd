"""The Dense Multi-Scale Fusion Network's generator (Hui et al. 2020)."""

import torch
from torch import Tensor, nn

from plumeforge.models.generative.inpainting.base import InpaintingGenerator, create_decoder, create_encoder

DILATIONS = (1, 2, 4, 8)


class DenseFusionBlock(nn.Module):
    """A residual block whose four dilated branches are summed cumulatively, and then concatenated."""

    def __init__(self, width: int):
        super().__init__()
        branch_width = width // len(DILATIONS)
        self.squeeze = nn.Conv2d(width, branch_width, 3, padding=1)
        self.dilated_layers = nn.ModuleList(
            nn.Conv2d(branch_width, branch_width, 3, padding=dilation, dilation=dilation) for dilation in DILATIONS
        )
        self.merge_layers = nn.ModuleList(nn.Conv2d(branch_width, branch_width, 3, padding=1) for _ in DILATIONS[1:])
        self.fusion = nn.Sequential(nn.Conv2d(width, width, 1))

    def forward(self, features: Tensor) -> Tensor:
        squeezed = self.squeeze(features).relu()
        branches = [layer(squeezed).relu() for layer in self.dilated_layers]
        merged = [branches[0]]
        for layer, branch in zip(self.merge_layers, branches[1:], strict=True):
            merged.append(layer(merged[-1] + branch))
        return features + self.fusion(torch.cat(merged, dim=1))


class DmfnGenerator(InpaintingGenerator):
    """One stage of `block_count` fusion blocks at quarter resolution."""

    def __init__(self, width: int = 64, block_count: int = 8, veil: bool = False):
        super().__init__(veil)
        blocks = (DenseFusionBlock(4 * width) for _ in range(block_count))
        self.layers = nn.Sequential(create_encoder(width), *blocks, create_decoder(width))

    def predict_logits(self, inputs_B4HW: Tensor, holes_B1HW: Tensor) -> Tensor:
        return self.layers(inputs_B4HW)
