"""Post-training int8 quantization of an ONNX graph, with NNCF."""

from collections.abc import Sequence

import numpy as np
import onnx

from plumeforge.pipelines.serving.runtimes import ONNX_INPUT_NAME, import_openvino

WEIGHTED_OPERATORS = ("Conv", "MatMul", "Gemm")


def _get_decoding_nodes(graph: onnx.GraphProto) -> list[str]:
    """Return the last weighted nodes and all nodes after them. No 8-bit scale fits both pixels and scores."""
    producers = {output: node for node in graph.node for output in node.output}
    node_names = set()
    pending_tensors = [output.name for output in graph.output]
    while pending_tensors:
        node = producers.get(pending_tensors.pop())
        if node is None or node.name in node_names:
            continue
        node_names.add(node.name)
        if node.op_type not in WEIGHTED_OPERATORS:
            pending_tensors.extend(node.input)
    return sorted(node_names)


def _is_dense_layer(node: onnx.NodeProto) -> bool:
    is_grouped = any(attribute.name == "group" and attribute.i > 1 for attribute in node.attribute)
    return node.op_type in WEIGHTED_OPERATORS and not is_grouped


def _get_unquantized_nodes(graph: onnx.GraphProto, conservative: bool) -> list[str]:
    """Return the nodes that stay in fp32. The first layers always do, since faint smoke is a few grey levels."""
    weighted_nodes = [node.name for node in graph.node if node.op_type in WEIGHTED_OPERATORS]
    node_names = _get_decoding_nodes(graph)
    if conservative:
        node_names += weighted_nodes[: len(weighted_nodes) // 4] + weighted_nodes[-2:]
    else:
        node_names += weighted_nodes[:2]
    # In a residual stream with layer normalisation, a few channels are far larger than the rest.
    if conservative or any(node.op_type == "LayerNormalization" for node in graph.node):
        node_names += [node.name for node in graph.node if not _is_dense_layer(node)]
    return node_names


def quantize_onnx_model(model: onnx.ModelProto, batches: Sequence[np.ndarray], conservative: bool) -> onnx.ModelProto:
    """Quantize `model`, calibrating on the input `batches`. If `conservative`, more layers stay in fp32."""
    import_openvino()  # NNCF imports it, so its telemetry must be off first.
    import nncf

    return nncf.quantize(
        model,
        nncf.Dataset([{ONNX_INPUT_NAME: np.ascontiguousarray(batch)} for batch in batches]),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(batches),
        ignored_scope=nncf.Scope(names=_get_unquantized_nodes(model.graph, conservative), validate=False),
    )
