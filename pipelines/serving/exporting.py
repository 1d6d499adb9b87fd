"""Exporting a model, and checking that the export's outputs match the original's."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from plumeforge.cluster.storage import StoragePath
from plumeforge.errors import ProcessingError
from plumeforge.pipelines.imaging.registration import register_images
from plumeforge.pipelines.imaging.resizing import resize_image
from plumeforge.pipelines.serving import conversion
from plumeforge.pipelines.serving.inference import Predictor
from plumeforge.pipelines.serving.metadata import ModelMetadata, Runtime
from plumeforge.pipelines.serving.parity import PARITY_CRITERIA, measure_gaps
from plumeforge.pipelines.serving.quantization import quantize_onnx_model
from plumeforge.pipelines.serving.runtimes import load_module, load_network

NOISE_GRID_SIDES = (3, 12, 48)


class ExportedModel(NamedTuple):
    """The metadata of an export, and the contents of its other files by name."""

    metadata: ModelMetadata
    files: dict[str, bytes]


def _create_test_batches(original: Predictor, frames: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return one random tile of each of `frames` or, without frames, noise at several scales.

    For a model with history, every second one has the frame before it as its references.
    """
    rng = np.random.default_rng(0)
    noise_images = [rng.integers(256, size=(side, side, 3), dtype=np.uint8) for side in NOISE_GRID_SIDES]
    input_px = original.metadata.input_px
    images = frames or [resize_image(image, *input_px) for image in noise_images]
    batches = []
    for index, image in enumerate(images):
        references_HW6 = None
        if original.metadata.uses_history and index % 2:
            previous, resized = (resize_image(frame, *input_px) for frame in (images[index - 1], image))
            references_HW6 = np.tile(register_images([previous], resized)[0], 2)
        tile_batches = original.prepare_inputs(image, references_HW6)
        batches.append(tile_batches[rng.integers(len(tile_batches))])
    return batches


def _write_runtime_files(
    original: Predictor, metadata: ModelMetadata, batches: Sequence[np.ndarray], conservative: bool, directory: Path
) -> None:
    module = load_module(original.directory, original.metadata)
    if metadata.runtime == "ncnn":
        conversion.write_ncnn_files(module, batches[0], directory)
    elif metadata.runtime == "ultralytics":
        conversion.write_ultralytics_files(module, batches[0], directory)
    else:
        model = conversion.convert_to_onnx(module, batches[0])
        if metadata.precision == "int8":
            model = quantize_onnx_model(model, batches, conservative)
        if metadata.runtime == "onnx" and metadata.uses_history:
            conversion.split_history_input(model)
        write_files = conversion.write_onnx_files if metadata.runtime == "onnx" else conversion.write_openvino_files
        write_files(model, directory)


def export_model(original: Predictor, runtime: Runtime, calibration_frames: Sequence[np.ndarray] = ()) -> ExportedModel:
    """Convert the torch model `original` for `runtime`, in int8 if there are RGB `calibration_frames`.

    Raises ProcessingError if the export fails its precision's entry in `PARITY_CRITERIA`.
    """
    metadata = original.metadata.replace_fields(runtime=runtime, precision="int8" if calibration_frames else "fp32")
    criterion = PARITY_CRITERIA[metadata.precision]
    batches = _create_test_batches(original, calibration_frames)
    expected_outputs = [original.network(batch) for batch in batches]
    for conservative in (False, True) if calibration_frames else (False,):
        with TemporaryDirectory(prefix="plumeforge-") as directory:
            _write_runtime_files(original, metadata, batches, conservative, Path(directory))
            if runtime == "ultralytics":
                network = conversion.unpickle_ultralytics_network(Path(directory))
            else:
                network = load_network(StoragePath.parse(directory), metadata)
            actual_outputs = [network(batch).copy() for batch in batches]
            files = {path.name: path.read_bytes() for path in sorted(Path(directory).iterdir())}
        score_gap, box_gap = measure_gaps(expected_outputs, actual_outputs, criterion)
        if score_gap <= criterion.max_score_gap and box_gap <= criterion.max_box_gap:
            return ExportedModel(metadata.replace_fields(score_gap=score_gap, box_gap=box_gap), files)
    raise ProcessingError(
        f"{original.directory}: as {metadata.precision} {runtime}, its scores differ from the original's by "
        f"{score_gap:.4f} (limit {criterion.max_score_gap}) and its boxes by {box_gap:.1%} of their size "
        f"(limit {criterion.max_box_gap:.0%}); nothing was written"
    )
