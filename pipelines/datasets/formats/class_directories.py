"""Class directories, such as `smoke/` beside `clear/`, at any depth."""

import os
import re
from pathlib import Path

from plumeforge.pipelines.class_names import (
    SmokeClasses,
    is_class_directory,
    is_clear_class,
    is_fire_class,
)
from plumeforge.pipelines.datasets.labels import Annotation, Labels, LabelSource
from plumeforge.pipelines.datasets.path_layout import GENERIC_DIRECTORY, NUMERIC_DIRECTORY, SPLIT_DIRECTORY

PARENT_SEARCH_DEPTH = 3
UNLABELLED_DIRECTORY = re.compile(r"un(label+ed|sorted|known|sure|certain|checked)|maybe|todo|review", re.IGNORECASE)


def read_labels(source: LabelSource) -> Labels | None:
    """Tag each image and video with its class directory. The siblings of a class directory are classes too."""
    index = source.index
    directories = {path: index.get_relative_name(path).rpartition("/")[0] for path in (*index.images, *index.videos)}
    paths = {directory: tuple(filter(None, directory.split("/"))) for directory in set(directories.values())}
    edges = {(parts[:depth], name) for parts in paths.values() for depth, name in enumerate(parts)}
    class_parents = {parent for parent, name in edges if is_class_directory(name, source.classes)}
    if class_parents:
        siblings = {name for parent, name in edges if parent in class_parents and _can_be_class(name)}
        tags = {directory: _find_class(parts, siblings, source.classes) for directory, parts in paths.items()}
    elif root_class := _find_root_class(index.root, source.classes):
        tags = dict.fromkeys(paths, root_class)
    else:
        return None
    return Labels({path: Annotation(tags=[tag]) for path, directory in directories.items() if (tag := tags[directory])})


def _can_be_class(name: str) -> bool:
    patterns = (SPLIT_DIRECTORY, GENERIC_DIRECTORY, NUMERIC_DIRECTORY)
    return not (any(pattern.fullmatch(name) for pattern in patterns) or UNLABELLED_DIRECTORY.search(name))


def _find_class(directories: tuple[str, ...], siblings: set[str], classes: SmokeClasses) -> str | None:
    """Return the innermost of `directories` that is a class. A name that decides on smoke outranks the others."""
    known = [name for name in reversed(directories) if is_class_directory(name, classes)]
    decisive = [name for name in known if name in classes or is_clear_class(name)]
    others = [name for name in directories if name in siblings]
    return next(iter([*decisive, *known, *others]), None)


def _find_root_class(root: Path, classes: SmokeClasses) -> str | None:
    """Return the class of a root that is a class directory, or is inside one that has a clear sibling."""
    if is_class_directory(root.name, classes) and (root.name in classes or is_clear_class(root.name)):
        return root.name
    for directory in (root, *root.parents[:PARENT_SEARCH_DEPTH]):
        is_positive = directory.name in classes or is_fire_class(directory.name)
        if is_positive and is_class_directory(directory.name, classes) and os.access(directory.parent, os.R_OK):
            sibling_names = os.listdir(directory.parent)
            if any(is_clear_class(name) and not name.lower().startswith("background") for name in sibling_names):
                return directory.name
    return None
