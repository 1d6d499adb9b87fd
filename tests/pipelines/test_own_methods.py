"""Users' own detectors, smoke sources and ultralytics files."""

import json
import shutil

import numpy as np
import pytest
import torch
from ultralytics import YOLO
from ultralytics.nn.tasks import DetectionModel, SegmentationModel

import plumeforge
from plumeforge import InputError
from plumeforge.pipelines.datasets.frames import read_stored_frames
from plumeforge.pipelines.recipes.loading import load_recipe
from plumeforge.pipelines.serving.metadata import NETWORK_FILE, ModelMetadata
from plumeforge.pipelines.serving.model_directory import write_model_directory
from plumeforge.pipelines.serving.weights import WEIGHTS_FILE
from plumeforge.pipelines.studies.data_sources import DataSources
from plumeforge.pipelines.studies.planning import plan_study
from tests.pipelines.test_studies import run_study
from tests.support import ROOT, TINY_STUDY, create_landscape

OWN_METHODS = ["detector.model=own_methods:GridDetector", "generators=[own_methods:FlatSmoke]", "arms=[mixed]"]


def test_example_detector_learns_from_example_smoke_source(cameras, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    overrides = [*cameras.overrides, *TINY_STUDY, *OWN_METHODS, "detector.steps=40"]
    results, outputs, _ = run_study("cameras", overrides, cameras.cache)
    assert results["arms"]["mixed"]["test"]["AUC"] > 90
    frames = read_stored_frames(outputs["frames of own_methods:FlatSmoke"])
    assert sum("grey_level" in json.loads(frame.parameters) for frame in frames) == 30

    trained = outputs["train mixed, seed 0"]
    directory = trained.parent / "own-model"
    metadata = ModelMetadata.read_file(trained / NETWORK_FILE)
    write_model_directory(directory, metadata, {WEIGHTS_FILE: (trained / WEIGHTS_FILE).read()})
    predictor = plumeforge.load_model(directory.path)
    smoke_score, clear_score = (predictor.predict(create_landscape(box=box)).score for box in ((40, 44, 70, 66), None))
    assert smoke_score > clear_score
    shutil.copy(ROOT / "examples/own_methods.py", directory.path)
    with pytest.raises(InputError, match=r"contains the Python module own_methods\.py"):
        plumeforge.load_model(directory.path)


def test_editing_a_plugin_changes_the_keys_of_its_stages(cameras, monkeypatch, tmp_path):
    path = tmp_path / "edited.py"
    shutil.copy(ROOT / "examples/own_methods.py", path)
    monkeypatch.syspath_prepend(tmp_path)
    overrides = ["detector.model=edited:GridDetector", "generators=[edited:FlatSmoke]"]
    recipe = load_recipe("cameras", [*cameras.overrides, *TINY_STUDY, *overrides])

    def compute_keys():
        arms = plan_study(recipe, DataSources()).arms
        return {arms["real"][0].model.key, arms["mixed"][0].model.inputs["synthetic"][0].key}

    original_keys = compute_keys()
    path.write_text(path.read_text().replace("150, 230", "100, 230"))
    assert original_keys.isdisjoint(compute_keys())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("detector.model=absent:Net", "absent:Net: can't be imported"),
        ("detector.model=os:system", "is not a subclass of .*Detector"),
        ("generators=[json:JSONDecoder]", "is not a subclass of .*Synthesiser"),
        ("generators=[drawn]", "expected composited, translated, painted or module:Class"),
    ],
)
def test_unusable_plugin_is_rejected_while_planning(cameras, override, message):
    with pytest.raises(InputError, match=message):
        plan_study(load_recipe("cameras", [*cameras.overrides, *TINY_STUDY, override]), DataSources())


def save_checkpoint(path, class_names, network_class=DetectionModel, layout="yolov8n.yaml"):
    """Save a network that gives class 1 a score of 0.5 at its finest stride, and the others 0.95 at the rest."""
    torch.manual_seed(0)
    network = network_class(layout, nc=len(class_names), verbose=False).eval()
    network.names = dict(enumerate(class_names))
    is_class_1 = torch.arange(len(class_names)) == 1
    for level, branch in enumerate(network.model[-1].cv3):
        branch[-1].bias.data = torch.where(is_class_1, -9.0, 3) if level else torch.where(is_class_1, 0.0, -9)
    network.task = "segment" if network_class is SegmentationModel else "detect"
    torch.save({"model": network, "train_args": {"imgsz": 64, "task": network.task}}, path)
    return path


@pytest.mark.parametrize("suffix", [".pt", ".onnx"])
def test_plain_ultralytics_file_is_evaluated_predicted_and_watched(cameras, tmp_path, suffix):
    path = save_checkpoint(tmp_path / "best.pt", ["fire", "Smoke", "no_smoke"])
    if suffix == ".onnx":
        YOLO(path).export(format="onnx", simplify=False)
    path = path.with_suffix(suffix)
    candidates_N5 = plumeforge.load_model(path).find_candidates(create_landscape())
    assert candidates_N5[:, 4] == pytest.approx(0.5, abs=0.02)
    assert np.all(candidates_N5[:, 2:4] <= (128, 96)) and candidates_N5[:, 2].max() > 64

    footage = cameras.root / "val"
    assert plumeforge.evaluate(path, footage)["Rf"] == 100
    assert plumeforge.predict(path, footage, tmp_path / "out.jsonl")["smoke"] == 10
    events = plumeforge.watch(path, [footage], out=tmp_path / "watch", once=True)
    assert "alarm" in {event["event"] for event in events}
    with pytest.raises(InputError, match="works only with evaluate, predict and watch"):
        plumeforge.export(path, tmp_path / "export")


def test_unusable_ultralytics_file_is_rejected_with_its_cause(tmp_path):
    (tmp_path / "truncated.pt").write_bytes(b"PK")
    paths_by_message = {
        "none of its 2 classes": save_checkpoint(tmp_path / "traffic.pt", ["car", "bus"]),
        "its task is segment": save_checkpoint(tmp_path / "seg.pt", ["smoke"], SegmentationModel, "yolov8n-seg.yaml"),
        "truncated.pt: the model is damaged": tmp_path / "truncated.pt",
    }
    for message, path in paths_by_message.items():
        with pytest.raises(InputError, match=message):
            plumeforge.load_model(path)
