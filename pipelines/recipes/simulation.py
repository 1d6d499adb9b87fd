"""Settings of the plume solver, FDS, the renderer and outlines."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from plumeforge.cluster.settings import Settings
from plumeforge.pipelines.recipes.ranges import FactorRange, Fraction, PathString

MIN_CELLS_PER_SIDE = 3
MAX_CELLS_PER_SIDE = 1000


class DeckSettings(Settings):
    """The defaults are Huo et al.'s scene, except for `heat_kw` and `cell_m`, which the paper does not give."""

    side_m: float = Field(default=20.0, ge=0.01, le=100_000)
    """Side of the cubic domain in metres, rounded to whole cells."""
    cell_m: float = Field(default=0.2, ge=0.001, le=1000)
    """Side of a grid cell in metres. `side_m` must span 3 to 1,000 cells."""
    burner_m: float = Field(default=0.2, gt=0, le=100_000)
    """Side of the square burner in metres, rounded to at least one cell. It must be less than `side_m`."""
    heat_kw: float = Field(default=100.0, gt=0, le=1_000_000_000)
    """Mean heat release rate in kW."""
    kj_per_kg_oxygen: float = Field(default=1.31e4, ge=100, le=1_000_000)
    """Energy released per kg of oxygen consumed, in kJ (FDS's `EPUMO2`)."""
    soot_yield: float = Field(default=0.15, gt=0, le=1)
    """Mass of soot per mass of fuel burnt."""
    winds_m_s: list[Annotated[float, Field(ge=0, le=100)]] = Field(
        default=[0.0, 0.5, 1.0], min_length=1, max_length=100
    )
    """Distinct mean wind speeds in m/s."""
    repeats: int = Field(default=3, ge=1, le=1000)
    """Cases per wind speed, with different ramps of heat release and wind."""
    times: int = Field(default=30, ge=1, le=100_000)
    """Smoke outputs per case, evenly spaced in time."""
    duration_s: float = Field(default=30.0, ge=0.2, le=1_000_000)
    """Simulated time in seconds."""

    @model_validator(mode="after")
    def _check_scene(self) -> Self:
        cells_per_side = round(self.side_m / self.cell_m)
        if not MIN_CELLS_PER_SIDE <= cells_per_side <= MAX_CELLS_PER_SIDE:
            raise ValueError(
                f"side_m={self.side_m:g} and cell_m={self.cell_m:g} give {cells_per_side} cells per side; "
                f"expected {MIN_CELLS_PER_SIDE} to {MAX_CELLS_PER_SIDE}"
            )
        if self.burner_m >= self.side_m:
            raise ValueError(f"burner_m={self.burner_m:g} must be less than side_m={self.side_m:g}")
        if len(set(self.winds_m_s)) < len(self.winds_m_s):
            raise ValueError(f"winds_m_s={self.winds_m_s} has a duplicate; set repeats for more cases per speed")
        return self


class FdsSettings(Settings):
    cases: list[PathString] = []
    """Directories of FDS output, searched recursively. Their volumes are used in addition to the solver's."""
    times: int = Field(default=30, ge=1, le=100_000)
    """Maximum number of volumes per case, evenly spaced over its outputs."""
    decks: DeckSettings = DeckSettings()
    """The cases that `plumeforge decks` writes."""


class SolverSettings(Settings):
    fires: int = Field(default=32, ge=0, le=100_000)
    """Random fires to simulate. With 0, all smoke comes from `fds.cases`."""
    times: int = Field(default=8, ge=1, le=1000)
    """Volumes per fire, evenly spaced from 22% of its duration to the end."""
    from_ignition: bool = False
    """Start fires at a point, and space the volumes from the first wisp until growth stops, as clips need."""
    wind: FactorRange = (0.1, 1.2)
    """Log-uniform range of the wind speed, relative to the plume's rise speed."""
    density: FactorRange = (0.05, 0.5)
    """Log-uniform range of the extinction per unit of heat, relative to that of sooty oak, for a 100 MW fire."""
    inversion_share: Fraction = 0.35
    """Fraction of fires whose plume is capped by a temperature inversion."""
    refine: int = Field(default=3, ge=1, le=16)
    """Points of the output volume per cell of the flow grid, along every axis."""
    particles: int = Field(default=200_000, ge=1, le=100_000_000)
    """Smoke particles emitted per fire."""


class OutlineSettings(Settings):
    """Huo et al. keep 150 of 270 simulated outlines and add 50 real ones."""

    keep: int = Field(default=150, ge=1, le=100_000)
    """Maximum number of simulated outlines; the most distinct are kept."""
    real: int = Field(default=50, ge=0, le=100_000)
    """Maximum number of outlines taken from `data.masks`."""
    azimuth_deg: float = Field(default=60.0, ge=-360, le=360)
    """Largest viewing azimuth in degrees. A volume is projected at a uniform random angle on either side of +y."""
    elevation_deg: float = Field(default=0.0, ge=-90, le=90)
    """Viewing elevation above the horizontal, in degrees."""


class RenderSettings(Settings):
    size_px: int = Field(default=192, ge=16, le=2048)
    """Longer side of a rendered plume in pixels."""
    samples: int = Field(default=16, ge=1, le=65_536)
    """Cycles samples per pixel."""
    views: int = Field(default=1, ge=1, le=1000)
    """Renders per volume, with different azimuths and sun directions."""
    fixed_view: bool = False
    """Render all volumes of a fire from one azimuth and under one pair of suns, as clips need."""
    distractors: int = Field(default=24, ge=0, le=100_000)
    """Volumes of cloud, fog and haze to render. They are composited without a label."""
    library: str | None = Field(default=None, min_length=1)
    """A directory or s3:// URI that `plumeforge plumes` wrote. Its plumes replace those of `solver` and `fds`."""
