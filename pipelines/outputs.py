"""The `--out` directory. A command writes to it only if it is new, empty, or marked as that command's output."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from plumeforge.cluster.storage import StoragePath, check_format_version
from plumeforge.errors import InputError

MARKER_FILE = ".plumeforge"
OUTPUT_FORMAT = 1


class OutputMarker(NamedTuple):
    """The marker file: a JSON header line, then one JSON string per file that the command wrote."""

    command: str
    file_names: list[str]

    def to_bytes(self) -> bytes:
        header = {"format": OUTPUT_FORMAT, "command": self.command}
        return "".join(json.dumps(entry) + "\n" for entry in [header, *self.file_names]).encode()


def read_marker(directory: Path) -> OutputMarker | None:
    """Return the directory's marker, or None if it has none. Raise InputError if it is damaged or of a later format."""
    marker_path = directory / MARKER_FILE
    if not marker_path.is_file():
        return None
    header_line, _, listing = marker_path.read_bytes().partition(b"\n")
    # A full disk can truncate the last line. Its file was never written, so the line is dropped.
    complete_lines = listing.split(b"\n")[:-1]
    try:
        header = json.loads(header_line)
        check_format_version(header["format"], OUTPUT_FORMAT, directory)
        marker = OutputMarker(header["command"], [json.loads(line) for line in complete_lines])
        if not all(isinstance(name, str) for name in [marker.command, *marker.file_names]):
            raise TypeError("expected JSON strings")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f"{marker_path}: the marker is damaged, so the files there cannot be identified; choose a new --out"
        ) from error
    return marker


def resolve_output_path(out: str | Path) -> Path:
    """Return an absolute output path, outside a Ray job's working directory, which Ray deletes."""
    if "://" in str(out):
        raise InputError(f"--out must be a local directory; got {out}. Only --cache may be s3://")
    path = Path(os.path.expanduser(out))
    if "working_dir_files" in Path.cwd().parts:
        path = Path(os.environ.get("PLUMEFORGE_HOME", Path.home() / "plumeforge")) / path
    return path.resolve()


class OutputDirectory:
    """A command's output directory. Its marker lists the files written, so that a rerun replaces only those."""

    def __init__(self, out: str | Path, command: str):
        self.path = resolve_output_path(out)
        self._command = command
        self._marker_path = self.path / MARKER_FILE
        marker = read_marker(self.path)
        if marker is None:
            if self.path.is_file() or (self.path.exists() and any(self.path.iterdir())):
                raise InputError(f"{self.path}: holds other files, which won't be overwritten; choose a new --out")
        elif marker.command != command:
            raise InputError(f"{self.path}: holds the output of `{marker.command}`; choose another --out")

    def create_marker(self) -> Path:
        """Create the directory and its marker if they are missing, and return the directory's path."""
        if not self._marker_path.exists():
            self._write_marker([])
        return self.path

    def replace_files(self) -> AbstractContextManager[Self]:
        """Delete the files of earlier calls, and return a context for `write_file` and `reserve_path`."""
        for name in self._read_file_names():
            file_path = self.path / name
            if file_path.parent.resolve().is_relative_to(self.path) and not file_path.is_dir():
                file_path.unlink(missing_ok=True)
        return self._open_listing([])

    def add_files(self) -> AbstractContextManager[Self]:
        """Keep the files of earlier calls, and return a context for `write_file` and `reserve_path`."""
        return self._open_listing(self._read_file_names())

    def reserve_path(self, name: str) -> Path:
        """Record the relative path `name` in the marker, and return its absolute path for the caller to write."""
        file_path = self.path / name
        if file_path.exists():
            raise InputError(f"{file_path}: already exists and won't be overwritten; move it")
        self._listing.write(json.dumps(name) + "\n")
        return file_path

    def write_file(self, name: str, data: bytes | str) -> None:
        """Write a new file at the relative path `name`. Text is encoded as UTF-8."""
        StoragePath(str(self.reserve_path(name))).write(data.encode() if isinstance(data, str) else data)

    def _read_file_names(self) -> list[str]:
        marker = read_marker(self.path)
        return marker.file_names if marker else []

    def _write_marker(self, file_names: list[str]) -> None:
        StoragePath.parse(self._marker_path).write(OutputMarker(self._command, file_names).to_bytes())

    @contextmanager
    def _open_listing(self, file_names: list[str]) -> Iterator[Self]:
        self._write_marker(file_names)
        with self._marker_path.open("a", encoding="utf-8", buffering=1) as self._listing:
            yield self


def resolve_cache_path(cache: str | Path | None, output_directory: OutputDirectory) -> StoragePath:
    """Return the stage cache: the directory or s3:// URI `cache`, or by default `cache/` in the output directory."""
    if cache is None:
        return StoragePath.parse(output_directory.path / "cache")
    return StoragePath.parse(cache if "://" in str(cache) else resolve_output_path(cache))
