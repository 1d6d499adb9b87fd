"""Readers for one mesh's SMOKE3D or 3-D slice file, which load one frame at a time."""

import math
import re
import struct
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np

from plumeforge.pipelines.simulation.fds.quantities import SmokeOutput
from plumeforge.pipelines.simulation.fds.smokeview import DamagedOutputError

# The files are Fortran unformatted: a 4-byte length precedes and follows every record.
SMOKE3D_HEADER_BYTES = 40
SMOKE3D_FRAME_HEADER = struct.Struct("<16x2i8x")  # Yields the decoded and the encoded size.
SMOKE3D_FRAME_OVERHEAD_BYTES = SMOKE3D_FRAME_HEADER.size + 4
SMOKE3D_MAX_CODE = 254
SMOKE3D_RUN_PATTERN = re.compile(rb"\xff(.)(.)", re.DOTALL)  # A marker, a code and its repeat count.
SLICE_HEADER_BYTES = 146

# Columns of a .sz file. Only FDS 6.10 has the last two, which describe its .s3dd file.
TIME_COLUMN, _, SIZE_COLUMN, MAXIMUM_COLUMN, S3DD_SIZE_COLUMN, S3DD_MAXIMUM_COLUMN = range(6)

RESTART_TOLERANCE = 0.1
"""Times that differ by less than this fraction of the output interval are the same output time."""


def select_current_records(times_s: np.ndarray) -> list[int]:
    """Return the indices of the records that no restart has superseded, in time order.

    A restarted run appends to its files from the last checkpoint, so time steps back and the later records are valid.
    """
    intervals_s = np.diff(times_s)
    tolerance_s = RESTART_TOLERANCE * np.median(intervals_s[intervals_s > 0]) if (intervals_s > 0).any() else 0
    indices: list[int] = []
    for index, time_s in enumerate(times_s):
        if indices and time_s <= times_s[indices[-1]]:
            while indices and times_s[indices[-1]] >= time_s - tolerance_s:
                indices.pop()
        indices.append(index)
    return indices


class MeshReader(ABC):
    """The extinction of one species on one mesh, at increasing `times_s`."""

    def __init__(self, file: Path, output: SmokeOutput, record_times_s: np.ndarray):
        if not np.isfinite(record_times_s).all():
            raise DamagedOutputError.for_file(file, "an output time is not finite")
        self.file = file
        self.output = output
        self.axes_m = output.entry.axes_m
        self._record_indices = select_current_records(record_times_s)
        self.times_s = record_times_s[self._record_indices]

    def read_extinction(self, frame_index: int) -> np.ndarray:
        """Return the extinction (X, Y, Z) in 1/m at `times_s[frame_index]`."""
        return self._read_record(self._record_indices[frame_index])

    @abstractmethod
    def _read_record(self, record_index: int) -> np.ndarray: ...


def _read_size_table(path: Path) -> tuple[int, np.ndarray]:
    """Return a .sz file's format version, and its table with one row per record."""
    if not path.is_file():
        raise DamagedOutputError.for_file(path, "the file is missing")
    text = path.read_text(encoding="ascii", errors="replace")
    if not text.endswith("\n"):  # A number truncated before its exponent would still parse.
        raise DamagedOutputError.for_file(path, "the last line is truncated")
    try:
        version_line, *rows = text.strip().splitlines()
        version = int(version_line)
        table = np.loadtxt(rows, ndmin=2) if rows else np.zeros((0, MAXIMUM_COLUMN + 1))
    except ValueError as error:
        raise DamagedOutputError.for_file(path, "a line is not a row of numbers") from error
    if table.shape[1] <= MAXIMUM_COLUMN or not np.isfinite(table).all() or (table[:, SIZE_COLUMN::2] < 0).any():
        raise DamagedOutputError.for_file(path, "a row lacks a valid time, size or maximum")
    return version, table


