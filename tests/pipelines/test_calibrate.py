"""`calibrate` on a format-1, single-frame export."""

import json
import subprocess
import sys

import numpy as np
import pytest

from plumeforge import InputError, calibrate, evaluate, load_model
from plumeforge.pipelines.studies.check import is_hit
from tests.onnx_model import write_onnx_model
from tests.support import build_environment, create_landscape, save_image

START_TIME_S = 1_700_000_000
FRAME_COUNT = 12


def write_footage(directory, haze_level=0, start_time_s=START_TIME_S):
    """Write clear frames with a pale patch, which the model scores at about 0.7 when `haze_level` is 184."""
    for minute in range(FRAME_COUNT):
        image = create_landscape(0, minute)
        if haze_level:
            image[50:70, 40:60] = haze_level
        save_image(image, directory / f"{start_time_s + 60 * minute}.png")
    return directory


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def model(tmp_path):
    return write_onnx_model(tmp_path / "model", camera_thresholds={"north": 0.5, "south": 0.6})


@pytest.mark.parametrize("false_alarms_per_day", [None, 0.25])
def test_new_threshold_silences_a_camera_and_leaves_the_rest(model, tmp_path, false_alarms_per_day):
    footage = write_footage(tmp_path / "footage/north", haze_level=184).parent
    original_files = read_files(model)
    assert evaluate(model, footage)["alarms"]["false_alarms"] == 1
    report = calibrate(model, footage, tmp_path / "new", false_alarms_per_day=false_alarms_per_day)

    assert read_files(model) == original_files
    assert evaluate(tmp_path / "new", footage)["alarms"]["false_alarms"] == 0
    calibrated = load_model(tmp_path / "new")
    assert (calibrated.get_threshold("south"), calibrated.get_threshold("other")) == (0.6, 0.5)
    assert (calibrated.metadata.alarm_rule.hit_count, calibrated.metadata.alarm_rule.window_frame_count) == (3, 5)
    assert calibrated.predict(create_landscape(box=(40, 44, 66, 66)), "north").smoke
    (north,) = report["cameras"].values()
    assert north["threshold"] == pytest.approx(0.73, abs=0.01)
    assert (north["hours"], north["false_alarms"]) == (pytest.approx(11 / 60, abs=1e-3), 0)


def test_several_directories_are_merged_without_duplicates(model, tmp_path):
    week = write_footage(tmp_path / "week/north").parent
    write_footage(week / "north", haze_level=184, start_time_s=START_TIME_S + 86_400)
    false_alarms = write_footage(tmp_path / "false-alarms/north", 184, START_TIME_S + 86_400).parent
    south = write_footage(tmp_path / "south", haze_level=100)
    report = calibrate(model, [false_alarms, week, south], tmp_path / "new")
    assert {name: camera["frames"] for name, camera in report["cameras"].items()} == {"north": 24, "south": 12}


def test_bad_input_is_refused_before_anything_is_written(model, tmp_path):
    footage = write_footage(tmp_path / "north")
    with pytest.raises(InputError, match="never changed"):
        calibrate(model, footage, model / "new")
    with pytest.raises(InputError, match="false_alarms_per_day"):
        calibrate(model, footage, tmp_path / "new", false_alarms_per_day=-1)
    save_image(create_landscape(), tmp_path / "stills/a.png")
    with pytest.raises(InputError, match="consecutive frames"):
        calibrate(model, tmp_path / "stills", tmp_path / "new", false_alarms_per_day=1)
    save_image(create_landscape() // 10, tmp_path / "night/a.png")
    with pytest.raises(InputError, match="no clear daylight frame"):
        calibrate(model, tmp_path / "night", tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_command_needs_neither_torch_nor_ray(model, tmp_path):
    script = "import sys; sys.modules.update(torch=None, ray=None); from plumeforge.cli import main; sys.exit(main())"
    arguments = ["calibrate", model, write_footage(tmp_path / "north"), "--out", tmp_path / "new", "--json"]
    completed = subprocess.run(
        [sys.executable, "-c", script, *arguments], env=build_environment(), capture_output=True, text=True
    )
    assert completed.returncode == 0, completed.stderr
    assert list(json.loads(completed.stdout)["cameras"]) == ["north"]


@pytest.mark.parametrize(
    ("alarm_box", "expected"),
    [((10, 10, 30, 30), True), ((12, 12, 15, 15), True), ((28, 28, 48, 48), False), ((0, 0, 80, 80), False)],
)
def test_alarm_hits_a_fire_only_if_it_overlaps_it_and_is_local(alarm_box, expected):
    assert is_hit(np.array([[*alarm_box, 0.9]]), [10, 10, 30, 30], frame_area=100 * 100) == expected
