"""Drawing boxes and contact sheets."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageDraw

from plumeforge.pipelines.imaging.resizing import resize_to_max_side

TRUE_BOX_COLOUR = (60, 230, 90)
DETECTION_COLOUR = (255, 60, 50)
IMAGE_WIDTH_PER_LINE_WIDTH = 400
CELL_BORDER_PX = 1

Box = Sequence[float]
"""x0, y0, x1, y1 in pixels, and optionally a score."""


def draw_boxes(image: np.ndarray, true_boxes: Iterable[Box] = (), detections: Iterable[Box] = ()) -> np.ndarray:
    """Return a copy of the RGB `image` with `true_boxes` in green, and `detections` and their scores in red."""
    canvas = Image.fromarray(image)
    draw = ImageDraw.Draw(canvas)
    line_px = max(1, canvas.width // IMAGE_WIDTH_PER_LINE_WIDTH)
    for colour, boxes in ((TRUE_BOX_COLOUR, true_boxes), (DETECTION_COLOUR, detections)):
        for x0, y0, x1, y1, *score in boxes:
            draw.rectangle((x0 - line_px, y0 - line_px, x1 + line_px, y1 + line_px), outline=colour, width=line_px)
            if score:
                draw.text((x0, y0 - 2 * line_px), f"{score[0]:.2f}", colour, anchor="lb", font_size=10 + 4 * line_px)
    return np.asarray(canvas)


def draw_contact_sheet(images: Iterable[np.ndarray], column_count: int = 4, cell_px: int = 480) -> np.ndarray:
    """Arrange RGB `images` row by row in a white grid, each shrunk to at most `cell_px` a side."""
    thumbnails = [resize_to_max_side(image, cell_px) for image in images]
    cell_height = max(thumbnail.shape[0] for thumbnail in thumbnails) + 2 * CELL_BORDER_PX
    cell_width = max(thumbnail.shape[1] for thumbnail in thumbnails) + 2 * CELL_BORDER_PX
    row_count = math.ceil(len(thumbnails) / column_count)
    sheet = np.full((row_count * cell_height, min(column_count, len(thumbnails)) * cell_width, 3), 255, np.uint8)
    for index, thumbnail in enumerate(thumbnails):
        row, column = divmod(index, column_count)
        top = row * cell_height + CELL_BORDER_PX
        left = column * cell_width + CELL_BORDER_PX
        sheet[top : top + thumbnail.shape[0], left : left + thumbnail.shape[1]] = thumbnail
    return sheet
