"""The ultralytics adapter: its networks and losses, without its trainer, loaders or callbacks."""

import io
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert
from ultralytics.cfg import get_cfg
from ultralytics.nn import tasks

from plumeforge.errors import InputError
from plumeforge.models.backbones import Weights, create_feature_backbone
from plumeforge.models.detectors.base import Detector, get_valid_box_mask

logger = logging.getLogger(__name__)

type Layout = dict[str, Any]
"""A parsed ultralytics model YAML."""
type LayerSpecs = list[list[Any]]
"""Rows of a layout: source layer or layers, repeat count, module name and arguments."""

BACKBONE_LAYER_COUNT = 4  # The timm backbone, then one `Index` layer for each of its three feature maps.
RTDETR_R18_DECODER_DEPTH = 3
DETECTION_HEADS = ("Detect", "v10Detect", "RTDETRDecoder")
MAX_STRIDE = 32
BATCH_NORM_MOMENTUM = 0.1  # ultralytics' default suits 100,000 steps, and lags in a short run.
TIMM_BATCH_NORM_EPSILON = 1e-5
BOX_PRIOR_SLOPE = 0.5  # The fall in an edge's initial logit per cell of distance.


def _read_stock_head(name: str, feature_layers: tuple[int, int, int]) -> LayerSpecs:
    """Return the head of the YAML `name`, renumbered to read our backbone's maps instead of its `feature_layers`."""
    layout = read_layout(name)
    feature_indices = {layer: index for index, layer in enumerate(feature_layers, 1)}
    offset = BACKBONE_LAYER_COUNT - len(layout["backbone"])

    def renumber_source(source: Any) -> Any:
        if isinstance(source, list):
            return [renumber_source(index) for index in source]
        return source if source < 0 else feature_indices.get(source, source + offset)

    return [[renumber_source(source), *definition] for source, *definition in layout["head"]]


def _create_yolov8_head(width_factor: float) -> Layout:
    head = _read_stock_head("yolov8n.yaml", (4, 6, 9))
    return {"head": head, "depth_multiple": 0.33, "width_multiple": 0.25 * width_factor}


def _create_rtdetr_head(width_factor: float) -> Layout:
    head = _read_stock_head("rtdetr-resnet50.yaml", (2, 3, 4))
    hidden_width, feedforward_width = (32 * math.ceil(width * width_factor / 32) for width in (256, 1024))
    query_count, denoising_count = (math.ceil(count * min(width_factor, 1)) for count in (300, 100))
    head[1][3][0] = feedforward_width
    # RTDETRDecoder takes positional arguments only. The literals are its defaults.
    head[-1][3] += [hidden_width, query_count, 4, 8, 6, feedforward_width, 0.0, None, -1, denoising_count]
    return {"head": head, "width_multiple": hidden_width / 256}


def _create_yolov4_head(width_factor: float) -> Layout:
    """Return spatial pyramid pooling followed by a path-aggregation network of five-convolution blocks."""
    head: LayerSpecs = []

    def add_layer(source: int | list[int], module: str, *arguments: Any) -> int:
        head.append([source, 1, module, list(arguments)])
        return BACKBONE_LAYER_COUNT + len(head) - 1

    def add_block(sources: list[int], width: int) -> int:
        add_layer(sources, "Concat", 1)
        for _ in range(2):
            add_layer(-1, "Conv", width, 1)
            add_layer(-1, "Conv", 2 * width, 3)
        return add_layer(-1, "Conv", width, 1)

    levels = [add_layer(3, "SPP", 512, [5, 9, 13])]
    for feature_layer, width in ((2, 256), (1, 128)):
        add_layer(-1, "Conv", width, 1)
        upsampled = add_layer(-1, "nn.Upsample", None, 2, "nearest")
        lateral = add_layer(feature_layer, "Conv", width, 1)
        levels.insert(0, add_block([upsampled, lateral], width))
    for index, width in ((1, 256), (2, 512)):
        downsampled = add_layer(-1, "Conv", width, 3, 2)
        levels[index] = add_block([downsampled, levels[index]], width)
    add_layer(levels, "Detect", "nc")
    return {"head": head, "width_multiple": width_factor}


HEAD_FACTORIES = {"yolo": _create_yolov8_head, "yolov4": _create_yolov4_head, "rtdetr-r18": _create_rtdetr_head}


def create_backbone_layout(model: str, feature_widths: list[int], width_factor: float = 1) -> Layout:
    """Return the layout of the head `model`, `width_factor` times as wide, on a backbone's three feature maps."""
    index_layers = [[0, 1, "Index", [width, index]] for index, width in enumerate(feature_widths)]
    return {"nc": 1, "backbone": [[-1, 1, "TorchVision", [3]], *index_layers], **HEAD_FACTORIES[model](width_factor)}


