"""Running every format reader on a directory, and merging what they find."""

from collections.abc import Callable
from dataclasses import dataclass

from plumeforge.errors import InputError
from plumeforge.pipelines.class_names import AMBIGUOUS_NAMES, is_clear_class, normalize_class_name
from plumeforge.pipelines.datasets.formats import (
    class_directories,
    coco,
    csv_boxes,
    cvat,
    label_studio,
    labelme,
    masks,
    parquet,
    voc,
    yolo,
)
from plumeforge.pipelines.datasets.labels import Labels, LabelSource
from plumeforge.pipelines.datasets.unknown_labels import find_unknown_label_files, is_sidecar

READERS: dict[str, Callable[[LabelSource], Labels | None]] = {
    "coco": coco.read_labels,
    "voc": voc.read_labels,
    "cvat": cvat.read_labels,
    "labelme": labelme.read_labels,
    "label-studio": label_studio.read_labels,
    "csv": csv_boxes.read_labels,
    "parquet": parquet.read_labels,
    "yolo": yolo.read_labels,
    "masks": masks.read_labels,
}
"""In order of precedence, for an image that is labelled in several formats."""
UNLABELLED_FORMAT = "images"
CLASS_DIRECTORY_FORMAT = "folders"
UNREADABLE_FORMAT = "unreadable labels"


@dataclass
class DiscoveredLabels:
    format: str
    labels: Labels
    class_directories: set[str]
    """The directory names that were read as classes."""


def discover_labels(source: LabelSource) -> DiscoveredLabels:
    """Read all labels under the source's root. Faulty labels are recorded in `source`."""
    labels_by_format = {name: labels for name, read in READERS.items() if (labels := read(source)) is not None}
    directory_labels = class_directories.read_labels(source)
    labels = _merge_labels(labels_by_format)
    unknown_files = find_unknown_label_files(source)
    for path, cause in unknown_files.items():
        if is_sidecar(source, path):
            is_labelled = any(image in labels.annotations for image in source.matcher.find_candidates(path))
            if path in source.parse_errors or not is_labelled:
                source.add_problem(path, cause)
        elif labels_by_format or directory_labels:
            source.problems.append(source.index.create_problem(path, cause))
            labels.implicitly_clear.clear()
        else:
            raise InputError(
                f"{path}: {cause}. Its images are not read as clear; export the labels as COCO, VOC or YOLO, "
                "or move the file away if it holds none"
            )
    if labels_by_format:
        if directory_labels:
            _apply_class_directories(source, labels, directory_labels)
        return DiscoveredLabels(next(iter(labels_by_format)), labels, set())
    if directory_labels:
        _reject_ambiguous_classes(source, directory_labels)
        tags = {tag for annotation in directory_labels.annotations.values() for tag in annotation.tags}
        return DiscoveredLabels(CLASS_DIRECTORY_FORMAT, directory_labels, tags)
    return DiscoveredLabels(UNREADABLE_FORMAT if unknown_files else UNLABELLED_FORMAT, labels, set())


def _merge_labels(labels_by_format: dict[str, Labels]) -> Labels:
    """Keep each image's first annotation, with its mask from any format."""
    merged = Labels()
    for labels in labels_by_format.values():
        merged.declared_classes |= labels.declared_classes
        if set(labels_by_format) <= {"yolo", "masks"}:
            merged.implicitly_clear |= labels.implicitly_clear
        for image, annotation in labels.annotations.items():
            first = merged.annotations.setdefault(image, annotation)
            if annotation.mask:
                first.mask = annotation.mask
                first.mask_classes = annotation.mask_classes
    return merged


def _apply_class_directories(source: LabelSource, labels: Labels, directory_labels: Labels) -> None:
    """Let a class directory decide whether an image that has no label file is clear."""
    for path, annotation in directory_labels.annotations.items():
        (tag,) = annotation.tags
        is_under_root = tag in source.index.get_relative_name(path).split("/")
        if is_under_root and is_clear_class(tag):
            labels.implicitly_clear.add(path)
        elif is_under_root and tag in source.classes:
            labels.implicitly_clear.discard(path)


def _reject_ambiguous_classes(source: LabelSource, directory_labels: Labels) -> None:
    for path, annotation in directory_labels.annotations.items():
        (tag,) = annotation.tags
        if tag not in source.classes and normalize_class_name(tag) in AMBIGUOUS_NAMES:
            source.rejected_images[path] = f"it is in {tag}/; if that means smoke, pass --smoke-class {tag}"
