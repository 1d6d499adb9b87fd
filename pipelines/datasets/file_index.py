"""The files under a directory, classified as images, masks, videos and others."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.file_names import escape_undecodable
from plumeforge.pipelines.datasets.videos import VIDEO_SUFFIXES
from plumeforge.pipelines.imaging.codecs import IMAGE_SUFFIXES

CONTACT_SHEET = "contact-sheet.png"
IGNORED_NAMES = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "segmentationobject", CONTACT_SHEET}
IMAGE_DIRECTORIES = {"images", "jpegimages"}
MASK_DIRECTORIES = {"masks", "mask", "segmentationclass"}
LABEL_DIRECTORIES = {"annotations", "labels", "gt"}
"""In these, a PNG is a mask, and any other image is a frame beside its label file."""
MASK_SUFFIX = re.compile(r"[_-]mask$", re.IGNORECASE)
UNSUPPORTED_MEDIA_SUFFIXES = (
    *(".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".raw", ".psd", ".exr", ".tga"),
    *(".rm", ".rmvb", ".mxf", ".vob"),
)


@dataclass(frozen=True)
class ReadError:
    """A file or shape that was left out, and the cause."""

    file: str
    cause: str


def is_ignored_name(name: str) -> bool:
    """Return whether a file or directory is hidden, or is left behind by an operating system or by Plumeforge."""
    return name.startswith((".", "~$")) or name.lower() in IGNORED_NAMES


def _is_mask(directories: list[str], stem: str, suffix: str) -> bool:
    if MASK_SUFFIX.search(stem):
        return True
    # A directory named `masks` may hold a whole dataset, so the innermost known name decides.
    for directory in map(str.lower, reversed(directories)):
        if directory in IMAGE_DIRECTORIES:
            return False
        if directory in MASK_DIRECTORIES or directory in LABEL_DIRECTORIES:
            return suffix == ".png" or directory in MASK_DIRECTORIES
    return False


def is_image_path(root: Path, path: Path) -> bool:
    """Return whether a FileIndex of `root` would list `path` among its images."""
    parts = path.relative_to(root).parts
    suffix = path.suffix.lower()
    if suffix not in IMAGE_SUFFIXES or any(map(is_ignored_name, parts)):
        return False
    return not _is_mask(list(parts[:-1]), path.stem, suffix)


class FileIndex:
    """The files under the absolute path `root`, except ignored ones and those in the directory `skip`.

    If `root` is a file, the index holds that file alone, and its root is the file's directory.
    """

    def __init__(self, root: Path, skip: Path | None = None):
        self.is_single_file = root.is_file()
        self.root = root.parent if self.is_single_file else root
        self.images: list[Path] = []
        self.masks: list[Path] = []
        self.videos: list[Path] = []
        self.symlinks: set[Path] = set()
        self.problems: list[ReadError] = []
        """Directories that cannot be listed, and media files of unsupported types."""
        self._files_by_suffix: dict[str, list[Path]] = defaultdict(list)
        self._prefix_length = len(str(self.root).rstrip("/")) + 1
        if self.is_single_file:
            self._add_file(root, root.name, [])
        else:
            self._scan_tree(skip)

    def _scan_tree(self, skip: Path | None) -> None:
        visited = {os.path.realpath(skip)} if skip else set()
        pending = [(str(self.root), os.path.realpath(self.root))]
        while pending:
            directory, real_directory = pending.pop()
            if real_directory not in visited:
                visited.add(real_directory)
                pending += reversed(self._scan_directory(directory, real_directory))

    def _scan_directory(self, directory: str, real_directory: str) -> list[tuple[str, str]]:
        """Add the files of `directory`, and return the path and real path of each subdirectory."""
        try:
            with os.scandir(directory) as iterator:
                entries = sorted(iterator, key=lambda entry: entry.name)
        except OSError as error:
            self.problems.append(self.create_problem(Path(directory), f"cannot list the directory: {error.strerror}"))
            return []
        parents = directory[self._prefix_length :].split("/")
        subdirectories = []
        for entry in entries:
            if is_ignored_name(entry.name):
                continue
            if not entry.is_symlink():
                if entry.is_dir():
                    subdirectories.append((entry.path, os.path.join(real_directory, entry.name)))
                elif entry.is_file():
                    self._add_file(Path(entry.path), entry.name, parents)
            elif os.path.isdir(entry):
                subdirectories.append((entry.path, os.path.realpath(entry)))
            elif os.path.isfile(entry) or not os.path.exists(entry):  # A broken link is reported when it is read.
                self.symlinks.add(Path(entry.path))
                self._add_file(Path(entry.path), entry.name, parents)
        return subdirectories

    def _add_file(self, path: Path, name: str, directories: list[str]) -> None:
        stem, dot, extension = name.rpartition(".")
        suffix = f".{extension.lower()}" if dot else ""
        self._files_by_suffix[suffix].append(path)
        if suffix in IMAGE_SUFFIXES:
            (self.masks if _is_mask(directories, stem, suffix) else self.images).append(path)
        elif suffix in VIDEO_SUFFIXES:
            self.videos.append(path)
        elif suffix in UNSUPPORTED_MEDIA_SUFFIXES:
            self.problems.append(
                self.create_problem(path, f"{suffix} files cannot be decoded; convert it to JPEG or MP4")
            )

    def filter_by_suffix(self, *suffixes: str) -> list[Path]:
        """Return the files that have one of the lower-case `suffixes`, in any letter case."""
        return [path for suffix in suffixes for path in self._files_by_suffix.get(suffix, [])]

    def get_relative_name(self, path: Path) -> str:
        """Return `path` relative to the root, with any bytes that are not UTF-8 percent-encoded."""
        return escape_undecodable(str(path)[self._prefix_length :])

    def create_problem(self, path: Path, error: Exception | str) -> ReadError:
        return ReadError(self.get_relative_name(path), escape_undecodable(str(error)))


def index_directory(path: str | Path, skip: Path | None = None) -> FileIndex:
    """Index a directory or a single file that the user named. Raise InputError if it has no frames."""
    root = Path(os.path.abspath(Path(path).expanduser()))
    if not root.exists():
        raise InputError(f"{path}: no such file or directory")
    index = FileIndex(root, skip)
    if not (index.images or index.videos or index.filter_by_suffix(".parquet")):
        details = "".join(f"; {problem.file}: {problem.cause}" for problem in index.problems[:1])
        raise InputError(f"{path}: holds no images or videos{details}")
    return index
