"""Matching label files to images by name, because the paths inside label files go stale."""

import posixpath
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from plumeforge.pipelines.datasets.file_index import IMAGE_DIRECTORIES, LABEL_DIRECTORIES, MASK_DIRECTORIES, FileIndex
from plumeforge.pipelines.datasets.file_names import normalize_filename
from plumeforge.pipelines.datasets.path_layout import find_split
from plumeforge.pipelines.imaging.codecs import IMAGE_SUFFIXES

LAYOUT_DIRECTORIES = {*IMAGE_DIRECTORIES, *MASK_DIRECTORIES, *LABEL_DIRECTORIES, "xmls", "", "."}

type Address = tuple[str, ...]
"""A normalized directory path without its layout directories. An image and its label file usually share one."""


def _parse_address(directory: str) -> Address:
    return tuple(name for name in normalize_filename(directory).split("/") if name not in LAYOUT_DIRECTORIES)


class ImageMatcher:
    """Finds the images of `index` that a label file describes. A lookup does not grow with the number of images."""

    def __init__(self, index: FileIndex):
        self._index = index
        self._addresses: dict[str, Address] = {}

    def get_address(self, path: Path) -> Address:
        """Return the address of the directory that holds `path`."""
        directory = self._index.get_relative_name(path).rpartition("/")[0]
        if directory not in self._addresses:
            self._addresses[directory] = _parse_address(directory)
        return self._addresses[directory]

    def has_image_stem(self, stem: str) -> bool:
        return normalize_filename(stem) in self._images_by_stem

    def find_image(self, label_file: Path, stated_path: str | None = None) -> Path:
        """Return the image named `stated_path`, or else as `label_file` is. Raise ValueError unless there is one."""
        candidates = self.find_candidates(label_file, stated_path)
        if not candidates:
            raise ValueError(f"its image {stated_path or label_file.stem} is missing")
        if len(candidates) > 1:
            first, second = map(self._index.get_relative_name, candidates[:2])
            raise ValueError(f"it could describe {first} or {second}")
        return candidates[0]

    def find_candidates(self, label_file: Path, stated_path: str | None = None) -> list[Path]:
        """Return the images that match best, and equally well."""
        if stated_path:
            stated_directory, file_name = posixpath.split(normalize_filename(stated_path.strip().replace("\\", "/")))
            stem, suffix = posixpath.splitext(file_name)
            if suffix not in IMAGE_SUFFIXES and file_name in self._images_by_stem:
                stem = file_name
        else:
            stated_directory = ""
            file_name = stem = normalize_filename(label_file.stem)
            if stem not in self._images_by_stem and stem.endswith(IMAGE_SUFFIXES):  # As in a.jpg.xml.
                stem = posixpath.splitext(stem)[0]
        label_address = self.get_address(label_file)
        stated_address = _parse_address(stated_directory)
        candidates = self._images_by_address.get((label_address + stated_address, stem))
        candidates = candidates or self._find_moved_images(label_file, stated_address, stem)
        if len(candidates) <= 1:
            return candidates

        context = set(self._list_context_names(label_file, stated_address))

        def score_image(image: Path) -> tuple[int, bool, int]:
            directories = normalize_filename(self._index.get_relative_name(image)).split("/")[:-1]
            return (
                len(context.intersection(directories)),
                normalize_filename(image.name) == file_name,
                -len(directories),
            )

        scores = list(map(score_image, candidates))
        best_score = max(scores)
        return [image for image, score in zip(candidates, scores, strict=True) if score == best_score]

    def _find_moved_images(self, label_file: Path, stated_address: Address, stem: str) -> list[Path]:
        """Return the plausible images named `stem`, when none is at the stated path."""
        label_address = self.get_address(label_file)
        # A stale path usually has a wrong prefix, so try each of its suffixes.
        for start in range(len(stated_address)):
            for address in (label_address + stated_address[start:], stated_address[start:]):
                if (address, stem) in self._images_by_address:
                    return self._images_by_address[address, stem]
        context = self._list_context_names(label_file, stated_address)
        groups = filter(None, (self._images_by_directory_name.get((name, stem)) for name in context))
        candidates = min(groups, key=len, default=self._images_by_stem.get(stem, []))

        # If the directory that should hold the image exists, an image of that name elsewhere is another image.
        expected_address = label_address + stated_address
        required_prefix = expected_address if expected_address in self._image_addresses else ()
        label_split = find_split(self._index.get_relative_name(label_file))
        return [
            image
            for image in candidates
            if self.get_address(image)[: len(required_prefix)] == required_prefix
            and (label_split is None or find_split(self._index.get_relative_name(image)) in (None, label_split))
        ]

    def _list_context_names(self, label_file: Path, stated_address: Address) -> list[str]:
        """List the names that may be directories of the image, such as `val` for instances_val.json."""
        label_stem = normalize_filename(label_file.stem)
        label_words = re.split(r"[_. -]", label_stem)
        return [*stated_address, *self.get_address(label_file), label_stem, label_stem.partition("_")[2], *label_words]

    @cached_property
    def _images_by_stem(self) -> dict[str, list[Path]]:
        images = defaultdict(list)
        for image in self._index.images:
            images[normalize_filename(image.stem)].append(image)
        return images

    @cached_property
    def _images_by_address(self) -> dict[tuple[Address, str], list[Path]]:
        images = defaultdict(list)
        for stem, namesakes in self._images_by_stem.items():
            for image in namesakes:
                images[self.get_address(image), stem].append(image)
        return images

    @cached_property
    def _images_by_directory_name(self) -> dict[tuple[str, str], list[Path]]:
        images: dict[tuple[str, str], list[Path]] = defaultdict(list)
        for (address, stem), namesakes in self._images_by_address.items():
            for name in set(address):
                images[name, stem] += namesakes
        return images

    @cached_property
    def _image_addresses(self) -> set[Address]:
        return {address for address, _ in self._images_by_address}
