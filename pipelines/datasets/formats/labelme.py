"""Labelme: one JSON file of shapes per image."""

import base64
import math
from typing import Any

from plumeforge.pipelines.datasets.frames import decode_mask
from plumeforge.pipelines.datasets.geometry import create_ellipse, trace_outlines
from plumeforge.pipelines.datasets.label_files import read_json
from plumeforge.pipelines.datasets.labels import Annotation, Labels, LabelSource, Shape, parse_shape, parse_size


def _parse_record(record: dict[str, Any]) -> Shape:
    name = str(record["label"])
    shape_type = str(record.get("shape_type") or "polygon").lower()
    points = [float(value) for point in record["points"] for value in point]
    if shape_type == "mask":
        mask = decode_mask(base64.b64decode(record["mask"]))
        return Shape(name, points, trace_outlines(mask, points[0], points[1]))
    if shape_type == "circle":
        radius = math.dist(points[:2], points[2:])
        points = create_ellipse(points[0], points[1], radius, radius)
    return Shape(name, points, [points] if shape_type in ("polygon", "circle") else [])


def _is_labelme(document: object) -> bool:
    return isinstance(document, dict) and "shapes" in document


def read_labels(source: LabelSource) -> Labels | None:
    labels = None
    for path, document in source.parse_documents(".json", read_json, _is_labelme):
        labels = labels or Labels()
        with source.record_errors(path):
            annotation = Annotation(
                shapes=[parse_shape(record.get("label"), _parse_record, record) for record in document["shapes"]],
                size=parse_size(document.get("imageWidth"), document.get("imageHeight")),
                tags=[name for name, is_set in (document.get("flags") or {}).items() if is_set],
            )
            labels.add_annotation(source.find_image_for_sidecar(path, document.get("imagePath")), annotation)
    return labels
