import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from plumeforge import InputError, ProcessingError, evaluate, export, load_model, predict, read_dataset
from plumeforge.cluster.storage import StoragePath
from plumeforge.models.adaptation.classifier import Classifier
from plumeforge.models.detectors.registry import build_detector
from plumeforge.pipelines.imaging.codecs import decode_image
from plumeforge.pipelines.serving import batch_prediction, conversion, runtimes
from plumeforge.pipelines.serving.inference import Predictor
from plumeforge.pipelines.serving.metadata import ModelMetadata
from plumeforge.pipelines.serving.model_directory import write_model_directory
from plumeforge.pipelines.serving.nms import apply_nms
from plumeforge.pipelines.serving.streams import StreamFrame, score_streams
from plumeforge.pipelines.serving.weights import save_weights
from tests.onnx_model import write_onnx_model
from tests.support import ROOT, build_environment, create_landscape, run_command, save_image

PLUME_BOX = (60, 44, 86, 66)
CLEAR_IMAGE = create_landscape(3)
SMOKE_IMAGE = create_landscape(3, 0, PLUME_BOX)
SMOKE_BATCH = runtimes.to_input_batch(SMOKE_IMAGE)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def onnx_model(tmp_path):
    return write_onnx_model(tmp_path / "onnx", camera_thresholds={"muted": 1})


@pytest.fixture
def torch_model(tmp_path):
    """An untrained CenterNet whose scores and boxes depend strongly on the input."""
    detector = build_detector("centernet", "test_resnet")
    with torch.no_grad():
        detector(torch.from_numpy(SMOKE_BATCH).repeat(2, 1, 1, 1))  # Moves the batch-norm statistics.
        detector.head.weight *= 50
        detector.head.bias.zero_()
    return write_torch_model(detector, tmp_path / "torch")


def write_torch_model(network, directory):
    """Write `network` as a format-1 model, and return `directory`."""
    save_weights(StoragePath.parse(directory), network.state_dict())
    task = "classification" if isinstance(network, Classifier) else "detection"
    metadata = {"format": 1, "task": task, "network": network.description, "input_px": [128, 96], "threshold": 0.5}
    (directory / "model.json").write_text(json.dumps(metadata))
    return directory


def update_metadata(directory, **fields):
    path = directory / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_python(script, *arguments, **options):
    return subprocess.check_output([sys.executable, "-c", script, *arguments], text=True, **options)


@pytest.fixture
def image_directory(tmp_path):
    save_image(SMOKE_IMAGE, tmp_path / "in/east/smoke.png")
    save_image(CLEAR_IMAGE, tmp_path / "in/east/z.png")
    save_image(SMOKE_IMAGE, tmp_path / "in/muted/smoke.png")
    (tmp_path / "in/broken.jpg").write_bytes(b"not an image")
    return tmp_path / "in"


def test_predict_writes_one_line_per_image_with_its_camera_threshold(onnx_model, image_directory, tmp_path):
    options = ["--out", tmp_path / "a.jsonl", "--draw", tmp_path / "drawn"]
    assert "broken.jpg" in run_command("predict", onnx_model, image_directory, *options).stderr
    smoke_line, clear_line, muted_line = read_json_lines(tmp_path / "a.jsonl")
    assert [line["smoke"] for line in (smoke_line, clear_line, muted_line)] == [True, False, False]
    assert smoke_line["boxes"][0][:4] == pytest.approx(PLUME_BOX, abs=4)
    assert clear_line["boxes"] == []
    assert muted_line["score"] == smoke_line["score"]
    assert list((tmp_path / "drawn").rglob("*.jpg")) == [tmp_path / "drawn/east/smoke.png.jpg"]


def test_predict_on_ray_gives_the_same_lines(onnx_model, image_directory, tmp_path):
    expected = predict(onnx_model, image_directory, tmp_path / "local.jsonl")
    assert predict(onnx_model, image_directory, tmp_path / "ray.jsonl", ray=True) == expected
    assert read_json_lines(tmp_path / "ray.jsonl") == read_json_lines(tmp_path / "local.jsonl")


