"""Parquet files as Pyro-SDIS ships them: each row holds an encoded image and its YOLO lines."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.formats.yolo import parse_lines
from plumeforge.pipelines.datasets.formats.yolo_config import YoloConfigFinder
from plumeforge.pipelines.datasets.labels import Annotation, Labels, LabelSource

BATCH_ROWS = 64


class ParquetImage(NamedTuple):
    file_name: str
    data: bytes
    annotation: Annotation | None
    camera: str | None
    date: str | None


def find_image_tables(source: LabelSource) -> list[Path]:
    """Return the Parquet files that hold images. Raise InputError for one whose labels are in another layout."""
    paths = []
    for path in source.index.filter_by_suffix(".parquet"):
        try:
            with path.open("rb") as file:
                types = {column.name: column.type for column in pq.read_schema(file)}
        except (OSError, pa.ArrowException) as error:
            source.parse_errors[path] = f"unreadable Parquet file: {error}"
            continue
        image_type = types.get("image", pa.null())
        if not pa.types.is_struct(image_type) or image_type.get_field_index("bytes") < 0:
            continue
        if types.get("annotations") not in (pa.string(), pa.large_string()):
            raise InputError(f"{path}: has images but no `annotations` column of YOLO lines; export it as COCO or YOLO")
        paths.append(path)
    source.recognized_files.update(paths)
    return paths


def read_labels(source: LabelSource) -> Labels | None:
    """Recognize the format. The annotations come with the images, from `read_images`."""
    return Labels() if find_image_tables(source) else None


def read_images(source: LabelSource, path: Path) -> Iterator[ParquetImage]:
    """Yield the rows of one file. Raise ValueError if it is damaged."""
    config = YoloConfigFinder(source.index.root, source.classes).find_config(path.parent)
    # Pyro-SDIS has one class, which its lines number 1 and its data.yaml numbers 0.
    if len(config.names) == 1:
        config = replace(config, names=dict.fromkeys((0, 1), *config.names.values()))
    try:
        with path.open("rb") as file:
            batches = pq.ParquetFile(file).iter_batches(BATCH_ROWS, use_threads=False)
            for index, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                image = row["image"] or {}
                stated_path = str(row.get("image_name") or image.get("path") or f"{index:06d}.jpg")
                text = row["annotations"]
                yield ParquetImage(
                    file_name=re.sub(r"^\.+|[\x00-\x1f]", "_", PurePosixPath(stated_path.replace("\\", "/")).name),
                    data=image.get("bytes") or b"",
                    annotation=None if text is None else parse_lines(text, config, source.classes),
                    camera=str(row["camera"]) if row.get("camera") else None,
                    date=str(row["date"]) if row.get("date") else None,
                )
    except (OSError, pa.ArrowException) as error:
        raise ValueError(f"damaged Parquet file: {error}") from error
