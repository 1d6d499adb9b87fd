"""Checks that a model is undamaged. Without them, a damaged model can load and then never raise an alarm.

A failed check raises ValueError, and the caller names the model.
"""

import hashlib
import logging
from importlib.machinery import all_suffixes
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from plumeforge.cluster.storage import StoragePath
from plumeforge.pipelines.plugins import is_plugin_name
from plumeforge.pipelines.serving import runtimes
from plumeforge.pipelines.serving.metadata import METADATA_FILE, ModelMetadata
from plumeforge.pipelines.serving.weights import WEIGHTS_FILE

logger = logging.getLogger(__name__)

REFERENCE_SCORE_COUNT = 5
# These allow for other hardware: TF32 on a GPU, and int8 kernels that saturate on a CPU without VNNI.
REFERENCE_RELATIVE_TOLERANCE = 0.1
REFERENCE_ABSOLUTE_TOLERANCES = {"fp32": 1e-3, "int8": 0.1}


def compute_checksum(data: bytes) -> str:
    """Return the SHA-256 of `data` in hexadecimal."""
    return hashlib.sha256(data).hexdigest()


def _create_reference_batch(width: int, height: int) -> np.ndarray:
    """Return sky, textured land and a pale plume as a network input. Stored scores depend on it: never change it."""
    x, y = np.meshgrid(np.linspace(0, 1, width), np.linspace(0, 1, height))
    texture = 0.05 * np.sin(90 * x) * np.sin(70 * y)
    is_sky = np.arange(height)[:, None, None] < 2 * height // 5
    background = np.where(is_sky, (0.5, 0.65, 0.9), texture[..., None] + (0.27, 0.33, 0.2))
    alpha = 0.9 * np.exp(-(((x - 0.55) / 0.08) ** 2) - ((y - 0.5) / 0.14) ** 2)
    image = background + alpha[..., None] * (0.85 - background)
    return image.astype(np.float32).transpose(2, 0, 1)[None]


def compute_reference_scores(network: runtimes.Network, metadata: ModelMetadata) -> list[float]:
    """Return the network's highest scores for a fixed input, in descending order."""
    batch = _create_reference_batch(*metadata.input_px)
    if metadata.uses_history:  # The references are the mirrored frame, in which the plume is elsewhere.
        batch = np.concatenate([batch, batch[..., ::-1], batch[..., ::-1]], axis=1)
    output = network(batch)
    if not np.isfinite(output).all():
        raise ValueError("the network's output is not finite")
    scores = output[0, :, 4] if metadata.task == "detection" else output
    return sorted(scores.tolist(), reverse=True)[:REFERENCE_SCORE_COUNT]


def check_outputs(network: runtimes.Network, metadata: ModelMetadata) -> None:
    """Check that the network's output is finite and, if `metadata` has reference scores, that it matches them."""
    scores = compute_reference_scores(network, metadata)
    if metadata.format == 1:
        return
    if not metadata.reference_scores:
        raise ValueError(f"{METADATA_FILE} has no reference_scores")
    tolerance = REFERENCE_ABSOLUTE_TOLERANCES[metadata.precision]
    if not np.allclose(scores, metadata.reference_scores, rtol=REFERENCE_RELATIVE_TOLERANCE, atol=tolerance):
        raise ValueError(
            f"its scores for the reference input are {np.round(scores, 4).tolist()}, "
            f"but {METADATA_FILE} records {np.round(metadata.reference_scores, 4).tolist()}"
        )


def check_thresholds(directory: StoragePath, metadata: ModelMetadata) -> None:
    """Check that every threshold is from 0 to 1, and warn of one that no score can exceed."""
    for camera, threshold in [(None, metadata.threshold), *metadata.camera_thresholds.items()]:
        name = "threshold" if camera is None else f"camera_thresholds[{camera!r}]"
        # Format 1 added a margin to a camera's threshold without capping the sum.
        maximum = np.inf if metadata.format == 1 and camera is not None else 1
        if not 0 <= threshold <= maximum:
            raise ValueError(f"{name} must be from 0 to 1; got {threshold}")
        if threshold >= 1:
            logger.warning("%s: %s is %g, which no score exceeds, so it never alarms", directory, name, threshold)


def _read_weight_arrays(directory: StoragePath, metadata: ModelMetadata) -> list[np.ndarray]:
    """Return the stored weights. Each branch imports only the library of its own runtime."""
    match metadata.runtime:
        case "torch":
            import safetensors.numpy

            return list(safetensors.numpy.load((directory / WEIGHTS_FILE).read()).values())
        case "ultralytics":
            return [tensor.numpy() for tensor in runtimes.load_module_weights(directory, metadata).values()]
        case "onnx":
            import onnx

            graph = onnx.load_from_string((directory / runtimes.ONNX_FILE).read()).graph
            return [onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer]
        case "openvino":
            model = runtimes.import_openvino().Core().read_model((directory / runtimes.OPENVINO_FILE).path)
            return [node.get_data().copy() for node in model.get_ops() if node.get_type_name() == "Constant"]
        case "ncnn":
            return [np.frombuffer((directory / runtimes.NCNN_WEIGHTS_FILE).read(), np.float32)]


def check_finite_weights(directory: StoragePath, metadata: ModelMetadata) -> None:
    """Check the weights themselves, since a ReLU or a sigmoid can hide a non-finite value from the output."""
    # A graph's constants also include masks and clipping bounds, which may be infinite.
    allows_infinity = metadata.runtime not in ("torch", "ultralytics")
    for array in _read_weight_arrays(directory, metadata):
        if np.isnan(array).any() or (not allows_infinity and np.isinf(array).any()):
            raise ValueError("its weights are not finite")


def check_no_code(directory: StoragePath, metadata: ModelMetadata) -> None:
    """Check that a model which names a `module:Class` doesn't bring a module, which loading it would run."""
    if is_plugin_name(metadata.network.get("model", "")):
        for path in Path(directory.path).rglob("*"):
            if path.name.endswith(tuple(all_suffixes())):
                raise ValueError(f"it contains the Python module {path.name}; move that out of the model's directory")


def check_files(directory: StoragePath, metadata: ModelMetadata) -> None:
    """Check each file against its checksum. Format 1 has none, so only its weights' finiteness is checked."""
    if metadata.format == 1:
        if metadata.runtime == "onnx" and find_spec("onnx") is None:  # An edge install cannot read the weights.
            logger.warning("%s has no checksums, so its weights are not checked. Export it again.", directory.path)
        else:
            check_finite_weights(directory, metadata)
        return
    if not metadata.checksums:
        raise ValueError(f"{METADATA_FILE} has no checksums")
    for name, expected in metadata.checksums.items():
        if compute_checksum((directory / name).read()) != expected:
            raise ValueError(f"{name} does not match its checksum in {METADATA_FILE}")
