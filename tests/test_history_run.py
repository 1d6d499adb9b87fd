"""One `cameras` run with history, on nothing but clear footage, and what a user then does with its model."""

import base64
import io
import json
import re
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import plumeforge
from plumeforge.pipelines.datasets.reading import read_dataset
from tests.support import TINY, TINY_STUDY, create_landscape, list_mlflow_runs, run_command, save_image

START_TIME_S = 1_600_000_000
DAY_S = 86_400
FRAMES_PER_DAY = 14
IGNITION_MINUTE = 4
HISTORY_STUDY = [*TINY_STUDY, "detector.history=true", "synthesis.count=400", "check.frames=36"]


def write_day(directory, site, day, has_fire=False):
    """Write a frame a minute, and return the paths. With `has_fire`, a plume grows from IGNITION_MINUTE."""
    paths = []
    for minute in range(FRAMES_PER_DAY):
        age = minute - IGNITION_MINUTE
        box = (50, 50 - age, 72 + age, 66) if has_fire and age >= 0 else None
        path = directory / f"camera{site}/{START_TIME_S + DAY_S * day + 60 * minute}.jpg"
        paths.append(save_image(create_landscape(site, 100 * day + minute, box), path, quality=95))
    return paths


@pytest.fixture(scope="module")
def history_run(tmp_path_factory, cameras):
    root = tmp_path_factory.mktemp("history")
    for site, day in [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0)]:
        write_day(root / "backgrounds", site, day)
    arguments = ["--out", root / "run", "--cache", cameras.cache, f"data.backgrounds={root}/backgrounds"]
    completed = run_command("run", "cameras", *arguments, *HISTORY_STUDY, OMP_NUM_THREADS=1)
    return SimpleNamespace(
        out=root / "run",
        backgrounds=root / "backgrounds",
        results=json.loads((root / "run/results.json").read_text()),
        stderr=completed.stderr,
    )


def test_model_learns_from_synthetic_smoke_and_alarms_through_watch(history_run, tmp_path):
    assert list(history_run.results["arms"]) == ["generated"]
    fire_paths = write_day(tmp_path / "frames", 0, 5, has_fire=True)
    write_day(tmp_path / "frames", 1, 5)
    run_command("watch", history_run.out / "model", tmp_path / "frames", "--once", "--out", tmp_path / "alarms")
    events = map(json.loads, (tmp_path / "alarms/events.jsonl").read_text().splitlines())
    alarms = [event for event in events if event["event"] == "alarm"]
    assert {alarm["camera"] for alarm in alarms} == {"camera0"}
    first_names = [path.name for path in fire_paths[IGNITION_MINUTE : IGNITION_MINUTE + 3]]
    assert alarms[0]["frame"].rpartition("/")[2] in first_names


def test_logged_model_takes_the_time_column(history_run, tmp_path):
    import mlflow
    import pandas

    (run,) = [run for run in list_mlflow_runs(history_run.out) if run.info.run_name == "generated"]
    client = mlflow.MlflowClient(f"sqlite:///{history_run.out}/mlflow.db")
    location = client.get_logged_model(run.outputs.model_outputs[0].model_id).artifact_location
    logged = mlflow.pyfunc.load_model(location)
    paths = write_day(tmp_path, 0, 5, has_fire=True)
    table = pandas.DataFrame({"image": map(str, paths), "camera": "camera0", "time": [float(p.stem) for p in paths]})
    predictor = plumeforge.load_model(history_run.out)
    expected = [predictor.predict(path, "camera0", float(path.stem)).score for path in paths]
    assert list(logged.predict(table)["score"]) == pytest.approx(expected)
    assert list(logged.predict(table[["image", "camera"]])["score"]) != pytest.approx(expected)


def test_check_covers_every_camera_and_names_its_footage(history_run):
    check = history_run.results["check"]
    cameras = check["cameras"]
    footage = {name: camera["footage"] for name, camera in cameras.items()}
    assert footage == {"camera0": "held_out", "camera1": "held_out", "camera2": "training"}
    assert cameras["camera0"]["hours"] == pytest.approx((FRAMES_PER_DAY - 1) / 60, abs=1e-3)
    assert (cameras["camera0"]["false_alarms"], cameras["camera2"]["false_alarms"]) == (0, None)
    locations = [fire for camera in cameras.values() for fire in camera["locations"]]
    assert len(locations) == check["fires"] >= 9
    assert check["fires_found"] == sum(fire["outcome"] != "missed" for fire in locations) >= 3
    assert all(fire["y"] >= 39 / 96 for fire in locations)  # None is in the sky.


def test_report_opens_with_the_check(history_run):
    report = (history_run.out / "report.html").read_text()
    assert "<h1>How soon does it alarm?</h1>" in report
    assert "These fires are synthetic" in report
    assert "Not measured" not in report + history_run.stderr
    assert "cannot show a rate as low as" in report
    assert "cannot show a rate as low as" in history_run.stderr
    animations = re.findall(r"data:image/webp;base64,([^\"]+)", report)
    assert [Image.open(io.BytesIO(base64.b64decode(text))).n_frames for text in animations] == [12, 12, 12]


def test_calibrating_on_the_backgrounds_uses_only_their_held_out_days(history_run, tmp_path):
    report = plumeforge.calibrate(history_run.out, history_run.backgrounds, tmp_path / "model")
    assert report["skipped_training_frames"] == 3 * FRAMES_PER_DAY
    assert {name: camera["frames"] for name, camera in report["cameras"].items()} == dict.fromkeys(
        ["camera0", "camera1"], FRAMES_PER_DAY
    )
    original, calibrated = (plumeforge.load_model(path) for path in (history_run.out, tmp_path / "model"))
    for camera in ("camera0", "camera1", "camera2"):
        assert calibrated.get_threshold(camera) == pytest.approx(original.get_threshold(camera), abs=1e-3)
    with pytest.raises(plumeforge.InputError, match="14 were trained on"):
        plumeforge.calibrate(history_run.out, history_run.backgrounds / "camera2", tmp_path / "other")


def test_generated_clip_has_one_growing_fire_in_one_view(history_run, cameras, tmp_path):
    overrides = [*TINY, "render.distractors=2", "synthesis.distractor_share=0", "synthesis.growth_minutes=[8,8]"]
    plumeforge.generate(
        history_run.backgrounds, tmp_path, 1, format="voc", clip_length=9, overrides=overrides, cache=cameras.cache
    )
    frames = read_dataset(tmp_path).frames
    assert len(frames) == 9
    assert len({(frame.camera, frame.sequence) for frame in frames}) == 1
    assert {second.time - first.time for first, second in pairwise(frames)} == {60}
    assert frames[0].label == "clear"
    boxes_N4 = np.array([frame.boxes[0] for frame in frames if frame.boxes])
    areas_N = (boxes_N4[:, 2:] - boxes_N4[:, :2]).prod(axis=1)
    assert areas_N[-1] > 2 * areas_N[0]
    assert (boxes_N4[:, :2].max(axis=0) < boxes_N4[:, 2:].min(axis=0)).all()  # Every box holds the source.
