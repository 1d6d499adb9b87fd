"""An image is clear only on evidence. Otherwise it is read correctly, listed as a problem, or refused."""

import json

import pytest

from plumeforge import InputError, read_dataset
from plumeforge.pipelines.class_names import SmokeClasses
from tests.pipelines.datasets.support import BOX, YOLO_BOX, format_voc, read_labels, write_files, write_video


@pytest.mark.parametrize(
    "name", ["SMOKE", "\uff53moke", " Smoke ", "NightSmoke", "wildfire_smoke", "volcano smoke", "smoke_no_fire"]
)
def test_smoke_class_name(name):
    assert name in SmokeClasses()


@pytest.mark.parametrize("name", ["no smoke", "NonSmoke", "fire_no_smoke", "smoke-free", "nosmoke", "fire"])
def test_other_class_name(name):
    assert name not in SmokeClasses()


def test_every_image_is_a_frame_or_a_problem(tmp_path):
    texts = {
        "good.xml": format_voc([BOX]),
        "truncated_image.xml": format_voc([]),
        "truncated_label.xml": "<annotation><obj",
        "outside.xml": format_voc([[200, 0, 300, 9]]),
        "nameless.xml": format_voc([BOX], name=""),
        "entity.xml": '<!DOCTYPE a [<!ENTITY x "smoke">]>' + format_voc([BOX], name="&x;"),
    }
    images = [name.replace(".xml", ".jpg") for name in texts] + ["unlabelled.jpg"]
    write_files(tmp_path, *images, texts=texts | {"raw.dng": b"II*\0"})
    (tmp_path / "truncated_image.jpg").write_bytes((tmp_path / "truncated_image.jpg").read_bytes()[:1500])
    write_video(tmp_path / "clip.mp4", [0])
    assert read_labels(tmp_path) == dict.fromkeys([*images, "raw.dng", "clip.mp4"], "problem") | {"good.jpg": "smoke"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("via.json", json.dumps({"a.jpg123": {"filename": "a.jpg", "regions": [{"x": 1}]}})),
        ("export.json", '{"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"ima'),
        ("metadata.jsonl", '{"file_name": "a.jpg", "objects": {"bbox": [[1, 2, 3, 4]]}}'),
        ("retinanet.csv", "a.jpg,32,24,64,72,plume"),
        ("list.txt", "a.jpg 1"),
        ("project-1.json", '[{"id": 1, "annotations": [{"res'),
        ("project-2.json", ""),
        ("labels.xlsx", "PK"),
        ("train.tfrecord", "\0"),
        ("train-0.parquet", "PAR1"),
    ],
)
def test_unknown_label_file_is_refused_by_name(tmp_path, name, text):
    with pytest.raises(InputError, match=name):
        read_dataset(write_files(tmp_path, "a.jpg", texts={name: text}))


def test_unknown_sidecar_makes_the_set_labelled(tmp_path):
    write_files(tmp_path, "a.jpg", "b.jpg", texts={"a.jpg.json": '{"objects": [{"classTitle": "smoke"}]}'})
    assert read_labels(tmp_path) == {"a.jpg": "problem", "b.jpg": "problem"}


def test_notes_and_camera_metadata_are_not_labels(tmp_path):
    texts = {"a.json": '{"exposure": 0.01}', "README.txt": "No smoke in a.jpg", "upload.txt": "a.jpg\n"}
    assert read_labels(write_files(tmp_path, "a.jpg", texts=texts)) == {"a.jpg": "clear"}


@pytest.mark.parametrize(
    ("config", "labelled", "unlabelled"),
    [
        ("", "train/images", "test/images"),
        ("", "images/train", "images/test"),
        ("", "images", "runs/detect"),
        ("train: images/2023\nval: images/2024", "images/2023", "images/2024"),
    ],
)
def test_yolo_image_without_a_label_file_is_clear_only_in_a_labelled_split(tmp_path, config, labelled, unlabelled):
    expected = {f"{labelled}/a.jpg": "smoke", f"{labelled}/b.jpg": "clear", f"{unlabelled}/c.jpg": "problem"}
    texts = {f"{labelled.replace('images', 'labels')}/a.txt": f"0 {YOLO_BOX}", "data.yaml": f"names: [smoke]\n{config}"}
    assert read_labels(write_files(tmp_path, *expected, texts=texts)) == expected


@pytest.mark.parametrize(
    "expected",
    [
        {"Smoke_from_fires/a.jpg": "smoke", "fog/b.jpg": "clear", "unsorted/c.jpg": "problem"},
        {"smoke/cam1/day/a.jpg": "smoke", "cam2/no_smoke/b.jpg": "clear", "cam2/smoke/c.jpg": "smoke"},
        {"fire/smoke/a.jpg": "smoke", "nofire/b.jpg": "clear", "positive/c.jpg": "problem"},
        {"north/smoke/a.jpg": "smoke", "north/clear/b.jpg": "clear", "south/c.jpg": "problem"},
        {"smoke_hpwren/a.jpg": "problem", "smoke_001.jpg": "problem", "Smokey_Peak/b.jpg": "clear"},
        {"1722347940_-00060.jpg": "clear", "1722348120_+00120.jpg": "problem"},
    ],
)
def test_label_in_path(tmp_path, expected):
    assert read_labels(write_files(tmp_path, *expected)) == expected


def test_camera_inside_a_class_directory_keeps_the_class(tmp_path):
    write_files(tmp_path, "smoke/north/a.jpg", "clear/north/b.jpg")
    assert read_labels(tmp_path / "smoke/north") == {"a.jpg": "smoke"}


def test_sibling_class_directory_is_no_camera(tmp_path):
    frames = read_dataset(write_files(tmp_path, "smoke/north/a.jpg", "fog/north/b.jpg")).frames
    assert [frame.camera for frame in frames] == ["north", "north"]


def test_image_that_a_labelling_csv_omits_is_a_problem(tmp_path):
    write_files(tmp_path, "a.jpg", "b.jpg", texts={"frames.csv": "file,label\na.jpg,Smoke"})
    assert read_labels(tmp_path) == {"a.jpg": "smoke", "b.jpg": "problem"}


def test_misspelt_smoke_row_does_not_make_its_image_clear(tmp_path):
    write_files(tmp_path, "a.jpg", "b.jpg", texts={"frames.csv": "file,label\na.jpeg,smoke\nb.jpg,clear"})
    assert read_labels(tmp_path) == {"a.jpg": "problem", "b.jpg": "clear"}


def test_frames_csv_with_a_misnamed_label_column_is_refused(tmp_path):
    with pytest.raises(InputError, match="`label`"):
        read_dataset(write_files(tmp_path, "a.jpg", texts={"frames.csv": "file,class\na.jpg,smoke"}))


def test_only_fire_without_smoke_is_marked(tmp_path):
    classes = {"a": [0], "b": [0, 1], "c": [2]}
    texts = {f"{stem}.txt": "\n".join(f"{index} {YOLO_BOX}" for index in indices) for stem, indices in classes.items()}
    write_files(tmp_path, "a.jpg", "b.jpg", "c.jpg", texts=texts | {"classes.txt": "Flames\nsmoke\nfire truck"})
    assert [frame.fire_only for frame in read_dataset(tmp_path).frames] == [True, False, False]
