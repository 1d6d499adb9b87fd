"""Temporary files for the images that are extracted from videos, Parquet files and multi-class masks."""

import tempfile
from functools import cache
from pathlib import Path


@cache
def _get_scratch_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="plumeforge-")


def write_scratch_file(data: bytes) -> Path:
    """Write `data` to a new file that is deleted when this process exits."""
    with tempfile.NamedTemporaryFile(dir=_get_scratch_directory().name, delete=False) as file:
        file.write(data)
    return Path(file.name)
