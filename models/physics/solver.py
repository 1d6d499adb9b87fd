"""A buoyant plume: Boussinesq flow on a coarse grid, with heat and soot carried by particles.

The grid is cheap and the particles have no numerical diffusion, so smoke keeps detail finer than a cell, and
interpolation loses neither heat nor soot. Subgrid turbulence is a random divergence-free field, scaled by the
plume's speed. Inside the solver, positions are in cells and velocities in cells per second.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from plumeforge.models.physics.fields import (
    EDDY_GRID_SIZE,
    VERTICAL_AXIS,
    VelocityField,
    blur_field,
    deposit_particles,
    interpolate_field,
    sample_eddy_field,
)
from plumeforge.models.physics.volume import Volume

BUOYANCY_M4_S3_PER_KW = 0.0278  # g / (rho cp T) for air at 20 C.
SOOT_M2_PER_KJ = 0.094  # Oak at a soot yield of 0.15, and FDS's 8,700 m2/kg.
COURANT_NUMBER = 0.9
PLUME_WIDTH_CELLS = 3

# These speeds are multiples of the estimated rise speed.
PEAK_RISE_SPEED = 1.5
AMBIENT_TURBULENCE_SPEED = 0.5
EDDY_LATERAL_SPEED = 0.3
EDDY_VERTICAL_SPEED = 0.6

EDDY_POINTS_PER_CELL = 1.8
EMITTER_COUNT = 5
EMITTER_SPREAD = (0.5, 0.25, 0.0)  # Standard deviations, as fractions of `Fire.line_m`.
PUFF_LENGTH_CELLS = 14  # How far the plume rises in one period of puffing.
INVERSION_THICKNESS_CELLS = 1.5
MAX_INVERSION_STRENGTH = 2.5  # As a multiple of a particle's buoyancy.
SPARSE_PARTICLES_PER_POINT = 1.2
BOUNDARY_MARGIN_CELLS = 1e-3  # Keeps a truncated position a valid cell index.

NOISE_FREQUENCIES = (1.0, 1.7, 2.9)
GUST_X_CHANNEL, GUST_Y_CHANNEL, PUFF_CHANNEL = range(3)


@dataclass(frozen=True)
class Fire:
    """A fire at the origin, and its weather. The wind blows towards +x. Datasets store these field names."""

    heat_kw: float = 100.0
    radius_m: float = 0.25
    wind_m_s: float = 0.0
    shear: float = 0.0
    """Change in wind speed from the ground to the domain's top, as a fraction of `wind_m_s`."""
    gusts: float = 0.0
    """Amplitude of the wind's fluctuation, as a fraction of `wind_m_s`."""
    puffing: float = 0.0
    """Amplitude of the fluctuation in the logarithm of the heat release rate."""
    growth: float = 0.0
    """The heat release rate is proportional to time to this power."""
    eddies: float = 0.025
    """Subgrid turbulent velocity, as a fraction of the local speed."""
    mixing: float = 0.003
    """The particles' diffusivity, in cells times their speed."""
    inversion_m: float = math.inf
    """Height of the temperature inversion."""
    fading_per_s: float = 0.0
    """Exponential decay rate of soot."""
    density: float = 1.0
    """Extinction per unit of heat, as a fraction of `SOOT_M2_PER_KJ`."""
    line_m: float = 0.0
    """Length of the fire front that the emitters are spread along."""


@dataclass(frozen=True)
class Grid:
    """The domain and resolution of a simulation."""

    cells: tuple[int, int, int] = (40, 40, 40)
    spacing_m: float = 0.5
    upwind_m: float = 10.0
    """Distance from the low-x boundary to the fire."""
    refine: int = 1
    """Output points per cell along every axis."""
    particles: int = 20_000
    """Particles emitted over the whole simulation."""


def estimate_rise_speed_m_s(heat_kw: float, spacing_m: float) -> float:
    """Estimate the vertical speed of a plume that is `PLUME_WIDTH_CELLS` wide."""
    return (BUOYANCY_M4_S3_PER_KW * heat_kw / (PLUME_WIDTH_CELLS * spacing_m)) ** (1 / 3)


