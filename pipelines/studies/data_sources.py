"""A recipe's data directories, read once and checked against one another before any stage runs."""

import logging
from itertools import combinations, product
from pathlib import Path

from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.frames import Dataset, Frame
from plumeforge.pipelines.datasets.options import ReadOptions
from plumeforge.pipelines.datasets.reading import check_usable, read_dataset
from plumeforge.pipelines.recipes.data import DataSettings
from plumeforge.pipelines.recipes.evaluation import ThresholdSettings
from plumeforge.pipelines.studies.archive import FrameArchive
from plumeforge.pipelines.studies.clip_sampling import sample_frames
from plumeforge.pipelines.studies.hold_out import drop_copies, split_backgrounds
from plumeforge.pipelines.studies.ingestion import check_splits_disjoint
from plumeforge.pipelines.studies.result_types import FileProblem

logger = logging.getLogger(__name__)

SCORED_SPLITS = ("val", "test")
LABELLED_SPLITS = ("train", *SCORED_SPLITS)


def drop_fire_only_frames(split_name: str, frames: list[Frame]) -> list[Frame]:
    """Return `frames` without those that have only fire boxes, which may show unlabelled smoke."""
    usable = [frame for frame in frames if not frame.fire_only]
    if frames and not usable:
        raise InputError(f"{split_name}: every image is labelled as fire and none as smoke or clear")
    if len(usable) < len(frames):
        logger.info("%s: %d images with fire but no smoke label are left out", split_name, len(frames) - len(usable))
    return usable


def _list_directories(directories: str | list[str] | None) -> list[str]:
    return [directories] if isinstance(directories, str) else directories or []


def _resolve_path(data: DataSettings, directory: str) -> Path:
    path = Path(data.root).expanduser() / Path(directory).expanduser()
    if directory.startswith(("lookouts/", "tiles/")) and not path.exists():
        raise InputError(
            f"{path}: no such file or directory; build the benchmark with `plumeforge benchmark --out DIR`, "
            "and give data.root=DIR"
        )
    return path


def _get_read_options(data: DataSettings) -> ReadOptions:
    return ReadOptions(tuple(data.smoke_classes), data.time_zone, data.path_pattern)


def check_archive(archive: FrameArchive, split_name: str) -> None:
    """Log what was left out of the decoded part of `archive`. Raise InputError if none of it is clear."""
    frames = []
    for dataset in archive.list_datasets():
        if dataset.frames or dataset.problems:
            frames += check_usable(dataset).frames
    frames = drop_fire_only_frames(split_name, frames)
    smoke_count = sum(frame.label != "clear" for frame in frames)
    if frames and smoke_count == len(frames):
        raise InputError(f"{archive}: every image is labelled as smoke, but {split_name} must be clear")
    if smoke_count:
        logger.info("%s: %d images with smoke are left out", split_name, smoke_count)
    if any(item.pending_entry for item in archive.items):
        logger.info("%s: clips are sampled from %d frames", split_name, len(archive.items))


