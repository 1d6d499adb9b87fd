"""Writing a dataset as VOC, YOLO or COCO files, with `frames.csv`, masks and `dataset.parquet`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import batched
from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.parquet as pq

from plumeforge.errors import InputError
from plumeforge.pipelines.datasets import frames_csv
from plumeforge.pipelines.datasets.csv_tables import format_row
from plumeforge.pipelines.datasets.file_index import IMAGE_DIRECTORIES
from plumeforge.pipelines.datasets.file_names import normalize_filename
from plumeforge.pipelines.datasets.formats import coco, voc, yolo
from plumeforge.pipelines.datasets.frames import Frame
from plumeforge.pipelines.datasets.manifest import MANIFEST_FILE, SCHEMA
from plumeforge.pipelines.imaging.codecs import decode_image, encode_png, get_exif_orientation, open_image
from plumeforge.pipelines.outputs import OutputDirectory

WRITERS = {
    "yolo": (yolo.IMAGE_DIRECTORY, yolo.write_labels),
    "voc": (voc.IMAGE_DIRECTORY, voc.write_labels),
    "coco": (coco.IMAGE_DIRECTORY, coco.write_labels),
}
PORTABLE_SUFFIXES = {"JPEG": (".jpg", ".jpeg"), "MPO": (".jpg", ".jpeg"), "PNG": (".png",)}
MASK_THREAD_COUNT = 2
MASK_BATCH_SIZE = 16
ROW_GROUP_SIZE = 2048


def check_output_format(format: str) -> None:
    if format not in WRITERS:
        raise InputError(f"format={format!r} cannot be written; choose from {', '.join(WRITERS)}")


def _encode_portably(frame: Frame) -> tuple[bytes, str]:
    """Return the image and its suffix, as an upright RGB or grey JPEG or PNG that all tools decode alike."""
    data = frame.image.read()
    image, _ = open_image(data, shrink=8)
    suffixes = PORTABLE_SUFFIXES.get(image.format or "")
    if not suffixes or image.mode not in ("RGB", "L") or get_exif_orientation(image) > 1:
        return encode_png(decode_image(data)), ".png"
    suffix = PurePosixPath(frame.name).suffix.lower()
    return data, suffix if suffix in suffixes else suffixes[0]


def _make_portable(frames: Iterable[Frame]) -> Iterator[tuple[Frame, bytes]]:
    """Yield each frame with its portable image, renamed so that no two frames share a label file."""
    stem_counts: Counter[str] = Counter()
    for frame in frames:
        data, suffix = _encode_portably(frame)
        name = PurePosixPath(frame.name)
        directories = [directory for directory in name.parent.parts if directory.lower() not in IMAGE_DIRECTORIES]
        stem = "/".join([*directories, name.stem])
        while count := stem_counts[normalize_filename(stem)]:
            stem_counts[normalize_filename(stem)] += 1
            stem = f"{stem}_{count + 1}"
        stem_counts[normalize_filename(stem)] += 1
        yield replace(frame, name=stem + suffix), data


def _encode_mask(frame: Frame) -> bytes | None:
    return encode_png(frame.read_opacity() > 0) if frame.has_outline else None


def _write_images(
    images: Iterable[tuple[Frame, bytes]], output_directory: OutputDirectory, image_directory: str
) -> Iterator[Frame]:
    """Write each image and its mask, and yield its frame. Encoding masks is half of the work, so threads do it."""
    with ThreadPoolExecutor(MASK_THREAD_COUNT) as pool:
        for batch in batched(images, MASK_BATCH_SIZE, strict=False):
            masks = pool.map(_encode_mask, [frame for frame, _ in batch])
            for (frame, data), mask in zip(batch, masks, strict=True):
                output_directory.write_file(f"{image_directory}/{frame.name}", data)
                if mask:
                    output_directory.write_file(f"masks/{PurePosixPath(frame.name).with_suffix('.png')}", mask)
                yield frame


def _format_csv_row(file: str, frame: Frame) -> str:
    cells = {column: getattr(frame, column) for column in frames_csv.COLUMNS}
    cells["fire_only"] = "true" if frame.fire_only else None
    return format_row([file, *cells.values()])


def _write_tables(frames: Iterable[Frame], output_directory: OutputDirectory, image_directory: str) -> Iterator[Frame]:
    """Pass `frames` through, and then write `frames.csv` and `dataset.parquet`."""
    csv_lines = [format_row(["file", *frames_csv.COLUMNS])]
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, SCHEMA) as writer:
        for batch in batched(frames, ROW_GROUP_SIZE, strict=False):
            rows = []
            for frame in batch:
                file = f"{image_directory}/{frame.name}"
                csv_lines.append(_format_csv_row(file, frame))
                rows.append({"file": file} | {column: getattr(frame, column) for column in SCHEMA.names[1:]})
            writer.write_table(pa.Table.from_pylist(rows, SCHEMA))
            yield from batch
    output_directory.write_file(frames_csv.FILE_NAME, "".join(csv_lines))
    output_directory.write_file(MANIFEST_FILE, sink.getvalue().to_pybytes())


def write_dataset(frames: Iterable[Frame], out: OutputDirectory, format: str, *, portable: bool = False) -> None:
    """Stream `frames` into `out`. `portable` states that they already are upright JPEGs with distinct stems."""
    image_directory, write_labels = WRITERS[format]
    images = ((frame, frame.image.read()) for frame in frames) if portable else _make_portable(frames)
    written_frames = _write_images(images, out, image_directory)
    write_labels(_write_tables(written_frames, out, image_directory), out)
