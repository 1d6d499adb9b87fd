"""Reading a directory in any supported format. Every image becomes a frame or a listed problem."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import batched
from pathlib import Path
from typing import Literal

from plumeforge.errors import InputError
from plumeforge.pipelines.class_names import SmokeClasses, is_clear_class, mentions_smoke
from plumeforge.pipelines.datasets import frames_csv
from plumeforge.pipelines.datasets.annotating import load_frame
from plumeforge.pipelines.datasets.file_index import FileIndex, ReadError, index_directory
from plumeforge.pipelines.datasets.formats import parquet
from plumeforge.pipelines.datasets.formats.yolo_config import YAML_SUFFIXES
from plumeforge.pipelines.datasets.frames import Dataset, Frame
from plumeforge.pipelines.datasets.label_discovery import UNLABELLED_FORMAT, discover_labels
from plumeforge.pipelines.datasets.labels import Annotation, LabelSource
from plumeforge.pipelines.datasets.manifest import MANIFEST_FILE, read_dataset_format
from plumeforge.pipelines.datasets.options import ReadOptions
from plumeforge.pipelines.datasets.origins import DEFAULT_OPTIONS, FrameOrigin, OriginResolver, assign_sequences
from plumeforge.pipelines.datasets.scratch import write_scratch_file
from plumeforge.pipelines.datasets.videos import UnreadableVideoError, read_video_frames
from plumeforge.pipelines.imaging.codecs import encode_jpeg

logger = logging.getLogger(__name__)

VIDEO_JPEG_QUALITY = 95
BATCH_SIZE = 32
MAX_LOGGED_PROBLEMS = 20
CLEAR_ANNOTATION = Annotation()


@dataclass(frozen=True, slots=True)
class DatasetEntry:
    """A file of a dataset that holds one frame or, if it is a video or a Parquet table, many."""

    path: Path
    name: str
    """The path relative to the dataset's root."""
    origin: FrameOrigin
    kind: Literal["image", "video", "parquet"] = "image"


@dataclass
class _ReadResult:
    frames: list[Frame] = field(default_factory=list)
    problems: list[ReadError] = field(default_factory=list)
    parquet_classes: Counter[str] = field(default_factory=Counter)