@pytest.mark.parametrize("is_image_changed", [False, True])
def test_interrupted_predict_resumes_unless_an_input_changed(onnx_model, tmp_path, monkeypatch, is_image_changed):
    for name in "abcd":
        save_image(SMOKE_IMAGE, tmp_path / f"in/{name}.png")
    predict(onnx_model, tmp_path / "in", tmp_path / "expected.jsonl")
    decoded_images = []

    def decode_until_third_image(data):
        decoded_images.append(data)
        if len(decoded_images) == 3:
            raise KeyboardInterrupt
        return decode_image(data)

    monkeypatch.setattr(batch_prediction, "decode_image", decode_until_third_image)
    with pytest.raises(KeyboardInterrupt):
        predict(onnx_model, tmp_path / "in", tmp_path / "out.jsonl")
    with (tmp_path / "out.jsonl.partial").open("a") as journal:
        journal.write("[2, [[1.")
    if is_image_changed:
        os.utime(tmp_path / "in/a.png", (0, 0))
    predict(onnx_model, tmp_path / "in", tmp_path / "out.jsonl")
    assert len(decoded_images) == 3 + (4 if is_image_changed else 2)
    assert (tmp_path / "out.jsonl").read_text() == (tmp_path / "expected.jsonl").read_text()
    assert not (tmp_path / "out.jsonl.partial").exists()


def test_batches_of_tiles_give_the_candidates_of_single_tiles():
    detector = build_detector("centernet", "test_resnet").eval()
    metadata = ModelMetadata(task="detection", network=dict(detector.description), input_px=(64, 64))
    predictor = Predictor(None, metadata, lambda batch: detector(torch.from_numpy(batch)).detach().numpy())
    image = np.random.default_rng(0).integers(256, size=(150, 200, 3), dtype=np.uint8)
    expected = predictor.find_raw_candidates(image)
    predictor.max_batch_size = 5
    assert predictor.find_raw_candidates(image) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("history", [False, True])
def test_batches_span_frames_and_streams_without_changing_results(history):
    detector = build_detector("centernet", "test_resnet", history=history).eval()
    metadata = ModelMetadata(task="detection", network=dict(detector.description), input_px=(128, 96))
    batch_sizes = []

    def run_network(batch):
        batch_sizes.append(len(batch))
        return detector(torch.from_numpy(batch)).detach().numpy()

    predictor = Predictor(None, metadata, run_network)
    streams = [[StreamFrame(index, create_landscape(0, index), 60 * index) for index in range(4)]]
    streams += [[StreamFrame(index, create_landscape(index), None)] for index in range(4, 7)]
    expected_frames = list(score_streams(predictor, streams))
    predictor.max_batch_size = 5
    frames = list(score_streams(predictor, streams))
    assert batch_sizes == [1] * 7 + [5, 2]
    assert [frame.has_history for frame in frames] == [False, history, history, history, False, False, False]
    for frame, expected in zip(frames, expected_frames, strict=True):
        assert frame.frame_index == expected.frame_index
        assert frame.detections_N5 == pytest.approx(expected.detections_N5, abs=1e-3)


def test_path_pattern_selects_the_camera_threshold(onnx_model, tmp_path):
    for camera in ("east", "muted"):
        save_image(SMOKE_IMAGE, tmp_path / f"in/20270108-1200-{camera}.png")
    predict(onnx_model, tmp_path / "in", tmp_path / "a.jsonl", path_pattern="%Y%m%d-%H%M-{camera}")
    assert [line["smoke"] for line in read_json_lines(tmp_path / "a.jsonl")] == [True, False]


def test_predict_refuses_to_overwrite_an_unrelated_file(onnx_model, image_directory):
    with pytest.raises(InputError, match="won't be overwritten"):
        predict(onnx_model, image_directory, image_directory / "east/z.png")


def test_predict_with_an_export_imports_no_training_library(onnx_model, image_directory, tmp_path):
    script = "import sys, plumeforge; plumeforge.predict(*sys.argv[1:]); print(*sys.modules)"
    modules = run_python(script, onnx_model, image_directory, tmp_path / "a.jsonl", env=build_environment()).split()
    assert {"torch", "ray", "mlflow", "pandas"}.isdisjoint(modules)


