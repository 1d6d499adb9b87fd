"""Splitting a large frame into network-sized tiles."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from plumeforge.pipelines.imaging.resizing import resize_image

ZOOM_STEP = 3.0
# A zoom level is added only if the frame exceeds the last one by this fraction of a step.
ZOOM_STEP_SLACK = 0.2
TILE_OVERLAP = 0.15


class Tile(NamedTuple):
    """A network-sized crop of a scaled frame, padded with black at the right and the bottom."""

    pixels: np.ndarray
    offset_xy: np.ndarray
    """The top left corner in the scaled frame."""
    scale_xy: np.ndarray
    """The scaled frame's size over the original's."""

    def map_boxes_to_frame(self, boxes_N4: np.ndarray) -> np.ndarray:
        """Convert x0, y0, x1, y1 from the tile's pixels to the original frame's."""
        return (boxes_N4 + np.tile(self.offset_xy, 2)) / np.tile(self.scale_xy, 2)


def _get_tile_offsets(frame_length: int, tile_length: int) -> list[int]:
    max_offset = max(frame_length - tile_length, 0)
    tile_count = math.ceil(max_offset / (tile_length * (1 - TILE_OVERLAP))) + 1
    return np.linspace(0, max_offset, tile_count).round().astype(int).tolist()


def iterate_tiles(image: np.ndarray, tile_size: tuple[int, int]) -> Iterator[Tile]:
    """Yield the whole `image` shrunk to `tile_size` (width, height), then tiles of larger scales up to its own."""
    tile_width, tile_height = tile_size
    image_size = np.array(image.shape[1::-1])
    min_scale = min(1.0, *(tile_size / image_size))
    zoom_count = math.ceil(math.log(1 / min_scale, ZOOM_STEP) - ZOOM_STEP_SLACK)
    for scale in np.geomspace(min_scale, 1, zoom_count + 1):
        width, height = np.maximum(np.round(image_size * scale), 1).astype(int).tolist()
        scaled = resize_image(image, width, height) if scale < 1 else image
        for y in _get_tile_offsets(height, tile_height):
            for x in _get_tile_offsets(width, tile_width):
                crop = scaled[y : y + tile_height, x : x + tile_width]
                bottom_padding = tile_height - crop.shape[0]
                right_padding = tile_width - crop.shape[1]
                pixels = cv2.copyMakeBorder(crop, 0, bottom_padding, 0, right_padding, cv2.BORDER_CONSTANT)
                yield Tile(pixels, np.array([x, y]), np.array([width, height]) / image_size)
