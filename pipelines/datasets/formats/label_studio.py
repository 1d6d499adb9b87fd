"""Label Studio's JSON export: a list of tasks, with coordinates in percent of the image's size."""

import posixpath
import re
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from plumeforge.pipelines.datasets.geometry import create_ellipse, create_rectangle, rotate_points
from plumeforge.pipelines.datasets.label_files import read_json
from plumeforge.pipelines.datasets.labels import UNIT_SIZE, Annotation, Labels, LabelSource, Shape, parse_shape
from plumeforge.pipelines.imaging.codecs import IMAGE_SUFFIXES

UPLOAD_PREFIX = re.compile(r"^[\da-f]{8}-")
PERCENT = 100


def _parse_region(result: dict[str, Any], name: str | None) -> Shape:
    value = result["value"]
    if name is None:
        raise ValueError(f"a {result['type']} region has no label")
    if "rle" in value:
        raise ValueError("brush regions are not supported; export them as PNG masks")
    if "points" in value:
        polygon = [float(coordinate) / PERCENT for point in value["points"] for coordinate in point]
        return Shape(name, polygon, [polygon])
    # A rotation is about (x, y), and is defined in pixels.
    size = np.array([result.get("original_width") or 1, result.get("original_height") or 1], float)
    scale_x, scale_y = size / PERCENT
    x = float(value["x"]) * scale_x
    y = float(value["y"]) * scale_y
    is_ellipse = "radiusX" in value
    if is_ellipse:
        points = create_ellipse(x, y, float(value["radiusX"]) * scale_x, float(value["radiusY"]) * scale_y)
    elif "height" in value:
        points = create_rectangle(x, y, x + float(value["width"]) * scale_x, y + float(value["height"]) * scale_y)
    else:  # A key point.
        points = [x, y]
    points = rotate_points(points, float(value.get("rotation") or 0), (x, y))
    fractions = (np.reshape(points, (-1, 2)) / size).ravel().tolist()
    return Shape(name, fractions, [fractions] if is_ellipse else [])


def _parse_results(results: list[dict[str, Any]]) -> Annotation:
    annotation = Annotation(size=UNIT_SIZE)
    labelled_region_ids = {result.get("id") for result in results if result["type"].endswith("labels")}
    for result in results:
        value = result.get("value", {})
        is_region = not value.keys().isdisjoint({"x", "points", "rle"})
        if result["type"].endswith("labels"):
            names: list[str | None] = [str(name) for name in value[result["type"]]]
            annotation.shapes += [parse_shape(name, _parse_region, result, name) for name in names or [None]]
        elif is_region and result.get("id") not in labelled_region_ids:
            annotation.shapes.append(parse_shape(None, _parse_region, result, None))
        elif not is_region:
            annotation.tags += map(str, value.get("choices", []))
    return annotation


def _find_stated_path(source: LabelSource, task: dict[str, Any]) -> str | None:
    """Return the task's image path. An upload gets a random prefix, which the original file lacks."""
    for value in task["data"].values():
        url = urlsplit(str(value))
        path = parse_qs(url.query).get("d", [unquote(url.path)])[0]
        if path.lower().endswith(IMAGE_SUFFIXES):
            directory, file_name = posixpath.split(path)
            if source.matcher.has_image_stem(posixpath.splitext(file_name)[0]):
                return path
            return posixpath.join(directory, UPLOAD_PREFIX.sub("", file_name))
    return None


def _is_label_studio(document: object) -> bool:
    if not isinstance(document, list) or not document:
        return False
    return all(isinstance(task, dict) and isinstance(task.get("data"), dict) for task in document)


def read_labels(source: LabelSource) -> Labels | None:
    labels = None
    for path, tasks in source.parse_documents(".json", read_json, _is_label_studio):
        labels = labels or Labels()
        for task in tasks:
            with source.record_errors(path):
                stated_path = _find_stated_path(source, task)
                if stated_path is None:
                    raise ValueError(f"task {task.get('id')} names no image")
                with source.record_errors(path, stated_path):
                    submissions = task.get("annotations") or task.get("completions") or []
                    submissions = [submission for submission in submissions if not submission.get("was_cancelled")]
                    if not submissions:
                        raise ValueError("its task was skipped or is not annotated")
                    annotation = _parse_results(submissions[-1]["result"])
                    labels.add_annotation(source.matcher.find_image(path, stated_path), annotation)
    return labels
