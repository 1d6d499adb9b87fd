"""EfficientDet-D1 (Tan et al. 2020): a BiFPN of width 88 and depth 4 over up to five levels, with anchors."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert, box_iou, sigmoid_focal_loss

from plumeforge.models.backbones import Weights, create_feature_backbone
from plumeforge.models.detectors.base import (
    MAX_LOG_SCALE,
    Detector,
    compute_cell_centres,
    gather_boxes,
    get_valid_box_mask,
)

BIFPN_WIDTH = 88
BIFPN_DEPTH = 4
HEAD_DEPTH = 3
BACKBONE_LEVEL_COUNT = 3
MAX_LEVEL_COUNT = 5
MIN_LEVEL_SIDE = 4
FINEST_STRIDE = 8
FUSION_EPSILON = 1e-4
INITIAL_SCORE_LOGIT = -4.6  # A probability of 0.01.

ANCHOR_SCALES = [4 * 2 ** (index / 3) for index in range(3)]
ANCHOR_ASPECT_RATIOS = (0.5, 1, 2)
ANCHOR_SIZES = [(scale * ratio**0.5, scale / ratio**0.5) for scale in ANCHOR_SCALES for ratio in ANCHOR_ASPECT_RATIOS]
"""Width and height, in strides."""

MATCH_IOU = 0.5
BEST_IOU_FRACTION = 0.9
MIN_LOSS_NORMALISER = 4
FOCAL_ALPHA = 0.25
FOCAL_GAMMA = 1.5
HUBER_DELTA = 0.1
BOX_LOSS_WEIGHT = 50


def count_trainable_levels(crop_px: tuple[int, int]) -> int:
    """Return the number of levels that training on crops of `crop_px` can fit.

    A level of under `MIN_LEVEL_SIDE` cells is all border. Its normalisation then fails on a whole frame, whose every
    anchor there scores near 1.
    """
    sides = (math.ceil(min(crop_px) / (FINEST_STRIDE * 2**index)) for index in range(MAX_LEVEL_COUNT))
    return max(BACKBONE_LEVEL_COUNT, sum(side >= MIN_LEVEL_SIDE for side in sides))


def _create_separable_convolution(out_channels: int = BIFPN_WIDTH) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(BIFPN_WIDTH, BIFPN_WIDTH, 3, padding=1, groups=BIFPN_WIDTH, bias=False),
        nn.Conv2d(BIFPN_WIDTH, out_channels, 1),
    )


def _downsample_level(level: Tensor) -> Tensor:
    return F.max_pool2d(level, kernel_size=3, stride=2, padding=1)


def _match_anchors(boxes_BM4: Tensor, anchors_N4: Tensor) -> tuple[Tensor, Tensor]:
    """Return a (B, N) float mask of the positive anchors, and the index of each anchor's box."""
    iou_BMN = box_iou(boxes_BM4.flatten(0, 1), box_convert(anchors_N4, "cxcywh", "xyxy"))
    iou_BMN = iou_BMN.unflatten(0, boxes_BM4.shape[:2])
    # A plume smaller than every anchor still gets the ones that fit it best.
    min_iou = (BEST_IOU_FRACTION * iou_BMN.amax(-1, keepdim=True)).clamp(max=MATCH_IOU)
    is_match_BMN = (iou_BMN >= min_iou) & get_valid_box_mask(boxes_BM4)[..., None]
    matched_iou_BN, matched_box_index_BN = torch.where(is_match_BMN, iou_BMN, 0).max(dim=1)
    return (matched_iou_BN > 0).float(), matched_box_index_BN


def _encode_boxes(boxes_BN4: Tensor, anchors_N4: Tensor) -> Tensor:
    """Return the centre offsets and log scales of boxes relative to anchors. Both are given as centre and size."""
    centre_offsets = (boxes_BN4[..., :2] - anchors_N4[:, :2]) / anchors_N4[:, 2:]
    log_scales = (boxes_BN4[..., 2:].clamp(min=1) / anchors_N4[:, 2:]).log()
    return torch.cat([centre_offsets, log_scales], dim=-1)


class _FusionNode(nn.Module):
    """The paper's fast normalised fusion."""

    def __init__(self, input_count: int):
        super().__init__()
        self.shares = nn.Parameter(torch.ones(input_count))
        self.mix = nn.Sequential(nn.SiLU(), _create_separable_convolution(), nn.BatchNorm2d(BIFPN_WIDTH))

    def forward(self, *levels: Tensor) -> Tensor:
        weights = self.shares.relu() / (self.shares.relu().sum() + FUSION_EPSILON)
        return self.mix(sum(weights[index] * level for index, level in enumerate(levels)))


class _BiFPNLayer(nn.Module):
    """A top-down pass, then a bottom-up pass with skip connections from the inputs."""

    def __init__(self, level_count: int):
        super().__init__()
        self.down = nn.ModuleList(_FusionNode(2) for _ in range(level_count - 1))
        self.up = nn.ModuleList(_FusionNode(3 if index < level_count - 1 else 2) for index in range(1, level_count))

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        levels = list(inputs)
        for index in reversed(range(len(levels) - 1)):
            upsampled = F.interpolate(levels[index + 1], inputs[index].shape[-2:])
            levels[index] = self.down[index](inputs[index], upsampled)
        for index in range(1, len(levels)):
            skip_inputs = [inputs[index]] if index < len(levels) - 1 else []
            levels[index] = self.up[index - 1](*skip_inputs, levels[index], _downsample_level(levels[index - 1]))
        return levels