class DatasetReader:
    """Lists a dataset's `entries` without decoding them, and reads all of them or a selection.

    `path` is a directory, a single file, or a YOLO `data.yaml`. The directory `skip` is excluded.
    """

    def __init__(self, path: str | Path, options: ReadOptions = DEFAULT_OPTIONS, skip: Path | None = None):
        is_config = Path(path).suffix.lower() in YAML_SUFFIXES and Path(path).expanduser().is_file()
        self._path = path
        self._index = index_directory(Path(path).parent if is_config else path, skip)
        _check_dataset_formats(self._index)
        self._classes = SmokeClasses(options.smoke_classes)
        self._source = LabelSource(self._index, self._classes)
        discovered = discover_labels(self._source)
        self._format = discovered.format
        self._labels = discovered.labels
        self._class_counts = Counter(
            name for annotation in self._labels.annotations.values() for name in annotation.list_class_names()
        )
        self._check_classes(self._class_counts)
        self._resolver = OriginResolver(self._index.root, options, discovered.class_directories)
        self.entries = self._list_entries()
        if not self.entries:
            raise InputError(f"{path}: holds no images or videos")
        stated_labels = {entry.origin.label for entry in self.entries if entry.origin.label}
        stated_labels |= self._resolver.list_stated_labels()
        if self._format == UNLABELLED_FORMAT and not all(map(is_clear_class, stated_labels)):
            self._format = frames_csv.FILE_NAME

    def read(self, entries: Iterable[DatasetEntry] | None = None) -> Dataset:
        """Decode, hash and label `entries`, which default to all."""
        batches = batched(self.entries if entries is None else entries, BATCH_SIZE, strict=False)
        frames = []
        problems = [*self._source.problems, *self._index.problems]
        class_counts = self._class_counts.copy()
        with ThreadPoolExecutor(os.process_cpu_count()) as pool:
            for result in pool.map(self._read_batch, batches):
                frames += result.frames
                problems += result.problems
                class_counts.update(result.parquet_classes)
        self._check_classes(class_counts)
        return Dataset(self._index.root, self._format, frames, problems, dict(class_counts))

    def _check_classes(self, class_names: Iterable[str]) -> None:
        self._classes.check_any_smoke(self._labels.declared_classes.union(class_names), self._path)

    def _list_entries(self) -> list[DatasetEntry]:
        index = self._index
        images = sorted(self._deduplicate_links(index.images), key=lambda image: str(image).split("/"))
        origins = self._resolver.resolve_all(images)
        entries = [
            DatasetEntry(path, index.get_relative_name(path), origin)
            for path, origin in zip(images, origins, strict=True)
        ]
        for path in index.videos:
            entries.append(DatasetEntry(path, index.get_relative_name(path), self._resolver.resolve(path), "video"))
        if not index.is_single_file:
            self._resolver.check_settings_apply([*index.images, *index.videos])
        for path in parquet.find_image_tables(self._source):
            entries.append(DatasetEntry(path, index.get_relative_name(path), FrameOrigin(), "parquet"))
        return entries

    def _deduplicate_links(self, images: list[Path]) -> list[Path]:
        """Keep one of the paths to each file: a labelled one if possible, and otherwise one that is no link."""
        symlinks = self._index.symlinks
        if not symlinks:
            return images
        ranked = sorted(images, key=lambda image: (image in self._labels.annotations, image not in symlinks))
        return list({os.path.realpath(image): image for image in ranked}.values())

    def _read_batch(self, entries: Sequence[DatasetEntry]) -> _ReadResult:
        result = _ReadResult()
        for entry in entries:
            try:
                if entry.kind == "parquet":
                    self._read_parquet(entry, result)
                    continue
                annotation = self._find_annotation(entry)
                for image in _extract_video_frames(entry) if entry.kind == "video" else [entry]:
                    self._add_frame(image, annotation, result)
            except UnreadableVideoError as error:
                result.problems.append(ReadError(entry.name, error.cause))
            except (ValueError, OSError) as error:
                result.problems.append(self._index.create_problem(entry.path, error))
        return result

    def _add_frame(self, image: DatasetEntry, annotation: Annotation, result: _ReadResult) -> None:
        frame, shape_errors = load_frame(image.path, image.name, image.origin, annotation, self._classes)
        result.frames.append(frame)
        result.problems += [ReadError(image.name, f"read without one shape: {error}") for error in shape_errors]

    def _find_annotation(self, entry: DatasetEntry) -> Annotation:
        """Return the labels of `entry`. Raise ValueError if it has none and cannot be presumed clear."""
        if entry.path in self._source.rejected_images:
            raise ValueError(self._source.rejected_images[entry.path])
        annotation = self._labels.annotations.get(entry.path)
        if entry.origin.label:
            return annotation or CLEAR_ANNOTATION  # `load_frame` applies the stated label.
        # A root named `backgrounds` is weaker evidence than a file name that states the plume's onset.
        is_presumed_clear = annotation is None or (
            annotation.tags == [self._index.root.name] and self._index.root.name not in self._classes
        )
        if is_presumed_clear and entry.origin.seconds is not None and entry.origin.seconds >= 0:
            raise ValueError(f"it has no label, and is {entry.origin.seconds:g} s after the plume's onset")
        if annotation:
            return annotation
        if self._format != UNLABELLED_FORMAT:
            if entry.path not in self._labels.implicitly_clear:
                raise ValueError("it has no label, in a labelled set")
        elif name := next(filter(mentions_smoke, entry.name.split("/")), None):
            raise ValueError(f"it has no label, and {name!r} mentions smoke; give it a label in frames.csv")
        return CLEAR_ANNOTATION

    def _read_parquet(self, entry: DatasetEntry, result: _ReadResult) -> None:
        rows = []
        origins = []
        for row in parquet.read_images(self._source, entry.path):
            rows.append((write_scratch_file(row.data), f"{entry.name}/{row.file_name}", row.annotation))
            time = self._resolver.parse_time(row.date or "") or self._resolver.parse_time(row.file_name)
            origins.append(FrameOrigin(camera=row.camera, site=row.camera, view=row.camera, time=time))
        for (path, name, annotation), origin in zip(rows, assign_sequences(origins), strict=True):
            try:
                if annotation is None:
                    raise ValueError("its annotations are null")
                result.parquet_classes.update(annotation.list_class_names())
                self._add_frame(DatasetEntry(path, name, origin), annotation, result)
            except ValueError as error:
                result.problems.append(ReadError(name, str(error)))


