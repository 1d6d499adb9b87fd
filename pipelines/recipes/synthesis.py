"""Settings of synthetic frames."""

import math
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from plumeforge.cluster.settings import Settings
from plumeforge.pipelines.recipes.ranges import FactorRange, Fraction, PositiveFraction, Region, check_range_order

RelativeSize = Annotated[float, Field(ge=0.001, le=4)]
ImageSide = Annotated[int, Field(ge=16, le=8192)]


class TranslationSettings(Settings):
    target: Literal["all", "smoke"] = "all"
    """Images of `data.train` that form CycleGAN's real domain. `smoke` reads their labels."""
    confined: bool = True
    """Translate only the plume's pixels. Mao et al. translate the whole image."""
    compressed: bool = True
    """Translate with the compressed generator instead of CycleGAN's own."""


class SynthesisSettings(Settings):
    count: int = Field(default=8000, ge=1, le=10_000_000)
    """Frames per generator, smoke and clear together. For a detector with history, training crops."""
    smoke_share: Fraction = 0.75
    """Fraction of frames that have a plume."""
    distractor_share: Fraction = 0.3
    """Fraction of frames, smoke and clear alike, that have cloud, fog or haze. In clips, any kind of weather."""
    trace_share: Fraction = 0.6
    """Fraction of the `painted` generator's clear frames that have a plume's traces, without its smoke."""
    weather: bool = False
    """Give single frames the kinds of weather that clips have, instead of only rendered cloud, fog and haze."""
    size: Annotated[tuple[RelativeSize, RelativeSize], AfterValidator(check_range_order)] = (0.035, 0.48)
    """Log-uniform range of a plume's longer side at the skyline, relative to the frame's. Nearer plumes are larger."""
    brightness: FactorRange = (0.28, 1.6)
    """Log-uniform range of the smoke's mean radiance, relative to the horizon's."""
    thickness: FactorRange = (0.4, 3.0)
    """Log-uniform range of a factor on the rendered optical depth."""
    clearness: Annotated[tuple[PositiveFraction, PositiveFraction], AfterValidator(check_range_order)] = (0.4, 1.0)
    """Uniform range of the fraction of a skyline plume's contrast that remains after haze."""
    growth_minutes: FactorRange = (1.5, 15.0)
    """In a clip, the log-uniform range of the time from ignition until the plume stops growing."""
    every_pair: bool = False
    """Iterate over all pairs of background and plume, as Huo et al. do, instead of sampling them."""
    hidden_share: Fraction = 0.45
    """Fraction of plumes whose base is behind a ridge."""
    contrast: float = Field(default=11, gt=0, le=255)
    """Minimum contrast of a plume in 8-bit grey levels. A fainter plume is rejected and another is sampled."""
    long_side_px: int = Field(default=1920, ge=16, le=32_768)
    """Backgrounds with a longer side are downscaled to this, in pixels. `generate` defaults to 8192."""
    quality: int = Field(default=90, ge=30, le=100)
    """JPEG quality of the frames."""
    exclude: dict[str, list[Region]] = {}
    """Regions `[x0, y0, x1, y1]`, in fractions of the frame, that no plume may overlap: by camera, or under `all`."""

    def has_smoke_at(self, index: int) -> bool:
        """Return whether item `index` has a plume. Every prefix of the items has the fraction `smoke_share`."""
        return math.ceil((index + 1) * self.smoke_share) > math.ceil(index * self.smoke_share)

    def has_only_smoke(self) -> bool:
        """Return whether all `count` items have a plume."""
        return math.ceil(self.count * self.smoke_share) == self.count

    def get_excluded_regions(self, camera: str | None) -> list[Region]:
        """Return the regions of `exclude` that apply to `camera`."""
        return self.exclude.get("all", []) + self.exclude.get(camera or "", [])


class WildlandSettings(Settings):
    sites: int = Field(default=9, ge=1, le=100_000)
    """Landscapes to render. `data.rendered` needs at least 3."""
    frames: int = Field(default=4, ge=1, le=1000)
    """Frames per site, with different weather. `data.rendered` needs at least 3."""
    size_px: tuple[ImageSide, ImageSide] = (640, 480)
    """Width and height of a frame in pixels."""
    samples: int = Field(default=4, ge=1, le=65_536)
    """Cycles samples per pixel."""
