"""One path type for files and directories on a local disk, NFS or S3."""

import json
import os
import shutil
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from plumeforge.errors import InputError

if TYPE_CHECKING:
    from pyarrow import fs

S3_PREFIX = "s3://"
COPY_THREAD_COUNT = 8
S3_FIRST_RETRY_DELAY_S = 0.1
S3_MAX_ATTEMPTS = 6  # With pyarrow's three, a second of 503 responses can end a run.


@cache
def _get_filesystem(is_remote: bool) -> fs.FileSystem:
    from pyarrow import fs

    if not is_remote:
        return fs.LocalFileSystem()
    return fs.S3FileSystem(
        endpoint_override=os.environ.get("AWS_ENDPOINT_URL"),
        region=os.environ.get("AWS_REGION"),
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=S3_MAX_ATTEMPTS),
    )


@dataclass(frozen=True)
class StoragePath:
    """An absolute path or an `s3://` URI.

    Local files use only the standard library: pyarrow rejects names that aren't valid UTF-8, and an installation for
    inference doesn't include it.
    """

    uri: str

    @classmethod
    def parse(cls, location: str | Path) -> StoragePath:
        """Validate a path or URI that a user gave, and make a local path absolute."""
        text = str(location)
        if "://" not in text:
            return cls(str(Path(text).expanduser().resolve()))
        url = urlsplit(text)
        if url.scheme != "s3" or "@" in text or url.query:
            # The message omits the URI, which may contain a secret.
            raise InputError(
                "storage must be a directory or s3://bucket/prefix; give credentials and the endpoint "
                "in AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL"
            )
        return cls(text.rstrip("/"))

    def __truediv__(self, name: str) -> StoragePath:
        return StoragePath(f"{self.uri}/{name}")

    def __str__(self) -> str:
        return self.uri

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def parent(self) -> StoragePath:
        return StoragePath(self.uri.rpartition("/")[0])

    @property
    def is_remote(self) -> bool:
        return self.uri.startswith(S3_PREFIX)

    @property
    def filesystem(self) -> fs.FileSystem:
        return _get_filesystem(self.is_remote)

    @property
    def path(self) -> str:
        """The path within `filesystem`: absolute on a disk, and `bucket/key` on S3."""
        return self.uri.removeprefix(S3_PREFIX)

    def exists(self) -> bool:
        """Return True if a file or directory is at this path."""
        if not self.is_remote:
            return os.path.exists(self.path)
        from pyarrow import fs

        return self.filesystem.get_file_info(self.path).type != fs.FileType.NotFound

    def list_names(self) -> list[str]:
        """Return the sorted names of this directory's entries, or an empty list if it doesn't exist."""
        if not self.is_remote:
            return sorted(os.listdir(self.path)) if self.exists() else []
        from pyarrow import fs

        entries = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return sorted(entry.base_name for entry in entries)

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        """Read `length` bytes from byte `offset`, or up to the end of the file if `length` is None."""
        # pyarrow 26 doesn't retry a 503 whose body is longer than the range that it asked for.
        for attempt in range(S3_MAX_ATTEMPTS - 1 if self.is_remote else 0):
            try:
                return self._read_range(offset, length)
            except FileNotFoundError:
                raise
            except OSError:
                time.sleep(S3_FIRST_RETRY_DELAY_S * 2**attempt)
        return self._read_range(offset, length)

    def _read_range(self, offset: int, length: int | None) -> bytes:
        with self.filesystem.open_input_file(self.path) if self.is_remote else open(self.path, "rb") as file:
            file.seek(offset)
            return file.read(length)

    def write(self, data: bytes) -> None:
        """Create or replace the file atomically, creating any missing parent directories."""
        if self.is_remote:  # An S3 object appears only when its upload is complete.
            with self.filesystem.open_output_stream(self.path, compression=None) as stream:
                stream.write(data)
            return
        target_path = Path(self.path)
        target_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = target_path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            temporary_path.write_bytes(data)
            temporary_path.replace(target_path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def read_json(self) -> Any:
        """Parse the file as JSON."""
        return json.loads(self.read())

    def write_json(self, value: Any) -> None:
        """Write `value` atomically as strict JSON. NaN and infinity raise ValueError."""
        self.write(json.dumps(value, indent=1, allow_nan=False).encode())

    def delete(self) -> None:
        """Delete the file if it exists."""
        if not self.is_remote:
            Path(self.path).unlink(missing_ok=True)
        elif self.exists():
            self.filesystem.delete_file(self.path)

    def list_files(self) -> list[fs.FileInfo]:
        """Return every file under this directory, at any depth."""
        from pyarrow import fs

        entries = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True, recursive=True))
        return [entry for entry in entries if entry.is_file]

    def measure_size(self) -> int:
        """Return the bytes in all files under this directory."""
        return sum(file.size for file in self.list_files())

    def copy_tree(self, target: StoragePath) -> None:
        """Copy every file under this directory to the same relative path under `target`."""

        def copy_file(file: fs.FileInfo) -> None:
            relative_path = file.path.removeprefix(f"{self.path}/")
            (target / relative_path).write((self / relative_path).read())

        with ThreadPoolExecutor(COPY_THREAD_COUNT) as executor:
            list(executor.map(copy_file, self.list_files()))

    def delete_tree(self) -> None:
        """Delete this directory and all that it holds, if it exists."""
        if not self.exists():
            return
        if self.is_remote:
            self.filesystem.delete_dir(self.path)
        else:
            shutil.rmtree(self.path)


def check_format_version(stored_version: object, supported_version: int, source: object) -> None:
    """Raise InputError, naming `source`, unless `stored_version` is an integer of at most `supported_version`."""
    if not isinstance(stored_version, int) or stored_version > supported_version:
        raise InputError(
            f"{source}: format {stored_version}, but this Plumeforge reads up to {supported_version}; upgrade it"
        )