@contextmanager
def _register_backbone(backbone: nn.Module | None) -> Iterator[None]:
    """Make a layout's `TorchVision` layer resolve to `backbone`, if there is one.

    ultralytics 8.4 has no API for custom layers: it looks a layer up among its module's globals, and runs the network
    in the constructor to measure strides, so the backbone cannot be inserted afterwards.
    """

    class BackboneLayer(nn.Module):
        def __new__(cls) -> Any:
            return backbone

    original_layer = tasks.TorchVision
    if backbone is not None:
        tasks.TorchVision = BackboneLayer
    try:
        yield
    finally:
        tasks.TorchVision = original_layer


def _get_box_scale(images: Tensor, like: Tensor) -> Tensor:
    """Return (W, H, W, H) of `images`, with the dtype and device of `like`."""
    return like.new_tensor([images.shape[-1], images.shape[-2]] * 2)


def _predict_candidates(network: Any, images: Tensor) -> Tensor:
    """Run an ultralytics network, and convert its output to the (B, N, 5) of `Detector.forward`."""
    outputs = network(images)[0].float()
    if isinstance(network, tasks.RTDETRDetectionModel):
        boxes = outputs[..., :4] * _get_box_scale(images, outputs)
    elif getattr(network.model[-1], "end2end", False):
        return outputs[..., :5]
    else:
        outputs = outputs.transpose(1, 2)
        boxes = outputs[..., :4]
    return torch.cat([box_convert(boxes, "cxcywh", "xyxy"), outputs[..., 4:5]], dim=-1)


class Yolo(Detector):
    """An ultralytics network. `model` names a head for the timm backbone `trunk`, a YAML, or a checkpoint."""

    warmup_fraction = 0.3  # These heads learn poorly after a short warm-up.

    def __init__(self, model: str, trunk: str | None, weights: Weights | None = None, layout: Layout | None = None):
        super().__init__()
        self.has_timm_backbone = model in HEAD_FACTORIES
        self.is_pretrained = bool(weights)
        backbone = None
        if self.has_timm_backbone:
            backbone, feature_widths = create_feature_backbone(str(trunk), weights)
            layout = layout or create_backbone_layout(model, feature_widths)
        layout = layout or read_layout(model)
        self.description = {"model": model, "trunk": trunk if self.has_timm_backbone else None, "layout": layout}

        self.is_transformer = layout["head"][-1][2] == "RTDETRDecoder"
        network_class = tasks.RTDETRDetectionModel if self.is_transformer else tasks.DetectionModel
        try:
            with _register_backbone(backbone):
                self.net: Any = network_class(deepcopy(layout), nc=1, verbose=False)
        except (AttributeError, KeyError, TypeError) as error:  # It refuses layers that aren't network modules.
            raise InputError(f"{model}: ultralytics can't build its layout: {error}") from error
        self.net.nc = 1
        self.net.names = {0: "smoke"}
        self.net.args = get_cfg()
        if model == "rtdetr-r18":
            self._truncate_decoder(RTDETR_R18_DECODER_DEPTH)
        self._configure_batch_norms()
        self._initialise_box_prior()
        if weights and not self.has_timm_backbone:
            self._load_matching_weights(weights)

    def _truncate_decoder(self, depth: int) -> None:
        head = self.net.model[-1]
        head.decoder.layers = head.decoder.layers[:depth]
        head.decoder.num_layers = depth
        head.decoder.eval_idx = depth - 1
        head.dec_bbox_head = head.dec_bbox_head[:depth]
        head.dec_score_head = head.dec_score_head[:depth]

    def _configure_batch_norms(self) -> None:
        for module in self.net.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = BATCH_NORM_MOMENTUM
                if self.has_timm_backbone:
                    module.eps = TIMM_BATCH_NORM_EPSILON

    def _initialise_box_prior(self) -> None:
        """Start with boxes of about three cells a side.

        ultralytics starts with 15. Those barely overlap a small plume, and its losses are weighted by that overlap.
        """
        head = self.net.model[-1]
        if self.is_transformer or head.reg_max == 1:
            return
        for branch in head.cv2:
            branch[-1].bias.data[:] = -BOX_PRIOR_SLOPE * torch.arange(head.reg_max).repeat(4)

    def _load_matching_weights(self, weights: Weights) -> None:
        """Load the `weights` whose names and shapes match. A checkpoint's class count changes its head's shapes."""
        shapes = {name: tensor.shape for name, tensor in self.net.state_dict().items()}
        matching_weights = {name: tensor for name, tensor in weights.items() if tensor.shape == shapes.get(name)}
        self.net.load_state_dict(matching_weights, strict=False)

    def get_pretrained_parameters(self) -> list[nn.Parameter]:
        if not self.is_pretrained:
            return []
        layers = self.net.model[0] if self.has_timm_backbone else self.net.model[:-1]
        return list(layers.parameters())

    def forward(self, images: Tensor) -> Tensor:
        return _predict_candidates(self.net, images)

    def compute_losses(self, images: Tensor, boxes_BM4: Tensor) -> dict[str, Tensor]:
        is_valid_BM = get_valid_box_mask(boxes_BM4)
        boxes = box_convert(boxes_BM4[is_valid_BM], "xyxy", "cxcywh") / _get_box_scale(images, boxes_BM4)
        batch = {
            "img": images,
            "bboxes": boxes,
            "batch_idx": is_valid_BM.nonzero()[:, 0].float(),
            "cls": boxes.new_zeros(len(boxes), 1),
        }
        # RT-DETR's matcher fails on bfloat16.
        use_autocast = torch.is_autocast_enabled(images.device.type) and not self.is_transformer
        with torch.autocast(images.device.type, enabled=use_autocast):
            loss = self.net.loss(batch)[0].sum()
        return {"detection": loss if self.is_transformer else loss / len(images)}

    def serialise_checkpoint(self, size: tuple[int, int]) -> bytes:
        """Serialise the network to a file that `ultralytics.YOLO` loads. `size` is the input's sides in pixels."""
        network = deepcopy(self.net)
        network.criterion = None
        network.args = {"task": "detect", "imgsz": max(size)}
        buffer = io.BytesIO()
        torch.save({"model": network, "train_args": network.args}, buffer)
        return buffer.getvalue()


