"""COCO: one JSON file for many images, with boxes, polygons or run-length masks."""

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pycocotools.mask

from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.frames import Frame, compute_bounding_box
from plumeforge.pipelines.datasets.geometry import check_mask_size, decode_run_lengths, trace_outlines
from plumeforge.pipelines.datasets.label_files import PARSE_ERRORS, describe_error, read_json
from plumeforge.pipelines.datasets.labels import Annotation, Labels, LabelSource, Shape, parse_shape, parse_size
from plumeforge.pipelines.outputs import OutputDirectory

IMAGE_DIRECTORY = "images"
SMOKE_CATEGORY_ID = 1


def _normalize_id(value: object) -> str:
    """Make 1, 1.0 and "1" the same identifier."""
    return str(value).removesuffix(".0")


def _decode_segmentation(segmentation: dict[str, Any]) -> np.ndarray:
    height, width = map(int, segmentation["size"])
    if isinstance(segmentation["counts"], list):
        return decode_run_lengths(segmentation["counts"], width, height).T  # COCO's runs go down the columns.
    check_mask_size(height, width)
    return pycocotools.mask.decode({"size": [height, width], "counts": segmentation["counts"]})


def _parse_annotation(record: dict[str, Any], name: str | None) -> Shape:
    if name is None:
        raise ValueError(f"category_id {record.get('category_id')} is not among the categories")
    segmentation = record.get("segmentation") or []
    if isinstance(segmentation, dict):
        mask = _decode_segmentation(segmentation)
        outlines = trace_outlines(mask)
        points = compute_bounding_box(mask)
    else:
        polygons = segmentation if all(isinstance(polygon, list) for polygon in segmentation) else [segmentation]
        outlines = [[float(value) for value in polygon] for polygon in polygons if polygon]
        points = [value for outline in outlines for value in outline]
    if record.get("bbox"):
        x, y, width, height = map(float, record["bbox"])
        points = [x, y, x + width, y + height]
    difficult = any(str(record.get(key)).lower() in ("1", "1.0", "true") for key in ("difficult", "iscrowd"))
    return Shape(name, points, outlines, difficult)


def _read_document(source: LabelSource, path: Path, document: dict[str, Any], labels: Labels) -> None:
    names = {_normalize_id(category["id"]): str(category["name"]) for category in document["categories"]}
    labels.declared_classes.update(names.values())
    records_by_image = defaultdict(list)
    for record in document["annotations"]:
        records_by_image[_normalize_id(record["image_id"])].append(record)
    image_ids = [_normalize_id(image["id"]) for image in document["images"]]
    if image_ids and records_by_image and records_by_image.keys().isdisjoint(image_ids):
        raise ValueError("no annotation's image_id is the id of an image")
    for image_id, image in zip(image_ids, document["images"], strict=True):
        file_name = str(image["file_name"])
        with source.record_errors(path, file_name):
            shapes = []
            for record in records_by_image[image_id]:
                name = names.get(_normalize_id(record.get("category_id")))
                shapes.append(parse_shape(name, _parse_annotation, record, name))
            size = parse_size(image.get("width"), image.get("height"))
            labels.add_annotation(source.matcher.find_image(path, file_name), Annotation(shapes, size))


def _is_coco(document: object) -> bool:
    return isinstance(document, dict) and "images" in document and "categories" in document


def read_labels(source: LabelSource) -> Labels | None:
    labels = None
    for path, document in source.parse_documents(".json", read_json, _is_coco):
        labels = labels or Labels()
        try:
            _read_document(source, path, document, labels)
        except PARSE_ERRORS as error:
            raise InputError(f"{path}: not valid COCO: {describe_error(error)}") from error
    return labels


def write_labels(frames: Iterable[Frame], output_directory: OutputDirectory) -> None:
    images = []
    annotations: list[dict[str, object]] = []
    for image_id, frame in enumerate(frames, 1):
        images.append({"id": image_id, "file_name": frame.name, "width": frame.width, "height": frame.height})
        for (x0, y0, x1, y1), difficult in zip(frame.boxes, frame.difficult, strict=True):
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": SMOKE_CATEGORY_ID,
                    "bbox": [x0, y0, x1 - x0, y1 - y0],
                    "area": (x1 - x0) * (y1 - y0),
                    "iscrowd": int(difficult),
                    "difficult": int(difficult),
                    "segmentation": frame.polygons if len(frame.boxes) == 1 else [],
                }
            )
    categories = [{"id": SMOKE_CATEGORY_ID, "name": "smoke"}]
    document = {"info": {}, "licenses": [], "categories": categories, "images": images, "annotations": annotations}
    output_directory.write_file("annotations.json", json.dumps(document))
