"""The plume solver, volumes and compositing."""

import csv
import math

import numpy as np
import pytest
import torch

from plumeforge.models.physics.compositing import alpha_composite, scale_optical_depth, to_linear, to_srgb
from plumeforge.models.physics.solver import SOOT_M2_PER_KJ, Fire, Grid, simulate_plume
from plumeforge.models.physics.volume import Volume, measure_top_and_lean

SMALL_GRID = Grid((24, 16, 24), upwind_m=4, particles=4000)
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def simulate_volume(fire, time_s, device="cpu"):
    return next(simulate_plume(fire, SMALL_GRID, [time_s], 0, device))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_gpu)])
def test_solver_conserves_soot_and_leans_with_the_wind(device):
    calm = simulate_volume(Fire(heat_kw=100), 5, device)
    windy = simulate_volume(Fire(wind_m_s=1), 5, device)
    assert float(calm.extinction.sum()) * calm.spacing_m**3 == pytest.approx(100 * 5 * SOOT_M2_PER_KJ, rel=1e-3)
    assert abs(measure_top_and_lean(calm)[1]) < 8
    assert measure_top_and_lean(windy)[1] > 40


def test_inversion_limits_plume_height():
    free_top_m, _ = measure_top_and_lean(simulate_volume(Fire(), 9))
    capped_top_m, _ = measure_top_and_lean(simulate_volume(Fire(inversion_m=3), 9))
    assert capped_top_m < 0.7 * free_top_m


@pytest.mark.parametrize(("case_name", "wind_m_s"), [("wind0", 0), ("wind05", 0.5), ("wind1", 1)])
def test_solver_matches_fds_top_and_lean(data, case_name, wind_m_s):
    with (data / "fds/reference.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["case"] == case_name]
    rows = [row for row in rows if float(row["time_s"]) >= 4 and not row["touches_edge"]]
    volumes = simulate_plume(Fire(wind_m_s=wind_m_s), Grid(), [float(row["time_s"]) for row in rows], 0)
    for row, volume in zip(rows, volumes, strict=True):
        top_m, lean_deg = measure_top_and_lean(volume)
        assert top_m == pytest.approx(float(row["top_m"]), rel=0.25)
        assert lean_deg == pytest.approx(float(row["lean_deg"]), abs=10)


def test_opacity_is_beer_lambert_with_x_right_and_z_up():
    extinction = torch.zeros(4, 6, 3)
    extinction[3, :, 2] = 0.5
    opacity = Volume(extinction, (0, 0, 0), 0.25).compute_opacity()
    assert opacity.nonzero().tolist() == [[0, 3]]
    assert float(opacity.max()) == pytest.approx(1 - math.exp(-0.75))


@pytest.mark.parametrize(("azimuth_deg", "elevation_deg", "view_axis"), [(90, 0, 0), (0, 90, 2)])
def test_right_angle_views_integrate_along_an_axis(azimuth_deg, elevation_deg, view_axis):
    volume = Volume(torch.rand(6, 8, 10), (0, 0, 0), 1)
    optical_depth = volume.rotate_to_view(azimuth_deg, elevation_deg).compute_optical_depth()
    assert torch.allclose(optical_depth, volume.extinction.sum(view_axis).T.flip(0), atol=1e-4)


def test_volume_serialization_round_trips_in_half_precision():
    volume = Volume(torch.rand(3, 4, 5), (1, 2, 3), spacing_m=0.5, time_s=7)
    restored = Volume.from_bytes(volume.to_bytes())
    assert (restored.origin_m, restored.spacing_m, restored.time_s) == ((1, 2, 3), 0.5, 7)
    assert torch.equal(restored.extinction, volume.extinction.half().float())


def test_crop_keeps_the_smoke_at_its_position():
    extinction = torch.zeros(8, 8, 8)
    extinction[2, 4, 6] = 1
    cropped = Volume(extinction, (10, 20, 30), 0.5).crop_to_smoke()
    assert cropped.extinction.shape == (3, 3, 3) and cropped.extinction[1, 1, 1] == 1
    assert cropped.origin_m == (10.5, 21.5, 32.5)


def test_faded_smoke_has_no_straight_edge():
    opacity = Volume(torch.full((60, 20, 60), 0.1), (0, 0, 0), 1).fade_boundaries().compute_opacity()
    assert opacity[0].max() == opacity[:, 0].max() == opacity[:, -1].max() == 0
    assert opacity[-1, 30] > 0.5
    top_rows = (opacity[:, 15:45] > 0.05).float().argmax(dim=0)
    assert len(top_rows.unique()) > 1


def test_zero_alpha_preserves_every_background_code():
    image = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, axis=2)
    composite = alpha_composite(np.zeros(image.shape), np.zeros((16, 16)), to_linear(image))
    assert np.array_equal(to_srgb(composite), image)


def test_half_opaque_white_over_black_mixes_in_linear_light():
    composite = alpha_composite(np.full((1, 1, 3), 0.5), np.full((1, 1), 0.5), np.zeros((1, 1, 3)))
    assert to_srgb(composite).tolist() == [[[188, 188, 188]]]


def test_doubled_optical_depth_squares_transmittance():
    assert scale_optical_depth(np.array([0, 0.5], np.float32), 2) == pytest.approx([0, 0.75])
