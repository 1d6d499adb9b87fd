"""`generate`: write a labelled synthetic dataset from a directory of clear frames, without training."""

import logging
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from plumeforge.cluster.execution.runner import StageRunner
from plumeforge.cluster.execution.session import open_ray_session
from plumeforge.errors import InputError
from plumeforge.pipelines.commands.locking import lock_output_directory
from plumeforge.pipelines.datasets.contact_sheets import draw_frame_sheet
from plumeforge.pipelines.datasets.file_index import CONTACT_SHEET
from plumeforge.pipelines.datasets.frames import read_stored_frames
from plumeforge.pipelines.datasets.writing import check_output_format, write_dataset
from plumeforge.pipelines.imaging.codecs import encode_png
from plumeforge.pipelines.outputs import OutputDirectory, resolve_cache_path
from plumeforge.pipelines.recipes.data import MAX_BACKGROUND_COUNT
from plumeforge.pipelines.recipes.documents import merge_mappings
from plumeforge.pipelines.recipes.loading import load_recipe
from plumeforge.pipelines.recipes.schema import Recipe
from plumeforge.pipelines.studies.data_sources import DataSources
from plumeforge.pipelines.studies.ingestion import create_frames_stage
from plumeforge.pipelines.studies.smoke import SmokePlan

logger = logging.getLogger(__name__)

MAX_LONG_SIDE_PX = 8192
# A dataset of fewer frames gets fewer fires and distractors, since it could not show them all.
SMALL_DATASET_FRAME_COUNT = 256
FRAMES_PER_FIRE = 8
FRAMES_PER_DISTRACTOR = 10
MAX_CLIP_LENGTH = 1000
BACKGROUNDS_PER_FRAME = 2
MIN_BACKGROUND_COUNT = 100


def _create_recipe_changes(backgrounds: str | Path, count: int, seed: int, clip_length: int) -> dict[str, Any]:
    changes: dict[str, Any] = {
        "seed": seed,
        "data": {"backgrounds": str(backgrounds)},
        "synthesis": {"count": count, "long_side_px": MAX_LONG_SIDE_PX},
    }
    is_count_valid = isinstance(count, int) and count > 0  # The schema rejects any other value.
    if is_count_valid:
        background_count = max(BACKGROUNDS_PER_FRAME * count * clip_length, MIN_BACKGROUND_COUNT)
        changes["data"]["max_backgrounds"] = min(background_count, MAX_BACKGROUND_COUNT)
    if is_count_valid and count < SMALL_DATASET_FRAME_COUNT:
        changes["solver"] = {"fires": math.ceil(count / FRAMES_PER_FIRE)}
        changes["render"] = {"distractors": math.ceil(count / FRAMES_PER_DISTRACTOR)}
    # Clips need the fires of `cameras` with history, but its smoke is too faint for a labelled dataset.
    defaults = Recipe().model_dump(include={"synthesis"}) | {"detector": {"history": clip_length > 1}}
    return merge_mappings(defaults, changes)


def generate(
    backgrounds: str | Path,
    out: str | Path,
    count: int,
    *,
    seed: int = 0,
    format: str = "yolo",
    clip_length: int = 1,
    overrides: Iterable[str] = (),
    cache: str | Path | None = None,
) -> Path:
    """Composite smoke on the clear frames in `backgrounds`, write `count` labelled frames to `out`, and return it.

    `format` is yolo, voc or coco. `overrides` are `key.path=value` strings that change the `cameras` recipe. `cache` is
    a directory or s3:// URI, by default `out/cache`. With a `clip_length` over 1, `count` is a number of clips, each of
    that many consecutive frames in which one fire grows.
    """
    check_output_format(format)
    if not 1 <= clip_length <= MAX_CLIP_LENGTH:
        raise InputError(f"--clip-length must be from 1 to {MAX_CLIP_LENGTH}; got {clip_length}")
    recipe = load_recipe("cameras", overrides, _create_recipe_changes(backgrounds, count, seed, clip_length))
    output_directory = OutputDirectory(out, "generate")
    if Path(backgrounds).expanduser().resolve().is_relative_to(output_directory.path):
        raise InputError(f"{out}: holds the backgrounds; choose another --out")
    cache_path = resolve_cache_path(cache, output_directory)
    sources = DataSources(skip=output_directory.path)
    clear_frames = create_frames_stage("backgrounds", sources.read_splits(recipe.data, clip_length)["backgrounds"])
    plan = SmokePlan(recipe, [clear_frames], other_cameras=sources.list_background_cameras(recipe.data))
    frames_stage = plan.create_clips_stage(clip_length) if clip_length > 1 else plan.composited

    with lock_output_directory(output_directory):
        with open_ray_session():
            StageRunner(cache_path, recipe.compute).run([frames_stage])
        frames_path = frames_stage.get_output_path(cache_path)
        with output_directory.replace_files():
            write_dataset(read_stored_frames(frames_path), output_directory, format, portable=True)
            output_directory.write_file(CONTACT_SHEET, encode_png(draw_frame_sheet(read_stored_frames(frames_path))))
    logger.info(
        "%d images in %s; see %s there", recipe.synthesis.count * clip_length, output_directory.path, CONTACT_SHEET
    )
    return output_directory.path
