"""The detector interface, and the learner that trains any detector."""

from collections import defaultdict
from typing import Any, NamedTuple, NotRequired, TypedDict

import torch
from torch import Tensor, nn

from plumeforge.models.color_jitter import apply_color_jitter
from plumeforge.models.learning import (
    WARMUP_FRACTION,
    Learner,
    Phases,
    get_trainable_parameters,
    get_warmup_cosine_factor,
)

WEIGHT_DECAY = 0.02
ADAM_BETAS = (0.9, 0.98)
MAX_LOG_SCALE = 4  # Bounds a predicted log size, so that its exponential cannot overflow.


class DetectorDescription(TypedDict):
    """The arguments of `build_detector` that rebuild a detector. They are stored in `model.json`."""

    model: str
    trunk: str | None
    layout: NotRequired[dict[str, Any]]
    history: NotRequired[bool]


class DetectionBatch(NamedTuple):
    images: Tensor
    boxes_BM4: Tensor
    """x0, y0, x1, y1 in pixels. Rows without area are padding."""
    jitter_BF6: Tensor = torch.empty(0)
    """The colour jitter of each RGB frame in `images`. If it is empty, there is none."""

    def augment_images(self) -> Tensor:
        """Return the (B, 3 F, H, W) `images` with their jitter, in 8-bit levels, on the device that they are on."""
        if not self.jitter_BF6.numel():
            return self.images
        pixels_BHWF3 = self.images.permute(0, 2, 3, 1).unflatten(3, (-1, 3))
        jittered = apply_color_jitter(pixels_BHWF3, self.jitter_BF6[:, None, None])
        return ((255 * jittered).round() / 255).flatten(3).permute(0, 3, 1, 2)


class Detector(nn.Module):
    """Takes (B, 3, H, W) RGB in [0, 1], with H and W multiples of 32. Attribute names are stored weight keys."""

    description: DetectorDescription
    warmup_fraction = WARMUP_FRACTION
    """The fraction of the steps over which the learning rate rises."""

    def forward(self, images: Tensor) -> Tensor:
        """Return (B, N, 5) candidates before NMS: x0, y0, x1, y1 in pixels, and a score."""
        raise NotImplementedError

    def compute_losses(self, images: Tensor, boxes_BM4: Tensor) -> dict[str, Tensor]:
        """Return named losses, averaged over `images`. Rows of `boxes_BM4` without area are padding."""
        raise NotImplementedError

    def get_pretrained_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that train at the backbone's learning rate."""
        raise NotImplementedError


def get_valid_box_mask(boxes_BM4: Tensor) -> Tensor:
    """Return a (B, M) mask of the boxes that are not padding."""
    return (boxes_BM4[..., 2:] > boxes_BM4[..., :2]).all(dim=-1)


def gather_boxes(boxes_BM4: Tensor, box_index_BN: Tensor) -> Tensor:
    """Return the (B, N, 4) boxes that `box_index_BN` selects in each image."""
    return boxes_BM4.gather(1, box_index_BN[..., None].expand(-1, -1, 4))


def compute_cell_centres(height: int, width: int, stride: float, device: torch.device) -> Tensor:
    """Return the (height * width, 2) centres of a feature map's cells, as x, y in input pixels."""
    y, x = torch.meshgrid(torch.arange(height, device=device), torch.arange(width, device=device), indexing="ij")
    return (torch.stack([x, y], dim=-1).reshape(-1, 2) + 0.5) * stride


class DetectorLearner(Learner[DetectionBatch]):
    """Trains a detector with AdamW. Pretrained parameters use `backbone_lr_factor` times `learning_rate`."""

    image_fields = ("images",)
    max_gradient_norm = 5.0
    supports_cuda_graphs = True

    def __init__(self, detector: Detector, learning_rate: float, backbone_lr_factor: float):
        self.detector = detector
        self.learning_rate = learning_rate
        self.backbone_lr_factor = backbone_lr_factor
        self.networks = nn.ModuleDict({"detector": detector})

    def create_optimisers(self) -> dict[str, torch.optim.Optimizer]:
        pretrained_parameters = set(self.detector.get_pretrained_parameters())
        parameters_by_kind = defaultdict(list)
        for parameter in get_trainable_parameters(self.detector):
            is_pretrained = parameter in pretrained_parameters
            is_decayed = parameter.ndim > 1  # Not biases or normalisation gains.
            parameters_by_kind[is_pretrained, is_decayed].append(parameter)
        groups = [
            {
                "params": parameters,
                "lr": self.learning_rate * (self.backbone_lr_factor if is_pretrained else 1),
                "weight_decay": WEIGHT_DECAY if is_decayed else 0.0,
            }
            for (is_pretrained, is_decayed), parameters in parameters_by_kind.items()
        ]
        return {"detector": torch.optim.AdamW(groups, betas=ADAM_BETAS)}

    def get_lr_factor(self, progress: float) -> float:
        return get_warmup_cosine_factor(progress, self.detector.warmup_fraction)

    def run_phases(self, batch: DetectionBatch, progress: float) -> Phases:
        yield "detector", self.detector.compute_losses(batch.augment_images(), batch.boxes_BM4)
