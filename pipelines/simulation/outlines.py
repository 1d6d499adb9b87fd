"""Plume outlines: opacity images projected from volumes or cut from real masks, which condition MEF-GAN."""

from collections.abc import Iterator, Sequence
from functools import partial

import cv2
import numpy as np

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.cluster.execution.mapping import map_rows
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import Row, read_rows, write_shard
from plumeforge.pipelines.datasets.frames import Frame, compute_bounding_box, read_stored_frames
from plumeforge.pipelines.imaging.resizing import resize_image, resize_to_max_side
from plumeforge.pipelines.recipes.simulation import OutlineSettings
from plumeforge.pipelines.simulation.plumes import create_plume_row, get_image_size, load_layers

OUTLINE_PX = 128
OUTLINES_PER_SHARD = 32
MIN_PEAK_OPACITY = 0.1
CROP_OPACITY = 0.02
SILHOUETTE_PX = 32
SILHOUETTE_OPACITY = 0.05

MIN_REAL_SIDE_PX = 8
REAL_BLUR_PX = 2
REAL_PADDING_PX = 3 * REAL_BLUR_PX
REAL_OPACITY = 0.7

NOISE_CELL_COUNTS = (4, 8, 16)  # Along the plume's longer side, per octave.
NOISE_AMPLITUDE_EXPONENT = -0.4
NOISE_LOG_STD = 0.4


def _crop_to_plume(opacity: np.ndarray) -> np.ndarray:
    x0, y0, x1, y1 = map(int, compute_bounding_box(opacity > CROP_OPACITY))
    return opacity[y0:y1, x0:x1]


