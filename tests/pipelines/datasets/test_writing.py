"""`convert`, and the files that it shares with `generate`."""

from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from plumeforge import InputError, convert, read_dataset
from plumeforge.pipelines.datasets.writing import write_dataset
from plumeforge.pipelines.outputs import OutputDirectory
from tests.pipelines.datasets.support import BOX, format_voc, read_single_frame, write_files


@st.composite
def draw_box(draw):
    x = draw(st.floats(0, 126))
    y = draw(st.floats(0, 94))
    return [x, y, draw(st.floats(min(x + 2, 128), 128)), draw(st.floats(min(y + 2, 96), 96))]


@given(st.lists(draw_box(), max_size=4), st.permutations(["voc", "yolo", "coco"]))
def test_conversions_keep_every_box_within_half_a_pixel(tmp_path_factory, boxes, formats):
    root = tmp_path_factory.mktemp("conversions")
    directory = write_files(root / "in", "a.jpg", texts={"a.xml": format_voc(boxes)})
    for step, format in enumerate([*formats, formats[0]]):
        directory = convert(directory, root / str(step), format)
    actual = np.reshape(read_single_frame(directory).boxes, (-1, 4))
    assert actual == pytest.approx(np.reshape(boxes, (-1, 4)), abs=0.501)


@pytest.mark.parametrize("format", ["voc", "yolo", "coco"])
def test_conversion_keeps_origins_and_fire(tmp_path, format):
    stems = ["north/1600000000_preset1", "north/1600000030_preset2"]
    texts = {f"{stem}.xml": format_voc([BOX], name=name) for stem, name in zip(stems, ["smoke", "fire"], strict=True)}
    source = write_files(tmp_path / "in", *(f"{stem}.jpg" for stem in stems), texts=texts)
    dataset = read_dataset(convert(source, tmp_path / "out", format))
    assert not dataset.problems
    assert [(frame.view, frame.time, frame.label, frame.fire_only) for frame in dataset.frames] == [
        ("north/preset1", 1_600_000_000, "smoke", False),
        ("north/preset2", 1_600_000_030, "clear", True),
    ]


def test_camera_name_stays_text_in_the_csv(tmp_path):
    output_directory = convert(write_files(tmp_path / "in", "=cmd()/2024-07-01/a.jpg"), tmp_path / "out", "coco")
    assert ",'=cmd()," in (output_directory / "frames.csv").read_text()
    assert read_single_frame(output_directory).camera == "=cmd()"


def test_second_conversion_replaces_only_its_own_files(tmp_path):
    source = write_files(tmp_path / "in", "a.jpg", "a.png")
    output_directory = convert(source, tmp_path / "out", "voc")
    (output_directory / "notes.md").write_text("mine")
    convert(source, output_directory, "yolo")
    assert (output_directory / "notes.md").exists()
    assert not list(output_directory.rglob("*.xml"))
    assert len(list(output_directory.glob("labels/*.txt"))) == 2


def read_splits(directory):
    config = yaml.safe_load((directory / "data.yaml").read_text())
    return {split: (directory / path).read_text().split() for split, path in config.items() if split != "names"}


def test_data_yaml_splits_generated_frames_by_background_sequence(tmp_path):
    background = read_single_frame(write_files(tmp_path / "in", "a.jpg"))
    frames = [replace(background, name=f"{index}.jpg", sequence=f"day{index % 5}") for index in range(20)]
    output_directory = OutputDirectory(tmp_path / "out", "generate")
    with output_directory.replace_files():
        write_dataset(frames, output_directory, "yolo", portable=True)
    sequences = {f"./images/{frame.name}": frame.sequence for frame in frames}
    splits = read_splits(output_directory.path)
    assert (len(splits["train"]), len(splits["val"])) == (16, 4)
    assert set(map(sequences.get, splits["train"])).isdisjoint(map(sequences.get, splits["val"]))


def test_data_yaml_keeps_the_splits_of_the_source(tmp_path):
    source = write_files(tmp_path / "in", "train/a.jpg", "valid/b.jpg", "test/c.jpg")
    assert read_splits(convert(source, tmp_path / "out", "yolo")) == {
        "train": ["./images/train/a.jpg"],
        "val": ["./images/valid/b.jpg"],
        "test": ["./images/test/c.jpg"],
    }


def set_dataset_format(directory, version):
    table = pq.read_table(directory / "dataset.parquet")
    pq.write_table(table.replace_schema_metadata({"plumeforge_format": version}), directory / "dataset.parquet")


def test_voc_of_dataset_format_1_counts_pixels_from_zero(tmp_path):
    directory = convert(write_files(tmp_path / "in", "a.jpg"), tmp_path / "out", "voc")
    (directory / "Annotations/a.xml").write_text(format_voc([[31, 23, 64, 72]]))  # xmin is 32 and ymin is 24.
    set_dataset_format(directory, "1")
    assert read_single_frame(directory).boxes == [BOX]


@pytest.mark.parametrize("subdirectory", ["", "images"])
def test_later_dataset_format_is_refused(tmp_path, subdirectory):
    directory = convert(write_files(tmp_path / "in", "a.jpg"), tmp_path / "out", "yolo")
    set_dataset_format(directory, "3")
    with pytest.raises(InputError, match=r"dataset\.parquet: format 3"):
        read_dataset(directory / subdirectory)
