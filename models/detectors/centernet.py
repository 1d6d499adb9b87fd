"""CenterNet with a centre heat map (Zhou et al. 2019, "Objects as Points").

Smoke has no sharp centre and its boxes are loose, so the heat map regresses a Gaussian shaped
like the box, and every cell under that Gaussian predicts the box.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plumeforge.models.backbones import Weights, create_feature_backbone
from plumeforge.models.detectors.base import (
    MAX_LOG_SCALE,
    Detector,
    compute_cell_centres,
    gather_boxes,
    get_valid_box_mask,
)

STRIDE = 8
NECK_WIDTH = 64
INITIAL_HEAT_LOGIT = -4.0
INITIAL_EDGE_DISTANCE_PX = 24
SIGMAS_PER_BOX_SIDE = 4
MIN_SIGMA_PX = 0.6 * STRIDE
MIN_FOREGROUND_HEAT = 0.05
BOX_LOSS_WEIGHT = 2
GIOU_EPSILON = 1e-7


def _compute_area(top_left: Tensor, bottom_right: Tensor) -> Tensor:
    width, height = (bottom_right - top_left).clamp(min=0).unbind(-1)
    return width * height


def compute_giou_loss(predicted_boxes: Tensor, target_boxes: Tensor) -> Tensor:
    """Return 1 - generalised IoU (Rezatofighi et al. 2019) for pairs of (..., 4) boxes.

    torchvision's version indexes by a mask, which synchronises with the GPU and prevents CUDA graph capture.
    """
    predicted_min, predicted_max = predicted_boxes.chunk(2, -1)
    target_min, target_max = target_boxes.chunk(2, -1)
    intersection = _compute_area(predicted_min.maximum(target_min), predicted_max.minimum(target_max))
    union = _compute_area(predicted_min, predicted_max) + _compute_area(target_min, target_max) - intersection
    hull = _compute_area(predicted_min.minimum(target_min), predicted_max.maximum(target_max))
    return 1 - intersection / (union + GIOU_EPSILON) + (hull - union) / (hull + GIOU_EPSILON)


def render_gaussians(boxes_BM4: Tensor, centres_N2: Tensor) -> Tensor:
    """Return each box's Gaussian at the cell centres as (B, M, N), with a peak of 1. Padding gives zeros."""
    top_left = boxes_BM4[:, :, None, :2]
    bottom_right = boxes_BM4[:, :, None, 2:]
    sigma = ((bottom_right - top_left) / SIGMAS_PER_BOX_SIDE).clamp(min=MIN_SIGMA_PX)
    offsets = (centres_N2 - (top_left + bottom_right) / 2) / sigma
    gaussians_BMN = torch.exp(-(offsets**2).sum(-1) / 2)
    peaks = gaussians_BMN.amax(-1, keepdim=True).clamp(min=1e-6)
    return gaussians_BMN / peaks * get_valid_box_mask(boxes_BM4)[..., None]


def compute_quality_focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the elementwise focal loss for soft `targets` in [0, 1]: cross-entropy times the squared error."""
    cross_entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return cross_entropy * (logits.sigmoid() - targets) ** 2


class CenterNet(Detector):
    """A feature pyramid on the timm backbone named `trunk`, and one head at stride 8."""

    cells_per_plume = 4.0  # The loss weight of a plume of any size, in background cells.

    def __init__(self, trunk: str, weights: Weights | None = None):
        super().__init__()
        self.description = {"model": "centernet", "trunk": trunk}
        self.trunk, feature_widths = create_feature_backbone(trunk, weights)
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, NECK_WIDTH, 1, bias=False), nn.BatchNorm2d(NECK_WIDTH))
            for width in feature_widths
        )
        self.mixers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(NECK_WIDTH, NECK_WIDTH, 3, padding=1), nn.ReLU()) for _ in feature_widths
        )
        self.head = nn.Conv2d(NECK_WIDTH, 5, 3, padding=1)  # Four log distances to the box's edges, and a heat logit.
        nn.init.normal_(self.head.weight, std=0.01)
        self.head.bias = nn.Parameter(torch.tensor([0, 0, 0, 0, INITIAL_HEAT_LOGIT]))

    def get_pretrained_parameters(self) -> list[nn.Parameter]:
        return list(self.trunk.parameters())

    def _merge_pyramid(self, feature_maps: list[Tensor]) -> Tensor:
        """Merge `feature_maps` from the coarsest to the finest."""
        merged = self.mixers[-1](self.laterals[-1](feature_maps[-1]))
        for index in reversed(range(len(feature_maps) - 1)):
            level = self.laterals[index](feature_maps[index])
            merged = self.mixers[index](level + F.interpolate(merged, level.shape[-2:]))
        return merged

    def _predict_cells(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return boxes (B, N, 4), heat logits (B, N) and cell centres (N, 2)."""
        features = self._merge_pyramid(self.trunk(images))
        height = images.shape[-2] // STRIDE
        width = images.shape[-1] // STRIDE
        if features.shape[-2:] != (height, width):  # A transformer's patches have their own stride.
            features = F.interpolate(features, (height, width), mode="bilinear")
        outputs_BN5 = self.head(features).flatten(2).transpose(1, 2).float()
        centres_N2 = compute_cell_centres(height, width, STRIDE, images.device)
        distances_BN4 = outputs_BN5[..., :4].clamp(max=MAX_LOG_SCALE).exp() * INITIAL_EDGE_DISTANCE_PX
        boxes_BN4 = torch.cat([centres_N2 - distances_BN4[..., :2], centres_N2 + distances_BN4[..., 2:]], dim=-1)
        return boxes_BN4, outputs_BN5[..., 4], centres_N2

    def forward(self, images: Tensor) -> Tensor:
        boxes_BN4, logits_BN, _ = self._predict_cells(images)
        return torch.cat([boxes_BN4, logits_BN.sigmoid()[..., None]], dim=-1)

    def compute_losses(self, images: Tensor, boxes_BM4: Tensor) -> dict[str, Tensor]:
        predicted_boxes_BN4, logits_BN, centres_N2 = self._predict_cells(images)
        gaussians_BMN = render_gaussians(boxes_BM4, centres_N2)
        heat_BN, matched_box_index_BN = gaussians_BMN.max(dim=1)
        plume_area_BN = gaussians_BMN.sum(-1).gather(1, matched_box_index_BN).clamp(min=1)

        cell_weight_BN = torch.where(heat_BN > MIN_FOREGROUND_HEAT, self.cells_per_plume / plume_area_BN, 1.0)
        heat_loss_BN = compute_quality_focal_loss(logits_BN, heat_BN) * cell_weight_BN
        target_boxes_BN4 = gather_boxes(boxes_BM4, matched_box_index_BN)
        box_loss_BN = compute_giou_loss(predicted_boxes_BN4, target_boxes_BN4) * heat_BN**2 / plume_area_BN
        return {"heat": heat_loss_BN.sum(1).mean(), "box": BOX_LOSS_WEIGHT * box_loss_BN.sum(1).mean()}
