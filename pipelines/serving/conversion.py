"""Converting a torch module to the files of another runtime."""

import io
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnxslim
import torch

from plumeforge.cluster.storage import StoragePath
from plumeforge.errors import InputError, ProcessingError
from plumeforge.models.detectors.base import Detector
from plumeforge.pipelines.serving.runtimes import (
    NCNN_GRAPH_FILE,
    NCNN_WEIGHTS_FILE,
    ONNX_FILE,
    ONNX_HISTORY_NAME,
    ONNX_INPUT_NAME,
    ONNX_OUTPUT_NAME,
    OPENVINO_FILE,
    ULTRALYTICS_FILE,
    Network,
    import_openvino,
)
from plumeforge.pipelines.serving.weights import save_weights

ONNX_OPSET = 20


def convert_to_onnx(module: torch.nn.Module, example_batch: np.ndarray) -> onnx.ModelProto:
    """Trace `module` to a simplified ONNX model whose input has the shape of `example_batch`."""
    buffer = io.BytesIO()
    # This selects the tracing exporter: the default one of torch 2.16 needs onnxscript, a further dependency.
    torch.onnx.export(
        module,
        (torch.from_numpy(example_batch),),
        buffer,  # type: ignore[arg-type]
        input_names=[ONNX_INPUT_NAME],
        output_names=[ONNX_OUTPUT_NAME],
        opset_version=ONNX_OPSET,
        dynamo=False,
    )
    return onnxslim.slim(onnx.load_from_string(buffer.getvalue()))


def split_history_input(model: onnx.ModelProto) -> None:
    """Replace the nine-channel input of `model` by the frame, and an optional input of its references.

    A program that knows only of single frames can then run the model unchanged.
    """
    graph = model.graph
    height, width = (dimension.dim_value for dimension in graph.input[0].type.tensor_type.shape.dim[2:])
    for node in graph.node:
        node.input[:] = ["stacked" if name == ONNX_INPUT_NAME else name for name in node.input]
    graph.node.insert(0, onnx.helper.make_node("Concat", [ONNX_INPUT_NAME, "references"], ["stacked"], axis=1))
    graph.node.insert(0, onnx.helper.make_node("Expand", [ONNX_HISTORY_NAME, "history_shape"], ["references"]))
    graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((1, 6, 1, 1), np.float32), ONNX_HISTORY_NAME))
    graph.initializer.append(onnx.numpy_helper.from_array(np.array([1, 6, height, width]), "history_shape"))
    graph.input[0].type.tensor_type.shape.dim[1].dim_value = 3
    graph.input.append(onnx.helper.make_tensor_value_info(ONNX_HISTORY_NAME, onnx.TensorProto.FLOAT, [1, 6, "h", "w"]))


def write_onnx_files(model: onnx.ModelProto, directory: Path) -> None:
    """Write `model` to `directory` for ONNX Runtime."""
    (directory / ONNX_FILE).write_bytes(model.SerializeToString())


def write_openvino_files(model: onnx.ModelProto, directory: Path) -> None:
    """Write `model` to `directory` as OpenVINO IR."""
    openvino = import_openvino()
    graph = openvino.Core().read_model(model.SerializeToString())
    openvino.save_model(graph, directory / OPENVINO_FILE, compress_to_fp16=False)


def _is_yolo(module: torch.nn.Module) -> bool:
    from plumeforge.models.detectors.yolo import Yolo  # Other formats do not need ultralytics.

    return isinstance(module, Yolo)


def write_ncnn_files(module: Any, example_batch: np.ndarray, directory: Path) -> None:
    """Write the convolutional detector `module` to `directory` for NCNN."""
    import pnnx

    is_yolo = _is_yolo(module)
    if not isinstance(module, Detector) or (is_yolo and module.is_transformer):
        raise InputError("--format ncnn supports only convolutional detectors; export this model as onnx or openvino")
    if is_yolo:  # Keep the output layout that other programs expect of a YOLO.
        module = module.net
        module.model[-1].export = True
    # The route is through ONNX, since ultralytics' own NCNN export needs TorchScript, which torch 2.16 has dropped.
    model = convert_to_onnx(module, example_batch)
    options = [f"ncnnparam={directory / NCNN_GRAPH_FILE}", f"ncnnbin={directory / NCNN_WEIGHTS_FILE}", "fp16=0"]
    with TemporaryDirectory(prefix="plumeforge-") as working_directory:
        write_onnx_files(model, Path(working_directory))
        process = subprocess.run([pnnx.EXEC_PATH, ONNX_FILE, *options], cwd=working_directory, capture_output=True)
    if process.returncode:
        raise ProcessingError(f"pnnx failed with status {process.returncode}; export this model as onnx or openvino")


def write_ultralytics_files(module: Any, example_batch: np.ndarray, directory: Path) -> None:
    """Write the YOLO `module` to `directory` as a pickle for `ultralytics.YOLO`, and as safetensors for us."""
    if not _is_yolo(module):
        raise InputError("--format ultralytics supports only YOLO detectors; export this model as onnx or openvino")
    (directory / ULTRALYTICS_FILE).write_bytes(module.serialise_checkpoint(example_batch.shape[-2:]))
    save_weights(StoragePath.parse(directory), module.state_dict())


def unpickle_ultralytics_network(directory: Path) -> Network:
    """Load the pickle as ultralytics does. That runs code, so use it only on a file that this process wrote."""
    from plumeforge.models.detectors.yolo import load_checkpoint_network

    network = load_checkpoint_network(str(directory / ULTRALYTICS_FILE))
    return torch.inference_mode()(lambda batch: network(torch.from_numpy(batch)).numpy())
