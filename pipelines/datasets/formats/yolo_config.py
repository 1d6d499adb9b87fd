"""The description of a YOLO dataset: its class names, splits and key points."""

import os
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import yaml

from plumeforge.errors import InputError
from plumeforge.pipelines.class_names import SmokeClasses
from plumeforge.pipelines.datasets.label_files import PARSE_ERRORS, read_text
from plumeforge.pipelines.datasets.path_layout import SPLITS

NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
YAML_SUFFIXES = (".yaml", ".yml")
STANDARD_STEMS = ("data", "dataset")
PARENT_SEARCH_DEPTH = 2


@dataclass
class YoloConfig:
    path: Path | None = None
    names: dict[int, str] = field(default_factory=dict)
    splits: dict[str, list[Path]] = field(default_factory=dict)
    """The image directories or list files of each split, as far as they exist."""
    keypoint_value_count: int = 0


class YoloConfigFinder:
    """Finds the configuration nearest to a directory, up to PARENT_SEARCH_DEPTH directories above `root`."""

    def __init__(self, root: Path, classes: SmokeClasses):
        self._top_directory = [root, *root.parents[:PARENT_SEARCH_DEPTH]][-1]
        self._classes = classes
        self._configs: dict[Path, YoloConfig] = {}

    def find_config(self, directory: Path) -> YoloConfig:
        if directory not in self._configs:
            config = self._select_config(directory)
            if config is None:
                config = YoloConfig() if directory == self._top_directory else self.find_config(directory.parent)
            self._configs[directory] = config
        return self._configs[directory]

    def _select_config(self, directory: Path) -> YoloConfig | None:
        """Choose among the files of `directory`, some of which may be left over from other datasets."""
        file_names = os.listdir(directory) if os.access(directory, os.R_OK) else []
        paths = [directory / name for name in sorted(file_names) if _is_config_name(name)]
        configs = {path: _read_config(path) for path in paths if path.is_file()}
        configs = {path: config for path, config in configs.items() if config.names}
        standard = [config for path, config in configs.items() if _is_standard_name(path)]
        candidates = standard or [config for config in configs.values() if config.splits] or list(configs.values())
        if len({self._get_smoke_indices(config) for config in candidates}) > 1:
            listed_paths = " and ".join(str(config.path) for config in candidates)
            raise InputError(f"{listed_paths} disagree on which class index is smoke; remove the wrong one")
        return max(candidates, key=lambda config: len(config.splits), default=None)

    def _get_smoke_indices(self, config: YoloConfig) -> frozenset[int]:
        return frozenset(index for index, name in config.names.items() if name in self._classes)


def _is_config_name(name: str) -> bool:
    return not name.startswith(".") and (name.lower() in NAME_FILES or name.lower().endswith(YAML_SUFFIXES))


def _is_standard_name(path: Path) -> bool:
    return path.name.lower() in NAME_FILES or path.stem.lower() in STANDARD_STEMS


def _read_config(path: Path) -> YoloConfig:
    try:
        text = read_text(path)
        if path.name.lower() in NAME_FILES:
            return YoloConfig(path, dict(enumerate(line.strip() for line in text.strip().split("\n") if text.strip())))
        # BaseLoader returns every scalar as a string, so that a class named `no` does not become False.
        document = yaml.load(text, yaml.BaseLoader) if "names" in text else None
        if not isinstance(document, dict):
            return YoloConfig(path)
        names = document.get("names", [])
        names = [names] if isinstance(names, str) and names else names
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        keypoint_count, keypoint_dimensions = map(int, document.get("kpt_shape", (0, 0)))
        splits = {split: _resolve_split(path.parent, document.get("path"), document.get(split)) for split in SPLITS}
        return YoloConfig(
            path,
            names={int(index): name.strip() for index, name in pairs},
            splits={split: paths for split, paths in splits.items() if paths},
            keypoint_value_count=keypoint_count * keypoint_dimensions,
        )
    except (*PARSE_ERRORS, yaml.YAMLError) as error:
        raise InputError(f"{path}: cannot read the class names: {' '.join(str(error).split())}") from error


def _resolve_split(directory: Path, base: object, value: object) -> list[Path]:
    """Resolve a split's paths under `directory`. They often have a stale prefix, so each suffix is tried."""
    paths = []
    for stated_path in value if isinstance(value, list) else [value]:
        if isinstance(stated_path, str) and stated_path:
            full_path = f"{base}/{stated_path}" if isinstance(base, str) else stated_path
            parts = [part for part in PurePosixPath(full_path.replace("\\", "/")).parts if part not in ("/", "..")]
            candidates = (directory.joinpath(*parts[start:]) for start in range(len(parts)))
            paths += [candidate for candidate in candidates if os.path.exists(candidate)][:1]
    return paths
