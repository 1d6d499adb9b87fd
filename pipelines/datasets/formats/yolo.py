"""YOLO: one text file per image, of boxes, segments, tracks or poses in fractions of the image's size."""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

import yaml

from plumeforge.pipelines.class_names import SmokeClasses
from plumeforge.pipelines.datasets.file_index import IMAGE_DIRECTORIES
from plumeforge.pipelines.datasets.formats.yolo_config import NAME_FILES, YoloConfig, YoloConfigFinder
from plumeforge.pipelines.datasets.frames import Frame, hash_content
from plumeforge.pipelines.datasets.label_files import read_text
from plumeforge.pipelines.datasets.labels import UNIT_SIZE, Annotation, Labels, LabelSource, Shape, parse_shape
from plumeforge.pipelines.datasets.path_layout import SPLITS, find_split
from plumeforge.pipelines.outputs import OutputDirectory

logger = logging.getLogger(__name__)

IMAGE_DIRECTORY = "images"
LABEL_DIRECTORY = "labels"
BOX_VALUE_COUNT = 4
TRIANGLE_VALUE_COUNT = 6
MAX_OVERSHOOT = 0.5
KEYPOINT_VISIBILITIES = {0, 1, 2}
VALIDATION_FRACTION = 0.2
MAX_VALIDATION_FRACTION = 0.35


def parse_lines(text: str, config: YoloConfig, classes: SmokeClasses) -> Annotation:
    """Parse the text of one label file."""
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
    return Annotation([parse_shape(None, _parse_line, line, config, classes) for line in lines], UNIT_SIZE)