def test_false_alarms_are_saved_as_a_clear_dataset(onnx_model, tmp_path):
    save_image(SMOKE_IMAGE, tmp_path / "in/glare.png")
    save_image(CLEAR_IMAGE, tmp_path / "in/calm.png")
    assert evaluate(onnx_model, tmp_path / "in", false_alarms=tmp_path / "negatives")["Rf"] == 50
    (frame,) = read_dataset(tmp_path / "negatives").frames
    assert (frame.name, frame.label) == ("JPEGImages/glare.png", "clear")


def test_tiling_locates_a_two_pixel_object_in_a_4k_frame():
    def detect_brightest_pixel(batch):
        y, x = np.unravel_index(batch[0, 0].argmax(), batch.shape[2:])
        return np.array([[[x, y, x + 2, y + 2, batch.max()]]])

    image = np.zeros((2160, 3840, 3), np.uint8)
    image[2100:2102, 3001:3003] = 255
    predictor = Predictor(
        None, ModelMetadata(task="detection", network={}, input_px=(640, 480)), detect_brightest_pixel
    )
    assert predictor.find_candidates(image)[0].tolist() == [3001, 2100, 3003, 2102, 1]


def test_nms_suppresses_nested_boxes_and_keeps_slightly_overlapping_ones():
    nested = [10, 10, 20, 20, 0.8]
    best = [0, 0, 100, 100, 0.9]
    neighbour = [90, 0, 190, 100, 0.7]
    assert apply_nms(np.array([nested, neighbour, best])).tolist() == [best, neighbour]


@pytest.mark.parametrize("architecture", ["centernet", "efficientdet-d1", "yolo"])
def test_loaded_model_matches_the_saved_network(tmp_path, architecture):
    detector = build_detector(architecture, "test_resnet").eval()
    expected = detector(torch.from_numpy(SMOKE_BATCH)).detach().numpy()
    assert load_model(write_torch_model(detector, tmp_path)).network(SMOKE_BATCH) == pytest.approx(expected, abs=1e-3)


def test_python_api_does_not_change_the_allocator(torch_model, monkeypatch):
    monkeypatch.setattr(runtimes, "_retain_freed_memory", lambda: pytest.fail("mallopt was called"))
    load_model(torch_model)


