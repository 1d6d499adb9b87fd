"""The part of a synthetic frame's JPEG that differs from its background's, so that the rest is decoded only once.

JPEG codes each 16x16 block alone. A patch of whole blocks, over a background of the same quality, therefore gives
exactly the pixels of the whole frame's JPEG.
"""

import cv2
import numpy as np

from plumeforge.pipelines.imaging.codecs import encode_jpeg

BLOCK_PX = 16
MAX_PATCH_FRACTION = 0.6
"""The fraction of a frame's area above which a patch saves too little."""


def encode_patch(background: np.ndarray, image: np.ndarray, quality: int) -> tuple[bytes, list[int]] | None:
    """Return the JPEG and the x0, y0, x1, y1 of the blocks in which `image` differs from `background`.

    They have a margin of one block, since a decoder interpolates colour across blocks. Without a difference, the patch
    is empty. Returns None if it would be too large.
    """
    if image.shape != background.shape:
        return None
    height, width = image.shape[:2]
    left, top, changed_width, changed_height = cv2.boundingRect(cv2.absdiff(background, image).reshape(height, -1))
    if not changed_width:
        return b"", [0, 0, 0, 0]
    x0, y0 = (max(start // BLOCK_PX - 1, 0) * BLOCK_PX for start in (left // 3, top))
    x1 = min(((left + changed_width - 1) // 3 // BLOCK_PX + 2) * BLOCK_PX, width)
    y1 = min(((top + changed_height - 1) // BLOCK_PX + 2) * BLOCK_PX, height)
    if (x1 - x0) * (y1 - y0) > MAX_PATCH_FRACTION * width * height:
        return None
    return encode_jpeg(image[y0:y1, x0:x1], quality), [x0, y0, x1, y1]


def locate_patch(box: list[int], image_px: tuple[int, int], reduction: int) -> tuple[tuple[slice, slice], list[int]]:
    """Return the rows and columns of a decoded patch that equal the whole frame's, and the x, y at which they start.

    `box` and `image_px`, the frame's width and height, are at full size. The results are `reduction` times smaller.
    """
    margin = BLOCK_PX // 2 // reduction
    spans = []
    position = []
    for start, stop, size in zip(box[:2], box[2:], image_px, strict=True):
        offset = margin if start else 0
        spans.append(slice(offset, -margin if stop < size else None))
        position.append(start // reduction + offset)
    columns, rows = spans
    return (rows, columns), position