def _parse_line(line: str, config: YoloConfig, classes: SmokeClasses) -> Shape:
    class_token, *tokens = _split_line(line)
    values = [float(token) for token in tokens]
    is_box = _is_box(tokens, values, config)
    # A polygon may be followed by a confidence or a track ID.
    coordinates = values[:BOX_VALUE_COUNT] if is_box else values[: len(values) // 2 * 2]
    if len(coordinates) < BOX_VALUE_COUNT:
        raise ValueError(f"a line has {len(values)} coordinates: neither a box nor a polygon")
    if not all(-MAX_OVERSHOOT <= value <= 1 + MAX_OVERSHOOT for value in coordinates):
        raise ValueError("coordinates must be fractions of the image's size, from 0 to 1")
    name = _get_class_name(class_token, config, classes)
    if not is_box:
        return Shape(name, coordinates, [coordinates])
    x, y, width, height = coordinates
    return Shape(name, [x - width / 2, y - height / 2, x + width / 2, y + height / 2])


def _split_line(line: str) -> list[str]:
    if "," not in line and ";" not in line:
        return line.split()
    has_decimal_commas = "." not in line and ", " not in line and bool(re.search(r"[\s;]", line))
    return line.replace(",", "." if has_decimal_commas else " ").replace(";", " ").split()


def _is_box(tokens: list[str], values: list[float], config: YoloConfig) -> bool:
    """Tell a box, followed by any confidence, track ID or key points, from a polygon."""
    extra_values = values[BOX_VALUE_COUNT:]
    if len(values) < TRIANGLE_VALUE_COUNT:
        return True
    if config.keypoint_value_count and len(extra_values) >= config.keypoint_value_count:
        return True
    if len(values) == TRIANGLE_VALUE_COUNT:
        # A track ID is an integer. So may be a coordinate of 1, but then in a file that writes 0 and 1 that way.
        has_track_id = any(token.isdigit() and int(token) > 0 for token in tokens[BOX_VALUE_COUNT:])
        return has_track_id and (max(extra_values) > 1 or not any(map(str.isdigit, tokens[:BOX_VALUE_COUNT])))
    visibilities = set(extra_values[2::3])
    is_possible_polygon = len(values) % 2 == 0 and max(visibilities) <= 1
    return visibilities <= KEYPOINT_VISIBILITIES and not is_possible_polygon


def _get_class_name(token: str, config: YoloConfig, classes: SmokeClasses) -> str:
    if token.isidentifier():
        return token
    index = float(token)
    name = f"{index:g}"
    if index.is_integer() and int(index) in config.names and name not in classes:
        return config.names[int(index)]
    if not index.is_integer() or (config.names and name not in classes):
        raise ValueError(f"class {name} is not among the class names; if it is smoke, pass --smoke-class {name}")
    return name


def _is_label_file(source: LabelSource, path: Path) -> bool:
    if path.name.lower() in NAME_FILES:
        return False
    directories = source.index.get_relative_name(path).lower().split("/")[:-1]
    return LABEL_DIRECTORY in directories or source.matcher.has_image_stem(path.stem)


def read_labels(source: LabelSource) -> Labels | None:
    label_files = [path for path in source.index.filter_by_suffix(".txt") if _is_label_file(source, path)]
    if not label_files:
        return None
    source.recognized_files.update(label_files)
    labels = Labels()
    finder = YoloConfigFinder(source.index.root, source.classes)
    configs = {}
    for path in label_files:
        config = finder.find_config(path.parent)
        configs[config.path] = config
        with source.record_errors(path):
            annotation = parse_lines(read_text(path), config, source.classes)
            labels.add_annotation(source.matcher.find_image(path), annotation)
    for config in configs.values():
        labels.declared_classes.update(config.names.values())
    labels.implicitly_clear = _find_implicitly_clear(source, labels, _map_declared_splits(source, configs.values()))
    return labels


def _map_declared_splits(source: LabelSource, configs: Iterable[YoloConfig]) -> dict[Path, Path]:
    """Map the directories and listed images of the splits in `configs` to the split's own path."""
    splits = {}
    for path in (path for config in configs for paths in config.splits.values() for path in paths):
        splits[path] = path
        if path.is_file() and path.is_relative_to(source.index.root):
            source.recognized_files.add(path)
            with suppress(ValueError):
                for line in filter(None, read_text(path).split("\n")):
                    splits |= dict.fromkeys(source.matcher.find_candidates(path, line), path)
    return splits


def _find_implicitly_clear(source: LabelSource, labels: Labels, declared_splits: dict[Path, Path]) -> set[Path]:
    """Return the images without a label file in splits that have labels. Other splits may just be unlabelled."""

    def find_group(image: Path) -> object:
        name = source.index.get_relative_name(image)
        if declared_splits:
            declared_split = next(filter(None, map(declared_splits.get, (image, *image.parents))), None)
            return (declared_split or image.parent, find_split(name))
        directories = name.split("/")[:-1]
        image_depths = [depth for depth, part in enumerate(directories) if part.lower() in IMAGE_DIRECTORIES]
        return (tuple(directories[: image_depths[0] + 1] if image_depths else directories), find_split(name))

    unlabelled_images = [image for image in source.index.images if image not in labels.annotations]
    if not unlabelled_images:
        return set()
    labelled_groups = set(map(find_group, [*labels.annotations, *source.rejected_images]))
    return {image for image in unlabelled_images if find_group(image) in labelled_groups}


def _format_boxes(frame: Frame) -> str:
    lines = []
    for x0, y0, x1, y1 in frame.boxes:
        center = f"{(x0 + x1) / 2 / frame.width:.6f} {(y0 + y1) / 2 / frame.height:.6f}"
        size = f"{(x1 - x0) / frame.width:.6f} {(y1 - y0) / frame.height:.6f}"
        lines.append(f"0 {center} {size}\n")
    return "".join(lines)


def _select_validation_groups(sizes: Counter[str]) -> set[str]:
    """Select groups that hold about VALIDATION_FRACTION of the frames, independently of their order."""
    total = sizes.total()
    selected = set()
    selected_count = 0
    for group in sorted(sizes, key=lambda group: hash_content(group.encode())):
        has_room = selected_count + sizes[group] <= MAX_VALIDATION_FRACTION * total
        if has_room and selected_count < VALIDATION_FRACTION * total:
            selected.add(group)
            selected_count += sizes[group]
    return selected or {min(sizes, key=sizes.__getitem__)}


def _assign_splits(sequences: dict[str, str | None]) -> dict[str, list[str]]:
    """Split frame names by their split directories if they have them, and otherwise by sequence."""
    split_by_name = {name: find_split(name) or "train" for name in sequences}
    if not {"train", "val"} <= set(split_by_name.values()):
        groups = {name: sequence or name for name, sequence in sequences.items() if split_by_name[name] != "test"}
        if len(groups) < 2:
            return {"train": list(sequences), "val": list(sequences)}
        if len(set(groups.values())) == 1:
            logger.warning("data.yaml: all frames are of one sequence, so train and val show the same scene")
            groups = {name: name for name in groups}
        validation_groups = _select_validation_groups(Counter(groups.values()))
        split_by_name |= {name: "val" if group in validation_groups else "train" for name, group in groups.items()}
    splits = {split: [name for name in sequences if split_by_name[name] == split] for split in SPLITS}
    return {split: names for split, names in splits.items() if names}


def write_labels(frames: Iterable[Frame], output_directory: OutputDirectory) -> None:
    sequences = {}
    for frame in frames:
        label_name = PurePosixPath(frame.name).with_suffix(".txt")
        output_directory.write_file(f"{LABEL_DIRECTORY}/{label_name}", _format_boxes(frame))
        sequences[frame.name] = frame.sequence
    config: dict[str, object] = {}
    for split, names in _assign_splits(sequences).items():
        config[split] = f"{split}.txt"
        output_directory.write_file(f"{split}.txt", "".join(f"./{IMAGE_DIRECTORY}/{name}\n" for name in names))
    output_directory.write_file("data.yaml", yaml.safe_dump(config | {"names": {0: "smoke"}}, sort_keys=False))
