"""CSV files with one box per row, such as Roboflow's TensorFlow export."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from plumeforge.errors import InputError
from plumeforge.pipelines.datasets import frames_csv
from plumeforge.pipelines.datasets.csv_tables import CsvTable, read_table
from plumeforge.pipelines.datasets.labels import (
    UNIT_SIZE,
    Annotation,
    Labels,
    LabelSource,
    Shape,
    parse_shape,
    parse_size,
)

# Normalized column names, in order of preference.
IMAGE_COLUMNS = ("filename", "file", "filepath", "imagepath", "imagename", "image", "path", "img", "imageid", "frame")
CLASS_COLUMNS = (
    "classname",
    "labelname",
    "categoryname",
    "class",
    "label",
    "category",
    "name",
    "classid",
    "categoryid",
)
CORNER_COLUMNS = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("x0", "y0", "x1", "y1"),
    ("x1", "y1", "x2", "y2"),
    ("left", "top", "right", "bottom"),
    ("xtl", "ytl", "xbr", "ybr"),
    ("minx", "miny", "maxx", "maxy"),
)
CORNER_AND_SIZE_COLUMNS = (("bboxx", "bboxy", "bboxwidth", "bboxheight"), ("left", "top", "width", "height"))
UNNAMED_CLASS = "object"
MAX_FRACTIONAL_COORDINATE = 1.5


def _find_column(columns: Sequence[str], candidates: Sequence[str]) -> str | None:
    return next((candidate for candidate in candidates if candidate in columns), None)


def _find_box_columns(columns: Sequence[str]) -> tuple[str, ...] | None:
    return next((names for names in (*CORNER_COLUMNS, *CORNER_AND_SIZE_COLUMNS) if set(names) <= set(columns)), None)


def _is_header(columns: list[str]) -> bool:
    return bool(_find_column(columns, IMAGE_COLUMNS) and _find_box_columns(columns))


def _read_box_table(path: Path) -> CsvTable | None:
    return None if path.name.lower() == frames_csv.FILE_NAME else read_table(path, _is_header)


def _parse_box(table: CsvTable, cells: dict[str, str], box_columns: tuple[str, ...], name: str | None) -> Shape:
    if not name:
        raise ValueError("a box has no class")
    x0, y0, x1, y1 = (table.parse_number(cells[column]) for column in box_columns)
    if box_columns in CORNER_AND_SIZE_COLUMNS:
        x1 += x0
        y1 += y0
    return Shape(name, [x0, y0, x1, y1], difficult=cells.get("difficult", "").lower() in frames_csv.TRUE_VALUES)


def _parse_table(table: CsvTable) -> dict[str, Annotation]:
    """Return the annotations by stated image path. A row with empty coordinates labels the whole image."""
    image_column = _find_column(table.columns, IMAGE_COLUMNS) or ""
    class_column = _find_column(table.columns, CLASS_COLUMNS)
    box_columns = _find_box_columns(table.columns) or ()
    size_columns = ("imagewidth", "imageheight")
    if "imagewidth" not in table.columns and "width" not in box_columns:
        size_columns = ("width", "height")
    annotations: dict[str, Annotation] = defaultdict(Annotation)
    for location, cells in table.read_rows():
        if not cells.get(image_column):
            if any(cells.get(column) for column in box_columns):
                raise InputError(f"{location}: a box has no {image_column}")
            continue
        annotation = annotations[cells[image_column]]
        annotation.size = parse_size(*map(cells.get, size_columns))
        name = (cells.get(class_column) or None) if class_column else UNNAMED_CLASS
        if any(cells.get(column) != "" for column in box_columns):
            annotation.shapes.append(parse_shape(name, _parse_box, table, cells, box_columns, name))
        elif name and class_column:
            annotation.tags.append(name)
    coordinates = [
        value for annotation in annotations.values() for shape in annotation.shapes for value in shape.points
    ]
    if coordinates and max(coordinates) <= MAX_FRACTIONAL_COORDINATE:
        for annotation in annotations.values():
            annotation.size = UNIT_SIZE
    return annotations


def read_labels(source: LabelSource) -> Labels | None:
    labels = None
    for suffix in (".csv", ".tsv"):
        for path, table in source.parse_documents(suffix, _read_box_table, bool):
            assert table is not None
            labels = labels or Labels()
            for stated_path, annotation in _parse_table(table).items():
                with source.record_errors(path, stated_path):
                    labels.add_annotation(source.matcher.find_image(path, stated_path), annotation)
    return labels
