"""The dataset table: what every reader produces, and every writer, trainer and metric consumes."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np

from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import Blob, Row, read_rows
from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.file_index import ReadError
from plumeforge.pipelines.imaging.codecs import UnreadableImageError, decode_image, open_with_exif_rotation

Label = Literal["smoke", "faint", "clear"]

MAX_DARK_BRIGHTNESS = 30
DIGEST_LENGTH = 24


@dataclass(slots=True)
class Frame:
    name: str
    """The path relative to the dataset's root."""
    image: Blob
    width: int
    height: int
    label: Label = "clear"
    boxes: list[list[float]] = field(default_factory=list)
    """x0, y0, x1, y1 in the upright image's pixels."""
    difficult: list[bool] = field(default_factory=list)
    polygons: list[list[float]] = field(default_factory=list)
    mask: Blob | None = None
    alpha: Blob | None = None
    """A synthetic plume's opacity where it is visible, cropped to its box."""
    digest: str = ""
    """The hash of the image file, followed by `+` and the hash of the mask if there is one."""
    camera: str | None = None
    site: str | None = None
    sequence: str | None = None
    time: float | None = None
    """Unix seconds."""
    seconds: float | None = None
    """Since the plume first showed. Only scoring may read it."""
    seed: int | None = None
    parameters: str | None = None
    """The parameters of a synthetic frame, as JSON."""
    view: str | None = None
    """One fixed framing of the camera."""
    fire_only: bool = False
    """Whether the frame is labelled with fire but no smoke. Its label is clear, but it is no reliable negative."""
    brightness: float | None = None
    """The mean level, 0 to 255, of a frame that was read from a dataset."""
    background_digest: str | None = None
    """The `digest` of the frame on which a synthetic one was made."""
    patch: Blob | None = None
    """The JPEG of `patch_box`, outside which a synthetic frame equals its background."""
    patch_box: list[int] = field(default_factory=list)
    quality: int | None = None
    """The JPEG quality of a synthetic frame and its patch."""

    def read_pixels(self, shrink: int = 1) -> np.ndarray:
        """Return (H, W, 3) uint8 RGB pixels. A JPEG may be up to `shrink` times smaller."""
        try:
            return decode_image(self.image.read(), shrink)
        except UnreadableImageError as error:
            raise InputError(f"{self.name}: {error}") from error

    @property
    def image_digest(self) -> str:
        """The digest of the image alone, without that of its mask."""
        return self.digest.partition("+")[0]

    @property
    def has_outline(self) -> bool:
        return bool(self.mask or self.alpha or self.polygons)

    @property
    def is_dark(self) -> bool:
        return self.brightness is not None and self.brightness < MAX_DARK_BRIGHTNESS

    def read_opacity(self) -> np.ndarray:
        """Return (H, W) uint8 opacity: the plume's alpha if it is known, else 255 inside its outline."""
        if self.mask:
            return decode_mask(self.mask.read()) * np.uint8(255)
        opacity = np.zeros((self.height, self.width), np.uint8)
        if self.alpha:
            x0, y0, x1, y1 = map(int, self.boxes[0])
            opacity[y0:y1, x0:x1] = np.asarray(open_with_exif_rotation(self.alpha.read()))
        for polygon in self.polygons:
            vertices = np.reshape(polygon, (-1, 2)).round().astype(np.int32)
            cv2.fillPoly(opacity, [vertices], (255,))
        return opacity

    def to_row(self) -> Row:
        """Return a table row in which each Blob is replaced by its bytes."""
        return {name: value.read() if isinstance(value, Blob) else value for name, value in _get_columns(self).items()}


@dataclass
class Dataset:
    root: Path
    format: str
    frames: list[Frame]
    problems: list[ReadError]
    classes: dict[str, int] = field(default_factory=dict)
    """The number of labels of each class, smoke or not."""


def _get_columns(frame: Frame) -> Row:
    return {column.name: getattr(frame, column.name) for column in fields(frame)}


def decode_mask(data: bytes) -> np.ndarray:
    """Decode a binary mask saved as 0/1, 0/255, a palette, a color or transparency, to (H, W) booleans."""
    image = open_with_exif_rotation(data)
    levels = np.asarray(image)
    if image.mode in ("RGBA", "LA"):
        has_transparency = levels[..., -1].min() == 0
        levels = levels[..., -1] if has_transparency else levels[..., :-1]
    if levels.ndim == 3:
        levels = levels.max(axis=2)
    return levels > (0 if image.mode == "P" else levels.max() / 2)


def compute_bounding_box(mask: np.ndarray) -> list[float]:
    """Return x0, y0, x1, y1 of the nonzero pixels of an (H, W) mask."""
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    return [float(x), float(y), float(x + width), float(y + height)]


def create_frame_row(name: str, data: bytes, image: np.ndarray, **columns: Any) -> Row:
    """Return the table row of a new frame, whose pixels `image` are encoded as `data`. `columns` are Frame fields."""
    height, width = image.shape[:2]
    frame = Frame(name, Blob(StoragePath("")), width, height, digest=hash_content(data), **columns)
    return _get_columns(frame) | {"image": data}


def hash_content(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGEST_LENGTH]


def read_stored_frames(*directories: StoragePath) -> Iterator[Frame]:
    """Yield the frames in the output directories of stages."""
    return (Frame(**row) for directory in directories for row in read_rows(directory))