class Smoke3dReader(MeshReader):
    """Run-length-encoded codes from 0 to 254, whose meaning depends on the FDS version.

    In 6.11 they are fractions of the frame's maximum density. In 6.10 the .s3dd file has those. Otherwise they are
    the opacity over the first cell's width.
    """

    def __init__(self, file: Path, output: SmokeOutput):
        table_path = file.with_name(f"{file.name}.sz")
        version, table = _read_size_table(table_path)
        super().__init__(file, output, table[:, TIME_COLUMN])
        self._data_path = file
        self._maxima = table[:, MAXIMUM_COLUMN] if version >= 1 else None
        sizes = table[:, SIZE_COLUMN]
        if version == 0 and table.shape[1] > S3DD_MAXIMUM_COLUMN and file.with_suffix(".s3dd").is_file():
            self._data_path = file.with_suffix(".s3dd")
            self._maxima = table[:, S3DD_MAXIMUM_COLUMN]
            sizes = table[:, S3DD_SIZE_COLUMN]
        self._offsets = np.cumsum([SMOKE3D_HEADER_BYTES, *(sizes + SMOKE3D_FRAME_OVERHEAD_BYTES)])
        self._check_file_size(table_path)

    def _read_bytes(self, offset: float, size: float) -> bytes:
        return np.fromfile(self._data_path, np.uint8, int(size), offset=int(offset)).tobytes()

    def _check_file_size(self, table_path: Path) -> None:
        unlisted_size = self._data_path.stat().st_size - self._offsets[-1]
        if unlisted_size < 0:
            raise DamagedOutputError.for_file(self._data_path, f"the file is shorter than {table_path.name} states")
        if unlisted_size > SMOKE3D_FRAME_HEADER.size:  # A killed run can leave one frame unlisted.
            _, size = SMOKE3D_FRAME_HEADER.unpack(self._read_bytes(self._offsets[-1], SMOKE3D_FRAME_HEADER.size))
            if unlisted_size > size + SMOKE3D_FRAME_OVERHEAD_BYTES:
                raise DamagedOutputError.for_file(table_path, f"it lists fewer frames than {self._data_path.name} has")

    def _read_codes(self, record_index: int) -> np.ndarray:
        start, end = self._offsets[record_index : record_index + 2]
        record = self._read_bytes(start, end - start)
        encoded = record[SMOKE3D_FRAME_HEADER.size : -4]
        decoded = SMOKE3D_RUN_PATTERN.sub(lambda run: run[1] * ord(run[2]), encoded)
        shape = tuple(map(len, self.axes_m))
        if SMOKE3D_FRAME_HEADER.unpack_from(record) != (len(decoded), len(encoded)) or len(decoded) != math.prod(shape):
            raise DamagedOutputError.for_file(self._data_path, f"frame {record_index} does not match the mesh")
        return np.frombuffer(decoded, np.uint8).reshape(shape, order="F").astype(np.float32)

    def _read_record(self, record_index: int) -> np.ndarray:
        codes = self._read_codes(record_index)
        if self._maxima is not None:
            return codes * (self._maxima[record_index] / SMOKE3D_MAX_CODE * self.output.extinction_factor)
        opacity = codes.clip(max=SMOKE3D_MAX_CODE - 1) / SMOKE3D_MAX_CODE
        cell_width_m = self.axes_m[0][1] - self.axes_m[0][0]
        return -np.log1p(-opacity) / cell_width_m


class SliceReader(MeshReader):
    """A 3-D slice of float32 values. A cell-centred one starts every axis with a ghost cell."""

    def __init__(self, file: Path, output: SmokeOutput):
        self._ghost_count = int(output.entry.is_cell_centred)
        shape_zyx = tuple(len(axis) + self._ghost_count for axis in reversed(output.entry.axes_m))
        self._record_type = np.dtype(
            [("", "<i4"), ("time", "<f4"), ("", "<i4"), ("size", "<i4"), ("values", "<f4", shape_zyx), ("", "<i4")]
        )
        data_size = file.stat().st_size - SLICE_HEADER_BYTES
        if data_size < 0 or data_size % self._record_type.itemsize:
            raise DamagedOutputError.for_file(file, "the file ends inside a frame")
        self._offsets = range(SLICE_HEADER_BYTES, SLICE_HEADER_BYTES + data_size, self._record_type.itemsize)
        times_s = [np.fromfile(file, "<f4", 1, offset=offset + 4)[0] for offset in self._offsets]
        super().__init__(file, output, np.array(times_s, float))

    def _read_record(self, record_index: int) -> np.ndarray:
        record = np.fromfile(self.file, self._record_type, 1, offset=self._offsets[record_index])[0]
        values = record["values"].T
        if record["size"] != values.nbytes:
            raise DamagedOutputError.for_file(self.file, f"frame {record_index} does not match the mesh")
        if not np.isfinite(values).all():
            raise DamagedOutputError.for_file(self.file, f"frame {record_index} has values that are not finite")
        first = self._ghost_count
        return self.output.extinction_factor * values[first:, first:, first:].clip(0)
