"""`export`: convert a model for another runtime, and write it only if it matches the original."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from plumeforge.cluster.console import redirect_output
from plumeforge.cluster.storage import StoragePath
from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.file_index import index_directory
from plumeforge.pipelines.imaging.codecs import UnreadableImageError, decode_image
from plumeforge.pipelines.outputs import OutputDirectory
from plumeforge.pipelines.serving.exporting import export_model
from plumeforge.pipelines.serving.metadata import METADATA_FILE, Runtime
from plumeforge.pipelines.serving.model_directory import write_model_directory
from plumeforge.pipelines.serving.predictor import load_own_model

logger = logging.getLogger(__name__)

FORMATS = ("onnx", "openvino", "ncnn", "ultralytics")
INT8_FORMATS = ("onnx", "openvino")
MAX_CALIBRATION_FRAME_COUNT = 64


def _read_calibration_frames(directory: str | Path) -> list[np.ndarray]:
    """Decode evenly spaced images of `directory`."""
    paths = index_directory(directory).images
    stride = max(1, len(paths) // MAX_CALIBRATION_FRAME_COUNT)
    frames = []
    for path in paths[::stride][:MAX_CALIBRATION_FRAME_COUNT]:
        try:
            frames.append(decode_image(path.read_bytes()))
        except (OSError, UnreadableImageError) as error:
            logger.warning("%s: %s", path, error)
    if not frames:
        raise InputError(f"{directory}: contains no readable image")
    return frames


def export(model: str | Path, out: str | Path, format: Runtime = "onnx", *, int8: str | Path | None = None) -> Path:
    """Export `model` to the directory `out`, and return its absolute path.

    `format` is onnx, openvino, ncnn or ultralytics. `int8` is a directory of frames to calibrate quantization on.
    """
    if format not in FORMATS:
        raise InputError(f"--format must be one of {', '.join(FORMATS)}; got {format!r}")
    if int8 and format not in INT8_FORMATS:
        raise InputError(f"--int8 requires --format {' or '.join(INT8_FORMATS)}; got {format}")
    output_directory = OutputDirectory(out, "export")
    original = load_own_model(model)
    if original.metadata.runtime != "torch":
        raise InputError(f"{model}: is already an export ({original.metadata.runtime}); export the run's model")
    calibration_frames = _read_calibration_frames(int8) if int8 else []

    with TemporaryDirectory(prefix="plumeforge-") as log_directory, redirect_output(Path(log_directory, "export.log")):
        metadata, files = export_model(original, format, calibration_frames)
    with output_directory.replace_files():
        for name in (*files, METADATA_FILE):
            output_directory.reserve_path(name)
        write_model_directory(StoragePath.parse(output_directory.path), metadata, files)
    logger.info(
        "Scores differ from the original's by %.1e, and boxes by %.1e of their size, %s",
        metadata.score_gap,
        metadata.box_gap,
        "on average" if int8 else "at most",
    )
    return output_directory.path
