"""A detector and a smoke source of one's own. With this directory on PYTHONPATH:

plumeforge run lookouts --out DIR data.root=DATA detector.model=own_methods:GridDetector
plumeforge run lookouts --out DIR data.root=DATA 'generators=[own_methods:FlatSmoke]'
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plumeforge.models.backbones import Weights, create_feature_backbone
from plumeforge.models.detectors.base import Detector, compute_cell_centres
from plumeforge.pipelines.imaging.scenes import Scene
from plumeforge.pipelines.synthesis.dataset import PaintedPlume, Synthesiser
from plumeforge.pipelines.synthesis.placement import Placement


class GridDetector(Detector):
    """Classifies the cells of a feature map, and reports a box of two cells' width around each."""

    def __init__(self, trunk: str, weights: Weights | None):
        super().__init__()
        self.backbone, feature_widths = create_feature_backbone(trunk, weights)
        self.head = nn.Conv2d(feature_widths[1], 1, 3, padding=1)

    def _predict_cells(self, images: Tensor) -> tuple[Tensor, Tensor, int]:
        logits = self.head(self.backbone(images)[1]).float()
        height, width = logits.shape[-2:]
        stride = images.shape[-1] // width
        return logits.flatten(1), compute_cell_centres(height, width, stride, images.device), stride

    def forward(self, images: Tensor) -> Tensor:
        logits_BN, centres_N2, stride = self._predict_cells(images)
        boxes_BN4 = torch.cat([centres_N2 - stride, centres_N2 + stride], dim=1).expand(len(images), -1, -1)
        return torch.cat([boxes_BN4, logits_BN.sigmoid()[..., None]], dim=2)

    def compute_losses(self, images: Tensor, boxes_BM4: Tensor) -> dict[str, Tensor]:
        logits_BN, centres_N2, _ = self._predict_cells(images)
        is_inside_BMN2 = (centres_N2 > boxes_BM4[:, :, None, :2]) & (centres_N2 < boxes_BM4[:, :, None, 2:])
        return {"cells": F.binary_cross_entropy_with_logits(logits_BN, is_inside_BMN2.all(dim=3).any(dim=1).float())}

    def get_pretrained_parameters(self) -> list[nn.Parameter]:
        return list(self.backbone.parameters())


class FlatSmoke(Synthesiser):
    """Fills a simulated plume's shape with one random grey."""

    def paint_plume(
        self, image: np.ndarray, scene: Scene, layers: np.ndarray, placement: Placement, rng: np.random.Generator
    ) -> PaintedPlume:
        background = image[placement.get_window(image.shape)]
        alpha = placement.resample_to_window(layers[..., -1], image.shape)
        grey_level = rng.uniform(150, 230)
        pixels = background + alpha[..., None] * (grey_level - background)
        return PaintedPlume(pixels.round().astype(np.uint8), alpha, {"grey_level": grey_level})
