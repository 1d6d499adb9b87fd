"""Contact sheets that show a network's outputs during training."""

import numpy as np
import torch
from torch import Tensor

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.pipelines.imaging.codecs import encode_jpeg
from plumeforge.pipelines.imaging.drawing import draw_contact_sheet
from plumeforge.pipelines.imaging.resizing import resize_image

GRID_COLUMN_COUNT = 8
GRID_CELL_PX = 160


def draw_image_grid(rows: list[Tensor]) -> np.ndarray:
    """Draw a contact sheet from `rows`, each a (B, 3, H, W) batch in [0, 1]."""
    pixels = (torch.cat(rows).clamp(0, 1) * 255).round().byte()
    images = pixels.permute(0, 2, 3, 1).cpu().contiguous().numpy()
    return draw_contact_sheet((resize_image(image, GRID_CELL_PX, GRID_CELL_PX) for image in images), len(rows[0]))


def write_preview(context: StageContext, step: int, image: np.ndarray) -> None:
    """Write the (H, W, 3) uint8 `image` to the stage's output, as the preview of `step`."""
    (context.output_path / f"samples-{step:07d}.jpg").write(encode_jpeg(image))
