"""Sampling an archive of backgrounds, and holding part of it out."""

import shutil
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from plumeforge.cluster.cache.stages import define_stage
from plumeforge.cluster.execution.runner import StageRunner
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import read_rows
from plumeforge.pipelines.datasets.reading import read_dataset
from plumeforge.pipelines.recipes.data import DataSettings
from plumeforge.pipelines.recipes.evaluation import ThresholdSettings
from plumeforge.pipelines.recipes.loading import load_recipe
from plumeforge.pipelines.studies.data_sources import DataSources
from plumeforge.pipelines.studies.ingestion import create_frames_stage
from plumeforge.pipelines.synthesis.scene_analysis import analyze_scenes
from tests.support import create_landscape, format_voc, save_image

MIDNIGHT_S = 1_700_006_400
HOUR_S = 3600
DAY_S = 24 * HOUR_S


def write_footage(directory, days, hours=(0, 24), interval_s=600):
    """Write distinct 8x8 frames, which are dark before 06:00 and from 18:00 UTC."""
    for day in days:
        for offset_s in range(int(hours[0] * HOUR_S), int(hours[1] * HOUR_S), interval_s):
            time_s = MIDNIGHT_S + day * DAY_S + offset_s
            level = 100 if 6 * HOUR_S <= offset_s < 18 * HOUR_S else 0
            pixels = np.random.default_rng([time_s, *directory.name.encode()]).integers(20, size=(8, 8, 3)) + level
            save_image(pixels.astype(np.uint8), directory / f"{time_s}.png")


def read_splits(backgrounds, *, uses_history=True, max_frames=500, **data):
    settings = DataSettings(backgrounds=str(backgrounds), **data)
    threshold = ThresholdSettings(max_frames=max_frames)
    return DataSources().read_splits_with_held_out(settings, threshold, uses_history=uses_history)


