"""Files written by the first release (commit fde4c81) open whole, with the same scores.

`format1.tar.xz` holds that release's output for the synthetic cameras of `tests/support.py`, and in
`expected.json` the values that it read back. Never regenerate it with later code.
"""

import json
import tarfile

import mlflow
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import yaml

import plumeforge
from plumeforge.models.adaptation.classifier import Classifier
from plumeforge.models.detectors.registry import build_detector
from plumeforge.pipelines.outputs import OutputDirectory
from plumeforge.pipelines.recipes.loading import load_recipe
from tests.support import ROOT


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format1")
    with tarfile.open(ROOT / "tests/fixtures/format1.tar.xz") as archive:
        archive.extractall(directory)
    return directory


@pytest.fixture(scope="module")
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


@pytest.mark.parametrize("model_path", ["run/model", "classifier", "onnx"])
@pytest.mark.parametrize("frame_name", ["clear", "smoke"])
def test_model_gives_the_same_prediction(stored, expected, model_path, frame_name):
    prediction = plumeforge.load_model(stored / model_path).predict(stored / f"frames/{frame_name}.png")
    reference = expected["predictions"][model_path][frame_name]
    assert prediction.smoke == reference["smoke"]
    assert prediction.score == pytest.approx(reference["score"], abs=1e-4)
    assert np.array(prediction.boxes or []) == pytest.approx(np.array(reference["boxes"] or []), abs=0.02)


def test_model_metadata_keeps_every_field(stored):
    for model_path in ("run/model", "classifier", "onnx"):
        metadata = plumeforge.load_model(stored / model_path).metadata
        fields = json.loads((stored / model_path / "model.json").read_text())
        assert metadata.model_dump(mode="json", include=set(fields)) == fields


def test_every_architecture_keeps_its_weight_keys_and_shapes(expected):
    for reference in expected["networks"]:
        create_network = build_detector if reference["task"] == "detection" else Classifier
        weights = create_network(**reference["network"]).state_dict()
        assert {key: list(tensor.shape) for key, tensor in weights.items()} == reference["shapes"]


def test_dataset_has_the_same_frames(stored, expected):
    dataset = plumeforge.read_dataset(stored / "dataset")
    assert not dataset.problems
    for frame, reference in zip(dataset.frames, expected["dataset"], strict=True):
        assert {field: getattr(frame, field) for field in reference} == reference
    assert pq.read_table(stored / "dataset/dataset.parquet").num_rows == len(dataset.frames)


@pytest.mark.parametrize("recipe_path", ["run/recipe.yaml", "sweep/recipe.yaml", "sweep/best.yaml"])
def test_recipe_keeps_every_value(stored, recipe_path):
    def assert_subset(stored_values, loaded_values):
        for key, value in stored_values.items():
            if isinstance(value, dict):
                assert_subset(value, loaded_values[key])
            elif key != "format":
                assert loaded_values[key] == value, key

    loaded = load_recipe(stored / recipe_path).model_dump(mode="json")
    assert_subset(yaml.safe_load((stored / recipe_path).read_text()), loaded)


@pytest.mark.parametrize(("name", "command"), [("run", "run"), ("sweep", "sweep"), ("dataset", "generate")])
def test_output_directory_is_accepted_only_by_its_own_command(stored, name, command):
    assert OutputDirectory(stored / name, command).path == stored / name
    with pytest.raises(plumeforge.InputError, match=command):
        OutputDirectory(stored / name, "convert")


def test_mlflow_database_has_the_metrics_of_results_json(stored):
    client = mlflow.MlflowClient(f"sqlite:///{stored}/run/mlflow.db")
    (arm_run,) = client.search_runs(["1"], "run_name = 'mixed'")
    results = json.loads((stored / "run/results.json").read_text())
    assert arm_run.data.metrics["test/Ra"] == results["arms"]["mixed"]["test"]["Ra"]


def test_logged_mlflow_model_gives_the_same_score(stored, expected):
    (model_file,) = (stored / "run/mlartifacts").rglob("MLmodel")
    model = mlflow.pyfunc.load_model(str(model_file.parent))
    output = model.predict(pd.DataFrame({"image": [str(stored / "frames/smoke.png")]}))
    assert output["score"][0] == pytest.approx(expected["predictions"]["run/model"]["smoke"]["score"], abs=1e-4)