class DataSources:
    """A cache of the datasets that one command reads. Files under the directory `skip` are ignored."""

    def __init__(self, skip: Path | None = None):
        self.skip = skip
        self.datasets: dict[tuple[Path, ReadOptions], Dataset] = {}
        self._archives: dict[tuple[tuple[Path, ...], ReadOptions], FrameArchive] = {}
        self._checked_archives: set[FrameArchive] = set()

    def read_frames(self, data: DataSettings, directory: str | None) -> list[Frame]:
        """Return the frames of `directory`, which is absolute or relative to `data.root`. None has no frames."""
        if directory is None:
            return []
        path = _resolve_path(data, directory)
        key = (path, _get_read_options(data))
        if key not in self.datasets:
            dataset = read_dataset(
                path, data.smoke_classes, self.skip, time_zone=data.time_zone, path_pattern=data.path_pattern
            )
            self.datasets[key] = check_usable(dataset)
        return self.datasets[key].frames

    def read_extra_sets(self, data: DataSettings) -> dict[str, list[Frame]]:
        """Return the frames of `data.extra`, by set name."""
        return {name: self.read_frames(data, directory) for name, directory in data.extra.items()}

    def _open_archive(self, data: DataSettings, directories: str | list[str] | None) -> FrameArchive:
        paths = tuple(_resolve_path(data, directory) for directory in _list_directories(directories))
        key = (paths, _get_read_options(data))
        if key not in self._archives:
            self._archives[key] = FrameArchive(*key, self.skip)
        return self._archives[key]

    def _check_archive_once(self, archive: FrameArchive, split_name: str) -> None:
        if archive not in self._checked_archives:
            check_archive(archive, split_name)
            self._checked_archives.add(archive)

    def list_background_cameras(self, data: DataSettings) -> set[str]:
        """Return the cameras of `data.backgrounds`, including those of which no frame is sampled."""
        return {item.camera for item in self._open_archive(data, data.backgrounds).items if item.camera}

    def read_splits(self, data: DataSettings, clip_length: int = 1) -> dict[str, list[Frame]]:
        """Return the frames of backgrounds, negatives, train, val and test.

        If there are more backgrounds than `data.max_backgrounds`, they are sampled in clips of `clip_length` frames.
        """
        archive = self._open_archive(data, data.backgrounds)
        backgrounds = sample_frames(archive, archive.items, data.max_backgrounds, clip_length)
        self._check_archive_once(archive, "backgrounds")
        return self._read_other_splits(data, backgrounds) | {"backgrounds": backgrounds}

    def read_splits_with_held_out(
        self, data: DataSettings, settings: ThresholdSettings, *, uses_history: bool
    ) -> dict[str, list[Frame]]:
        """Return the splits of `read_splits` and `held_out`, of whose frames no training split has a copy."""
        archive = self._open_archive(data, data.backgrounds)
        backgrounds, held_out = split_backgrounds(archive, data.max_backgrounds, settings, uses_history=uses_history)
        self._check_archive_once(archive, "backgrounds")
        splits = self._read_other_splits(data, backgrounds + held_out)
        for name in ("negatives", "train"):
            frames = drop_copies(splits[name], held_out)
            if len(frames) < len(splits[name]):
                logger.info("%s: %d copies of held-out frames are left out", name, len(splits[name]) - len(frames))
            splits[name] = frames
        return splits | {"backgrounds": backgrounds, "held_out": held_out}

    def _read_other_splits(self, data: DataSettings, backgrounds: list[Frame]) -> dict[str, list[Frame]]:
        """Return the frames of negatives, train, val and test.

        Train, val and test may have no site or image in common; the clear frames no image with val or test.
        """
        archive = self._open_archive(data, data.negatives)
        negatives = archive.read_frames(archive.items, includes_dark=True)
        self._check_archive_once(archive, "negatives")
        splits = {name: self.read_frames(data, getattr(data, name)) for name in LABELLED_SPLITS}
        splits["train"] = drop_fire_only_frames("train", splits["train"])
        for first, second in combinations(LABELLED_SPLITS, 2):
            check_splits_disjoint((first, splits[first]), (second, splits[second]), sites=True)
        for name, clear_split in product(SCORED_SPLITS, [("backgrounds", backgrounds), ("negatives", negatives)]):
            check_splits_disjoint(clear_split, (name, splits[name]), sites=False)
        return splits | {"negatives": negatives}

    def list_read_errors(self) -> list[FileProblem]:
        """Return the files that were left out of any dataset read so far."""
        datasets = [dataset for archive in self._archives.values() for dataset in archive.list_datasets()]
        problems = dict.fromkeys(
            (str(dataset.root / problem.file), problem.cause)
            for dataset in [*datasets, *self.datasets.values()]
            for problem in dataset.problems
        )
        return [FileProblem(file=file, cause=cause) for file, cause in problems]
