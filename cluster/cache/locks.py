"""An exclusive lock for each stage's output directory, released even if its owner is killed."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from plumeforge.cluster.cache.hashing import hash_value
from plumeforge.cluster.storage import StoragePath

LOCK_FILE = ".lease"
RETRY_INTERVAL_S = 0.5


def acquire_stage_lock(directory: StoragePath) -> AbstractContextManager[object]:
    """Return a context manager that blocks until it has exclusive write access to `directory`."""
    if directory.is_remote:
        return _acquire_actor_lock(hash_value(directory.uri))
    Path(directory.path).mkdir(parents=True, exist_ok=True)
    return FileLock(Path(directory.path, LOCK_FILE))


def is_stage_locked(directory: StoragePath) -> bool:
    """Return whether a process holds the lock of `directory`. On S3 that is unknown, and the result is False."""
    if directory.is_remote or not (directory / LOCK_FILE).exists():
        return False
    try:
        with FileLock(Path(directory.path, LOCK_FILE), timeout=0):
            return False
    except Timeout:
        return True


@contextmanager
def _acquire_actor_lock(name: str) -> Iterator[None]:
    """Lock by creating a named Ray actor, since S3 has no locks. Ray frees the name when the actor's owner exits."""
    import ray

    class StageLock:
        pass

    actor_class = ray.remote(num_cpus=0)(StageLock)
    while True:
        try:
            actor = actor_class.options(name=name, namespace="plumeforge").remote()
            break
        except ValueError:  # Another process holds the name.
            time.sleep(RETRY_INTERVAL_S)
    try:
        yield
    finally:
        ray.kill(actor)
