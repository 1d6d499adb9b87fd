"""The stage that renders volumes into relightable plume images."""

import io
import math
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import cv2
import numpy as np

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.cluster.execution.mapping import map_rows
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import Blob, Row, read_rows
from plumeforge.pipelines.blender.install import ensure_blender_for_local_workers
from plumeforge.pipelines.blender.process import BlenderProcess
from plumeforge.pipelines.recipes.simulation import RenderSettings

# The physics modules import torch, which planning a run must not load, so functions import them when called.
if TYPE_CHECKING:
    from plumeforge.models.physics.volume import Volume

MIN_IMAGE_SIDE_PX = 4
MIN_PEAK_OPACITY = 0.05
MAX_AZIMUTH_DEG = 60
DISTRACTOR_CYCLE = ("cloud", "fog", "cloud", "haze")
RENDERS_PER_SHARD = 4

SUN_COLOURS = ((1, 0, 0), (0, 1, 0))
SKY_COLOUR = (0, 0, 1)
SUN_BEARING_RANGE_RAD = (-1.4, 1.4)
SUN_ELEVATION_RANGE_RAD = (0.3, 1.2)

TRACED_SIDE_PX = 96
RAY_MARCHING_STEP_RATE = 3.0
NARROW_BLUR_PX = 1.0
WIDE_BLUR_PX = 4
WIDE_BLUR_WEIGHT = 0.1
MEAN_LIGHT_WEIGHT = 1e-3


def get_image_size(volume: Volume, long_side: int) -> tuple[int, int]:
    """Return the (width, height) of the volume's projection along +y, scaled to `long_side` pixels."""
    x_count, _, z_count = volume.extinction.shape
    width = round(long_side * x_count / max(x_count, z_count))
    height = round(long_side * z_count / max(x_count, z_count))
    return max(MIN_IMAGE_SIDE_PX, width), max(MIN_IMAGE_SIDE_PX, height)


def _estimate_unpremultiplied_light(traced_HW4: np.ndarray) -> np.ndarray:
    """Blur a noisy render and divide it by its own alpha, which cancels most of the noise."""
    # Thin smoke scatters few samples, so there the wide blur, and then the mean, dominate.
    narrow = cv2.GaussianBlur(traced_HW4, (0, 0), NARROW_BLUR_PX)
    wide = cv2.GaussianBlur(traced_HW4, (0, 0), WIDE_BLUR_PX)
    blurred = narrow + WIDE_BLUR_WEIGHT * wide
    blurred += MEAN_LIGHT_WEIGHT * traced_HW4.mean(axis=(0, 1)) + 1e-12
    return blurred[..., :3] / blurred[..., 3:]


def render_layers(
    blender: BlenderProcess, volume: Volume, suns: Sequence[Sequence[float]], settings: RenderSettings
) -> np.ndarray:
    """Render (H, W, 4): premultiplied light from the two directions in `suns` and from the sky, then alpha.

    Grey smoke scatters all colour channels equally, so one render with a red sun, a green sun and a blue sky
    separates three lights. Scattered light is smooth, so Cycles traces it at low resolution, and the exact alpha
    restores the detail.
    """
    width, height = get_image_size(volume, settings.size_px)
    traced_HW4 = blender.render(
        "volume",
        depth_per_point=(volume.extinction * volume.spacing_m).numpy(),
        size=get_image_size(volume, min(TRACED_SIDE_PX, settings.size_px)),
        suns=list(zip(suns, SUN_COLOURS, strict=True)),
        sky=SKY_COLOUR,
        samples=settings.samples,
        step_rate=RAY_MARCHING_STEP_RATE,
    )
    light_HW3 = cv2.resize(_estimate_unpremultiplied_light(traced_HW4), (width, height), interpolation=cv2.INTER_CUBIC)
    alpha_HW1 = volume.compute_opacity((height, width)).numpy()[..., None]
    return np.concatenate([light_HW3.clip(0) * alpha_HW1, alpha_HW1], axis=-1)


