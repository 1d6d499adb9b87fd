"""CenterNet with history: it sees how a frame differs from two earlier frames of the same view."""

import torch
from torch import Tensor, nn

from plumeforge.models.backbones import Weights
from plumeforge.models.detectors.centernet import CenterNet

DIFFERENCE_GAIN = 10  # Five grey levels give a fifth of the encoding's range.
DIFFERENCE_RANGE = 2  # About that of normalised RGB.
INITIAL_WEIGHT_RATIOS = (0.1, 0.5)


class HistoryEncoder(nn.Module):
    """Maps (B, 9, H, W), a frame and its two references, to (B, 10, H, W).

    The output is the normalised frame, its difference from each reference, and a mask that is 1 where there are
    references. Black references mean that there is no history, which is not the same as no change.
    """

    def __init__(self, normaliser: nn.Module):
        super().__init__()
        self.normaliser = normaliser

    def forward(self, images: Tensor) -> Tensor:
        frame = images[:, :3]
        references = images[:, 3:]
        has_history = (255 * references[:, 1:2]).clamp(max=1)  # By green alone: pnnx mistranslates a sum.
        difference = torch.cat([frame, frame], dim=1) - references
        encoded_difference = DIFFERENCE_RANGE * torch.tanh(DIFFERENCE_GAIN * difference) * has_history
        return torch.cat([self.normaliser(frame), encoded_difference, has_history], dim=1)


def widen_stem(stem: nn.Conv2d) -> None:
    """Extend an RGB `stem` to the encoder's channels. Differences start from scaled copies of the RGB kernels."""
    kernels = stem.weight.detach()
    difference_kernels = [ratio * kernels for ratio in INITIAL_WEIGHT_RATIOS]
    stem.weight = nn.Parameter(torch.cat([kernels, *difference_kernels, torch.zeros_like(kernels[:, :1])], dim=1))
    stem.in_channels = stem.weight.shape[1]


class HistoryCenterNet(CenterNet):
    """Takes (B, 9, H, W): the frame, then the recent and the baseline reference, registered with it."""

    cells_per_plume = 2.0  # Its training plumes are fainter, and at the full weight look-alikes would score as high.

    def __init__(self, trunk: str, weights: Weights | None = None):
        super().__init__(trunk, weights)
        self.description = {"model": "centernet", "trunk": trunk, "history": True}
        self.trunk[0] = HistoryEncoder(self.trunk[0])
        widen_stem(self._get_stem())

    def _get_stem(self) -> nn.Conv2d:
        return next(layer for layer in self.trunk[1].modules() if isinstance(layer, nn.Conv2d))

    def get_pretrained_parameters(self) -> list[nn.Parameter]:
        """Leave out the stem, whose new channels must learn at the full rate."""
        stem_parameters = set(self._get_stem().parameters())
        return [parameter for parameter in self.trunk.parameters() if parameter not in stem_parameters]
