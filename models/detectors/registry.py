"""The detectors by name."""

from typing import Any

from plumeforge.models.backbones import Weights
from plumeforge.models.detectors.base import Detector
from plumeforge.models.detectors.centernet import CenterNet
from plumeforge.models.detectors.efficientdet import EfficientDet
from plumeforge.models.detectors.history import HistoryCenterNet

NATIVE_DETECTORS = {"centernet": CenterNet, "efficientdet-d1": EfficientDet}
ULTRALYTICS_HEADS = ("yolo", "yolov4", "rtdetr-r18")
BACKBONE_DETECTORS = (*NATIVE_DETECTORS, *ULTRALYTICS_HEADS)


def build_detector(
    model: str,
    trunk: str | None = None,
    layout: dict[str, Any] | None = None,
    weights: Weights | None = None,
    history: bool = False,
) -> Detector:
    """Build a detector from the keys of its `description`.

    Args:
        model: One of `BACKBONE_DETECTORS`, or the name of an ultralytics YAML or checkpoint.
        trunk: The timm name of the backbone, for `BACKBONE_DETECTORS`.
        layout: The parsed ultralytics YAML, or the keyword arguments of one of `NATIVE_DETECTORS`. By default
            it follows from `model`.
        weights: Pretrained weights of the backbone, or of the ultralytics checkpoint.
        history: Whether the input holds two earlier frames too. Only `centernet` supports that.
    """
    if history:
        return HistoryCenterNet(str(trunk), weights)
    if model in NATIVE_DETECTORS:
        return NATIVE_DETECTORS[model](str(trunk), weights, **(layout or {}))
    from plumeforge.models.detectors.yolo import Yolo  # ultralytics takes a second to import.

    return Yolo(model, trunk, weights, layout)
