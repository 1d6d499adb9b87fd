"""Replacing a run's model directory while other processes may be reading it."""

import ctypes
import errno
import os
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from plumeforge.pipelines.serving.metadata import METADATA_FILE, ModelMetadata
from plumeforge.pipelines.serving.weights import WEIGHTS_FILE

MODEL_FILES = (WEIGHTS_FILE, METADATA_FILE)
PROVENANCE_FIELDS = {
    "plumeforge",
    "arm",
    "seed",
    "licences",
    "recipe",
    "format",
    "checksums",
    "reference_scores",
    "calibration",
    "trained_on",
}
"""The fields of `model.json` that don't affect predictions."""

AT_FDCWD = -100
RENAME_EXCHANGE = 2
EXCHANGE_UNSUPPORTED_ERRNOS = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)


class ModelFiles(NamedTuple):
    """The contents of a model directory."""

    weights: bytes
    metadata_json: bytes


def _exchange_directories(first: Path, second: Path) -> None:
    """Swap two directories atomically. Where that is unsupported, as on NFS, `second` is missing for an instant."""
    # os.rename can't replace a non-empty directory, and the standard library has no binding of renameat2(2).
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if renameat2:
        if renameat2(AT_FDCWD, os.fsencode(first), AT_FDCWD, os.fsencode(second), RENAME_EXCHANGE) == 0:
            return
        error_number = ctypes.get_errno()
        if error_number not in EXCHANGE_UNSUPPORTED_ERRNOS:
            raise OSError(error_number, os.strerror(error_number), str(second))
    temporary_path = first.with_name(f"{first.name}-{os.urandom(4).hex()}")
    second.rename(temporary_path)
    first.rename(second)
    temporary_path.rename(first)


def write_model(directory: Path, files: ModelFiles) -> None:
    """Create or replace the model in `directory` with one rename. The user's other files in it are kept."""
    directory = directory.resolve()
    staging = directory.with_name(f".{directory.name}.partial")
    staging.mkdir(parents=True, exist_ok=True)
    (staging / WEIGHTS_FILE).write_bytes(files.weights)
    (staging / METADATA_FILE).write_bytes(files.metadata_json)
    if not directory.exists():
        staging.rename(directory)
        return

    _exchange_directories(staging, directory)
    for path in staging.iterdir():
        if path.name in MODEL_FILES:
            path.unlink()
        else:
            path.rename(directory / path.name)
    staging.rmdir()


def _parse_prediction_fields(metadata_json: bytes) -> dict[str, Any] | None:
    """Return the fields of `model.json` that affect predictions, or None if it is damaged."""
    try:
        return ModelMetadata.model_validate_json(metadata_json).model_dump(exclude=PROVENANCE_FIELDS)
    except ValidationError:
        return None


def write_model_with_backup(directory: Path, files: ModelFiles) -> None:
    """Replace the model in `directory`, first copying it to `<directory>.previous` if its predictions differ."""
    if all((directory / name).is_file() for name in MODEL_FILES):
        old_files = ModelFiles((directory / WEIGHTS_FILE).read_bytes(), (directory / METADATA_FILE).read_bytes())
        old_fields = _parse_prediction_fields(old_files.metadata_json)
        if old_files.weights != files.weights or old_fields != _parse_prediction_fields(files.metadata_json):
            write_model(directory.with_name(f"{directory.name}.previous"), old_files)
    write_model(directory, files)
