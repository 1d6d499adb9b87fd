import json
from contextlib import closing

import numpy as np
import pytest
import torch

from plumeforge.cluster.execution.runner import StageRunner
from plumeforge.cluster.storage import StoragePath
from plumeforge.models.physics.volume import Volume
from plumeforge.pipelines.blender.process import BlenderProcess
from plumeforge.pipelines.datasets.frames import compute_bounding_box, read_stored_frames
from plumeforge.pipelines.datasets.reading import read_dataset
from plumeforge.pipelines.imaging.scenes import analyze_scene
from plumeforge.pipelines.recipes.loading import load_recipe
from plumeforge.pipelines.recipes.simulation import RenderSettings
from plumeforge.pipelines.simulation.plumes import render_layers
from plumeforge.pipelines.studies.ingestion import create_frames_stage
from plumeforge.pipelines.studies.smoke import SmokePlan
from plumeforge.pipelines.synthesis.compositing import PlumeAppearance, composite_plume
from plumeforge.pipelines.synthesis.placement import Placement
from plumeforge.pipelines.training.painting import changed_in_box
from tests.support import ROOT, SKYLINE, TINY, create_landscape, save_image


@pytest.fixture(scope="module")
def blender():
    with closing(BlenderProcess()) as process:
        yield process


def render_cube(blender):
    """Render a uniform cube of optical depth 0.8 in the centre of a 12x12 image."""
    depth_per_point = np.pad(np.full((8, 8, 8), 0.1), 2)
    return blender.render("volume", depth_per_point=depth_per_point, size=(12, 12), suns=[], sky=(1, 1, 1), samples=64)


def test_rendered_alpha_matches_beer_lambert_and_is_centred(blender):
    alpha = render_cube(blender)[..., 3]
    assert alpha[4:8, 4:8].mean() == pytest.approx(1 - np.exp(-0.8), abs=0.03)
    centroid = np.indices(alpha.shape).reshape(2, -1) @ alpha.ravel() / alpha.sum()
    assert centroid == pytest.approx(5.5, abs=0.1)


def test_blender_restarts_after_crash_and_stops_at_memory_limit(blender, monkeypatch):
    expected = render_cube(blender)
    blender.child.kill()
    assert np.array_equal(render_cube(blender), expected)
    monkeypatch.setattr(blender, "max_growth_mb", -1)
    assert np.array_equal(render_cube(blender), expected)
    assert blender.child is None


def test_garbage_collected_handle_terminates_blender():
    handle = BlenderProcess()
    render_cube(handle)
    child = handle.child
    del handle
    assert child.poll() is not None


def test_sun_layers_are_brighter_on_the_sunlit_side(blender):
    volume = Volume(torch.full((20, 20, 20), 0.6), (0, 0, 0), 1).crop_to_smoke()
    layers = render_layers(blender, volume, [(-1, 0, 0), (1, 0, 0)], RenderSettings(size_px=32))
    left_means = layers[:, :16].mean(axis=(0, 1))
    right_means = layers[:, 16:].mean(axis=(0, 1))
    assert left_means[0] > 2 * right_means[0]
    assert right_means[1] > 2 * left_means[1]
    assert left_means[2] == pytest.approx(right_means[2], rel=0.1)


def test_wildland_has_sky_above_land_and_depends_on_weather_seed(blender):
    first, second = (
        blender.render("wildland", site_seed=[0], weather_seed=[seed], size=(64, 48), samples=1) for seed in (1, 2)
    )
    assert first[:8, :, 2].mean() > 3 * first[-8:, :, 2].mean()
    assert np.abs(first - second).mean() > 0.005


def test_analyze_scene_finds_skyline():
    assert analyze_scene(create_landscape()).ridges[0] * 96 == pytest.approx(SKYLINE, abs=1.5)


def test_rough_cloud_over_smooth_dark_land_is_sky():
    image = np.full((96, 128, 3), 50, np.uint8)
    image[:SKYLINE] = np.random.default_rng(0).normal(180, 6, (SKYLINE, 128, 1))
    assert analyze_scene(image).ridges[0] * 96 == pytest.approx(SKYLINE, abs=1.5)


