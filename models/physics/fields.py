"""Fields on the solver's grid: the air velocity, subgrid turbulence, and transfers to and from particles.

Positions are measured in cells from the grid's corner, and velocities in cells per second.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

VERTICAL_AXIS = 2
EDDY_GRID_SIZE = 32
EDDY_SPECTRUM_EXPONENT = -2.4
EDDY_WAVENUMBER_RANGE = (2, EDDY_GRID_SIZE / 4)


def interpolate_field(field_CXYZ: Tensor, positions_N3: Tensor, grid_size_3: Tensor) -> Tensor:
    """Return the field's trilinear values (N, C) at the positions."""
    normalized = (positions_N3 * (2 / grid_size_3) - 1).flip(-1)[None, None, None]
    return F.grid_sample(field_CXYZ[None], normalized, padding_mode="border", align_corners=False)[0, :, 0, 0].T


def deposit_particles(positions_N3: Tensor, amounts_N: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the sum of `amounts_N` in every cell of a grid of `shape`."""
    x, y, z = positions_N3.long().unbind(1)
    cell_indices = (x * shape[1] + y) * shape[2] + z
    return amounts_N.new_zeros(math.prod(shape)).index_add_(0, cell_indices, amounts_N).view(*shape)


def blur_field(field_XYZ: Tensor) -> Tensor:
    """Apply the binomial filter (1, 2, 1) / 4 along all three axes."""
    padded = F.pad(field_XYZ, (1,) * 6)
    padded[..., 0] = padded[..., 1]  # Reflect at the ground, so that no mass is lost there.
    for axis, length in enumerate(field_XYZ.shape):
        neighbour_sum = padded.narrow(axis, 0, length) + padded.narrow(axis, 2, length)
        padded = neighbour_sum.add_(padded.narrow(axis, 1, length), alpha=2)
    return padded / 4**3


def sample_eddy_field(generator: torch.Generator) -> Tensor:
    """Sample a periodic, divergence-free field (3, X, Y, Z) with unit variance and a Kolmogorov-like spectrum."""
    frequencies = torch.fft.fftfreq(EDDY_GRID_SIZE) * EDDY_GRID_SIZE
    wavevectors = torch.stack(torch.meshgrid(frequencies, frequencies, frequencies, indexing="ij"))
    wavenumbers = wavevectors.norm(dim=0).clamp(min=1)
    potential = torch.fft.fftn(torch.randn(wavevectors.shape, generator=generator), dim=(1, 2, 3))
    curl = torch.linalg.cross(1j * wavevectors, potential, dim=0) * wavenumbers**EDDY_SPECTRUM_EXPONENT
    min_wavenumber, max_wavenumber = EDDY_WAVENUMBER_RANGE
    in_band = (wavenumbers >= min_wavenumber) & (wavenumbers <= max_wavenumber)
    field = torch.fft.ifftn(torch.where(in_band, curl, 0), dim=(1, 2, 3)).real
    return field / field.std()


def _diagonalize_laplacian(length: int, *, has_ground: bool) -> tuple[Tensor, Tensor]:
    """Return the 1-D Laplacian's eigenvalues and eigenvectors: Dirichlet at open ends, Neumann at the ground."""
    off_diagonal = torch.ones(length - 1)
    matrix = torch.diag(torch.full((length,), -2.0)) + torch.diag(off_diagonal, 1) + torch.diag(off_diagonal, -1)
    matrix[0, 0] = -1.0 if has_ground else -3.0
    matrix[-1, -1] = -3.0
    return torch.linalg.eigh(matrix)


def _compute_central_difference(field_XYZ: Tensor, axis: int, low_sign: int, high_sign: int) -> Tensor:
    """Differentiate along `axis`. The ghost cell at either end is the adjacent cell times that end's sign."""
    low_ghost = field_XYZ.narrow(axis, 0, 1) * low_sign
    high_ghost = field_XYZ.narrow(axis, -1, 1) * high_sign
    padded = torch.cat([low_ghost, field_XYZ, high_ghost], axis)
    length = field_XYZ.shape[axis]
    return (padded.narrow(axis, 2, length) - padded.narrow(axis, 0, length)) / 2


class VelocityField:
    """The air velocity relative to the ambient wind. The ground is closed; the sides and top are open."""

    def __init__(self, cells: tuple[int, int, int], device: torch.device):
        self.grid_size_3 = torch.tensor(cells, dtype=torch.float32, device=device)
        self.velocity_3XYZ = torch.zeros(3, *cells, device=device)
        self._cell_centres_N3 = torch.cartesian_prod(*(torch.arange(length, device=device) + 0.5 for length in cells))
        decompositions = [
            _diagonalize_laplacian(length, has_ground=axis == VERTICAL_AXIS) for axis, length in enumerate(cells)
        ]
        self._eigenvectors = [eigenvectors.to(device) for _, eigenvectors in decompositions]
        x, y, z = (eigenvalues for eigenvalues, _ in decompositions)
        self._eigenvalues_XYZ = (x[:, None, None] + y[:, None] + z).to(device)

    def interpolate_velocity(self, positions_N3: Tensor) -> Tensor:
        """Return the velocity (N, 3) at the positions."""
        return interpolate_field(self.velocity_3XYZ, positions_N3, self.grid_size_3)

    def advect_velocity(self, wind_3Z: Tensor, time_step_s: float) -> None:
        """Transport the velocity along itself plus the wind, by one semi-Lagrangian step."""
        flow_N3 = (self.velocity_3XYZ + wind_3Z[:, None, None]).flatten(1).T
        departure_points_N3 = self._cell_centres_N3 - time_step_s * flow_N3
        self.velocity_3XYZ = self.interpolate_velocity(departure_points_N3).T.reshape_as(self.velocity_3XYZ)

    def remove_divergence(self) -> None:
        """Subtract the pressure gradient (Chorin's projection)."""
        divergence = torch.zeros_like(self.velocity_3XYZ[0])
        for axis, component in enumerate(self.velocity_3XYZ):
            low_sign = -1 if axis == VERTICAL_AXIS else 1
            divergence += _compute_central_difference(component, axis, low_sign, high_sign=1)
        pressure = self._solve_poisson(divergence)
        for axis in range(3):
            low_sign = 1 if axis == VERTICAL_AXIS else -1
            self.velocity_3XYZ[axis] -= _compute_central_difference(pressure, axis, low_sign, high_sign=-1)

    def _solve_poisson(self, divergence_XYZ: Tensor) -> Tensor:
        """Solve for the pressure exactly, in the Laplacian's separable eigenbasis."""
        x, y, z = self._eigenvectors
        spectrum = (x.T @ (y.T @ (divergence_XYZ @ z)).flatten(1)).view_as(divergence_XYZ) / self._eigenvalues_XYZ
        return (x @ (y @ (spectrum @ z.T)).flatten(1)).view_as(divergence_XYZ)
