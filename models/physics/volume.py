"""Smoke on a regular grid, from any simulator, and its orthographic projections."""

import io
import math
from dataclasses import dataclass, replace
from typing import overload

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

VISIBLE_TRANSMITTANCE = 0.95
"""Smoke is visible where its transmittance is below this."""

CROP_THRESHOLD = 2e-4
"""Extinction below this fraction of a volume's maximum counts as empty."""

FADE_NOISE_SHAPE = (9, 3, 9)


@dataclass(frozen=True)
class Volume:
    """Extinction in 1/m at the points of a cubic grid, indexed (x, y, z) with z up."""

    extinction: Tensor
    origin_m: tuple[float, float, float]
    """Position of point (0, 0, 0)."""
    spacing_m: float
    time_s: float = 0.0

    def to_bytes(self) -> bytes:
        """Serialize as a compressed .npz, with the extinction in half precision."""
        buffer = io.BytesIO()
        frame = [*self.origin_m, self.spacing_m, self.time_s]
        np.savez_compressed(buffer, extinction=self.extinction.cpu().half().numpy(), frame=frame)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Volume:
        """Deserialize the result of `to_bytes`."""
        arrays = np.load(io.BytesIO(data))
        x, y, z, spacing_m, time_s = arrays["frame"].tolist()
        return cls(torch.from_numpy(arrays["extinction"]).float(), (x, y, z), spacing_m, time_s)

    def rotate_to_view(self, azimuth_deg: float, elevation_deg: float = 0.0) -> Volume:
        """Rotate the volume about its centre, so that the given view direction becomes +y."""
        if azimuth_deg == elevation_deg == 0:
            return self
        view_to_world = _compute_view_rotation(math.radians(azimuth_deg), math.radians(elevation_deg))
        shape = torch.tensor(self.extinction.shape).float()
        rotated_shape = (view_to_world.abs().T @ shape - 1e-3).ceil()  # The tolerance absorbs rounding errors.
        transform = (view_to_world * rotated_shape / shape[:, None]).flip(0, 1)  # grid_sample's axes are (z, y, x).
        output_size = [1, 1, *rotated_shape.int().tolist()]
        grid = F.affine_grid(F.pad(transform, (0, 1))[None], output_size, align_corners=False)
        rotated = F.grid_sample(self.extinction[None, None], grid.to(self.extinction), align_corners=False)
        x, y, z = (torch.tensor(self.origin_m) + (shape - rotated_shape) / 2 * self.spacing_m).tolist()
        return replace(self, extinction=rotated[0, 0], origin_m=(x, y, z))

    def fade_boundaries(self, fraction: float = 0.2) -> Volume:
        """Fade the smoke to zero over the outer `fraction` of the sides and top, where the domain truncates it.

        Noise varies the depth of the fade, so that it leaves no straight edge.
        """
        shape = self.extinction.shape
        x, y, z = (torch.linspace(0, 1, length, device=self.extinction.device) for length in shape)
        boundary_distances = [torch.minimum(x, 1 - x)[:, None, None], torch.minimum(y, 1 - y)[:, None], 1 - z]
        lattice = torch.rand(1, 1, *FADE_NOISE_SHAPE, generator=torch.Generator().manual_seed(0))
        noise = F.interpolate(lattice, shape, mode="trilinear", align_corners=True)[0, 0].to(x)
        extinction = self.extinction
        for distance in boundary_distances:
            extinction = extinction * (distance / fraction * (1 + noise) - noise).clamp(0, 1) ** 3
        return replace(self, extinction=extinction)

    def crop_to_smoke(self, margin: int = 1) -> Volume:
        """Crop to the smoke's bounding box, then pad with `margin` empty points. An empty volume is unchanged."""
        has_smoke = self.extinction > self.extinction.max() * CROP_THRESHOLD
        if not has_smoke.any():
            return self
        slices = []
        for other_axes in ((1, 2), (0, 2), (0, 1)):
            indices = has_smoke.any(dim=other_axes).nonzero()
            slices.append(slice(int(indices[0]), int(indices[-1]) + 1))
        x, y, z = (self.origin_m[axis] + (slices[axis].start - margin) * self.spacing_m for axis in range(3))
        return replace(self, extinction=F.pad(self.extinction[tuple(slices)], (margin,) * 6), origin_m=(x, y, z))

    def compute_optical_depth(self) -> Tensor:
        """Integrate the extinction along +y, into an image (Z, X) with x to the right and z up."""
        return (self.extinction.sum(dim=1) * self.spacing_m).T.flip(0)

    def compute_opacity(self, size: tuple[int, int] | None = None) -> Tensor:
        """Return the Beer-Lambert opacity along +y, at `size` (height, width) or else one pixel per point."""
        optical_depth = self.compute_optical_depth()
        if size is not None:
            optical_depth = F.interpolate(optical_depth[None, None], size, mode="bilinear")[0, 0]
        return -torch.expm1(-optical_depth)


def _compute_view_rotation(azimuth: float, elevation: float) -> Tensor:
    """Return the (3, 3) rotation from view to world coordinates, for angles in radians."""
    yaw = [[math.cos(azimuth), -math.sin(azimuth), 0], [math.sin(azimuth), math.cos(azimuth), 0], [0, 0, 1]]
    pitch = [[1, 0, 0], [0, math.cos(elevation), math.sin(elevation)], [0, -math.sin(elevation), math.cos(elevation)]]
    return torch.tensor(yaw) @ torch.tensor(pitch)


@overload
def compute_contour_mask(opacity: Tensor) -> Tensor: ...
@overload
def compute_contour_mask(opacity: np.ndarray) -> np.ndarray: ...
def compute_contour_mask(opacity: Tensor | np.ndarray) -> Tensor | np.ndarray:
    """Return the boolean mask of visible smoke (Huo et al., equation 9)."""
    return opacity > 1 - VISIBLE_TRANSMITTANCE


def measure_top_and_lean(volume: Volume) -> tuple[float, float]:
    """Return the height of the highest visible smoke in m, and its centroid's angle from vertical in degrees."""
    optical_depth_ZX = volume.compute_optical_depth().flip(0)
    x_m = volume.origin_m[0] + volume.spacing_m * torch.arange(optical_depth_ZX.shape[1]).to(optical_depth_ZX)
    z_m = volume.origin_m[2] + volume.spacing_m * torch.arange(optical_depth_ZX.shape[0]).to(optical_depth_ZX)
    is_visible_Z = compute_contour_mask(-torch.expm1(-optical_depth_ZX)).any(dim=1)
    lean = math.atan2(optical_depth_ZX.sum(0) @ x_m, optical_depth_ZX.sum(1) @ z_m)
    return float(z_m[is_visible_Z].max()), math.degrees(lean)