def compute_silhouette(opacity: np.ndarray) -> np.ndarray:
    """Return a flat boolean descriptor of the shape in `opacity` (H, W), invariant to its size and position."""
    cropped = _crop_to_plume(opacity)
    side = max(cropped.shape)
    square = np.pad(cropped, [((side - length) // 2, (side - length + 1) // 2) for length in cropped.shape])
    return resize_image(square, SILHOUETTE_PX, SILHOUETTE_PX).ravel() > SILHOUETTE_OPACITY


def select_most_distinct(silhouettes: Sequence[np.ndarray], count: int) -> list[int]:
    """Return the sorted indices of up to `count` silhouettes, by farthest-point sampling on IoU from the last one."""
    if not silhouettes:
        return []
    silhouettes_NP = np.array(silhouettes)
    selected = [len(silhouettes) - 1]
    max_iou_N = np.zeros(len(silhouettes))
    while len(selected) < min(count, len(silhouettes)):
        latest_P = silhouettes_NP[selected[-1]]
        iou_N = (silhouettes_NP & latest_P).sum(1) / (silhouettes_NP | latest_P).sum(1).clip(1)
        max_iou_N = np.maximum(max_iou_N, iou_N)
        max_iou_N[selected] = np.inf
        selected.append(int(max_iou_N.argmin()))
    return sorted(selected)


def extract_real_outlines(frames: Sequence[Frame]) -> Iterator[np.ndarray]:
    """Yield the opacity (H, W) of every frame that has a mask or polygon which does not touch the image border."""
    for frame in frames:
        if not (frame.has_outline and frame.boxes):
            continue
        opacity = frame.read_opacity()
        x0, y0, x1, y1 = compute_bounding_box(opacity)
        border_distance_px = min(x0, y0, frame.width - x1, frame.height - y1)
        if border_distance_px > 1 and min(x1 - x0, y1 - y0) >= MIN_REAL_SIDE_PX:
            yield opacity.astype(np.float32) / 255


def sample_fractal_noise(
    shape: tuple[int, ...], plume_side_px: int, cell_counts: Sequence[int], rng: np.random.Generator
) -> np.ndarray:
    """Return (H, W) noise of unit variance, with an octave for each of `cell_counts` along `plume_side_px`."""
    noise = np.zeros(shape, np.float32)
    for cell_count in cell_counts:
        lattice_shape = [max(2, cell_count * length // plume_side_px) for length in shape]
        lattice = rng.standard_normal(lattice_shape, np.float32)
        octave = cv2.resize(lattice, shape[::-1], interpolation=cv2.INTER_CUBIC)
        noise += cell_count**NOISE_AMPLITUDE_EXPONENT * octave
    return noise / noise.std()


def add_density_noise(opacity: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Multiply the optical depth of `opacity` (H, W) by log-normal fractal noise, since a labelled mask is flat."""
    plume_side_px = max(*_crop_to_plume(opacity).shape, NOISE_CELL_COUNTS[-1])
    noise = sample_fractal_noise(opacity.shape, plume_side_px, NOISE_CELL_COUNTS, rng)
    return 1 - (1 - opacity) ** np.exp(NOISE_LOG_STD * noise)


def _project_volume(volume_rows: list[Row], settings: OutlineSettings, seed: int, index: int) -> Iterator[Row]:
    """Yield the outline of the volume at `index` from a random azimuth, unless it is too faint."""
    from plumeforge.models.physics.volume import Volume  # This imports torch, which planning a run must not load.

    azimuth_deg = np.random.default_rng([seed, index]).uniform(-1, 1) * settings.azimuth_deg
    volume = Volume.from_bytes(volume_rows[index]["volume"].read())
    volume = volume.rotate_to_view(azimuth_deg, settings.elevation_deg).crop_to_smoke()
    width, height = get_image_size(volume, OUTLINE_PX)
    opacity = volume.compute_opacity((height, width)).numpy()
    if opacity.max() > MIN_PEAK_OPACITY:
        yield create_plume_row("smoke", opacity[..., None], volume_rows[index])


def project_volumes(context: StageContext, settings: OutlineSettings, seed: int, volumes: list[StoragePath]) -> None:
    """Write a table of plumes whose only layer is opacity, one per row of the `volumes` tables."""
    volume_rows = [row for table_path in volumes for row in read_rows(table_path)]
    map_rows(
        context, lambda: partial(_project_volume, volume_rows, settings, seed), len(volume_rows), OUTLINES_PER_SHARD
    )


def _select_simulated_rows(table_path: StoragePath, count: int) -> list[Row]:
    rows = list(read_rows(table_path))
    layers = [load_layers(row["layers"]) for row in rows]
    indices = select_most_distinct([compute_silhouette(layers_HW1[..., 0]) for layers_HW1 in layers], count)
    return [create_plume_row("smoke", layers[index], rows[index]) for index in indices]


def _select_real_rows(dataset_paths: list[StoragePath], count: int) -> list[Row]:
    frames = list(read_stored_frames(*dataset_paths))
    outlines = [resize_to_max_side(_crop_to_plume(opacity), OUTLINE_PX) for opacity in extract_real_outlines(frames)]
    rows = []
    for index in select_most_distinct([compute_silhouette(outline) for outline in outlines], count):
        # The bottom is not padded, so that the plume's foot stays on the ground.
        padded = np.pad(outlines[index], ((REAL_PADDING_PX, 0), (REAL_PADDING_PX, REAL_PADDING_PX)))
        blurred = cv2.GaussianBlur(padded, (0, 0), REAL_BLUR_PX) * REAL_OPACITY
        opacity = add_density_noise(blurred, np.random.default_rng(index))
        source = {"sequence": f"real-{index}", "step": 0, "parameters": "{}"}
        rows.append(create_plume_row("smoke", opacity[..., None], source))
    return rows


def choose_outlines(
    context: StageContext, settings: OutlineSettings, projected: StoragePath, real: list[StoragePath]
) -> dict[str, int]:
    """Write the most distinct outlines of the `projected` table and of the `real` datasets, and return both counts."""
    simulated_rows = _select_simulated_rows(projected, settings.keep)
    real_rows = _select_real_rows(real, settings.real) if settings.real else []
    write_shard(context.output_path, 0, simulated_rows + real_rows)
    return {"simulated": len(simulated_rows), "real": len(real_rows)}