def sample_sun_directions(rng: np.random.Generator) -> list[list[float]]:
    """Sample unit vectors to two suns at opposite bearings: one behind the camera, one behind the smoke."""
    bearing = rng.uniform(*SUN_BEARING_RANGE_RAD)
    directions = []
    for sign in (-1, 1):
        elevation = rng.uniform(*SUN_ELEVATION_RANGE_RAD)
        x = sign * math.sin(bearing) * math.cos(elevation)
        y = sign * math.cos(bearing) * math.cos(elevation)
        directions.append([x, y, math.sin(elevation)])
    return directions


def load_layers(blob: Blob) -> np.ndarray:
    """Decode a plume row's `layers` to float32 (H, W, C). The last channel is alpha."""
    return np.load(io.BytesIO(blob.read())).astype(np.float32)


def _locate_foot(alpha_HW: np.ndarray) -> float:
    """Return the x centroid of the image's bottom twelfth, as a fraction of its width."""
    height, width = alpha_HW.shape
    column_weights = alpha_HW[-max(3, height // 12) :].sum(axis=0) + 1e-9
    return float(column_weights @ (np.arange(width) + 0.5) / column_weights.sum() / width)


def create_plume_row(kind: str, layers: np.ndarray, source: Row) -> Row:
    """Create the table row of `layers` (H, W, C), with the `sequence`, `step` and `parameters` of `source`.

    The row's `foot` is where the plume leaves the ground, as a fraction of its width.
    """
    buffer = io.BytesIO()
    np.save(buffer, layers.astype(np.float16))
    provenance = {column: source[column] for column in ("sequence", "step", "parameters")}
    return {"kind": kind, "layers": buffer.getvalue(), "foot": _locate_foot(layers[..., -1]), **provenance}


def _render_plume(
    blender: BlenderProcess, volume_rows: list[Row], settings: RenderSettings, seed: int, index: int
) -> Iterator[Row]:
    """Yield the plume at `index`, unless it is invisible. Distractors follow all views of `volume_rows`."""
    from plumeforge.models.physics.distractors import create_distractor_volume
    from plumeforge.models.physics.volume import Volume

    rng = np.random.default_rng([seed, index])
    smoke_count = len(volume_rows) * settings.views
    if index < smoke_count:
        kind = "smoke"
        source = volume_rows[index // settings.views]
        view = index % settings.views
        if settings.fixed_view:
            rng = np.random.default_rng([seed, zlib.crc32(source["sequence"].encode()), view])
        azimuth_deg = rng.uniform(-MAX_AZIMUTH_DEG, MAX_AZIMUTH_DEG)
        volume = Volume.from_bytes(source["volume"].read()).rotate_to_view(azimuth_deg).crop_to_smoke()
    else:
        kind = DISTRACTOR_CYCLE[(index - smoke_count) % len(DISTRACTOR_CYCLE)]
        view = 0
        source = {"sequence": f"{kind}-{index}", "step": 0, "parameters": "{}"}
        volume = create_distractor_volume(kind, int(rng.integers(2**31))).crop_to_smoke()
    if volume.compute_opacity().max() < MIN_PEAK_OPACITY:
        return
    layers = render_layers(blender, volume, sample_sun_directions(rng), settings)
    width_m, _, height_m = (count * volume.spacing_m for count in volume.extinction.shape)
    geometry = {"view": view, "width_m": width_m, "height_m": height_m, "time_s": volume.time_s}
    yield create_plume_row(kind, layers, source) | geometry


def start_blender() -> BlenderProcess:
    """Create the Blender process of a Ray worker, on the GPU if Ray assigned the worker one."""
    import ray

    return BlenderProcess(gpu=ray.is_initialized() and bool(ray.get_gpu_ids()))


def render_plumes(context: StageContext, settings: RenderSettings, seed: int, volumes: list[StoragePath]) -> None:
    """Write a table of plumes: `settings.views` per row of the `volumes` tables, then the distractors."""
    ensure_blender_for_local_workers()
    volume_rows = [row for table_path in volumes for row in read_rows(table_path)]
    render_count = len(volume_rows) * settings.views + settings.distractors
    map_rows(
        context,
        lambda: partial(_render_plume, start_blender(), volume_rows, settings, seed),
        render_count,
        RENDERS_PER_SHARD,
        gpu_use="optional",
    )
