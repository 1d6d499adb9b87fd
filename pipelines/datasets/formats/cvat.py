"""CVAT for images: one XML file of boxes, polygons, ellipses, masks and tags."""

from xml.etree.ElementTree import Element

from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.geometry import (
    create_ellipse,
    create_rectangle,
    decode_run_lengths,
    rotate_points,
    trace_outlines,
)
from plumeforge.pipelines.datasets.label_files import read_xml
from plumeforge.pipelines.datasets.labels import Annotation, Labels, LabelSource, Shape, parse_shape, parse_size


def _get_numbers(element: Element, *attributes: str) -> list[float]:
    return [float(element.attrib[attribute]) for attribute in attributes]


def _parse_mask(element: Element) -> Shape:
    left, top, width, height = map(int, _get_numbers(element, "left", "top", "width", "height"))
    mask = decode_run_lengths([int(run) for run in element.attrib["rle"].split(",")], height, width)
    return Shape(element.attrib["label"], [left, top, left + width, top + height], trace_outlines(mask, left, top))


def _parse_element(element: Element) -> Shape:
    if element.tag == "mask":
        return _parse_mask(element)
    if element.tag == "box":
        points = create_rectangle(*_get_numbers(element, "xtl", "ytl", "xbr", "ybr"))
    elif element.tag == "ellipse":
        points = create_ellipse(*_get_numbers(element, "cx", "cy", "rx", "ry"))
    elif "points" in element.attrib:
        points = [float(value) for value in element.attrib["points"].replace(";", ",").split(",")]
    else:
        raise ValueError(f"a {element.tag} is not supported")
    points = rotate_points(points, float(element.get("rotation", 0)))
    return Shape(element.attrib["label"], points, [points] if element.tag in ("polygon", "ellipse") else [])


def read_labels(source: LabelSource) -> Labels | None:
    labels = None
    for path, root in source.parse_documents(".xml", read_xml, lambda root: root.tag == "annotations"):
        if root.find("track") is not None:
            raise InputError(f"{path}: holds video tracks; export the task as 'CVAT for images'")
        labels = labels or Labels()
        labels.declared_classes.update(name.text or "" for name in root.iterfind("meta//label/name"))
        for image in root.findall("image"):
            with source.record_errors(path, image.get("name")):
                elements = [element for element in image if element.tag != "tag"]
                annotation = Annotation(
                    shapes=[parse_shape(element.get("label"), _parse_element, element) for element in elements],
                    size=parse_size(image.get("width"), image.get("height")),
                    tags=[element.attrib["label"] for element in image.findall("tag")],
                )
                labels.add_annotation(source.matcher.find_image(path, image.attrib["name"]), annotation)
    return labels
