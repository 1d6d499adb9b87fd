"""Running a saved network in torch, ONNX Runtime, OpenVINO or NCNN.

Each loader imports its own library, and our networks only if it needs torch, so that an export runs without the others.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from plumeforge.cluster.console import is_terminal_attached
from plumeforge.cluster.storage import StoragePath
from plumeforge.pipelines.plugins import import_plugin, is_plugin_name
from plumeforge.pipelines.serving.metadata import ModelMetadata, Runtime
from plumeforge.pipelines.serving.weights import load_weights

if TYPE_CHECKING:
    import torch

    from plumeforge.models.backbones import Weights
    from plumeforge.models.detectors.base import Detector

Network = Callable[[np.ndarray], np.ndarray]
"""Maps (1, 3, H, W) RGB from 0 to 1 to a detector's (1, N, 5) candidates or a classifier's (1,) probability.

A detector with history takes nine channels. In torch, the batch may be larger than 1.
"""

GPU_BATCH_SIZE = 16

ONNX_FILE = "model.onnx"
ONNX_INPUT_NAME = "image"
ONNX_HISTORY_NAME = "history"
ONNX_OUTPUT_NAME = "found"
ONNX_LOG_ERRORS_ONLY = 3
OPENVINO_FILE = "model.xml"
NCNN_GRAPH_FILE = "model.ncnn.param"
NCNN_WEIGHTS_FILE = "model.ncnn.bin"
ULTRALYTICS_FILE = "model.pt"

# The parameter numbers of glibc's mallopt.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def to_input_batch(*images: np.ndarray) -> np.ndarray:
    """Convert (H, W, C) uint8 `images` to the input of a `Network`."""
    return np.divide(np.stack(images), 255, dtype=np.float32).transpose(0, 3, 1, 2)


def get_max_batch_size(metadata: ModelMetadata) -> int:
    """Return how many images the model's `Network` should get at once. On a CPU, a batch gains nothing."""
    if NETWORK_LOADERS[metadata.runtime] is not _load_torch_network:
        return 1
    import torch

    return GPU_BATCH_SIZE if torch.cuda.is_available() else 1


def load_module_weights(directory: StoragePath, metadata: ModelMetadata) -> Weights:
    """Read the state dict of a torch model or an `ultralytics` export. No pickled code runs."""
    if metadata.runtime == "ultralytics" and metadata.format == 1:  # It has no safetensors file.
        from plumeforge.pipelines.serving.checkpoints import read_checkpoint_weights

        return read_checkpoint_weights((directory / ULTRALYTICS_FILE).read())
    return load_weights([directory]) or {}


def create_detector(model: str, trunk: str | None = None, weights: Weights | None = None, **options: Any) -> Detector:
    """Call `build_detector`, or else the class that `model` names as `module:Class`, with `trunk` and `weights`."""
    from plumeforge.models.detectors.base import Detector
    from plumeforge.models.detectors.registry import build_detector

    if not is_plugin_name(model):
        return build_detector(model, trunk, weights=weights, **options)
    create_plugin: Callable[..., Detector] = import_plugin(model, Detector)
    detector = create_plugin(trunk, weights)
    detector.description = {"model": model, "trunk": trunk}
    return detector


def load_module(directory: StoragePath, metadata: ModelMetadata) -> torch.nn.Module:
    """Build the network that `metadata` describes, with the weights in `directory`, in evaluation mode."""
    from plumeforge.models.adaptation.classifier import Classifier

    create_module = create_detector if metadata.task == "detection" else Classifier
    module = create_module(**metadata.network)
    module.load_state_dict(load_module_weights(directory, metadata))
    return module.eval()


def _retain_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, and faulting it in again for the next frame."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, 256 * 2**20)
    libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)


def _load_torch_network(directory: StoragePath, metadata: ModelMetadata) -> Network:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    module = load_module(directory, metadata)
    module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    # The allocator is process-wide, so only the command line changes it.
    if device == "cpu" and is_terminal_attached():
        _retain_freed_memory()

    @torch.inference_mode()
    def run_network(batch: np.ndarray) -> np.ndarray:
        return module(torch.from_numpy(batch).to(device)).cpu().numpy()

    return run_network


def _load_onnx_network(directory: StoragePath, metadata: ModelMetadata) -> Network:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = ONNX_LOG_ERRORS_ONLY  # It warns of any optional input.
    session = onnxruntime.InferenceSession((directory / ONNX_FILE).read(), options, providers=["CPUExecutionProvider"])

    def run_network(batch: np.ndarray) -> np.ndarray:
        inputs = {ONNX_INPUT_NAME: np.ascontiguousarray(batch[:, :3])}
        if metadata.uses_history:
            inputs[ONNX_HISTORY_NAME] = np.ascontiguousarray(batch[:, 3:])
        return session.run(None, inputs)[0]

    return run_network


def import_openvino() -> Any:
    """Import OpenVINO with its telemetry off."""
    # OpenVINO 2026.5 reports its own import, unless its telemetry package seems to be missing.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


def _load_openvino_network(directory: StoragePath, metadata: ModelMetadata) -> Network:
    core = import_openvino().Core()
    graph = core.read_model((directory / OPENVINO_FILE).path)
    # The default is bfloat16 where the CPU has it, which changes scores by 0.01.
    request = core.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).create_infer_request()
    return lambda batch: request.infer([batch])[0]


def _load_ncnn_network(directory: StoragePath, metadata: ModelMetadata) -> Network:
    import ncnn

    net = ncnn.Net()
    net.opt.use_fp16_storage = False
    net.opt.use_fp16_arithmetic = False
    net.opt.use_fp16_packed = False
    net.opt.use_bf16_storage = False
    # NCNN reports a failure only by its status, and then crashes on the first input.
    if net.load_param((directory / NCNN_GRAPH_FILE).path) or net.load_model((directory / NCNN_WEIGHTS_FILE).path):
        raise ValueError(f"NCNN cannot load {NCNN_GRAPH_FILE} or {NCNN_WEIGHTS_FILE}")

    def run_network(batch: np.ndarray) -> np.ndarray:
        image = np.ascontiguousarray(batch[0])  # ncnn.Mat does not keep its array alive.
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image))
            output = np.array(extractor.extract("out0")[1])
        if output.shape[1] == 5:
            return output[None]
        x, y, width, height, score = output  # A YOLO keeps ultralytics' (5, N) layout.
        return np.stack([x - width / 2, y - height / 2, x + width / 2, y + height / 2, score], axis=-1)[None]

    return run_network


NETWORK_LOADERS: dict[Runtime, Callable[[StoragePath, ModelMetadata], Network]] = {
    "torch": _load_torch_network,
    "onnx": _load_onnx_network,
    "openvino": _load_openvino_network,
    "ncnn": _load_ncnn_network,
    "ultralytics": _load_torch_network,
}


def load_network(directory: StoragePath, metadata: ModelMetadata) -> Network:
    """Load the network in `directory` into `metadata.runtime`."""
    return NETWORK_LOADERS[metadata.runtime](directory, metadata)
