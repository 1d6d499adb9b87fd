"""The coarse-to-fine generator with contextual attention (Yu et al. 2018)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plumeforge.models.generative.inpainting.base import (
    InpaintingGenerator,
    create_conv_block,
    create_decoder,
    create_encoder,
)

DILATIONS = (2, 4, 8, 16)
PATCH_SIZE = 3
SOFTMAX_SCALE = 10
HOLE_PENALTY = 1e4


def attend_to_context(features_BCHW: Tensor, holes_B1HW: Tensor) -> Tensor:
    """Rebuild every patch from the patches outside the hole, weighted by a softmax of their cosine similarity."""
    size = features_BCHW.shape[-2:]
    patches_BDN = F.unfold(features_BCHW, PATCH_SIZE, padding=1)
    directions_BDN = F.normalize(patches_BDN, dim=1)
    touches_hole_B1N = F.max_pool2d(holes_B1HW, PATCH_SIZE, stride=1, padding=1).flatten(2)
    scores_BNN = SOFTMAX_SCALE * directions_BDN.mT @ directions_BDN - HOLE_PENALTY * touches_hole_B1N
    copied_BDN = patches_BDN @ scores_BNN.softmax(dim=2).mT
    return F.fold(copied_BDN, size, PATCH_SIZE, padding=1) / PATCH_SIZE**2


def _create_dilated_encoder(width: int) -> nn.Sequential:
    dilated_blocks = (create_conv_block(4 * width, 4 * width, dilation=dilation) for dilation in DILATIONS)
    return nn.Sequential(create_encoder(width), *dilated_blocks)


class ContextualAttentionGenerator(InpaintingGenerator):
    """A coarse network, then a refinement network with a dilated and an attention branch."""

    def __init__(self, width: int = 32, veil: bool = False):
        super().__init__(veil)
        self.coarse_network = nn.Sequential(_create_dilated_encoder(width), create_decoder(width))
        self.dilated_branch = _create_dilated_encoder(width)
        self.attention_encoder = create_encoder(width)
        self.decoder = nn.Sequential(create_conv_block(8 * width, 4 * width), create_decoder(width))

    def predict_logits(self, inputs_B4HW: Tensor, holes_B1HW: Tensor) -> Tensor:
        backgrounds, outlines = inputs_B4HW.split(3, dim=1)
        coarse_logits = self.coarse_network(inputs_B4HW)
        filled = backgrounds + (outlines + 1) / 2 * (coarse_logits.tanh() - backgrounds)
        refinement_inputs = torch.cat([filled, outlines], dim=1)
        attended = attend_to_context(self.attention_encoder(refinement_inputs), F.max_pool2d(holes_B1HW, 4))
        features = torch.cat([self.dilated_branch(refinement_inputs), attended], dim=1)
        return coarse_logits + self.decoder(features)