def _check_dataset_formats(index: FileIndex) -> None:
    """Raise InputError if a later release wrote a dataset under the root, or the one that contains the root."""
    inner_directories = [path.parent for path in index.filter_by_suffix(".parquet") if path.name == MANIFEST_FILE]
    for directory in (*inner_directories, *index.root.parents[: frames_csv.PARENT_SEARCH_DEPTH]):
        read_dataset_format(directory)


def _extract_video_frames(video: DatasetEntry) -> Iterator[DatasetEntry]:
    """Yield one frame a second. Times count from the start of the video, unless its own time is known."""
    origin = video.origin
    name_without_time = None if origin.time is None else origin.view
    camera = origin.camera or name_without_time or Path(video.name).stem
    view = origin.view or camera
    if origin.time is None:  # The times of two such videos overlap, so they cannot share a view.
        view = f"{view}/{video.name}"
    origin = replace(
        origin, camera=camera, site=origin.site or camera, view=view, sequence=origin.sequence or video.name
    )
    for number, (offset_s, pixels) in enumerate(read_video_frames(video.path), 1):
        seconds = None if origin.seconds is None else origin.seconds + offset_s
        yield DatasetEntry(
            write_scratch_file(encode_jpeg(pixels, VIDEO_JPEG_QUALITY)),
            f"{video.name}/{number:06d}.jpg",
            replace(origin, time=(origin.time or 0) + offset_s, seconds=seconds),
        )


def read_dataset(
    path: str | Path,
    smoke_classes: Iterable[str] = (),
    skip: Path | None = None,
    *,
    time_zone: str | None = None,
    path_pattern: str | None = None,
) -> Dataset:
    """Read the directory `path`, in any supported format, except its subdirectory `skip`.

    `smoke_classes` are additional class names that mean smoke. `time_zone` is the IANA zone of times that state no
    offset, and `path_pattern` is a layout such as `{camera}/%Y/%m/%d/%H%M`.
    """
    return DatasetReader(path, ReadOptions(tuple(smoke_classes), time_zone, path_pattern), skip).read()


def check_usable(dataset: Dataset) -> Dataset:
    """Log the problems of `dataset` and return it. Raise InputError if it has no frames."""
    if not dataset.frames:
        details = "".join(f"; {problem.file}: {problem.cause}" for problem in dataset.problems[:1])
        raise InputError(f"{dataset.root}: no image can be used{details}")
    if dataset.problems:
        logger.warning("%s: %d images read, %d problems", dataset.root, len(dataset.frames), len(dataset.problems))
    for problem in dataset.problems[:MAX_LOGGED_PROBLEMS]:
        logger.warning("  %s: %s", problem.file, problem.cause)
    if len(dataset.problems) > MAX_LOGGED_PROBLEMS:
        logger.warning("  and %d more, which `plumeforge inspect` lists", len(dataset.problems) - MAX_LOGGED_PROBLEMS)
    return dataset
