"""The images on the review page: a camera's thumbnail, and the zoomed frames of an alarm's clip."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from plumeforge.pipelines.imaging.codecs import decode_image, encode_jpeg
from plumeforge.pipelines.imaging.resizing import resize_image, resize_to_max_side
from plumeforge.pipelines.monitoring.review import Box

THUMBNAIL_SIDE_PX = 480
# A JPEG of more bytes than this is large enough to be decoded at half size for its thumbnail.
SHRINK_ABOVE_BYTES = 150_000
ZOOM_WIDTH_PX = 640
# The zoom is this many times the alarm's box, and at least this fraction of the frame.
ZOOM_CONTEXT = 2.5
MIN_ZOOM_FRACTION = 0.2
JPEG_QUALITY = 85


def render_thumbnail(path: Path) -> bytes:
    """Return the image at `path` as a small JPEG."""
    image_bytes = path.read_bytes()
    pixels = decode_image(image_bytes, 2 if len(image_bytes) > SHRINK_ABOVE_BYTES else 1)
    return encode_jpeg(resize_to_max_side(pixels, THUMBNAIL_SIDE_PX), JPEG_QUALITY)


def compute_zoom_box(box: Box) -> Box:
    """Return the region around `box` that the loop shows. It has the frame's aspect ratio. Both are in fractions."""
    x0, y0, x1, y1 = box
    side = min(max(ZOOM_CONTEXT * max(x1 - x0, y1 - y0), MIN_ZOOM_FRACTION), 1.0)
    left = min(max((x0 + x1 - side) / 2, 0.0), 1 - side)
    top = min(max((y0 + y1 - side) / 2, 0.0), 1 - side)
    return left, top, left + side, top + side


def render_zoom_strip(paths: Sequence[Path], box: Box) -> bytes:
    """Return one JPEG with the zoom on `box` of every frame in `paths`, from top to bottom."""
    crops: list[np.ndarray] = []
    for path in paths:
        pixels = decode_image(path.read_bytes())
        height, width = pixels.shape[:2]
        x0, y0, x1, y1 = np.round(np.multiply(compute_zoom_box(box), (width, height, width, height))).astype(int)
        crop_height = len(crops[0]) if crops else round(ZOOM_WIDTH_PX * height / width)
        crops.append(resize_image(pixels[y0:y1, x0:x1], ZOOM_WIDTH_PX, crop_height))
    return encode_jpeg(np.vstack(crops), JPEG_QUALITY)
