"""An FDS case as a sequence of volumes, with all its meshes merged on one grid at the finest spacing."""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from plumeforge.errors import InputError
from plumeforge.models.physics.volume import Volume
from plumeforge.pipelines.simulation.fds.quantities import select_smoke_outputs
from plumeforge.pipelines.simulation.fds.records import MeshReader, SliceReader, Smoke3dReader
from plumeforge.pipelines.simulation.fds.smokeview import (
    DamagedOutputError,
    check_grid_size,
    read_output_entries,
    resolve_output_file,
)

Source = Literal["auto", "smoke3d", "slice"]
READER_CLASSES: dict[str, type[Smoke3dReader | SliceReader]] = {"smoke3d": Smoke3dReader, "slice": SliceReader}
COVERAGE_TOLERANCE = 0.501
"""A mesh covers the grid points within this many grid spacings of it."""


def find_cases(path: str | Path) -> list[Path]:
    """Return the .smv file of every case under the directory `path`, or of the case that the file `path` is part of."""
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    if path.is_file():
        candidates = [path if path.suffix.lower() == ".smv" else path.with_suffix(".smv")]
    else:
        candidates = sorted(path.rglob("[!.]*.smv", case_sensitive=False))
    smv_paths = [candidate for candidate in candidates if candidate.is_file()]
    if not smv_paths:
        raise InputError(f"{path}: no FDS output (no .smv file)")
    return smv_paths


def _open_readers(smv_path: Path, source: Source) -> list[MeshReader]:
    entries = read_output_entries(smv_path)
    kinds = list(READER_CLASSES) if source == "auto" else [source]
    for kind in kinds:
        outputs = select_smoke_outputs(entries, kind)
        if outputs:
            reader_class = READER_CLASSES[kind]
            return [reader_class(resolve_output_file(smv_path, output.entry.file_name), output) for output in outputs]
    available = ", ".join(sorted({f"{entry.label} ({entry.kind})" for entry in entries})) or "none"
    raise InputError(
        f"{smv_path}: the case has no smoke: no 3-D {' or '.join(kinds)} output holds a density or an extinction "
        f"coefficient of a light-absorbing species. Its 3-D outputs: {available}"
    )


def _get_common_times(readers: list[MeshReader]) -> list[float]:
    """Return the output times that all meshes have. A killed run leaves some meshes at most one frame behind."""
    shortest = min(readers, key=lambda reader: len(reader.times_s))
    max_frame_count = max(len(reader.times_s) for reader in readers)
    if max_frame_count > len(shortest.times_s) + 1:
        cause = f"it has {len(shortest.times_s)} frames, but another mesh has {max_frame_count}"
        raise DamagedOutputError.for_file(shortest.file, cause)
    return shortest.times_s.tolist()


def _compute_mean_cell_volume(reader: MeshReader) -> float:
    return float(np.prod([np.diff(axis_m).mean() for axis_m in reader.axes_m]))


def _resample_axis(values: np.ndarray, axis: int, mesh_m: np.ndarray, grid_m: np.ndarray) -> tuple[np.ndarray, slice]:
    """Interpolate linearly along `axis`, from the coordinates `mesh_m` to the part of `grid_m` that they cover.

    Return the values and that part's slice.
    """
    tolerance_m = COVERAGE_TOLERANCE * (grid_m[1] - grid_m[0])
    covered = np.flatnonzero((grid_m > mesh_m[0] - tolerance_m) & (grid_m < mesh_m[-1] + tolerance_m))
    positions = np.interp(grid_m[covered], mesh_m, np.arange(len(mesh_m)))
    lower = positions.astype(int).clip(max=len(mesh_m) - 2)
    weights = (positions - lower).astype(np.float32).reshape(-1, *[1] * (2 - axis))
    resampled = values.take(lower, axis) * (1 - weights) + values.take(lower + 1, axis) * weights
    return resampled, slice(covered[0], covered[-1] + 1)


class FdsCase:
    """The smoke of the case whose index file is `smv`. With `source="auto"`, SMOKE3D is preferred to slices."""

    def __init__(self, smv: Path, source: Source = "auto"):
        self.smv = smv
        self.name = os.fsencode(smv.stem).decode(errors="replace")  # Tables and file names need valid Unicode.
        # Finer meshes are written last, so they take precedence where meshes overlap.
        self.blocks = sorted(_open_readers(smv, source), key=_compute_mean_cell_volume, reverse=True)
        self.times_s = _get_common_times(self.blocks)
        min_spacing_m = min(np.diff(axis_m).min() for reader in self.blocks for axis_m in reader.axes_m)
        self.spacing_m = round(float(min_spacing_m), 5)
        low_m = np.min([[axis_m[0] for axis_m in reader.axes_m] for reader in self.blocks], axis=0)
        high_m = np.max([[axis_m[-1] for axis_m in reader.axes_m] for reader in self.blocks], axis=0)
        point_counts = np.round((high_m - low_m) / self.spacing_m) + 1
        check_grid_size(smv, point_counts.prod())
        self.axes_m = [
            start_m + self.spacing_m * np.arange(count) for start_m, count in zip(low_m, point_counts, strict=True)
        ]

    def read_volume(self, frame_index: int) -> Volume:
        """Return the total extinction of all smoke species at `times_s[frame_index]`."""
        shape = [len(axis_m) for axis_m in self.axes_m]
        fields: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(shape, np.float32))
        for reader in self.blocks:
            values = reader.read_extinction(frame_index)
            region = []
            for axis in range(3):
                values, span = _resample_axis(values, axis, reader.axes_m[axis], self.axes_m[axis])
                region.append(span)
            fields[reader.output.species][tuple(region)] = values
        x, y, z = (float(axis_m[0]) for axis_m in self.axes_m)
        extinction = torch.from_numpy(reduce(np.add, fields.values()))
        return Volume(extinction, (x, y, z), self.spacing_m, self.times_s[frame_index])

    def __iter__(self) -> Iterator[Volume]:
        return map(self.read_volume, range(len(self.times_s)))

    def create_no_smoke_error(self) -> InputError:
        """Return the error for a case in which no frame has visible smoke."""
        return InputError(f"{self.smv}: the case has no smoke: none is visible at its {len(self.times_s)} output times")
