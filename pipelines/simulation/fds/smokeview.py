"""A parser for the part of a case's .smv index that locates smoke: mesh coordinates and 3-D output files.

fdsreader 1.14 is not used, because it unpickles a file from the case directory, loads all frames at once, and reads
damaged output without an error.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Literal

import numpy as np

from plumeforge.errors import InputError

MAX_GRID_POINTS = 200_000_000
SLICE_BOUNDS_PATTERN = re.compile(r"&((?: +\d+){6})")


@dataclass(frozen=True)
class OutputEntry:
    """One mesh's file of one 3-D output quantity."""

    kind: Literal["smoke3d", "slice"]
    mesh_number: int
    file_name: str
    """The path as FDS wrote it, including any RESULTS_DIR."""
    label: str
    """The species and quantity in upper case, such as SOOT DENSITY."""
    axes_m: list[np.ndarray]
    """The x, y and z coordinates of the values."""
    is_cell_centred: bool = False
    mass_extinction_m2_kg: float | None = None
    """Stated only for SMOKE3D, and not by old FDS versions."""


class DamagedOutputError(InputError):
    """An FDS output file is missing, truncated or inconsistent with the others."""

    @classmethod
    def for_file(cls, path: Path, cause: str) -> DamagedOutputError:
        return cls(f"{path}: damaged FDS output: {cause}")


def check_grid_size(smv_path: Path, point_count: float) -> None:
    """Raise InputError if `point_count` exceeds `MAX_GRID_POINTS`."""
    if point_count > MAX_GRID_POINTS:
        raise InputError(f"{smv_path}: the grid has {point_count:,.0f} points, over the limit of {MAX_GRID_POINTS:,}")


def resolve_output_file(smv_path: Path, file_name: str) -> Path:
    """Locate a file that the index names.

    With RESULTS_DIR, `file_name` has directories, which may be absolute and from another machine. A copy of their
    tail under the case directory is preferred, then the path as written, then a file beside the index.
    """
    path = PureWindowsPath(file_name)  # This accepts both separators.
    parts = path.parts[1:] if path.anchor else path.parts
    as_written = smv_path.parent / path.as_posix()
    local_copies = [smv_path.parent.joinpath(*parts[start:]) for start in range(len(parts) - 1)]
    for candidate in [*local_copies, as_written, smv_path.parent / path.name]:
        if os.path.isfile(candidate):
            return candidate
    raise DamagedOutputError.for_file(as_written, "the file is missing")


def _parse_axis(lines: list[str], start: int, cell_count: int) -> np.ndarray:
    """Parse the node coordinates of the TRNX, TRNY or TRNZ section whose keyword is at `lines[start]`."""
    first_node = start + 2 + int(lines[start + 1])  # Skip the stretching control points.
    axis_m = np.array([float(lines[first_node + node].split()[1]) for node in range(cell_count + 1)], np.float32)
    if cell_count < 1 or not np.isfinite(axis_m).all() or (np.diff(axis_m) <= 0).any():
        raise ValueError("the coordinates do not increase")
    return axis_m


def _parse_smoke3d(lines: list[str], start: int, meshes: list[list[np.ndarray]]) -> OutputEntry:
    _, mesh_number, *coefficient = lines[start].split()
    return OutputEntry(
        "smoke3d",
        int(mesh_number),
        file_name=lines[start + 1].strip(),
        label=lines[start + 2].strip().upper(),
        axes_m=meshes[int(mesh_number) - 1],
        mass_extinction_m2_kg=float(coefficient[0]) if coefficient else None,
    )


def _parse_slice(lines: list[str], start: int, meshes: list[list[np.ndarray]]) -> OutputEntry:
    keyword, mesh_number, *_ = lines[start].split()
    bounds_match = SLICE_BOUNDS_PATTERN.search(lines[start])
    if not bounds_match:
        raise ValueError("the slice has no index bounds")
    bounds_32 = np.array(bounds_match[1].split(), int).reshape(3, 2)
    mesh_axes_m = meshes[int(mesh_number) - 1]
    axes_m = [axis[first : last + 1] for axis, (first, last) in zip(mesh_axes_m, bounds_32, strict=True)]
    is_cell_centred = keyword == "SLCC"
    return OutputEntry(
        "slice",
        int(mesh_number),
        file_name=lines[start + 1].strip(),
        label=lines[start + 2].strip().upper(),
        axes_m=[axis[:-1] + np.diff(axis) / 2 for axis in axes_m] if is_cell_centred else axes_m,
        is_cell_centred=is_cell_centred,
    )


def _check_smoke3d_complete(smv_path: Path, entries: list[OutputEntry], meshes: list[list[np.ndarray]]) -> None:
    """Reject an index that was truncated between two meshes' SMOKE3D entries."""
    listed = {entry.mesh_number for entry in entries if entry.kind == "smoke3d"}
    for mesh_number, axes_m in enumerate(meshes, start=1):
        is_evacuation_mesh = len(axes_m[2]) == 2  # Those are one cell high, and have no SMOKE3D.
        if listed and mesh_number not in listed and not is_evacuation_mesh:
            raise DamagedOutputError.for_file(smv_path, f"mesh {mesh_number} has no SMOKE3D entry")


def read_output_entries(smv_path: Path) -> list[OutputEntry]:
    """Return the SMOKE3D files and 3-D slices that a .smv file lists."""
    # FDS copies the deck's bytes, so this decoding gives the names that the files have on disk.
    lines = [os.fsdecode(line) for line in smv_path.read_bytes().splitlines()]
    meshes: list[list[np.ndarray]] = []
    entries = []
    cell_counts: list[int] = []
    total_cell_count = 0
    declared_mesh_count = 1
    for index, line in enumerate(lines):
        keyword = line.partition(" ")[0]  # Keywords start in the first column; their values are indented.
        try:
            if keyword == "NMESHES":
                declared_mesh_count = int(lines[index + 1])
            elif keyword == "GRID":
                x_count, y_count, z_count = map(int, lines[index + 1].split()[:3])
                cell_counts = [x_count, y_count, z_count]
                total_cell_count += x_count * y_count * z_count
                check_grid_size(smv_path, total_cell_count)
                meshes.append([])
            elif keyword in ("TRNX", "TRNY", "TRNZ"):
                meshes[-1].append(_parse_axis(lines, index, cell_counts[len(meshes[-1])]))
            elif keyword in ("SMOKF3D", "SMOKG3D"):
                entries.append(_parse_smoke3d(lines, index, meshes))
            elif keyword in ("SLCF", "SLCC"):
                entries.append(_parse_slice(lines, index, meshes))
        except (ValueError, IndexError, OverflowError) as error:
            raise DamagedOutputError.for_file(smv_path, f"invalid {keyword} section at line {index + 1}") from error
    if len(meshes) < declared_mesh_count or any(len(axes_m) < 3 for axes_m in meshes):
        raise DamagedOutputError.for_file(smv_path, "a mesh's GRID or TRN section is missing")
    _check_smoke3d_complete(smv_path, entries, meshes)
    return [entry for entry in entries if min(map(len, entry.axes_m)) > 1]
