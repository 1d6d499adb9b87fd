"""Pascal VOC: one XML file per image. Coordinates count pixels from 1, and include both ends."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path, PurePosixPath
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from plumeforge.pipelines.datasets.frames import Frame
from plumeforge.pipelines.datasets.label_files import read_xml
from plumeforge.pipelines.datasets.labels import Annotation, Labels, LabelSource, Shape, parse_shape, parse_size
from plumeforge.pipelines.datasets.manifest import read_dataset_format
from plumeforge.pipelines.outputs import OutputDirectory

IMAGE_DIRECTORY = "JPEGImages"
LABEL_DIRECTORY = "Annotations"
CORNERS = ("xmin", "ymin", "xmax", "ymax")
ZERO_BASED_DATASET_FORMAT = 1


def _get_class_name(element: Element) -> str | None:
    return (element.findtext("name") or "").strip() or None


def _parse_object(element: Element, first_pixel: int) -> Shape:
    name = _get_class_name(element)
    texts = [element.findtext(f"bndbox/{corner}") or "" for corner in CORNERS]
    if not name or not all(texts):
        raise ValueError("an object has no name or an incomplete bndbox")
    x0, y0, x1, y1 = (float(text.replace(",", ".")) for text in texts)
    points = [min(x0, x1) - first_pixel, min(y0, y1) - first_pixel, max(x0, x1), max(y0, y1)]
    difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    return Shape(name, points, difficult=difficult)


def _find_first_pixel(label_directory: Path) -> int:
    """Return the coordinate of the first pixel in the XML files of `label_directory`."""
    for directory in (label_directory, *label_directory.parents):
        if directory.name == LABEL_DIRECTORY and read_dataset_format(directory.parent) == ZERO_BASED_DATASET_FORMAT:
            return 0
    return 1


def read_labels(source: LabelSource) -> Labels | None:
    labels = None
    find_first_pixel = cache(_find_first_pixel)
    for path, root in source.parse_documents(".xml", read_xml, lambda root: root.tag == "annotation"):
        labels = labels or Labels()
        with source.record_errors(path):
            first_pixel = find_first_pixel(path.parent)
            shapes = [
                parse_shape(_get_class_name(element), _parse_object, element, first_pixel)
                for element in root.iter("object")
            ]
            size = parse_size(root.findtext("size/width"), root.findtext("size/height"))
            image = source.find_image_for_sidecar(path, root.findtext("filename"))
            labels.add_annotation(image, Annotation(shapes, size))
    return labels


def _add_children(parent: Element, **values: object) -> None:
    for tag, value in values.items():
        SubElement(parent, tag).text = str(value)


def _format_annotation(frame: Frame) -> bytes:
    root = Element("annotation")
    file_name = PurePosixPath(frame.name).name
    _add_children(root, filename="".join(filter(str.isprintable, file_name)))  # XML has no control characters.
    _add_children(SubElement(root, "size"), width=frame.width, height=frame.height, depth=3)
    for (x0, y0, x1, y1), difficult in zip(frame.boxes, frame.difficult, strict=True):
        element = SubElement(root, "object")
        _add_children(element, name="smoke", difficult=int(difficult))
        xmin = min(round(x0) + 1, frame.width)
        ymin = min(round(y0) + 1, frame.height)
        box = SubElement(element, "bndbox")
        _add_children(box, xmin=xmin, ymin=ymin, xmax=max(round(x1), xmin), ymax=max(round(y1), ymin))
    indent(root)
    return tostring(root, encoding="utf-8")


def write_labels(frames: Iterable[Frame], output_directory: OutputDirectory) -> None:
    lines = []
    for frame in frames:
        stem = PurePosixPath(frame.name).with_suffix("")
        output_directory.write_file(f"{LABEL_DIRECTORY}/{stem}.xml", _format_annotation(frame))
        lines.append(f"{stem}\n")
    output_directory.write_file("ImageSets/Main/trainval.txt", "".join(lines))
