"""Finding the image files of a directory tree that have not been judged, without listing unchanged directories."""

import heapq
import logging
import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from plumeforge.pipelines.datasets.file_index import is_ignored_name, is_image_path
from plumeforge.pipelines.monitoring.store import Change, StateStore

logger = logging.getLogger(__name__)

# Rewriting a file, such as latest.jpg, leaves its directory's mtime unchanged, so recent files are checked every scan.
RECENT_FILE_AGE_S = 86_400.0
MAX_RECENT_FILE_COUNT = 256
# The cursor of a missing file is kept until the file would be this old, in case its file system is only unmounted.
CURSOR_LIFETIME_S = 7 * 86_400.0


class FileSignature(NamedTuple):
    """One version of a file. It has no inode or device number, which a remount changes."""

    mtime_ns: int
    size: int

    def to_bytes(self) -> bytes:
        return b"%d %d" % self


class FileVersion(NamedTuple):
    relative_path: str
    signature: FileSignature


def read_versions(root: Path, relative_paths: Iterable[str]) -> list[FileVersion]:
    """Return the current versions of those `relative_paths` that are regular files."""
    versions = []
    for relative_path in relative_paths:
        with suppress(OSError):
            status = os.stat(f"{root}/{relative_path}")
            if stat.S_ISREG(status.st_mode):
                versions.append(FileVersion(relative_path, FileSignature(status.st_mtime_ns, status.st_size)))
    return versions


class FileCursors:
    """The signature that each file of a source had when it was judged, in one store collection per directory."""

    def __init__(self, store: StateStore, source_name: str) -> None:
        self._store = store
        self._prefix = f"files\0{source_name}\0"

    def is_judged(self, version: FileVersion) -> bool:
        directory, name = os.path.split(version.relative_path)
        return self._store.read_record(self._prefix + directory, name) == version.signature.to_bytes()

    def read_directory(self, directory: str) -> dict[str, bytes]:
        return self._store.read_collection(self._prefix + directory)

    def create_change(self, version: FileVersion) -> Change:
        directory, name = os.path.split(version.relative_path)
        return Change(self._prefix + directory, name, version.signature.to_bytes())

    def prune_missing(self, root: Path) -> None:
        """Delete the cursors of old files that are no longer under `root`."""
        oldest_ns = (time.time() - CURSOR_LIFETIME_S) * 1e9
        for collection in self._store.list_collections(self._prefix):
            try:
                names = set(os.listdir(root / collection.removeprefix(self._prefix)))
            except FileNotFoundError:
                names = set()
            except OSError:
                continue
            expired = [
                Change(collection, name, None)
                for name, cursor in self._store.read_collection(collection).items()
                if name not in names and int(cursor.split()[0]) < oldest_ns
            ]
            self._store.write_changes(expired)


@dataclass(slots=True)
class _Listing:
    mtime_ns: int
    is_settled: bool
    """Whether two listings had this mtime. A coarse clock can give a later change the same mtime as the first."""
    subdirectories: list[str]
    recent_files: list[FileVersion]
    has_images: bool


class TreeScanner:
    """Follows symbolic links, visits each directory once, and leaves out `excluded_directory`."""

    def __init__(self, root: Path, excluded_directory: Path, cursors: FileCursors) -> None:
        self.listing_cost_s = 0.0
        """The CPU time that the last scan spent on directories that it listed."""
        self._root = root
        self._excluded_directory = excluded_directory
        self._cursors = cursors
        self._listings: dict[str, _Listing] = {}
        self._unreadable_directories: set[str] = set()

    @property
    def has_images(self) -> bool:
        return any(listing.has_images for listing in self._listings.values())

    def find_unjudged_files(self, *, is_full: bool) -> list[FileVersion]:
        """Return the unjudged files that changed since the last scan, or with `is_full` all of them."""
        self.listing_cost_s = 0.0
        visited = set()
        with suppress(OSError):
            status = self._excluded_directory.stat()
            visited.add((status.st_dev, status.st_ino))
        versions: list[FileVersion] = []
        listings = {}
        pending = [""]
        while pending:
            directory = pending.pop()
            try:
                status = os.stat(f"{self._root}/{directory}")
                if (status.st_dev, status.st_ino) in visited:
                    continue
                visited.add((status.st_dev, status.st_ino))
                listings[directory] = self._scan_directory(directory, status.st_mtime_ns, is_full, versions)
            except OSError as error:
                if not directory:
                    raise
                if not isinstance(error, FileNotFoundError) and directory not in self._unreadable_directories:
                    logger.warning("%s: %s", self._root / directory, error.strerror)
                    self._unreadable_directories.add(directory)
                continue
            pending += listings[directory].subdirectories
        self._listings = listings
        return versions

    def _scan_directory(self, directory: str, mtime_ns: int, is_full: bool, versions: list[FileVersion]) -> _Listing:
        """Add the unjudged files of `directory` to `versions`, and return its listing."""
        previous = None if is_full else self._listings.get(directory)
        if previous is not None and previous.mtime_ns == mtime_ns and previous.is_settled:
            if previous.recent_files:
                current = read_versions(self._root, [version.relative_path for version in previous.recent_files])
                changed = set(current).difference(previous.recent_files)
                versions += [version for version in changed if not self._cursors.is_judged(version)]
                previous.recent_files = _select_recent_files(current)
            return previous

        start_s = time.thread_time()
        prefix = f"{directory}/" if directory else ""
        subdirectories, names = self._list_directory(directory)
        cursors = self._cursors.read_directory(directory) if names else {}
        recent_paths = {version.relative_path for version in previous.recent_files} if previous else set()
        # A judged file that is not recent is examined only by a full scan: on NFS each stat is a round trip.
        paths = [
            prefix + name for name in names if previous is None or name not in cursors or prefix + name in recent_paths
        ]
        current = read_versions(self._root, paths)
        versions += [
            version
            for version in current
            if cursors.get(version.relative_path.removeprefix(prefix)) != version.signature.to_bytes()
        ]
        self.listing_cost_s += time.thread_time() - start_s
        return _Listing(
            mtime_ns=mtime_ns,
            is_settled=(previous is not None and previous.mtime_ns == mtime_ns) or not _is_recent(mtime_ns),
            subdirectories=[prefix + name for name in sorted(subdirectories, reverse=True)],
            recent_files=_select_recent_files(current),
            has_images=bool(names),
        )

    def _list_directory(self, directory: str) -> tuple[list[str], list[str]]:
        """Return the names of the subdirectories and of the images."""
        subdirectories = []
        names = []
        path = self._root / directory
        with os.scandir(path) as entries:
            for entry in entries:
                with suppress(OSError):  # A link that leads to itself.
                    if entry.is_dir():
                        if not is_ignored_name(entry.name):
                            subdirectories.append(entry.name)
                    elif is_image_path(self._root, path / entry.name):
                        names.append(entry.name)
        return subdirectories, names


def _is_recent(mtime_ns: int) -> bool:
    return time.time() - mtime_ns / 1e9 < RECENT_FILE_AGE_S


def _select_recent_files(versions: list[FileVersion]) -> list[FileVersion]:
    newest = heapq.nlargest(MAX_RECENT_FILE_COUNT, versions, key=lambda version: version.signature)
    return [version for version in newest if _is_recent(version.signature.mtime_ns)]
