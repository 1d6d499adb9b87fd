"""The report of `inspect`."""

import pytest
from PIL import Image

from plumeforge import inspect
from tests.support import create_landscape, save_image


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("formats/coco-nemo", ("coco", 2, 2, 2)),
        ("formats/labelme-old", ("labelme", 2, 2, 3)),
        ("formats/voc-aiformankind", ("voc", 2, 2, 2)),
        ("formats/voc-labelimg", ("voc", 2, 2, 2)),
        ("formats/yolo-roboflow", ("yolo", 7, 5, 5)),
        ("formats/yolo-roboflow/valid", ("yolo", 1, 1, 1)),
        ("masks/test", ("masks", 112, 112, 112)),
        ("tiles/val", ("folders", 120, 60, 0)),
        ("lookouts/val", ("voc", 172, 60, 121)),
    ],
)
def test_counts_of_real_exports(data, name, expected):
    report = inspect(data / name)
    assert (report["format"], report["images"], report["smoke"], report["boxes"]) == expected
    assert not report["problems"]


def test_timeline_of_a_camera(tmp_path):
    for name in ("12-00-00_preset1", "12-00-30_preset2", "12-01-00_preset1", "12-01-30_preset2"):
        save_image(create_landscape(), tmp_path / f"north/2024-07-30/{name}.jpg")
    save_image(create_landscape() // 10, tmp_path / "north/2024-07-30/23-00-00_preset1.jpg")
    save_image(create_landscape(), tmp_path / "north/preset1.jpg")
    assert inspect(tmp_path, time_zone="Europe/Madrid")["timelines"]["north"] == {
        "views": 2,
        "sequences": 4,
        "first": "2024-07-30T12:00:00+02:00",
        "last": "2024-07-30T23:00:00+02:00",
        "interval_s": 60,
        "dark": 1,
        "without_time": 1,
    }


def test_duplicate_across_splits_is_reported(tmp_path):
    for name in ("train/a.png", "valid/b.png"):
        save_image(create_landscape(), tmp_path / "in" / name)
    report = inspect(tmp_path / "in", sheet=tmp_path / "sheet.png")
    assert report["duplicates_across_splits"] == [["train/a.png", "valid/b.png"]]
    assert Image.open(tmp_path / "sheet.png").width > 2 * 128


def test_smoke_among_backgrounds_is_ranked_and_drawn(tmp_path):
    boxes = {4: (80, 56, 104, 72), 7: (40, 44, 70, 66)}
    for frame_index in range(10):
        save_image(create_landscape(0, frame_index, boxes.get(frame_index)), tmp_path / f"in/peak/{frame_index}.png")
    report = inspect(tmp_path / "in", suspects_sheet=tmp_path / "suspects.png")
    assert report["clear_but_may_hold_smoke"] == ["peak/7.png", "peak/4.png"]
    assert report["clear_frames_examined"] == 10
    assert (tmp_path / "suspects.png").exists()
