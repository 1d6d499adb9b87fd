"""Writing a complete model directory."""

from collections.abc import Mapping

import plumeforge
from plumeforge.cluster.storage import StoragePath
from plumeforge.errors import ProcessingError
from plumeforge.pipelines.serving import integrity
from plumeforge.pipelines.serving.metadata import METADATA_FILE, MODEL_FORMAT, ModelMetadata
from plumeforge.pipelines.serving.runtimes import load_network


def write_model_directory(directory: StoragePath, metadata: ModelMetadata, files: Mapping[str, bytes]) -> None:
    """Write `files` by name, then `metadata` with the format, the version, checksums and reference scores added.

    Raises ProcessingError, and writes no `model.json`, if the network's weights or outputs are not finite.
    """
    (directory / METADATA_FILE).delete()  # It is written last, so that old thresholds never apply to new weights.
    for name, data in files.items():
        (directory / name).write(data)
    metadata = metadata.replace_fields(
        format=MODEL_FORMAT,
        plumeforge=plumeforge.__version__,
        # Format 1 allowed thresholds over 1, which act as 1 does.
        camera_thresholds={camera: min(threshold, 1) for camera, threshold in metadata.camera_thresholds.items()},
        checksums={name: integrity.compute_checksum(data) for name, data in files.items()},
    )
    try:
        integrity.check_finite_weights(directory, metadata)
        reference_scores = integrity.compute_reference_scores(load_network(directory, metadata), metadata)
    except ValueError as error:
        raise ProcessingError(f"{directory}: the model is unusable: {error}") from error
    metadata.replace_fields(reference_scores=reference_scores).write_file(directory / METADATA_FILE)
