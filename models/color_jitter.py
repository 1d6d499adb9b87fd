"""The variations of light and colour that cameras show. The formula works on NumPy arrays and on tensors."""

import math
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:  # The workers that only cut tiles run without torch.
    from torch import Tensor

# Standard deviations of logarithms, and a probability, at strength 1.
JITTER_STDS = (0.16, 0.14, 0.1, 0.25)  # Gamma, contrast, gain and saturation.
WHITE_BALANCE_STD = 0.035
MONOCHROME_PROBABILITY = 0.1

GAINS = slice(3, 6)


def sample_color_jitter(strength: float, rng: np.random.Generator) -> np.ndarray:
    """Return a saturation, gamma and contrast, and the gains of red, green and blue. All are 1 at `strength` 0."""
    gamma, contrast, gain, saturation = (math.exp(rng.normal(0, strength * std)) for std in JITTER_STDS)
    white_balance_std = WHITE_BALANCE_STD * strength
    if rng.random() < MONOCHROME_PROBABILITY * strength:
        saturation = 0
        white_balance_std = 0
    gains = (gain * math.exp(rng.normal(0, white_balance_std)) for _ in "RGB")
    return np.array([saturation, gamma, contrast, *gains], np.float32)


def apply_color_jitter[ArrayT: (np.ndarray, Tensor)](pixels: ArrayT, jitter: ArrayT) -> ArrayT:
    """Apply the (..., 6) `jitter` to (..., 3) RGB `pixels` in [0, 1]. The leading dimensions broadcast."""
    saturation, gamma, contrast = (jitter[..., index : index + 1] for index in range(3))
    luminance = 0.2126 * pixels[..., :1] + 0.7152 * pixels[..., 1:2] + 0.0722 * pixels[..., 2:]  # Rec. 709.
    saturated = (luminance + saturation * (pixels - luminance)).clip(0, 1)
    return (((saturated**gamma - 0.5) * contrast + 0.5) * jitter[..., GAINS]).clip(0, 1)
