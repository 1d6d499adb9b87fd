"""Cutting a detector's crops out of cached images, on the device that holds them.

The host only chooses each example's images, window and augmentation. The same code runs on a CPU and on a GPU.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from plumeforge.cluster.training.batches import upload_array
from plumeforge.models.detectors.base import DetectionBatch
from plumeforge.pipelines.imaging.resizing import MAX_BILINEAR_REDUCTION


class Layer(NamedTuple):
    """(H, W, 3) uint8 pixels on the device, and the position of their top left corner in the image."""

    pixels: Tensor
    left: int = 0
    top: int = 0


type LayeredImage = list[Layer]
"""Opaque layers from the bottom up. Where there is none, the image is black."""


class CropPlan(NamedTuple):
    """One example, before any of its pixels are read."""

    images: list[LayeredImage]
    """The frame and, for a detector with history, its references."""
    window: tuple[int, int, int, int]
    """x0, y0, x1, y1 in the images' pixels."""
    is_flipped: bool
    boxes_M4: np.ndarray
    """In the pixels of the finished crop."""
    jitter_F6: np.ndarray


def composite_window(plan: CropPlan, device: torch.device) -> Tensor:
    """Return the (H, W, 3 F) float32 levels of the plan's F images in its window."""
    x0, y0, x1, y1 = plan.window
    canvas = torch.zeros(y1 - y0, x1 - x0, 3 * len(plan.images), device=device)
    for index, image in enumerate(plan.images):
        for pixels, left, top in image:
            visible_pixels = pixels[max(y0 - top, 0) : max(y1 - top, 0), max(x0 - left, 0) : max(x1 - left, 0)]
            height, width, _ = visible_pixels.shape
            row = max(top - y0, 0)
            column = max(left - x0, 0)
            canvas[row : row + height, column : column + width, 3 * index : 3 * index + 3] = visible_pixels
    return canvas


def _cut_crop(plan: CropPlan, crop_px: tuple[int, int], device: torch.device) -> Tensor:
    """Return the (1, 3 F, H, W) float32 crop of `plan`."""
    width, height = crop_px
    window_1CHW = composite_window(plan, device)[None].permute(0, 3, 1, 2)
    antialias = window_1CHW.shape[3] > MAX_BILINEAR_REDUCTION * width
    crop_1CHW = F.interpolate(window_1CHW, (height, width), mode="bilinear", antialias=antialias)
    return crop_1CHW.flip(3) if plan.is_flipped else crop_1CHW


def assemble_crops(plans: list[CropPlan], crop_px: tuple[int, int], device: torch.device) -> DetectionBatch:
    """Composite, resize and flip the crops of `plans` on `device`. The step applies their colour jitter."""
    crops_BCHW = torch.cat([_cut_crop(plan, crop_px, device) for plan in plans])
    return DetectionBatch(
        images=crops_BCHW.round_().byte().permute(0, 2, 3, 1),
        boxes_BM4=upload_array(np.stack([plan.boxes_M4 for plan in plans]), device),
        jitter_BF6=upload_array(np.stack([plan.jitter_F6 for plan in plans]), device),
    )
