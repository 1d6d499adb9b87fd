"""Decoding image files to upright 8-bit RGB arrays, and encoding arrays."""

import io
import math
from contextlib import suppress
from datetime import datetime, tzinfo
from pathlib import Path

import cv2
import numpy as np
import pi_heif
from PIL import ExifTags, Image

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".avif"),
    *(".heic", ".heif", ".hif", ".jp2", ".ppm", ".pgm"),
)
FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "AVIF", "HEIF", "JPEG2000", "PPM")
MAX_PIXELS = 120_000_000
JPEG_START_MARKER = b"\xff\xd8"
JPEG_END_MARKER = b"\xff\xd9"
JPEG_PADDINGS = (b"\x55" * 256, b"\xaa" * 256)
JPEG_REDUCTION_FLAGS = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
}
EXIF_SEARCH_BYTES = 65_536
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pi_heif.register_heif_opener()


class UnreadableImageError(ValueError):
    """The message gives the cause. The caller adds the file name."""


def open_image(data: bytes, *, shrink: int = 1) -> tuple[Image.Image, tuple[int, int]]:
    """Decode `data` without applying its EXIF orientation, and return the image and its full (width, height).

    A JPEG is decoded up to `shrink` times smaller, which is faster.
    """
    try:
        try:
            return _load_image(data, shrink)
        except OSError:
            if not _is_jpeg_without_end_marker(data):
                raise
            return _load_image(data + JPEG_END_MARKER, shrink)
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"over the limit of {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableImageError("not a readable image") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's plugins raise many types on damaged data.
        raise UnreadableImageError(f"damaged image: {error}") from error


def _load_image(data: bytes, shrink: int) -> tuple[Image.Image, tuple[int, int]]:
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if image.format in ("JPEG", "MPO") and shrink > 1:
        image.draft(None, (math.ceil(width / shrink), math.ceil(height / shrink)))
        image.load()
        return image, (width, height)
    image.load()
    return image, image.size


def _is_jpeg_without_end_marker(data: bytes) -> bool:
    """Tell a JPEG that lacks only its end marker from a truncated one, whose pixels depend on the bytes appended."""
    if not data.startswith(JPEG_START_MARKER):
        return False
    first, second = (_load_image(data + padding + JPEG_END_MARKER, 1)[0].tobytes() for padding in JPEG_PADDINGS)
    return first == second


def get_exif_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, 1 to 8. Damaged EXIF data gives 1, as in image viewers."""
    if image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info:
        return 1
    with suppress(Exception):
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        if orientation in TRANSPOSE_BY_ORIENTATION:
            return int(orientation)
    return 1


def read_exif_time(path: Path, zone: tzinfo) -> float | None:
    """Return the Unix time of EXIF's DateTimeOriginal, in `zone` unless it has an offset. None if there is none."""
    with suppress(Exception), open(path, "rb") as file:
        header = file.read(EXIF_SEARCH_BYTES)
        if header.startswith(JPEG_START_MARKER) and b"Exif" not in header:
            return None
        # PNG's own getexif decodes the pixels, in search of EXIF data that follows them.
        tags = Image.Image.getexif(Image.open(file, formats=FORMATS)).get_ifd(ExifTags.IFD.Exif)
        date_and_clock = tags[ExifTags.Base.DateTimeOriginal].strip("\0 ")
        fraction = tags.get(ExifTags.Base.SubsecTimeOriginal, "").strip("\0 ") or "0"
        offset = tags.get(ExifTags.Base.OffsetTimeOriginal, "").strip("\0 :")
        timestamp = datetime.fromisoformat(
            f"{date_and_clock[:10].replace(':', '-')}{date_and_clock[10:]}.{fraction}{offset}"
        )
        return timestamp.replace(tzinfo=timestamp.tzinfo or zone).timestamp()
    return None


def open_with_exif_rotation(data: bytes, shrink: int = 1) -> Image.Image:
    image, _ = open_image(data, shrink=shrink)
    transpose = TRANSPOSE_BY_ORIENTATION.get(get_exif_orientation(image))
    return image if transpose is None else image.transpose(transpose)


def convert_to_rgb(image: Image.Image) -> np.ndarray:
    """Return (H, W, 3) uint8 pixels for an image of any mode and bit depth."""
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    try:
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except (ValueError, TypeError) as error:
        raise UnreadableImageError(f"unsupported color mode {image.mode}: {error}") from error


def decode_image(data: bytes, shrink: int = 1) -> np.ndarray:
    """Decode `data` to upright (H, W, 3) uint8 RGB. A JPEG may be up to `shrink` times smaller."""
    return convert_to_rgb(open_with_exif_rotation(data, shrink))


def encode_jpeg(image: np.ndarray, quality: int = 92) -> bytes:
    """Encode (H, W, 3) uint8 RGB pixels."""
    bgr_image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr_image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def select_jpeg_reduction(max_reduction: float) -> int:
    """Return the largest factor up to `max_reduction` by which a JPEG decoder can shrink an image: 1, 2, 4 or 8."""
    return next((factor for factor in JPEG_REDUCTION_FLAGS if factor <= max_reduction), 1)


def decode_own_jpeg(data: bytes, shrink: int = 1) -> np.ndarray:
    """Decode what `encode_jpeg` wrote, as `decode_image` does. Without the checks it takes a third less time."""
    reduction = JPEG_REDUCTION_FLAGS.get(select_jpeg_reduction(shrink), 0)
    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB | reduction)
    if image is None:
        raise UnreadableImageError("damaged image")
    return image


def encode_png(image: np.ndarray) -> bytes:
    """Encode (H, W, 3) RGB, (H, W) grey, or (H, W) booleans as 0 and 255."""
    if image.dtype == bool:
        image = image * np.uint8(255)
    return cv2.imencode(".png", image[..., ::-1] if image.ndim == 3 else image)[1].tobytes()