def test_load_model_rejects_truncated_weights(torch_model):
    (torch_model / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(InputError, match="damaged"):
        load_model(torch_model)


def test_load_model_rejects_a_later_format(tmp_path):
    with pytest.raises(InputError, match="upgrade"):
        load_model(write_onnx_model(tmp_path, format=99))


def test_missing_library_is_a_processing_error(onnx_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ProcessingError, match="onnxruntime"):
        load_model(onnx_model)


@pytest.mark.parametrize("allocate", [np.empty, torch.empty])
def test_exhausted_memory_is_a_processing_error(onnx_model, monkeypatch, allocate):
    monkeypatch.setitem(runtimes.NETWORK_LOADERS, "onnx", lambda directory, metadata: allocate(2**55))
    with pytest.raises(ProcessingError, match="not enough memory"):
        load_model(onnx_model)


@pytest.mark.parametrize("format", ["onnx", "openvino"])
def test_fp32_export_matches_the_original(torch_model, tmp_path, format):
    expected = load_model(torch_model).network(SMOKE_BATCH)
    assert np.ptp(expected[0, :, 4]) > 0.1
    exported = load_model(export(torch_model, tmp_path / "out", format))
    assert exported.network(SMOKE_BATCH) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("format", ["onnx", "openvino"])
def test_int8_export_is_close_to_the_original(torch_model, image_directory, tmp_path, format):
    exported = load_model(export(torch_model, tmp_path / "out", format, int8=image_directory))
    assert exported.metadata.precision == "int8"
    score_gap = abs(exported.predict(SMOKE_IMAGE).score - load_model(torch_model).predict(SMOKE_IMAGE).score)
    assert 1e-6 < score_gap < 0.05


def test_onnx_example_in_the_docs_detects_smoke(tmp_path):
    write_onnx_model(tmp_path / "exported")
    save_image(SMOKE_IMAGE, tmp_path / "frame.jpg", quality=98)
    (script,) = re.findall(r"```python\n(import json.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)
    assert run_python(script, cwd=tmp_path).startswith("smoke")


def test_exported_classifier_returns_no_boxes(tmp_path):
    model = write_torch_model(Classifier("test_resnet", frozen=True), tmp_path / "model")
    prediction = load_model(export(model, tmp_path / "out", "openvino")).predict(CLEAR_IMAGE)
    assert prediction.boxes is None
    assert prediction.score == pytest.approx(load_model(model).predict(CLEAR_IMAGE).score, abs=1e-3)
    with pytest.raises(InputError, match="--format ncnn supports only"):
        export(model, tmp_path / "other", "ncnn")


@pytest.mark.parametrize("architecture", ["yolo", "yolov8n.yaml"])
def test_ultralytics_export_loads_without_plumeforge(tmp_path, architecture):
    model = write_torch_model(build_detector(architecture, "test_resnet"), tmp_path / "model")
    checkpoint = export(model, tmp_path / "out", "ultralytics") / "model.pt"
    script = (
        "import sys, numpy, ultralytics; "
        "(result,) = ultralytics.YOLO(sys.argv[1])(numpy.zeros((96, 128, 3), 'u1')); "
        "print(result.names, 'plumeforge' in sys.modules)"
    )
    assert "{0: 'smoke'} False" in run_python(script, checkpoint, cwd=tmp_path)


@pytest.mark.parametrize("architecture", ["centernet", "yolo", "yolov8n.yaml"])
def test_ncnn_export_matches_the_original(tmp_path, architecture):
    model = write_torch_model(build_detector(architecture, "convnext_atto"), tmp_path / "model")
    expected = load_model(model).network(SMOKE_BATCH)
    exported = load_model(export(model, tmp_path / "out", "ncnn"))
    assert exported.network(SMOKE_BATCH) == pytest.approx(expected, rel=1e-3, abs=1e-3)


def test_export_with_correct_scores_and_displaced_boxes_is_rejected(torch_model, tmp_path, monkeypatch):
    convert_to_onnx = conversion.convert_to_onnx

    def convert_with_displaced_boxes(module, example_batch):
        module.register_forward_hook(lambda _, inputs, output: output + torch.tensor([3.0, 0, 3, 0, 0]))
        return convert_to_onnx(module, example_batch)

    monkeypatch.setattr(conversion, "convert_to_onnx", convert_with_displaced_boxes)
    with pytest.raises(ProcessingError, match=r"by 0\.0000 .* boxes by"):
        export(torch_model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.fixture
def format2_model(tmp_path):
    source = write_onnx_model(tmp_path / "source")
    metadata = ModelMetadata.read_file(StoragePath.parse(source / "model.json"))
    files = {"model.onnx": (source / "model.onnx").read_bytes()}
    write_model_directory(StoragePath.parse(tmp_path / "format2"), metadata, files)
    return tmp_path / "format2"


def test_reference_input_is_unchanged(format2_model):
    assert load_model(format2_model).metadata.reference_scores[0] == pytest.approx(0.4985, abs=1e-3)


def test_load_model_rejects_one_flipped_bit(format2_model):
    data = bytearray((format2_model / "model.onnx").read_bytes())
    data[len(data) // 2] ^= 1
    (format2_model / "model.onnx").write_bytes(data)
    with pytest.raises(InputError, match=r"model\.onnx does not match its checksum"):
        load_model(format2_model)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"threshold": 50}, "threshold must be from 0 to 1; got 50"),
        ({"threshold": float("nan")}, "got nan"),
        ({"camera_thresholds": {"east": 1.1}}, "east.*got 1.1"),
        ({"reference_scores": [0.9] * 5}, "reference input"),
        ({"checksums": {}}, "no checksums"),
    ],
)
def test_load_model_rejects_damaged_metadata(format2_model, fields, message):
    update_metadata(format2_model, **fields)
    with pytest.raises(InputError, match=message):
        load_model(format2_model)


def test_threshold_can_be_edited(format2_model):
    assert load_model(format2_model).predict(SMOKE_IMAGE).smoke
    update_metadata(format2_model, threshold=0.999)
    assert not load_model(format2_model).predict(SMOKE_IMAGE).smoke


