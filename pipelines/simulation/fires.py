"""The stage that simulates random fires, storing a time sequence of volumes per fire."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.cluster.execution.mapping import map_rows
from plumeforge.cluster.tables import Row
from plumeforge.pipelines.recipes.ranges import sample_log_uniform
from plumeforge.pipelines.recipes.simulation import SolverSettings

# The physics modules import torch, which planning a run must not load, so functions import them when called.
if TYPE_CHECKING:
    from plumeforge.models.physics.solver import Fire, Grid

CELL_M = 10.0
HEAT_RANGE_KW = (2e4, 3e5)
REFERENCE_HEAT_KW = 1e5

# The grid is interpolated between these by the plume's lean: tall in calm air, long in a strong wind.
CALM_GRID_CELLS = (40, 26, 46)
WINDY_GRID_CELLS = (72, 26, 24)
CALM_UPWIND_CELLS = 14
WINDY_UPWIND_CELLS = 7
LEAN_EXPONENT = 0.7

# A simulation lasts until the plume could have crossed the domain this many times, on either axis.
VERTICAL_CROSSINGS = 2.1
HORIZONTAL_CROSSINGS = 1.4
FIRST_OUTPUT_FRACTION = 0.22

# A fire that is followed from ignition starts at a point, and is kept until its plume has stopped growing.
IGNITION_RADIUS_RATIO = 0.6
IGNITION_LINE_CELLS = (0, 0, 2, 5)
IGNITION_FIRST_OUTPUT_FRACTION = 1 / 16
IGNITION_DURATION_RATIO = 1.15


def _create_grid(settings: SolverSettings, relative_wind: float) -> Grid:
    """Shape the domain for a wind of `relative_wind` times the plume's rise speed."""
    from plumeforge.models.physics.solver import Grid

    lean = min(relative_wind, 1.0) ** LEAN_EXPONENT
    x, y, z = (
        round(calm + (windy - calm) * lean) for calm, windy in zip(CALM_GRID_CELLS, WINDY_GRID_CELLS, strict=True)
    )
    upwind_cells = CALM_UPWIND_CELLS + (WINDY_UPWIND_CELLS - CALM_UPWIND_CELLS) * lean
    return Grid((x, y, z), CELL_M, upwind_cells * CELL_M, settings.refine, settings.particles)


def sample_fire(settings: SolverSettings, rng: np.random.Generator) -> tuple[Fire, Grid, list[float]]:
    """Sample a fire. Return it with a grid shaped for its wind, and its output times in seconds."""
    from plumeforge.models.physics.solver import Fire, estimate_rise_speed_m_s

    heat_kw = sample_log_uniform(rng, HEAT_RANGE_KW)
    relative_wind = sample_log_uniform(rng, settings.wind)
    rise_speed_m_s = estimate_rise_speed_m_s(heat_kw, CELL_M)
    wind_m_s = relative_wind * rise_speed_m_s
    grid = _create_grid(settings, relative_wind)
    height_m = grid.cells[2] * CELL_M
    duration_s = min(
        VERTICAL_CROSSINGS * height_m / rise_speed_m_s, HORIZONTAL_CROSSINGS * grid.cells[0] * CELL_M / wind_m_s
    )
    has_inversion = rng.random() < settings.inversion_share
    fire = Fire(
        heat_kw=heat_kw,
        radius_m=rng.uniform(0.6, 2.0) * CELL_M,
        wind_m_s=wind_m_s,
        shear=rng.uniform(-0.7, 0.8),
        gusts=rng.uniform(0.1, 0.6),
        puffing=rng.uniform(0.2, 0.9),
        growth=rng.uniform(0.1, 1.0),
        eddies=rng.uniform(0.18, 0.36),
        mixing=sample_log_uniform(rng, (0.003, 0.04)),
        inversion_m=rng.uniform(0.2, 0.5) * height_m if has_inversion else math.inf,
        fading_per_s=rng.uniform(0.3, 2.5) / duration_s,
        # Soot concentration scales with heat^(2/3); dividing that out makes opacity independent of `heat_kw`.
        density=sample_log_uniform(rng, settings.density) * (REFERENCE_HEAT_KW / heat_kw) ** (2 / 3),
        line_m=rng.choice([0, 2, 4, 6]) * CELL_M,
    )
    if settings.from_ignition:
        line_m = rng.choice(IGNITION_LINE_CELLS) * CELL_M
        fire = replace(fire, radius_m=IGNITION_RADIUS_RATIO * fire.radius_m, line_m=line_m)
        # A young plume changes fastest, so its outputs are closest together.
        fractions = np.linspace(1, math.sqrt(IGNITION_FIRST_OUTPUT_FRACTION), settings.times)[::-1] ** 2
        return fire, grid, (IGNITION_DURATION_RATIO * duration_s * fractions).tolist()
    # Counting down from `duration_s` makes a single output time the last one.
    times_s = np.linspace(duration_s, FIRST_OUTPUT_FRACTION * duration_s, settings.times)[::-1].tolist()
    return fire, grid, times_s


def _simulate_fire(settings: SolverSettings, seed: int, index: int) -> Iterator[Row]:
    """Yield one row per output time of the fire that `seed` and `index` determine."""
    import torch

    from plumeforge.models.physics.solver import simulate_plume

    rng = np.random.default_rng([seed, index])
    fire, grid, times_s = sample_fire(settings, rng)
    parameters = json.dumps({name: float(value) for name, value in asdict(fire).items() if math.isfinite(value)})
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for step, volume in enumerate(simulate_plume(fire, grid, times_s, int(rng.integers(2**31)), device)):
        serialized = volume.fade_boundaries().crop_to_smoke().to_bytes()
        yield {"sequence": f"fire-{index}", "step": step, "volume": serialized, "parameters": parameters}


def simulate_fires(context: StageContext, settings: SolverSettings, seed: int) -> None:
    """Write a table of volumes with the columns `sequence`, `step`, `volume` and `parameters`."""
    map_rows(context, lambda: partial(_simulate_fire, settings, seed), settings.fires, 1, gpu_use="optional")