def read_layout(name: str) -> Layout:
    """Parse the ultralytics YAML `name`, which is a path or one of its stock models."""
    return {key: value for key, value in tasks.yaml_model_load(name).items() if key != "yaml_file"}


def check_layout_is_usable(model: str, layout: Layout) -> None:
    """Raise `InputError` unless `layout` is a plain detector whose strides fit inputs that are multiples of 32."""
    head_name = layout["head"][-1][2]
    if head_name not in DETECTION_HEADS:
        raise InputError(f"{model}: its head is {head_name}; expected one of {', '.join(DETECTION_HEADS)}")
    strides = getattr(Yolo(model, None, layout=layout).net, "stride", [MAX_STRIDE])
    if max(strides) > MAX_STRIDE:
        raise InputError(f"{model}: its largest stride is {max(strides):g}, and the limit is {MAX_STRIDE}")


def _select_smoke_class(weights: Weights, single_class_weights: Weights, class_names: dict[int, str]) -> Weights:
    """Keep the smoke class's row of every tensor that has one row per class."""
    indices = [index for index, name in class_names.items() if name.casefold() == "smoke"]
    selected = dict(weights)
    for name, expected in single_class_weights.items():
        is_per_class = name in weights and weights[name].shape == (len(class_names), *expected.shape[1:])
        if indices and is_per_class and expected.shape[:1] == (1,):
            selected[name] = weights[name][indices[:1]]
    return selected


def read_checkpoint(path: str) -> tuple[Layout, Weights]:
    """Return the layout and float32 weights of the ultralytics checkpoint at `path`, for its smoke class if it has one.

    Raises `InputError` if it isn't a usable detector, or if weights outside its head wouldn't load.
    """
    network, _ = tasks.load_checkpoint(path)
    check_layout_is_usable(path, network.yaml)
    target = Yolo(path, None, layout=network.yaml).net
    expected_weights = target.state_dict()
    weights = {name: tensor.contiguous() for name, tensor in network.float().state_dict().items()}
    weights = _select_smoke_class(weights, expected_weights, network.names)
    unloaded_names = [
        name
        for name, expected in expected_weights.items()
        if name not in weights or weights[name].shape != expected.shape
    ]
    head_prefix = f"model.{len(target.model) - 1}."
    counts = f"{len(unloaded_names)} of {len(expected_weights)} tensors"
    if not all(name.startswith(head_prefix) for name in unloaded_names):
        raise InputError(f"{path}: {counts} are missing or have another shape; if it is fused, give the unfused one")
    if unloaded_names:
        logger.warning("%s: %s, all in its head, don't fit one class and start untrained", path, counts)
    return network.yaml, weights


def load_checkpoint_network(path: str) -> Callable[[Tensor], Tensor]:
    """Load the checkpoint at `path` with ultralytics, as a function that behaves like `Detector.forward`."""
    return partial(_predict_candidates, tasks.load_checkpoint(path)[0])
