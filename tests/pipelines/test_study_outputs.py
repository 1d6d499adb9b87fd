import json
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from plumeforge import InputError, generate, run
from plumeforge.pipelines.outputs import OutputDirectory
from plumeforge.pipelines.recipes.data import DataSettings
from plumeforge.pipelines.studies import model_directory
from plumeforge.pipelines.studies.data_sources import DataSources
from plumeforge.pipelines.studies.model_directory import ModelFiles, write_model, write_model_with_backup
from tests.support import TINY_STUDY, create_landscape, format_voc, save_image

INVALID_RENAME_FLAGS = -1


def create_model_files(weights, **fields):
    metadata = {"task": "detection", "network": {}, "input_px": [128, 96]} | fields
    return ModelFiles(weights, json.dumps(metadata).encode())


def read_model_files(directory):
    return ModelFiles((directory / "model.safetensors").read_bytes(), (directory / "model.json").read_bytes())


def test_previous_model_is_kept_only_when_predictions_change(tmp_path):
    first = create_model_files(b"first")
    second = create_model_files(b"second")
    renamed = create_model_files(b"second", recipe={"name": "renamed"})
    recalibrated = create_model_files(b"second", threshold=0.9)
    for files in (first, first):
        write_model_with_backup(tmp_path / "model", files)
    assert os.listdir(tmp_path) == ["model"]

    for files, expected_previous in [(second, first), (second, first), (renamed, first), (recalibrated, renamed)]:
        write_model_with_backup(tmp_path / "model", files)
        assert read_model_files(tmp_path / "model") == files
        assert read_model_files(tmp_path / "model.previous") == expected_previous


@pytest.mark.parametrize("supports_exchange", [True, False])
def test_replacing_model_keeps_other_files(tmp_path, monkeypatch, supports_exchange):
    if not supports_exchange:  # The kernel then returns EINVAL, as it does on NFS.
        monkeypatch.setattr(model_directory, "RENAME_EXCHANGE", INVALID_RENAME_FLAGS)
    write_model(tmp_path / "model", create_model_files(b"first"))
    (tmp_path / "model/notes.txt").write_text("deployed")
    write_model(tmp_path / "model", create_model_files(b"second"))
    assert read_model_files(tmp_path / "model").weights == b"second"
    assert (tmp_path / "model/notes.txt").read_text() == "deployed"
    assert os.listdir(tmp_path) == ["model"]


def test_model_directory_exists_throughout_replacement(tmp_path):
    directory = tmp_path / "model"
    write_model(directory, create_model_files(b"first"))

    def replace_repeatedly():
        for index in range(100):
            write_model(directory, create_model_files(bytes([index])))

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(replace_repeatedly)
        while not writer.done():
            assert directory.is_dir()
        writer.result()


def test_run_rejects_results_of_later_format(cameras, tmp_path):
    OutputDirectory(tmp_path, "run").create_marker()
    (tmp_path / "results.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match=r"results\.json.*format 2"):
        run("cameras", tmp_path, [*cameras.overrides, *TINY_STUDY])


def test_misspelt_excluded_camera_is_rejected_before_any_output(cameras, tmp_path):
    out = tmp_path / "out"
    overrides = [*cameras.overrides, *TINY_STUDY]
    misspelt = "synthesis.exclude.camra3=[[0,0,0.5,0.5]]"
    with pytest.raises(InputError, match="'camra3'; did you mean 'camera3'"):
        run("cameras", out, [*overrides, misspelt])
    with pytest.raises(InputError, match="'camra3'; did you mean 'camera3'"):
        generate(cameras.root / "backgrounds", out, 4, overrides=[misspelt])
    assert not out.exists()

    for name in ("camera0", "camera3", "all"):  # camera0 has only the clear frames of train.
        assert run("cameras", out, [*overrides, f"synthesis.exclude.{name}=[[0,0,0.5,0.5]]"], dry_run=True)["stages"]


def test_frames_with_only_fire_boxes_are_left_out_of_training(tmp_path, caplog):
    box = (40, 44, 66, 66)
    for index, (name, boxes) in enumerate({"smoke": [box], "fire": [box], "empty": []}.items()):
        path = save_image(create_landscape(index), tmp_path / f"{'abc'[index]}.png")
        path.with_suffix(".xml").write_text(format_voc(boxes, name=name))
    with caplog.at_level(logging.INFO, "plumeforge"):
        splits = DataSources().read_splits(DataSettings(train=str(tmp_path), negatives=str(tmp_path)))
    assert [frame.name for frame in splits["train"]] == ["a.png", "c.png"]
    assert [frame.name for frame in splits["negatives"]] == ["c.png"]
    assert "train: 1 images with fire" in caplog.text


def test_time_zone_and_path_pattern_apply_to_recipe_data(tmp_path):
    save_image(create_landscape(), tmp_path / "31-07-2024/north/1405.png")
    data = DataSettings(backgrounds=str(tmp_path), time_zone="Europe/Paris", path_pattern="%d-%m-%Y/{camera}/%H%M")
    (frame,) = DataSources().read_splits(data)["backgrounds"]
    assert (frame.camera, frame.time) == ("north", datetime(2024, 7, 31, 12, 5, tzinfo=UTC).timestamp())