def test_analyze_scene_recognises_frames_without_sky_or_land():
    assert analyze_scene(create_landscape()[SKYLINE + 2 :]).ridges[0].max() < 0.03
    assert analyze_scene(create_landscape()[: SKYLINE - 2]).ridges[0].min() > 0.97


def test_ridge_occludes_the_part_of_a_plume_below_it():
    image = create_landscape()
    placement = Placement(left=40, top=10, width=30, height=50, mirrored=False, nearness=0, foot=(55, 60), ridge=0)
    appearance = PlumeAppearance(brightness=0.4, thickness=1, clearness=1, warmth=0, backlight=0)
    layers = np.full((50, 30, 4), 0.5, np.float32)
    pixels, alpha = composite_plume(image, analyze_scene(image), layers, placement, appearance)
    skyline_row = SKYLINE - placement.top
    assert alpha[: skyline_row - 4] == pytest.approx(0.5, abs=0.01)
    assert np.array_equal(pixels[skyline_row + 4 :], image[SKYLINE + 4 : 60, 40:70])


@pytest.fixture(scope="module")
def backgrounds():
    """A colour camera, and a monochrome one with a black corner."""
    grey = np.dstack([create_landscape(1)[..., 2]] * 3)
    grey[70:, :20] = 0
    return {"colour": create_landscape(), "grey": grey}


@pytest.fixture(scope="module")
def synthetic_frames(backgrounds, tmp_path_factory):
    """80 frames on `backgrounds`, with smoke from the solver and from FDS."""
    root = tmp_path_factory.mktemp("synthesis")
    for camera, image in backgrounds.items():
        save_image(image, root / f"in/{camera}/a.png")
    overrides = [
        "detector.history=false",
        "synthesis.count=80",
        "synthesis.quality=100",
        "synthesis.distractor_share=0",
        "synthesis.exclude.colour=[[0.8,0,1,1]]",
        f"fds.cases=[{ROOT}/tests/fixtures]",
        "fds.times=3",
    ]
    recipe = load_recipe("cameras", [*TINY, *overrides])
    stage = SmokePlan(recipe, [create_frames_stage("in", read_dataset(root / "in").frames)]).composited
    cache = StoragePath.parse(root / "cache")
    StageRunner(cache, in_process=True).run([stage])
    return list(read_stored_frames(stage.get_output_path(cache)))


def test_plumes_start_on_land_and_boxes_enclose_changed_pixels(backgrounds, synthetic_frames):
    smoke_frames = [frame for frame in synthetic_frames if frame.label == "smoke"]
    assert len(smoke_frames) == 60
    assert {json.loads(frame.parameters)["fire"][:3] for frame in smoke_frames} == {"fir", "fds"}
    for frame in smoke_frames:
        assert json.loads(frame.parameters)["foot"][1] >= SKYLINE
        assert frame.boxes[0] == compute_bounding_box(frame.read_opacity() > 0)
        is_changed = np.abs(frame.read_pixels().mean(axis=2) - backgrounds[frame.camera].mean(axis=2)) > 8
        x0, y0, x1, y1 = map(int, frame.boxes[0])
        assert is_changed[y0:y1, x0:x1].sum() >= max(12, 0.95 * is_changed.sum())


def test_smoke_respects_monochrome_cameras_lens_corners_and_excluded_regions(synthetic_frames):
    for frame in synthetic_frames:
        if frame.camera == "grey":
            assert np.ptp(frame.read_pixels(), axis=2).max() <= 1
            assert not frame.read_opacity()[70:, :20].any()
        else:
            assert not frame.read_opacity()[:, 103:].any()


def test_clear_and_smoke_frames_have_equal_jpeg_quantisation_tables(synthetic_frames):
    assert len({frame.image.read()[:160] for frame in synthetic_frames}) == 1


def test_mask_derived_from_loose_box_ignores_exposure_change():
    brighter_smoke_frame = create_landscape(0, 1, (40, 44, 70, 66)) + np.uint8(9)
    mask = changed_in_box(brighter_smoke_frame, create_landscape(), [25, 35, 90, 80])
    assert compute_bounding_box(mask) == pytest.approx([40, 44, 71, 67], abs=2)
