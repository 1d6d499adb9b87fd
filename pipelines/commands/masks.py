"""The `masks` command: project FDS output into PNG masks."""

import math
from pathlib import Path

import numpy as np

from plumeforge.errors import InputError
from plumeforge.models.physics.volume import Volume, compute_contour_mask
from plumeforge.pipelines.datasets.reading import check_usable, read_dataset
from plumeforge.pipelines.imaging.codecs import encode_png
from plumeforge.pipelines.outputs import OutputDirectory
from plumeforge.pipelines.simulation.fds.cases import FdsCase, Source, find_cases
from plumeforge.pipelines.simulation.outlines import compute_silhouette, extract_real_outlines, select_most_distinct

MAX_SIZE_PX = 8192


def _check_options(azimuth_deg: float, elevation_deg: float, size_px: int, keep: int | None, source: str) -> None:
    if not (math.isfinite(azimuth_deg) and math.isfinite(elevation_deg)):
        raise InputError(f"--azimuth and --elevation must be finite; got {azimuth_deg} and {elevation_deg}")
    if not 1 <= size_px <= MAX_SIZE_PX:
        raise InputError(f"--size must be from 1 to {MAX_SIZE_PX}; got {size_px}")
    if keep is not None and keep < 0:
        raise InputError(f"--keep must not be negative; got {keep}")
    if source not in ("auto", "smoke3d", "slice"):
        raise InputError(f"--source must be auto, smoke3d or slice; got {source!r}")


def _project_volume(volume: Volume, min_size_px: int) -> np.ndarray:
    """Return the opacity (H, W) along +y, with a longer side of at least `min_size_px`."""
    x_count, _, z_count = volume.extinction.shape
    scale = math.ceil(min_size_px / max(x_count, z_count)) | 1  # An odd scale centres a pixel on every grid point.
    return volume.compute_opacity((z_count * scale, x_count * scale)).numpy()


def _encode_mask(opacity: np.ndarray, soft: bool) -> bytes:
    return encode_png((opacity * 255 + 0.5).astype(np.uint8) if soft else compute_contour_mask(opacity))


def _encode_real_masks(dataset_path: str | Path, soft: bool) -> dict[str, bytes]:
    outlines = extract_real_outlines(check_usable(read_dataset(dataset_path)).frames)
    files = {f"real-{index:05d}.png": _encode_mask(opacity, soft) for index, opacity in enumerate(outlines)}
    if not files:
        raise InputError(f"{dataset_path}: has no mask or polygon of a whole plume")
    return files


def masks(
    case: str | Path,
    out: str | Path,
    *,
    azimuth_deg: float = 0.0,
    elevation_deg: float = 0.0,
    size_px: int = 256,
    soft: bool = False,
    fade: bool = False,
    keep: int | None = None,
    add: str | Path | None = None,
    source: Source = "auto",
) -> list[Path]:
    """Write a PNG of the whole domain for every output time with visible smoke, and return the paths.

    Args:
        case: A .smv file, or a directory that is searched recursively for them.
        out: The output directory.
        azimuth_deg: The view direction's rotation from +y about the vertical.
        elevation_deg: The viewpoint's angle above the horizontal.
        size_px: The minimum length of a mask's longer side.
        soft: Write opacity from 0 to 255 instead of a binary mask.
        fade: Fade the smoke near the domain's sides and top.
        keep: Keep only this many masks, with the most distinct shapes.
        add: A dataset whose masks and polygons of real smoke are written too.
        source: The kind of FDS output to read.
    """
    _check_options(azimuth_deg, elevation_deg, size_px, keep, source)
    output_directory = OutputDirectory(out, "masks")
    fds_cases = [FdsCase(smv_path, source) for smv_path in find_cases(case)]
    files: dict[str, bytes] = {}
    silhouettes = []
    for case_index, fds_case in enumerate(fds_cases):
        prefix = f"{case_index:03d}-" if len(fds_cases) > 1 else ""
        for frame_index, volume in enumerate(fds_case):
            if fade:
                volume = volume.fade_boundaries()
            opacity = _project_volume(volume.rotate_to_view(azimuth_deg, elevation_deg), size_px)
            if compute_contour_mask(opacity).any():
                files[f"{prefix}{fds_case.name}-{frame_index:05d}.png"] = _encode_mask(opacity, soft)
                silhouettes.append(compute_silhouette(opacity))
    if not files:
        raise fds_cases[0].create_no_smoke_error()
    if keep:
        items = list(files.items())
        files = dict(items[index] for index in select_most_distinct(silhouettes, keep))
    if add:
        files |= _encode_real_masks(add, soft)
    with output_directory.replace_files():
        for name, data in files.items():
            output_directory.write_file(name, data)
    return [output_directory.path / name for name in files]
