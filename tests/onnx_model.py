"""A four-node ONNX detector for serving tests. It detects the pale plume that `create_landscape` draws."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTH = 128
HEIGHT = 96
STRIDE = 4
KERNEL = 12
BOX_HALF_SIZE = (13, 11)
RED_LEVEL = 0.7  # Between the red channel of the sky and that of the plume.
GAIN = 40


def write_onnx_model(directory, **metadata):
    """Write a format-1 export to `directory`, and return it. `metadata` overrides fields of `model.json`."""
    x, y = np.meshgrid(*(np.arange(KERNEL // 2, side - KERNEL // 2 + 1, STRIDE) for side in (WIDTH, HEIGHT)))
    centres = np.stack([x.ravel(), y.ravel()], axis=1)
    kernel = np.zeros((1, 3, KERNEL, KERNEL), np.float32)
    kernel[0, 0] = GAIN / KERNEL**2
    constants = {
        "kernel": kernel,
        "bias": np.float32([-GAIN * RED_LEVEL]),
        "shape": np.int64([1, -1, 1]),
        "boxes": np.float32(np.hstack([centres - BOX_HALF_SIZE, centres + BOX_HALF_SIZE])[None]),
    }
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["image", "kernel", "bias"], ["logits"], strides=[STRIDE, STRIDE]),
            helper.make_node("Sigmoid", ["logits"], ["score_map"]),
            helper.make_node("Reshape", ["score_map", "shape"], ["scores"]),
            helper.make_node("Concat", ["boxes", "scores"], ["found"], axis=2),
        ],
        "detector",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, HEIGHT, WIDTH])],
        [helper.make_tensor_value_info("found", TensorProto.FLOAT, [1, len(centres), 5])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    directory.mkdir(parents=True, exist_ok=True)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    onnx.save(model, directory / "model.onnx")
    defaults = {
        "format": 1,
        "task": "detection",
        "network": {},
        "input_px": [WIDTH, HEIGHT],
        "threshold": 0.5,
        "camera_thresholds": {},
        "runtime": "onnx",
    }
    (directory / "model.json").write_text(json.dumps(defaults | metadata))
    return directory
