"""Building a Frame from an image file and its annotation."""

import math
from pathlib import Path

import cv2

from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import Blob
from plumeforge.pipelines.class_names import SmokeClasses, is_clear_class, is_fire_class
from plumeforge.pipelines.datasets.formats.masks import extract_smoke_mask
from plumeforge.pipelines.datasets.frames import Frame, compute_bounding_box, hash_content
from plumeforge.pipelines.datasets.labels import UNIT_SIZE, Annotation, Shape
from plumeforge.pipelines.datasets.origins import FrameOrigin
from plumeforge.pipelines.datasets.scratch import write_scratch_file
from plumeforge.pipelines.imaging.codecs import convert_to_rgb, encode_png, get_exif_orientation, open_image

VALIDATION_SHRINK = 8
MAX_ASPECT_RATIO_ERROR = 0.02
MIRRORED_AXES_BY_ORIENTATION = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}
"""For the EXIF orientations that swap x and y: whether each upright axis is then mirrored."""


def load_frame(
    path: Path, name: str, origin: FrameOrigin, annotation: Annotation, classes: SmokeClasses
) -> tuple[Frame, list[str]]:
    """Decode, hash and label the image at `path`. Return the frame, and the errors of shapes that were left out.

    Raises ValueError or OSError if the image is unreadable, or if its faulty labels might hide smoke.
    """
    data = path.read_bytes()
    image, (width, height) = open_image(data, shrink=VALIDATION_SHRINK)
    orientation = get_exif_orientation(image)
    if orientation in MIRRORED_AXES_BY_ORIENTATION:
        width, height = height, width
    frame = Frame(
        name,
        Blob(StoragePath(str(path))),
        width,
        height,
        digest=hash_content(data),
        camera=origin.camera,
        site=origin.site,
        view=origin.view,
        sequence=origin.sequence,
        time=origin.time,
        seconds=origin.seconds,
        brightness=round(sum(cv2.mean(convert_to_rgb(image))) / 3, 1),
    )
    shape_errors = _add_shapes(frame, annotation, classes, orientation)
    class_names = annotation.list_class_names()
    if annotation.mask:
        class_names += _add_mask(frame, annotation.mask, annotation, classes)
    if frame.boxes:
        frame.label = "faint" if all(frame.difficult) else "smoke"
    elif any(tag in classes for tag in annotation.tags):
        frame.label = "smoke"
    _apply_stated_label(frame, origin.label, classes)
    has_fire = origin.fire_only or any(map(is_fire_class, [*class_names, origin.label or ""]))
    frame.fire_only = has_fire and frame.label == "clear"
    return frame, shape_errors


def _add_shapes(frame: Frame, annotation: Annotation, classes: SmokeClasses, orientation: int) -> list[str]:
    """Add the smoke shapes to `frame`, and return the errors of the invalid ones."""
    errors = []
    has_point = False
    for shape in annotation.shapes:
        if shape.name is not None and shape.name not in classes:
            continue
        if len(shape.points) == 2:  # A point marks smoke, but has no box.
            has_point = True
            continue
        try:
            _add_shape(frame, shape, annotation.size, orientation)
        except ValueError as error:
            errors.append(str(error))
    if not frame.boxes and (errors or has_point):
        raise ValueError(errors[0] if errors else "its smoke is marked only by a point, which has no box")
    return errors


def _add_shape(frame: Frame, shape: Shape, label_size: tuple[float, float] | None, orientation: int) -> None:
    if shape.error:
        raise ValueError(shape.error)
    xs, ys = _convert_to_pixels(shape.points, label_size, frame, orientation)
    box = [max(min(xs), 0.0), max(min(ys), 0.0), min(max(xs), float(frame.width)), min(max(ys), float(frame.height))]
    if box[0] >= box[2] or box[1] >= box[3]:
        raise ValueError("a smoke box is empty or outside the image")
    polygons = []
    for outline in shape.outlines:
        xs, ys = _convert_to_pixels(outline, label_size, frame, orientation)
        polygons.append([value for vertex in zip(xs, ys, strict=True) for value in vertex])
    frame.boxes.append(box)
    frame.difficult.append(shape.difficult)
    frame.polygons += polygons


def _convert_to_pixels(
    points: list[float], label_size: tuple[float, float] | None, frame: Frame, orientation: int
) -> tuple[list[float], list[float]]:
    """Convert x, y, x, y, ... on an image of `label_size` to the xs and ys on the upright frame."""
    if not points or len(points) % 2 or not all(map(math.isfinite, points)):
        raise ValueError("a shape's coordinates are not pairs of finite numbers")
    xs = [float(x) for x in points[0::2]]
    ys = [float(y) for y in points[1::2]]
    if label_size is None or label_size == (frame.width, frame.height):
        return xs, ys
    label_width, label_height = label_size
    aspect_ratio_error = abs(label_width / label_height * frame.height / frame.width - 1)
    if label_size == UNIT_SIZE or aspect_ratio_error < MAX_ASPECT_RATIO_ERROR:
        return [x / label_width * frame.width for x in xs], [y / label_height * frame.height for y in ys]
    if orientation in MIRRORED_AXES_BY_ORIENTATION and label_size == (frame.height, frame.width):
        # The labelling tool ignored the EXIF orientation.
        is_x_mirrored, is_y_mirrored = MIRRORED_AXES_BY_ORIENTATION[orientation]
        upright_xs = [frame.width - y for y in ys] if is_x_mirrored else ys
        upright_ys = [frame.height - x for x in xs] if is_y_mirrored else xs
        return upright_xs, upright_ys
    raise ValueError(
        f"its labels are for {label_width:g}x{label_height:g} pixels, but it has {frame.width}x{frame.height}"
    )


def _add_mask(frame: Frame, path: Path, annotation: Annotation, classes: SmokeClasses) -> list[str]:
    """Attach the smoke in the mask at `path` to `frame`, and return the class names in the mask."""
    if annotation.shapes and not frame.boxes and not annotation.mask_classes:
        return []  # The mask outlines the other objects.
    data = path.read_bytes()
    mask = extract_smoke_mask(data, annotation.mask_classes, classes, frame.boxes)
    if mask.pixels.shape != (frame.height, frame.width):
        mask_height, mask_width = mask.pixels.shape
        raise ValueError(f"its mask {path.name} is {mask_width}x{mask_height}, not {frame.width}x{frame.height}")
    if not mask.is_binary_file:
        data = encode_png(mask.pixels)
        path = write_scratch_file(data)
    frame.mask = Blob(StoragePath(str(path)))
    frame.digest += f"+{hash_content(data)}"
    if not frame.boxes and mask.pixels.any():
        frame.boxes = [compute_bounding_box(mask.pixels)]
        frame.difficult = [False]
    return mask.class_names


def _apply_stated_label(frame: Frame, label: str | None, classes: SmokeClasses) -> None:
    """Apply the label in `frames.csv`. It cannot make a frame with smoke boxes clear."""
    if label == "faint":
        frame.label = "faint"
        frame.difficult = [True] * len(frame.boxes)
    elif label and frame.label == "clear":
        if label in classes:
            frame.label = "smoke"
        elif not (is_clear_class(label) or is_fire_class(label)):
            raise ValueError(f"frames.csv labels it {label!r}; write smoke, faint or clear")