class _PlumeSolver:
    """The state of one simulation: the air's velocity, and the particles' positions, heat and soot."""

    def __init__(self, fire: Fire, grid: Grid, duration_s: float, seed: int, device: torch.device):
        self.fire = fire
        self.grid = grid
        self.duration_s = duration_s
        self.device = device
        self.generator = torch.Generator().manual_seed(seed)
        self.rise_speed = estimate_rise_speed_m_s(fire.heat_kw, grid.spacing_m) / grid.spacing_m
        self.wind_speed = fire.wind_m_s / grid.spacing_m
        self.relative_heights_Z = (torch.arange(grid.cells[2], device=device) + 0.5) / grid.cells[2]
        self.fire_position_3 = torch.tensor([grid.upwind_m / grid.spacing_m, grid.cells[1] / 2, 0.0], device=device)

        self.eddies_3XYZ = sample_eddy_field(self.generator).to(device)
        self.eddy_grid_size_3 = torch.full((3,), float(EDDY_GRID_SIZE), device=device)
        emitter_offsets = self._sample_normal(EMITTER_COUNT, 3) * torch.tensor(EMITTER_SPREAD, device=device)
        self.emitters_E3 = self.fire_position_3 + emitter_offsets * fire.line_m / grid.spacing_m
        self.noise_phases = (self._sample_normal(3, len(NOISE_FREQUENCIES)) * math.pi).tolist()

        self.time_s = 0.0
        self.air = VelocityField(grid.cells, device)
        self.max_position_3 = self.air.grid_size_3 - BOUNDARY_MARGIN_CELLS
        self.positions_N3 = torch.zeros(0, 3, device=device)
        self.heat_kj_N = torch.zeros(0, device=device)
        self.soot_kj_N = torch.zeros(0, device=device)  # Soot is measured by the heat released with it.

    def advance_to(self, end_time_s: float) -> None:
        """Integrate to `end_time_s` in equal steps that satisfy the Courant condition."""
        interval_s = end_time_s - self.time_s
        peak_speed = math.hypot(PEAK_RISE_SPEED * self.rise_speed, self.wind_speed)
        step_count = math.ceil(interval_s * peak_speed / COURANT_NUMBER)
        for _ in range(step_count):
            time_step_s = interval_s / step_count
            self.time_s += time_step_s
            wind_3Z = self._compute_wind()
            self._emit_particles(time_step_s)
            self.air.advect_velocity(wind_3Z, time_step_s)
            self._apply_buoyancy(time_step_s)
            self.air.remove_divergence()
            self._move_particles(wind_3Z, time_step_s)
            self._remove_escaped_particles()

    def create_volume(self, time_s: float) -> Volume:
        """Convert the particles' soot to a volume of extinction, with the fire at the origin."""
        spacing_m = self.grid.spacing_m / self.grid.refine
        extinction = self._rasterize_soot() * (self.fire.density * SOOT_M2_PER_KJ / spacing_m**3)
        x, y, z = (spacing_m / 2 - self.fire_position_3 * self.grid.spacing_m).tolist()
        return Volume(extinction, (x, y, z), spacing_m, time_s)

    def _sample_normal(self, *shape: int) -> Tensor:
        # Sampling on the CPU gives a seed the same values on every device.
        return torch.randn(*shape, generator=self.generator).to(self.device)

    def _sample_periodic_noise(self, channel: int, period_s: float) -> float:
        """Return the current value of a sum of sinusoids with the random phases of `channel`."""
        waves = zip(NOISE_FREQUENCIES, self.noise_phases[channel], strict=True)
        return sum(math.sin(2 * math.pi * frequency * self.time_s / period_s + phase) for frequency, phase in waves) / 2

    def _compute_wind(self) -> Tensor:
        """Return the ambient wind (3, Z), with gusts and shear."""
        gust_period_s = self.duration_s / 2
        gust_x = self.fire.gusts * self._sample_periodic_noise(GUST_X_CHANNEL, gust_period_s)
        gust_y = self.fire.gusts * self._sample_periodic_noise(GUST_Y_CHANNEL, gust_period_s) / 2
        direction_3 = torch.tensor([1 + gust_x, gust_y, 0], device=self.device)
        shear_profile_Z = 1 + self.fire.shear * self.relative_heights_Z
        return direction_3[:, None] * shear_profile_Z * self.fire.wind_m_s / self.grid.spacing_m

    def _emit_particles(self, time_step_s: float) -> None:
        """Decay the existing soot, and add the particles that carry this step's heat release."""
        fire = self.fire
        puff_factor = math.exp(
            fire.puffing * self._sample_periodic_noise(PUFF_CHANNEL, PUFF_LENGTH_CELLS / self.rise_speed)
        )
        energy_kj = fire.heat_kw * time_step_s * puff_factor * (self.time_s / self.duration_s) ** fire.growth
        count = math.ceil(self.grid.particles * time_step_s / self.duration_s)
        emitter_indices = torch.arange(count, device=self.device) % EMITTER_COUNT
        offsets = self._sample_normal(count, 3) * fire.radius_m / self.grid.spacing_m / 2
        emitted_positions = (self.emitters_E3[emitter_indices] + offsets).abs().minimum(self.max_position_3)
        emitted_kj = torch.full((count,), energy_kj / count, device=self.device)
        self.positions_N3 = torch.cat([self.positions_N3, emitted_positions])
        self.heat_kj_N = torch.cat([self.heat_kj_N, emitted_kj])
        self.soot_kj_N = torch.cat([self.soot_kj_N * math.exp(-fire.fading_per_s * time_step_s), emitted_kj])

    def _apply_buoyancy(self, time_step_s: float) -> None:
        spacing_m = self.grid.spacing_m
        # Air above an inversion is warmer, so smoke that overshoots it has negative buoyancy.
        overshoot_m = self.positions_N3[:, VERTICAL_AXIS] * spacing_m - self.fire.inversion_m
        inversion = (overshoot_m / (INVERSION_THICKNESS_CELLS * spacing_m) + 1).clamp(0, MAX_INVERSION_STRENGTH)
        heat_kj = blur_field(deposit_particles(self.positions_N3, self.heat_kj_N * (1 - inversion), self.grid.cells))
        self.air.velocity_3XYZ[VERTICAL_AXIS] += time_step_s * BUOYANCY_M4_S3_PER_KW / spacing_m**4 * heat_kj

    def _interpolate_eddies(self) -> Tensor:
        """Return the unit-variance turbulence (N, 3) at the particles. Its field drifts with the plume."""
        drift_velocity = [self.wind_speed, EDDY_LATERAL_SPEED * self.rise_speed, EDDY_VERTICAL_SPEED * self.rise_speed]
        drift_3 = torch.tensor(drift_velocity, device=self.device) * self.time_s
        eddy_positions_N3 = ((self.positions_N3 - drift_3) * EDDY_POINTS_PER_CELL) % self.eddy_grid_size_3
        return interpolate_field(self.eddies_3XYZ, eddy_positions_N3, self.eddy_grid_size_3)

    def _move_particles(self, wind_3Z: Tensor, time_step_s: float) -> None:
        """Advect the particles with the air, the wind and the eddies, then diffuse them by a random walk."""
        air_N3 = self.air.interpolate_velocity(self.positions_N3)
        wind_N3 = wind_3Z.T[self.positions_N3[:, VERTICAL_AXIS].long()]
        speed_N1 = air_N3.norm(dim=1, keepdim=True) + AMBIENT_TURBULENCE_SPEED * self.rise_speed
        turbulence_N3 = self.fire.eddies * speed_N1 * self._interpolate_eddies()
        self.positions_N3 += time_step_s * (air_N3 + wind_N3 + turbulence_N3)
        diffusion_length_N1 = (2 * self.fire.mixing * speed_N1 * time_step_s).sqrt()
        self.positions_N3 += self._sample_normal(len(self.positions_N3), 3) * diffusion_length_N1
        self.positions_N3[:, VERTICAL_AXIS].abs_()  # Reflect at the ground.

    def _remove_escaped_particles(self) -> None:
        is_inside = ((self.positions_N3 >= 0) & (self.positions_N3 < self.max_position_3)).all(dim=1)
        self.positions_N3 = self.positions_N3[is_inside]
        self.heat_kj_N = self.heat_kj_N[is_inside]
        self.soot_kj_N = self.soot_kj_N[is_inside]

    def _rasterize_soot(self) -> Tensor:
        """Return the soot at every output point.

        Particles with few neighbours would appear as speckle, so their soot is blurred on the coarse grid.
        """
        cells = self.grid.cells
        refine = self.grid.refine
        if refine == 1:
            return blur_field(deposit_particles(self.positions_N3, self.soot_kj_N, cells))
        output_shape = [length * refine for length in cells]
        particles_per_cell = deposit_particles(self.positions_N3, torch.ones_like(self.soot_kj_N), cells)
        particle_counts_N = particles_per_cell[self.positions_N3.long().unbind(1)]
        sparse_soot_N = self.soot_kj_N * torch.exp(-particle_counts_N / (SPARSE_PARTICLES_PER_POINT * refine**3))
        coarse = blur_field(deposit_particles(self.positions_N3, sparse_soot_N, cells))
        upsampled = F.interpolate(coarse[None, None], output_shape, mode="trilinear")[0, 0]
        fine = blur_field(deposit_particles(self.positions_N3 * refine, self.soot_kj_N - sparse_soot_N, output_shape))
        return fine + upsampled / refine**3


def simulate_plume(
    fire: Fire, grid: Grid, times_s: Sequence[float], seed: int, device: torch.device | str = "cpu"
) -> Iterator[Volume]:
    """Yield the smoke at every time in `times_s`, which are seconds since ignition in increasing order."""
    solver = _PlumeSolver(fire, grid, times_s[-1], seed, torch.device(device))
    for time_s in times_s:
        solver.advance_to(time_s)
        yield solver.create_volume(time_s)
