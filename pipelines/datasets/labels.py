"""What the format readers share: their input, and the annotations that they return."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from plumeforge.pipelines.class_names import SmokeClasses
from plumeforge.pipelines.datasets.file_index import FileIndex, ReadError
from plumeforge.pipelines.datasets.image_matching import ImageMatcher
from plumeforge.pipelines.datasets.label_files import PARSE_ERRORS, describe_error

UNIT_SIZE = (1.0, 1.0)

type MaskValue = int | tuple[int, ...]
"""A class index or an RGB color."""


@dataclass(slots=True)
class Shape:
    """One labelled object. All coordinates are flat lists: x, y, x, y, ..."""

    name: str | None
    """The class, or None if it cannot be parsed."""
    points: list[float]
    """Points whose bounding box is the object's box."""
    outlines: list[list[float]] = field(default_factory=list)
    difficult: bool = False
    error: str | None = None
    """Why the shape cannot be parsed."""


@dataclass(slots=True)
class Annotation:
    shapes: list[Shape] = field(default_factory=list)
    size: tuple[float, float] | None = None
    """The image width and height that the coordinates assume. It is UNIT_SIZE if they are fractions."""
    tags: list[str] = field(default_factory=list)
    """The classes of the whole image."""
    mask: Path | None = None
    mask_classes: dict[MaskValue, str] | None = None

    def list_class_names(self) -> list[str]:
        return [*self.tags, *(shape.name for shape in self.shapes if shape.name is not None)]


@dataclass
class Labels:
    """The result of one format reader."""

    annotations: dict[Path, Annotation] = field(default_factory=dict)
    declared_classes: set[str] = field(default_factory=set)
    """The classes that the dataset names, whether or not it uses them."""
    implicitly_clear: set[Path] = field(default_factory=set)
    """The images that the format defines as clear because they have no label."""

    def add_annotation(self, image: Path, annotation: Annotation) -> None:
        """Record `annotation`. An image that is listed twice gets each distinct shape once."""
        existing = self.annotations.setdefault(image, annotation)
        if existing is not annotation:
            known_shapes = set(map(repr, existing.shapes))
            existing.shapes += [shape for shape in annotation.shapes if repr(shape) not in known_shapes]
            existing.tags += [tag for tag in annotation.tags if tag not in existing.tags]


def parse_shape[**P](name: object, parse: Callable[P, Shape], *arguments: P.args, **keywords: P.kwargs) -> Shape:
    """Call `parse`. If it fails, return a shape of class `name` with the error, so that the others are kept."""
    try:
        return parse(*arguments, **keywords)
    except PARSE_ERRORS as error:
        return Shape(None if name is None else str(name), [], error=describe_error(error))


def parse_size(width: str | float | None, height: str | float | None) -> tuple[float, float] | None:
    """Parse an image size that is stated as numbers or strings. Return None if it is absent or invalid."""
    try:
        size = (float(width or 0), float(height or 0))
    except ValueError, TypeError:
        return None
    return size if all(0 < side < math.inf for side in size) else None


class LabelSource:
    """The files of a dataset, and a record of which were recognized as labels and which are faulty."""

    def __init__(self, index: FileIndex, classes: SmokeClasses):
        self.index = index
        self.classes = classes
        self.matcher = ImageMatcher(index)
        self.recognized_files: set[Path] = set()
        self.parse_errors: dict[Path, str] = {}
        self.rejected_images: dict[Path, str] = {}
        """The images whose labels are faulty, with the cause."""
        self.problems: list[ReadError] = []
        """The faults that belong to no image."""

    def parse_documents[T](
        self, suffix: str, parse: Callable[[Path], T], is_match: Callable[[T], bool]
    ) -> Iterator[tuple[Path, T]]:
        """Yield each unrecognized file with `suffix` whose parsed document satisfies `is_match`."""
        for path in self.index.filter_by_suffix(suffix):
            if path in self.recognized_files or path in self.parse_errors:
                continue
            try:
                document = parse(path)
            except PARSE_ERRORS as error:
                self.parse_errors[path] = f"unreadable label file: {describe_error(error)}"
                continue
            if is_match(document):
                self.recognized_files.add(path)
                yield path, document

    def add_problem(self, label_file: Path, error: Exception | str, stated_path: str | None = None) -> None:
        """Reject the images that a faulty label describes. If there are none, list `label_file` itself."""
        images = self.matcher.find_candidates(label_file, stated_path)
        for image in images:
            self.rejected_images[image] = f"{label_file.name}: {describe_error(error)}"
        if not images:
            self.problems.append(self.index.create_problem(label_file, describe_error(error)))

    @contextmanager
    def record_errors(self, label_file: Path, stated_path: str | None = None) -> Iterator[None]:
        """Turn a parse error inside the block into a problem of the image that is being labelled."""
        try:
            yield
        except PARSE_ERRORS as error:
            self.add_problem(label_file, error, stated_path)

    def find_image_for_sidecar(self, label_file: Path, stated_path: object) -> Path:
        """Return the image that is named as a per-image label file is, or else the one that the file states."""
        if stated_path and not self.matcher.has_image_stem(label_file.stem):
            return self.matcher.find_image(label_file, str(stated_path))
        return self.matcher.find_image(label_file)
