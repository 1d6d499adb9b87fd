"""The interface of an inpainting generator, and the layers that all of them use."""

import torch
from torch import Tensor, nn

MAX_TINT_LOGIT = 0.25
MAX_LOG_OPTICAL_DEPTH_FACTOR = 0.7
MIN_TRANSMITTANCE = 1e-4
INPUT_CHANNELS = 4
OUTPUT_CHANNELS = 3


def create_conv_block(in_channels: int, out_channels: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    """Return a 3x3 convolution with batch normalisation and ReLU."""
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=dilation, dilation=dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


def create_stem(width: int) -> nn.Sequential:
    """Return the layers from the input to `2 * width` channels at half resolution."""
    return nn.Sequential(
        nn.Conv2d(INPUT_CHANNELS, width, 5, padding=2), nn.ReLU(), create_conv_block(width, 2 * width, stride=2)
    )


def create_head(width: int) -> nn.Sequential:
    """Return the layers from `2 * width` channels at half resolution to the logits."""
    return nn.Sequential(
        nn.Upsample(scale_factor=2),
        create_conv_block(2 * width, width),
        nn.Conv2d(width, OUTPUT_CHANNELS, 3, padding=1),
    )


def create_encoder(width: int) -> nn.Sequential:
    """Return the layers from the input to `4 * width` channels at quarter resolution."""
    return nn.Sequential(
        create_stem(width), create_conv_block(2 * width, 2 * width), create_conv_block(2 * width, 4 * width, stride=2)
    )


def create_decoder(width: int) -> nn.Sequential:
    """Return the layers from `4 * width` channels at quarter resolution to the logits."""
    return nn.Sequential(nn.Upsample(scale_factor=2), create_conv_block(4 * width, 2 * width), create_head(width))


class InpaintingGenerator(nn.Module):
    """Paints smoke on (B, 3, H, W) backgrounds, inside (B, 1, H, W) outlines. H and W are multiples of 64.

    As in Huo et al., the outline is binary, and the predicted colour replaces the background inside it. With `veil`,
    the outline is an opacity, and the colour is alpha-composited over the background.
    """

    def __init__(self, veil: bool):
        super().__init__()
        self.veil = veil

    def predict_logits(self, inputs_B4HW: Tensor, holes_B1HW: Tensor) -> Tensor:
        """Map a background and an outline in [-1, 1] to (B, 3, H, W) logits. `holes_B1HW` is 1 inside the outline."""
        raise NotImplementedError

    def predict_layers(self, backgrounds: Tensor, outlines: Tensor) -> tuple[Tensor, Tensor]:
        """Predict the smoke's (B, 3, H, W) colour, and the (B, 1, H, W) factor on the outline's optical depth."""
        visible_backgrounds = backgrounds if self.veil else backgrounds * (1 - outlines)
        inputs = 2 * torch.cat([visible_backgrounds, outlines], dim=1) - 1
        logits = self.predict_logits(inputs, (outlines > 0).float()).float()
        if not self.veil:
            return logits.sigmoid(), torch.ones_like(outlines)
        # Thin smoke of any colour fits the loss, so the colour is constrained to lie between bluish and brown.
        grey_logits, tint_logits, depth_logits = logits.split(1, dim=1)
        tint = MAX_TINT_LOGIT * tint_logits.tanh()
        colour = torch.cat([grey_logits + tint, grey_logits, grey_logits - tint], dim=1).sigmoid()
        return colour, (MAX_LOG_OPTICAL_DEPTH_FACTOR * depth_logits.tanh()).exp()

    def forward(self, backgrounds: Tensor, outlines: Tensor) -> Tensor:
        colour, optical_depth_factor = self.predict_layers(backgrounds, outlines)
        opacity = outlines
        if self.veil:
            opacity = 1 - (1 - outlines).clamp(min=MIN_TRANSMITTANCE) ** optical_depth_factor
        return torch.lerp(backgrounds, colour, opacity)
