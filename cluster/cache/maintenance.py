"""Listing and pruning a stage cache."""

import re
import time
from typing import TypedDict

from plumeforge.cluster.cache.hashing import HASH_LENGTH
from plumeforge.cluster.cache.locks import LOCK_FILE, is_stage_locked
from plumeforge.cluster.cache.stages import MANIFEST_FILE
from plumeforge.cluster.storage import StoragePath
from plumeforge.errors import InputError

SECONDS_PER_DAY = 86_400
ENTRY_NAME_PATTERN = re.compile(rf"[a-z_]+-[0-9a-f]{{{HASH_LENGTH}}}")


class CacheEntry(TypedDict):
    name: str
    megabytes: float
    age_days: float
    """Since its last file was written."""


def list_cache_entries(cache: StoragePath) -> list[CacheEntry]:
    """Return the stages' outputs in `cache`, oldest first. Raises InputError if `cache` is not a stage cache."""
    entries = []
    has_manifest = False
    for name in filter(ENTRY_NAME_PATTERN.fullmatch, cache.list_names()):
        files = [file for file in (cache / name).list_files() if file.base_name != LOCK_FILE]
        has_manifest |= any(file.base_name == MANIFEST_FILE for file in files)
        modified_time = max((file.mtime_ns / 1e9 for file in files), default=time.time())
        entries.append(
            CacheEntry(
                name=name,
                megabytes=round(sum(file.size for file in files) / 1e6, 1),
                age_days=max(0, time.time() - modified_time) / SECONDS_PER_DAY,
            )
        )
    if not has_manifest:
        raise InputError(f"{cache}: holds no finished stage; give a run's `cache` directory or its --cache")
    return sorted(entries, key=lambda entry: -entry["age_days"])


def prune_cache(cache: StoragePath, min_age_days: float) -> list[CacheEntry]:
    """Delete the entries of `cache` that are at least `min_age_days` old, and return them.

    Raises InputError if a stage is running, since it may be reading any of them.
    """
    entries = list_cache_entries(cache)
    for entry in entries:
        if is_stage_locked(cache / entry["name"]):
            raise InputError(f"{cache}: a run is computing {entry['name']}; prune the cache when it has ended")
    old_entries = [entry for entry in entries if entry["age_days"] >= min_age_days]
    for entry in old_entries:
        (cache / entry["name"]).delete_tree()
        (cache / "ray-train" / entry["name"].rpartition("-")[2]).delete_tree()
    return old_entries
