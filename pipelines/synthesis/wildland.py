"""The stages that render and select smoke-free frames of procedural landscapes."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.cluster.execution.mapping import map_rows
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import Row, write_shard
from plumeforge.models.physics.compositing import to_srgb
from plumeforge.pipelines.blender.install import ensure_blender_for_local_workers
from plumeforge.pipelines.blender.process import BlenderProcess
from plumeforge.pipelines.datasets.frames import create_frame_row, read_stored_frames
from plumeforge.pipelines.imaging.codecs import encode_jpeg
from plumeforge.pipelines.recipes.synthesis import WildlandSettings
from plumeforge.pipelines.simulation.plumes import start_blender

SENSOR_NOISE_GREY_LEVELS = 0.8


def _render_frame(blender: BlenderProcess, settings: WildlandSettings, seed: int, index: int) -> Iterator[Row]:
    site_index, frame_index = divmod(index, settings.frames)
    linear_rgb = blender.render(
        "wildland",
        site_seed=[seed, site_index, 0],
        weather_seed=[seed, site_index, frame_index + 1],
        size=settings.size_px,
        samples=settings.samples,
    )[..., :3]
    noise = np.random.default_rng([seed, index]).normal(0, SENSOR_NOISE_GREY_LEVELS, (*linear_rgb.shape[:2], 1))
    image = (to_srgb(linear_rgb) + noise + 0.5).clip(0, 255).astype(np.uint8)
    site = f"site-{site_index}"
    origin = {"camera": site, "site": site, "sequence": site, "seed": seed}
    yield create_frame_row(f"{site}/{frame_index:04d}.jpg", encode_jpeg(image), image, **origin)


def render_wildland(context: StageContext, settings: WildlandSettings, seed: int) -> None:
    """Render `settings.frames` frames of each of `settings.sites` landscapes, each frame in different weather."""
    ensure_blender_for_local_workers()
    frame_count = settings.sites * settings.frames
    map_rows(
        context, lambda: partial(_render_frame, start_blender(), settings, seed), frame_count, 1, gpu_use="optional"
    )


def select_frames(context: StageContext, names: list[str], frames: StoragePath) -> None:
    """Copy the rows of `frames` whose name is in `names`."""
    selected_names = set(names)
    rows = (frame.to_row() for frame in read_stored_frames(frames) if frame.name in selected_names)
    write_shard(context.output_path, 0, rows)
