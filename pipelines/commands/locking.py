"""Exclusive use of an output directory by one command at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from plumeforge.cluster.console import redirect_output
from plumeforge.errors import InputError
from plumeforge.pipelines.outputs import OutputDirectory

LOG_FILE = "plumeforge.log"
LOCK_FILE = ".lock"


@contextmanager
def lock_output_directory(output_directory: OutputDirectory) -> Iterator[Path]:
    """Mark and lock the directory, and yield its path. On the command line, libraries' output goes to its log file."""
    output_path = output_directory.create_marker()
    try:
        lock = FileLock(output_path / LOCK_FILE).acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"{output_path}: another command is still writing there") from error
    with lock, redirect_output(output_path / LOG_FILE):
        yield output_path
