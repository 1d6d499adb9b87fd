"""Volumes of cloud, fog and haze: rendered negatives, so that rendering artifacts do not predict smoke."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plumeforge.models.physics.volume import Volume


class DistractorProfile(NamedTuple):
    shape: tuple[int, int, int]
    peak_optical_depth: float
    edge_sharpness: float


DISTRACTOR_PROFILES = {
    "cloud": DistractorProfile((96, 40, 36), peak_optical_depth=7.0, edge_sharpness=6.0),
    "fog": DistractorProfile((160, 32, 16), peak_optical_depth=1.5, edge_sharpness=1.5),
    "haze": DistractorProfile((128, 24, 28), peak_optical_depth=0.35, edge_sharpness=0.5),
}
NOISE_PERIODS = (24, 12, 6, 3)  # In grid points.
NOISE_AMPLITUDE_EXPONENT = 0.7
# The dome's dimensions are fractions of the grid's half-width.
DOME_RADIUS = 0.65
DOME_BASE_DEPTH = 0.35
DOME_ROUGHNESS = 0.07
BOUNDARY_FADE_SLOPE = 5


def _sample_fractal_noise(shape: tuple[int, int, int], generator: torch.Generator) -> Tensor:
    noise = torch.zeros(shape)
    for period in NOISE_PERIODS:
        lattice = torch.randn(1, 1, *(length // period + 2 for length in shape), generator=generator)
        amplitude = (period / NOISE_PERIODS[0]) ** NOISE_AMPLITUDE_EXPONENT
        noise += F.interpolate(lattice, shape, mode="trilinear")[0, 0] * amplitude
    return noise


def create_distractor_volume(kind: str, seed: int) -> Volume:
    """Create a noisy dome with a flattened base. `kind` is a key of `DISTRACTOR_PROFILES`."""
    shape, peak_optical_depth, sharpness = DISTRACTOR_PROFILES[kind]
    x, y, z = torch.meshgrid(
        torch.linspace(-1, 1, shape[0]),
        torch.linspace(-1, 1, shape[1]),
        torch.linspace(-DOME_BASE_DEPTH, 1, shape[2]),
        indexing="ij",
    )
    radius = (x**2 + y**2 + torch.where(z < 0, z / DOME_BASE_DEPTH, z) ** 2).sqrt()
    noise = _sample_fractal_noise(shape, torch.Generator().manual_seed(seed))
    dome = ((DOME_RADIUS - radius + DOME_ROUGHNESS * sharpness * noise) * sharpness).clamp(0, 1)
    density = dome * ((1 - radius) * BOUNDARY_FADE_SLOPE).clamp(0, 1)
    extinction = density * peak_optical_depth / density.sum(dim=1).max().clamp(min=1e-3)
    return Volume(extinction, origin_m=(0.0, 0.0, 0.0), spacing_m=1.0)
