"""Local copies of a training stage's inputs, which on S3 would cost two requests for every example."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

from plumeforge.cluster.storage import StoragePath

MAX_FREE_SPACE_FRACTION = 0.25


@contextmanager
def mirror_remote_inputs(arguments: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield `arguments` with each remote directory replaced by a temporary copy, if the disk has room for it."""
    with TemporaryDirectory(prefix="plumeforge-") as temporary_directory:

        def mirror_value(value: Any) -> Any:
            if isinstance(value, list):
                return [mirror_value(item) for item in value]
            if not (isinstance(value, StoragePath) and value.is_remote):
                return value
            if value.measure_size() > MAX_FREE_SPACE_FRACTION * shutil.disk_usage(temporary_directory).free:
                return value
            local_path = StoragePath(temporary_directory) / value.name
            value.copy_tree(local_path)
            return local_path

        yield {name: mirror_value(value) for name, value in arguments.items()}
