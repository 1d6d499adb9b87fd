"""A plume library: rendered plumes in a directory, so that other runs and machines need no Blender."""

from typing import Literal

from plumeforge.cluster.cache.hashing import hash_bytes
from plumeforge.cluster.cache.stages import Stage, StageContext, define_stage, mark_driver_only
from plumeforge.cluster.storage import StoragePath, check_format_version
from plumeforge.errors import InputError

LIBRARY_FILE = "library.json"
LIBRARY_FORMAT = 1

LibraryPart = Literal["training", "check"]
"""The subdirectory of the plumes to train on, or of those that only the check uses."""


def _copy_part(context: StageContext, source: StoragePath, digests: dict[str, str]) -> None:
    for name, expected_digest in digests.items():
        data = (source / name).read() if (source / name).exists() else b""
        if hash_bytes(data) != expected_digest:
            raise InputError(f"{source / name}: is missing or damaged; copy or write the plume library again")
        (context.output_path / name).write(data)


def create_library_stage(location: str, part: LibraryPart, *, needs_clips: bool) -> Stage:
    """Return the stage that copies `part` of the library at `location` into the cache."""
    library = StoragePath.parse(location)
    try:
        description = (library / LIBRARY_FILE).read_json()
        check_format_version(description["format"], LIBRARY_FORMAT, library)
        digests = description["digests"].get(part)
        has_clips = description["has_clips"] or part == "check"
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"render.library: {library} has no valid {LIBRARY_FILE}; see `plumeforge plumes`") from error
    if not digests:
        raise InputError(f"render.library: {library} has no plumes for the {part}; set check.frames=0")
    if needs_clips and not has_clips:
        raise InputError(f"render.library: {library} has no growing fires; write it from a recipe with history")
    create_stage = define_stage(f"read the library's {part} plumes", _copy_part)
    return create_stage(source=mark_driver_only(library / part), digests=digests)
