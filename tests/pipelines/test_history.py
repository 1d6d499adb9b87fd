"""Registration, the choice of earlier frames, and the paths that carry them to a detector with history."""

import json
import re
import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import save

import plumeforge
from plumeforge.cluster.storage import StoragePath
from plumeforge.models.detectors.centernet import CenterNet
from plumeforge.models.detectors.history import HistoryCenterNet, HistoryEncoder
from plumeforge.pipelines.imaging.registration import register_images
from plumeforge.pipelines.serving import batch_prediction
from plumeforge.pipelines.serving.alarm_pipeline import AlarmPipeline, PipelineFrame
from plumeforge.pipelines.serving.alarm_tracker import AlarmRule, AlarmTracker
from plumeforge.pipelines.serving.history import FrameHistory, select_references
from plumeforge.pipelines.serving.inference import Predictor
from plumeforge.pipelines.serving.metadata import ModelMetadata
from plumeforge.pipelines.serving.model_directory import write_model_directory
from tests.support import ROOT, create_landscape, save_image

BOX = (60, 44, 86, 66)
START_S = 1_700_000_000


def create_frames(count=5, site=3):
    return [create_landscape(site, index, BOX if index >= 2 else None) for index in range(count)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """An untrained detector with history. Its head is scaled so that its scores depend on its input."""
    torch.manual_seed(0)
    detector = HistoryCenterNet("test_convnext").eval()
    detector.head.weight.data[4] *= 100
    metadata = ModelMetadata(task="detection", network=detector.description, input_px=(128, 96), threshold=0.01)
    weights = save({name: tensor.contiguous() for name, tensor in detector.state_dict().items()})
    directory = tmp_path_factory.mktemp("history")
    write_model_directory(StoragePath.parse(directory), metadata, {"model.safetensors": weights})
    return directory


def create_recording_predictor(box_side_px=30, **fields):
    """Return a predictor whose network appends its inputs to the returned list, and scores 0.5."""
    inputs = []

    def run_network(batch):
        inputs.append(batch[0].transpose(1, 2, 0) * 255)
        return np.array([[[10, 10, 10 + box_side_px, 10 + box_side_px, 0.5]]])

    metadata = ModelMetadata(task="detection", network={"history": True}, input_px=(128, 96), **fields)
    return Predictor(None, metadata, run_network), inputs


def test_registration_undoes_shake_and_exposure_but_not_a_plume():
    scene = cv2.resize(create_landscape(1), (640, 480), interpolation=cv2.INTER_CUBIC)
    shaken = cv2.warpAffine(
        scene, np.float32([[1, 0, 3.4], [0, 1, -2.3]]), (640, 480), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT
    )
    earlier = (255 * (shaken / 255) ** 1.25 * (0.9, 1.0, 0.95)).astype(np.uint8)
    current = scene.copy()
    current[300:340, 300:360] = 210
    (registered,) = register_images([earlier], current)
    assert cv2.absdiff(earlier, scene)[10:-10, 10:-10].mean() > 15
    assert cv2.absdiff(registered, scene)[10:-10, 10:-10].mean() < 1.5
    assert cv2.absdiff(registered, current)[300:340, 300:360].mean() > 100


@pytest.mark.parametrize(
    ("interval_s", "expected_ages_s"),
    [(1, (60, 480)), (10, (60, 480)), (60, (60, 480)), (120, (120, 480)), (420, (420, 840)), (600, (600, 1200))],
)
def test_references_are_chosen_by_time(interval_s, expected_ages_s):
    ages_s = range(interval_s, 4000, interval_s)
    assert tuple(ages_s[index] for index in select_references(ages_s)) == expected_ages_s


def test_frames_too_recent_or_too_old_are_no_history():
    assert select_references([0, 5, -60, 3600]) is None
    assert select_references([5, 90]) == (1, 1)


@pytest.mark.parametrize("interval_s", [2, 60, 420, 600])
def test_history_is_bounded_and_keeps_both_references(interval_s, monkeypatch):
    monkeypatch.setattr("plumeforge.pipelines.serving.history.register_images", lambda sources, target: sources)
    history = FrameHistory()
    for time_s in range(0, 2400, interval_s):
        history.add_frame(np.full((8, 8, 3), time_s // 10, np.uint8), time_s)
    recent_age_s, baseline_age_s = (
        time_s + interval_s - 10 * history.get_references(None, time_s + interval_s)[0, 0, ::3].astype(int)
    )
    assert recent_age_s == pytest.approx(max(interval_s, 60), abs=25)
    assert baseline_age_s == pytest.approx(max(2 * interval_s, 480), abs=65)
    assert len(history._frames) <= 13


def test_encoder_tells_no_history_from_no_change():
    frame = torch.rand(1, 3, 4, 4) + 0.1
    encoder = HistoryEncoder(torch.nn.Identity())
    unchanged = encoder(frame.repeat(1, 3, 1, 1))
    without_history = encoder(torch.cat([frame, torch.zeros(1, 6, 4, 4)], dim=1))
    assert not unchanged[:, 3:9].any() and not without_history[:, 3:].any()
    assert unchanged[:, 9].eq(1).all()


def test_without_history_the_widened_stem_gives_the_plain_network():
    detectors = []
    for detector_class in (CenterNet, HistoryCenterNet):
        torch.manual_seed(0)
        detectors.append(detector_class("test_resnet").eval())
    frame = torch.rand(1, 3, 64, 64)
    actual = detectors[1](torch.cat([frame, torch.zeros(1, 6, 64, 64)], dim=1))
    torch.testing.assert_close(actual, detectors[0](frame))


def test_a_patrol_camera_is_compared_with_its_own_view():
    predictor, inputs = create_recording_predictor()
    pipeline = AlarmPipeline(predictor)
    for index in range(6):
        pipeline.process_frames([PipelineFrame("peak", None, START_S + 30 * index, create_landscape(index % 2, index))])
    assert [pixels[..., 3:].any() for pixels in inputs] == [False, False, True, True, True, True]
    assert max(np.abs(pixels[..., :3] - pixels[..., 3:6]).mean() for pixels in inputs[2:]) < 3


def test_a_late_frame_never_sees_a_later_one_and_a_frozen_frame_has_no_history():
    predictor, inputs = create_recording_predictor()
    times_s = [1000, 1060, 0, 60, 1120, 1180]
    frames = [create_landscape(0, min(index, 4)) for index in range(6)]
    AlarmPipeline(predictor).process_frames(
        [PipelineFrame("peak", None, *pair) for pair in zip(times_s, frames, strict=True)]
    )
    assert [pixels[..., 3:].any() for pixels in inputs] == [False, True, False, True, True, False]


def test_the_offset_applies_only_to_frames_without_history():
    predictor, _ = create_recording_predictor(single_frame_offset=-np.log(3))
    scores = [
        predictor.predict(frame, "peak", START_S + 60 * index).score for index, frame in enumerate(create_frames(2))
    ]
    assert scores == pytest.approx([0.25, 0.5])


def test_a_small_box_is_discounted_only_without_history():
    predictor, _ = create_recording_predictor(box_side_px=14)  # A quarter of the area that needs no history.
    scores = [
        predictor.predict(frame, "peak", START_S + 60 * index).score for index, frame in enumerate(create_frames(2))
    ]
    assert scores == pytest.approx([0.2, 0.5])


def test_strong_evidence_alarms_without_a_second_frame():
    rule = AlarmRule(2, 3, strong_margin=0.2)
    weak, strong = (np.array([[0, 0, 1, 1, margin]]) for margin in (0.1, 0.25))
    assert AlarmTracker().add_frame(0, strong, rule) == [0]
    tracker = AlarmTracker()
    assert [tracker.add_frame(time_s, weak, rule) for time_s in (0, 60, 120)] == [[], [0], []]


def test_predict_watch_and_the_api_give_the_same_scores(model, tmp_path, monkeypatch):
    frames = create_frames()
    paths = [save_image(frame, tmp_path / f"in/peak/{START_S + 60 * index}.png") for index, frame in enumerate(frames)]
    predictor = plumeforge.load_model(model)
    expected = [predictor.predict(path, "peak", int(path.stem)).score for path in paths]
    single_frame_scores = [predictor.predict(path).score for path in paths]
    assert expected[0] == single_frame_scores[0] and abs(expected[2] - single_frame_scores[2]) > 1e-4

    plumeforge.predict(model, tmp_path / "in", tmp_path / "out.jsonl")
    assert [json.loads(line)["score"] for line in (tmp_path / "out.jsonl").open()] == pytest.approx(expected, abs=1e-6)
    pipeline_frames = [
        PipelineFrame("peak", None, int(path.stem), frame) for path, frame in zip(paths, frames, strict=True)
    ]
    results = AlarmPipeline(predictor).process_frames(pipeline_frames)
    assert [result.frame.detections_N5[0, 4] for result in results] == pytest.approx(expected, abs=1e-6)

    monkeypatch.setattr(batch_prediction, "IMAGES_PER_CHUNK", 2)
    plumeforge.predict(model, tmp_path / "in", tmp_path / "ray.jsonl", ray=True)
    assert [json.loads(line)["score"] for line in (tmp_path / "ray.jsonl").open()] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("format", ["onnx", "openvino", "ncnn"])
def test_an_export_carries_history(model, tmp_path, format):
    predictors = [plumeforge.load_model(path) for path in (model, plumeforge.export(model, tmp_path / "out", format))]
    expected, actual = (
        [predictor.predict(frame, "peak", START_S + 60 * index).score for index, frame in enumerate(create_frames())]
        for predictor in predictors
    )
    assert actual == pytest.approx(expected, abs=1e-4)


def test_the_documented_single_frame_onnx_program_runs_a_model_with_history(model, tmp_path):
    plumeforge.export(model, tmp_path / "exported")
    save_image(create_landscape(3, 0, BOX), tmp_path / "frame.jpg")
    (script,) = re.findall(r"```python\n(import json.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)
    assert "smoke at" in subprocess.check_output([sys.executable, "-I", "-c", script], cwd=tmp_path, text=True)
