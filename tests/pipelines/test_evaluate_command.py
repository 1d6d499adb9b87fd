import pytest

from plumeforge import evaluate
from plumeforge.pipelines.datasets.reading import read_dataset
from tests.onnx_model import write_onnx_model
from tests.support import create_landscape, save_image

GLARE_BOX = (40, 44, 66, 66)
START_TIME = 1_600_000_000


@pytest.fixture
def model(tmp_path):
    return write_onnx_model(tmp_path / "model")


def write_glare_frame(directory, camera, minute):
    """Write a clear frame that the model detects smoke in. Its file name is always the same."""
    save_image(create_landscape(3, minute, GLARE_BOX), directory / "latest.png")
    (directory / "frames.csv").write_text(f"file,camera,time\nlatest.png,{camera},{START_TIME + 60 * minute}\n")
    return directory


def test_false_alarms_accumulate_once_with_camera_and_time(model, tmp_path):
    origins = [("north", 0), ("north", 1), ("south", 2)]
    for camera, minute in origins * 2:
        evaluate(model, write_glare_frame(tmp_path / "frames", camera, minute), false_alarms=tmp_path / "negatives")
    negatives = read_dataset(tmp_path / "negatives")
    assert negatives.problems == []
    assert sorted((frame.label, frame.camera, frame.time) for frame in negatives.frames) == [
        ("clear", camera, START_TIME + 60 * minute) for camera, minute in origins
    ]


def test_deleted_false_alarm_is_not_saved_again(model, tmp_path):
    frames = write_glare_frame(tmp_path / "frames", "north", 0)
    evaluate(model, frames, false_alarms=tmp_path / "negatives")
    (tmp_path / "negatives/JPEGImages/latest.png").unlink()
    evaluate(model, frames, false_alarms=tmp_path / "negatives")
    assert not list((tmp_path / "negatives").rglob("*.png"))


def test_false_alarm_count_is_unknown_without_times(model, tmp_path):
    for index, name in enumerate("abcde"):
        save_image(create_landscape(3, index, GLARE_BOX), tmp_path / f"untimed/{name}.png")
        save_image(create_landscape(3, index, GLARE_BOX), tmp_path / f"timed/north/{START_TIME + 60 * index}.png")
    untimed = evaluate(model, tmp_path / "untimed")["alarms"]
    timed = evaluate(model, tmp_path / "timed")["alarms"]
    assert (untimed["false_alarms"], untimed["frames_without_time"]) == (None, 5)
    assert (timed["false_alarms"], timed["frames_without_time"]) == (1, 0)
