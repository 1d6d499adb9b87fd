"""`plumes`: render a recipe's plumes once, as a library that `render.library` can name."""

import json
import logging
from collections.abc import Iterable
from pathlib import Path

from plumeforge.cluster.cache.hashing import hash_bytes
from plumeforge.cluster.execution.runner import StageRunner
from plumeforge.cluster.execution.session import open_ray_session
from plumeforge.cluster.tables import BLOB_FILE_SUFFIX, SHARD_SUFFIX
from plumeforge.pipelines.commands.locking import lock_output_directory
from plumeforge.pipelines.outputs import OutputDirectory, resolve_cache_path
from plumeforge.pipelines.recipes.loading import load_recipe
from plumeforge.pipelines.simulation.library import LIBRARY_FILE, LIBRARY_FORMAT
from plumeforge.pipelines.studies.smoke import SmokePlan

logger = logging.getLogger(__name__)


def write_plume_library(
    recipe: str | Path, out: str | Path, overrides: Iterable[str] = (), *, cache: str | Path | None = None
) -> Path:
    """Simulate and render the plumes of `recipe`, and those of its check. Write them to `out`, and return its path.

    `overrides` are `key.path=value` strings. `cache` is a directory or s3:// URI, by default `out/cache`.
    """
    settings = load_recipe(recipe, overrides)
    output_directory = OutputDirectory(out, "plumes")
    cache_path = resolve_cache_path(cache, output_directory)
    plan = SmokePlan(settings, [])
    stages_by_part = {"training": plan.plumes}
    if settings.check.frames:
        stages_by_part["check"] = plan.check_plumes

    with lock_output_directory(output_directory):
        with open_ray_session():
            StageRunner(cache_path, settings.compute).run(stages_by_part.values())
        digests: dict[str, dict[str, str]] = {part: {} for part in stages_by_part}
        with output_directory.replace_files():
            for part, stage in stages_by_part.items():
                table = stage.get_output_path(cache_path)
                for name in table.list_names():
                    if name.endswith((SHARD_SUFFIX, BLOB_FILE_SUFFIX)):
                        data = (table / name).read()
                        output_directory.write_file(f"{part}/{name}", data)
                        digests[part][name] = hash_bytes(data)
            description = {"format": LIBRARY_FORMAT, "has_clips": settings.render.fixed_view, "digests": digests}
            output_directory.write_file(LIBRARY_FILE, json.dumps(description, indent=1))
    logger.info("Plume library: %s; name it as render.library", output_directory.path)
    return output_directory.path