def test_format1_camera_threshold_over_one_loads_and_exports_with_a_warning(torch_model, tmp_path, caplog):
    update_metadata(torch_model, camera_thresholds={"east": 1.05})
    assert load_model(torch_model).get_threshold("east") == 1.05
    assert "camera_thresholds['east'] is 1.05" in caplog.text
    assert load_model(export(torch_model, tmp_path / "out")).get_threshold("east") == 1


@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
def test_format1_model_with_non_finite_weights_is_rejected(tmp_path, value):
    detector = build_detector("centernet", "test_resnet")
    detector.head.bias.data[4] = value  # With -inf every output is finite, and every score is 0.
    with pytest.raises(InputError, match="weights are not finite"):
        load_model(write_torch_model(detector, tmp_path))


@pytest.mark.parametrize(("format", "weights_file"), [("openvino", "model.bin"), ("ncnn", "model.ncnn.bin")])
def test_format1_export_loads_unless_its_weights_are_nan(torch_model, tmp_path, format, weights_file):
    exported = export(torch_model, tmp_path / "out", format)
    update_metadata(exported, format=1, checksums={}, reference_scores=[])
    load_model(exported)
    data = bytearray((exported / weights_file).read_bytes())
    middle = len(data) // 2
    data[middle : middle + 16] = b"\xff" * 16
    (exported / weights_file).write_bytes(data)
    with pytest.raises(InputError, match="weights are not finite"):
        load_model(exported)


def test_model_replaced_during_loading_is_loaded_again(format2_model, monkeypatch):
    load_onnx_network = runtimes.NETWORK_LOADERS["onnx"]

    def replace_and_load(directory, metadata):
        update_metadata(format2_model, threshold=0.25)
        return load_onnx_network(directory, metadata)

    monkeypatch.setitem(runtimes.NETWORK_LOADERS, "onnx", replace_and_load)
    assert load_model(format2_model).get_threshold() == 0.25


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("architecture", ["yolo", "yolov8n.yaml"])
def test_ultralytics_exports_of_both_formats_load_without_running_their_pickle(tmp_path, architecture):
    model = write_torch_model(build_detector(architecture, "convnext_atto"), tmp_path / "model")
    expected = load_model(model).network(SMOKE_BATCH)
    exported = export(model, tmp_path / "out", "ultralytics")
    assert np.array_equal(load_model(exported).network(SMOKE_BATCH), expected)

    update_metadata(exported, format=1, checksums={}, reference_scores=[])
    (exported / "model.safetensors").unlink()
    checkpoint = torch.load(exported / "model.pt", weights_only=False)
    torch.save(checkpoint | {"extra": CreatesFileWhenUnpickled(tmp_path / "marker")}, exported / "model.pt")
    assert np.array_equal(load_model(exported).network(SMOKE_BATCH), expected)
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("camera", ["mutd", "MUTED", "muted "])
def test_predict_rejects_a_misspelt_camera(onnx_model, image_directory, tmp_path, camera):
    with pytest.raises(InputError, match="did you mean 'muted'"):
        predict(onnx_model, image_directory, tmp_path / "a.jsonl", camera=camera)


def test_predict_warns_of_an_unrelated_camera(onnx_model, image_directory, tmp_path, caplog):
    assert predict(onnx_model, image_directory, tmp_path / "a.jsonl", camera="ridge")["smoke"] == 2
    assert "no threshold for camera 'ridge'" in caplog.text


def test_predict_accepts_file_names_that_are_not_utf8(onnx_model, tmp_path):
    name = os.fsdecode(b"caf\xe9")
    image_path = save_image(SMOKE_IMAGE, tmp_path / f"in/{name}/{name}.png")
    (tmp_path / f"in/{name}.jpg").write_bytes(b"not an image")
    output_path = tmp_path / f"{name}.jsonl"
    run_command("predict", onnx_model, tmp_path / "in", "--out", output_path, "--draw", tmp_path / "drawn")
    (line,) = read_json_lines(output_path)
    assert (line["image"], line["smoke"]) == (str(image_path), True)
    assert len(list((tmp_path / "drawn").rglob("*.jpg"))) == 1
