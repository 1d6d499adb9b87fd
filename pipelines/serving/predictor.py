"""Loading a saved model as a `Predictor`. Stored MLflow models import `load_model` from this module."""

import json
import re
from pathlib import Path

from plumeforge.cluster.storage import StoragePath, check_format_version
from plumeforge.errors import InputError, PlumeforgeError, ProcessingError
from plumeforge.pipelines.serving import integrity
from plumeforge.pipelines.serving.inference import Predictor
from plumeforge.pipelines.serving.metadata import METADATA_FILE, MODEL_FORMAT, ModelMetadata
from plumeforge.pipelines.serving.plain_ultralytics import MODEL_SUFFIXES, PlainUltralyticsPredictor

MAX_CAUSE_LENGTH = 200
# torch, ONNX Runtime and OpenVINO report a failed allocation as a generic error.
OUT_OF_MEMORY_PATTERN = re.compile(r"out of memory|bad_alloc|(can't|cannot|failed to) allocate", re.IGNORECASE)


def _find_model_directory(model: str | Path) -> StoragePath:
    path = Path(model).expanduser()
    for directory in (path.parent if path.is_file() else path, path / "model"):
        if (directory / METADATA_FILE).is_file():
            return StoragePath.parse(directory)
    raise InputError(f"{model}: not a Plumeforge model ({METADATA_FILE} is missing)")


def _classify_load_error(error: Exception, directory: StoragePath) -> PlumeforgeError:
    """Tell a fault of the machine from a fault of the model's files."""
    cause = " ".join(str(error).split())[:MAX_CAUSE_LENGTH]
    if isinstance(error, ImportError):
        return ProcessingError(f"{directory}: the model's runtime needs a library that cannot be imported: {cause}")
    if isinstance(error, MemoryError) or OUT_OF_MEMORY_PATTERN.search(str(error)):
        return ProcessingError(f"{directory}: not enough memory to load the model")
    if isinstance(error, PermissionError):
        return InputError(f"{directory}: the model cannot be read: {cause}")
    return InputError(f"{directory}: the model is damaged or incomplete: {cause}")


def _load_checked_model(directory: StoragePath, metadata_json: bytes) -> Predictor:
    try:
        fields = json.loads(metadata_json)
        check_format_version(fields["format"], MODEL_FORMAT, directory)
        metadata = ModelMetadata.model_validate(fields)
        integrity.check_thresholds(directory, metadata)
        integrity.check_no_code(directory, metadata)
        integrity.check_files(directory, metadata)
        predictor = Predictor(directory, metadata)
        integrity.check_outputs(predictor.network, metadata)
    except PlumeforgeError:
        raise
    except Exception as error:  # Each runtime has its own exception types for a truncated or missing file.
        raise _classify_load_error(error, directory) from error
    return predictor


def _is_plain_ultralytics_file(path: Path) -> bool:
    is_part_of_export = path.stem == "model" and path.with_name(METADATA_FILE).exists()
    return path.suffix in MODEL_SUFFIXES and path.is_file() and not is_part_of_export


def _load_plain_ultralytics_file(path: Path) -> Predictor:
    try:
        return PlainUltralyticsPredictor(path)
    except PlumeforgeError:
        raise
    except Exception as error:  # Unpickling and ONNX Runtime raise many types.
        raise _classify_load_error(error, StoragePath.parse(path)) from error


def load_model(model: str | Path) -> Predictor:
    """Load a model as `load_own_model` does, or a plain ultralytics detector from its `.pt` or `.onnx` file."""
    path = Path(model).expanduser()
    return _load_plain_ultralytics_file(path) if _is_plain_ultralytics_file(path) else load_own_model(model)


def load_own_model(model: str | Path) -> Predictor:
    """Load a model from its directory, a file in it, or its run's directory, and check its integrity.

    Raises InputError if the model is missing or damaged, and ProcessingError if a library or memory is lacking.
    """
    if _is_plain_ultralytics_file(Path(model).expanduser()):
        raise InputError(f"{model}: a plain ultralytics file works only with evaluate, predict and watch")
    directory = _find_model_directory(model)
    metadata_path = Path(directory.path, METADATA_FILE)
    # A rerun may replace the directory between the reads of two files. If so, load the new model.
    while True:
        metadata_json = metadata_path.read_bytes()
        try:
            predictor = _load_checked_model(directory, metadata_json)
        except InputError:
            if metadata_path.read_bytes() == metadata_json:
                raise
        else:
            if metadata_path.read_bytes() == metadata_json:
                return predictor