def list_camera_days(frames):
    return {(frame.camera, frame.time // DAY_S) for frame in frames}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    root = tmp_path_factory.mktemp("archive")
    write_footage(root / "north", range(5))
    write_footage(root / "south", range(2))
    write_footage(root / "west", range(1))
    return root


def test_whole_days_are_held_out_but_never_a_cameras_only_day(archive):
    splits = read_splits(archive)
    assert Counter(frame.camera for frame in splits["held_out"]) == {"north": 72, "south": 72}
    assert Counter(frame.camera for frame in splits["backgrounds"]) == {"north": 4 * 72, "south": 72, "west": 72}
    assert len(list_camera_days(splits["held_out"])) == 2
    assert not list_camera_days(splits["held_out"]) & list_camera_days(splits["backgrounds"])


def test_sample_is_bounded_varied_and_made_of_daylight_clips(archive):
    splits = read_splits(archive, max_backgrounds=120, max_frames=40)
    frames = splits["backgrounds"]
    assert (len(frames), len(splits["held_out"])) == (120, 40)
    assert not any(frame.is_dark for frame in frames + splits["held_out"])
    assert {frame.camera for frame in frames} == {"north", "south", "west"}
    assert len({day for camera, day in list_camera_days(frames) if camera == "north"}) >= 2
    steps_s = {second.time - first.time for first, second in pairwise(frames) if first.sequence == second.sequence}
    assert steps_s == {600}
    assert len({frame.sequence for frame in frames}) <= 120 / 10


def test_files_outside_the_sample_are_not_decoded(archive, tmp_path):
    root = shutil.copytree(archive, tmp_path / "archive")
    settings = DataSettings(backgrounds=str(root), max_backgrounds=20)
    sources = DataSources()
    expected = [frame.name for frame in sources.read_splits(settings)["backgrounds"]]
    for path in sorted(root.rglob("*.png"))[::2]:
        path.write_bytes(b"damaged")
    sources = DataSources()
    assert len(sources.read_splits(settings)["backgrounds"]) == len(expected) == 20
    assert 0 < len(sources.list_read_errors()) < 100  # Of 576 damaged files.


def test_three_more_frames_leave_the_sample_unchanged(archive, tmp_path):
    root = shutil.copytree(archive, tmp_path / "archive")
    before = read_splits(root, max_backgrounds=120, max_frames=40)
    write_footage(root / "north", [5], hours=(0, 0.5))
    after = read_splits(root, max_backgrounds=120, max_frames=40)
    for name in ("backgrounds", "held_out"):
        assert create_frames_stage(name, before[name]).key == create_frames_stage(name, after[name]).key


def test_fast_footage_is_thinned_to_a_frame_a_minute(tmp_path):
    write_footage(tmp_path / "north", [0], hours=(12, 13), interval_s=10)
    frames = read_splits(tmp_path, max_backgrounds=30)["backgrounds"]
    assert len(frames) == 30
    assert {frame.time % 60 for frame in frames} == {0}


@pytest.mark.parametrize("uses_history", [True, False])
def test_single_day_holds_out_daylight(tmp_path, uses_history):
    write_footage(tmp_path / "north", [0])
    write_footage(tmp_path / "north", [1], hours=(0, 6))  # A night is no second day.
    splits = read_splits(tmp_path, uses_history=uses_history)
    held_out_times = [frame.time - MIDNIGHT_S for frame in splits["held_out"]]
    assert held_out_times == list(range(18 * HOUR_S - 15 * 600, 18 * HOUR_S, 600))
    gap_s = splits["held_out"][0].time - splits["backgrounds"][-1].time
    assert gap_s == (2400 if uses_history else 600)


def test_days_follow_the_time_zone(tmp_path):
    write_footage(tmp_path / "north", range(3), hours=(6, 18))
    held_out = read_splits(tmp_path, time_zone="Pacific/Auckland")["held_out"]  # 13 hours ahead in November.
    assert len({(frame.time + 13 * HOUR_S) // DAY_S for frame in held_out}) == 1
    assert len(held_out) in (30, 42, 72)


@pytest.mark.parametrize("uses_history", [True, False])
def test_copies_of_held_out_frames_are_not_trained_on(tmp_path, uses_history):
    write_footage(tmp_path / "backgrounds/north", range(2), hours=(8, 12))
    held_out = read_splits(tmp_path / "backgrounds", uses_history=uses_history)["held_out"]
    renamed = save_image(held_out[0].read_pixels(), tmp_path / "copies/renamed.png")
    assert renamed.read_bytes() == held_out[0].image.read()
    save_image(held_out[1].read_pixels(), tmp_path / f"copies/north/{held_out[1].time:.0f}.jpg")
    save_image(create_landscape(), tmp_path / "copies/other.png")
    copies = str(tmp_path / "copies")
    splits = read_splits(tmp_path / "backgrounds", uses_history=uses_history, negatives=[copies], train=copies)
    assert [frame.name for frame in splits["negatives"] + splits["train"]] == ["other.png", "other.png"]


def test_several_directories_give_their_clear_frames_and_their_names(tmp_path):
    for site, camera in enumerate(("north", "south")):
        for minute, boxes in enumerate([[], [(40, 44, 66, 66)]]):
            path = save_image(create_landscape(site, minute), tmp_path / camera / f"{MIDNIGHT_S + 60 * minute}.png")
            path.with_suffix(".xml").write_text(format_voc(boxes))
    settings = DataSettings(root=str(tmp_path), backgrounds=["north", "south", "north"])
    frames = DataSources().read_splits(settings)["backgrounds"]
    assert [(frame.camera, frame.time) for frame in frames] == [("north", MIDNIGHT_S), ("south", MIDNIGHT_S)]


def test_scene_of_a_known_image_is_reused(tmp_path):
    cache = StoragePath.parse(tmp_path / "cache")

    def run_analysis():
        frames = create_frames_stage("backgrounds", read_dataset(tmp_path / "frames").frames)
        stage = define_stage("scenes", analyze_scenes)(long_side_px=128, backgrounds=[frames.output])
        StageRunner(cache, in_process=True).run([stage])
        assert len(list(read_rows(stage.get_output_path(cache)))) == len(list((tmp_path / "frames").iterdir()))
        return {(path, path.stat().st_ino) for path in tmp_path.glob("cache/scenes-*/*")}

    save_image(create_landscape(0), tmp_path / "frames/b.png")
    first_files = run_analysis()
    save_image(create_landscape(1), tmp_path / "frames/a.png")
    assert len(first_files) == 1
    assert first_files < run_analysis()


def test_service_recipe_uses_every_clear_daylight_frame(data):
    recipe = load_recipe("service", [f"data.root={data}"])
    splits = DataSources().read_splits_with_held_out(recipe.data, recipe.threshold, uses_history=True)
    frames = splits["backgrounds"] + splits["held_out"]
    assert Counter(frame.label for frame in frames) == {"clear": 1104}  # One of the 1,105 is dark.