class _PredictionHead(nn.Module):
    """The levels share the convolutions, and each has its own normalisation."""

    def __init__(self, outputs_per_anchor: int, initial_bias: float, level_count: int):
        super().__init__()
        self.outputs_per_anchor = outputs_per_anchor
        self.layers = nn.ModuleList(_create_separable_convolution() for _ in range(HEAD_DEPTH))
        self.norms = nn.ModuleList(nn.BatchNorm2d(BIFPN_WIDTH) for _ in range(HEAD_DEPTH * level_count))
        self.out = _create_separable_convolution(outputs_per_anchor * len(ANCHOR_SIZES))
        nn.init.constant_(self.out.get_parameter("1.bias"), initial_bias)

    def forward(self, levels: list[Tensor]) -> Tensor:
        outputs = []
        for level_index, level in enumerate(levels):
            for layer_index, layer in enumerate(self.layers):
                norm = self.norms[HEAD_DEPTH * level_index + layer_index]
                level = F.silu(norm(layer(level)))
            outputs.append(self.out(level).permute(0, 2, 3, 1).reshape(len(level), -1, self.outputs_per_anchor))
        return torch.cat(outputs, dim=1).float()


class EfficientDet(Detector):
    """EfficientDet-D1's neck and heads on the timm backbone named `trunk`."""

    anchor_sizes: Tensor

    def __init__(self, trunk: str, weights: Weights | None = None, level_count: int = MAX_LEVEL_COUNT):
        super().__init__()
        self.description = {"model": "efficientdet-d1", "trunk": trunk, "layout": {"level_count": level_count}}
        self.level_count = level_count
        self.trunk, feature_widths = create_feature_backbone(trunk, weights)
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, BIFPN_WIDTH, 1), nn.BatchNorm2d(BIFPN_WIDTH)) for width in feature_widths
        )
        self.neck = nn.Sequential(*(_BiFPNLayer(level_count) for _ in range(BIFPN_DEPTH)))
        self.scores = _PredictionHead(1, INITIAL_SCORE_LOGIT, level_count)
        self.offsets = _PredictionHead(4, 0.0, level_count)
        self.register_buffer("anchor_sizes", torch.tensor(ANCHOR_SIZES), persistent=False)

    def get_pretrained_parameters(self) -> list[nn.Parameter]:
        return list(self.trunk.parameters())

    def _create_anchors(self, levels: list[Tensor]) -> Tensor:
        """Return the (N, 4) anchors of all `levels`, as centre and size in pixels."""
        anchors = []
        for index, level in enumerate(levels):
            stride = FINEST_STRIDE * 2**index
            centres = compute_cell_centres(level.shape[-2], level.shape[-1], stride, level.device)[:, None]
            sizes = self.anchor_sizes * stride
            anchors.append(torch.cat(torch.broadcast_tensors(centres, sizes), dim=-1).reshape(-1, 4))
        return torch.cat(anchors)

    def _predict_anchors(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return offsets (B, N, 4), logits (B, N) and anchors (N, 4)."""
        levels = [lateral(features) for lateral, features in zip(self.laterals, self.trunk(images), strict=True)]
        while len(levels) < self.level_count:
            levels.append(_downsample_level(levels[-1]))
        levels = self.neck(levels)
        return self.offsets(levels), self.scores(levels)[..., 0], self._create_anchors(levels)

    def forward(self, images: Tensor) -> Tensor:
        offsets_BN4, logits_BN, anchors_N4 = self._predict_anchors(images)
        centres = anchors_N4[:, :2] + offsets_BN4[..., :2] * anchors_N4[:, 2:]
        half_sizes = offsets_BN4[..., 2:].clamp(max=MAX_LOG_SCALE).exp() * anchors_N4[:, 2:] / 2
        return torch.cat([centres - half_sizes, centres + half_sizes, logits_BN.sigmoid()[..., None]], dim=-1)

    def compute_losses(self, images: Tensor, boxes_BM4: Tensor) -> dict[str, Tensor]:
        offsets_BN4, logits_BN, anchors_N4 = self._predict_anchors(images)
        positive_BN, matched_box_index_BN = _match_anchors(boxes_BM4, anchors_N4)
        target_boxes_BN4 = gather_boxes(box_convert(boxes_BM4, "xyxy", "cxcywh"), matched_box_index_BN)
        target_offsets_BN4 = _encode_boxes(target_boxes_BN4, anchors_N4)

        normaliser_B = positive_BN.sum(1).clamp(min=MIN_LOSS_NORMALISER)
        score_loss_BN = sigmoid_focal_loss(logits_BN, positive_BN, alpha=FOCAL_ALPHA, gamma=FOCAL_GAMMA)
        box_loss_BN = F.huber_loss(offsets_BN4, target_offsets_BN4, reduction="none", delta=HUBER_DELTA).mean(-1)
        return {
            "score": (score_loss_BN.sum(1) / normaliser_B).mean(),
            "box": BOX_LOSS_WEIGHT * ((box_loss_BN * positive_BN).sum(1) / normaliser_B).mean(),
        }
