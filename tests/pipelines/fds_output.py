"""A writer of small FDS cases with known values, in the file formats of FDS 6.11."""

import os
import struct

import numpy as np

SPACING_M = 0.5
NODE_SHAPE = (5, 4, 6)


def pack_record(payload):
    return struct.pack("<i", len(payload)) + payload + struct.pack("<i", len(payload))


def create_field(value):
    """Return zeros with `value` along one line in y, off-centre so that swapped axes would show."""
    field = np.zeros(NODE_SHAPE, np.float32)
    field[1, :, 4] = value
    return field


class CaseWriter:
    """A case of `mesh_count` meshes stacked in z. Every `add_` call writes one quantity for one mesh."""

    def __init__(self, directory, name="plume", mesh_count=1):
        directory.mkdir(parents=True, exist_ok=True)
        self.smv_path = directory / f"{name}.smv"
        self.file_count = 0
        self.append_lines("CHID", f" {name}", "NMESHES", f" {mesh_count}")
        cell_counts = [length - 1 for length in NODE_SHAPE]
        for mesh_index in range(mesh_count):
            self.append_lines(f"GRID   MESH_{mesh_index}", " {} {} {}".format(*cell_counts))
            for axis, length, first_node in zip("XYZ", NODE_SHAPE, (0, 0, mesh_index * cell_counts[2]), strict=True):
                nodes = [f" {node} {(first_node + node) * SPACING_M}" for node in range(length)]
                self.append_lines(f"TRN{axis}", " 0", *nodes)

    def append_lines(self, *lines):
        with self.smv_path.open("ab") as file:
            file.write(os.fsencode("\n".join(lines) + "\n\n"))

    def add_entry(self, header, label, suffix, results_dir):
        self.file_count += 1
        file_name = f"{results_dir}{self.smv_path.stem}_{self.file_count}{suffix}"
        self.append_lines(header, f" {file_name}", f" {label}", " short", " unit")
        path = self.smv_path.parent / file_name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def add_smoke3d(self, frames, label="SOOT DENSITY", coefficient=8700, mesh_number=1, results_dir=""):
        """`frames` holds (time, value) pairs. An empty `coefficient` imitates old FDS versions."""
        path = self.add_entry(f"SMOKF3D {mesh_number} {coefficient}", label, ".s3d", results_dir)
        data = pack_record(struct.pack("<8i", 1, 1, 0, 4, 0, 3, 0, 5))
        table = "1\n"
        for time_s, value in frames:
            codes = create_field(254 if value else 0).astype(np.uint8).tobytes(order="F")
            encoded = codes.replace(bytes(4), b"\xff\x00\x04")
            data += pack_record(struct.pack("<f", time_s))
            data += pack_record(struct.pack("<2i", len(codes), len(encoded))) + pack_record(encoded)
            table += f"{time_s} {len(codes)} {len(encoded)} {value:E}\n"
        path.write_bytes(data)
        path.with_suffix(".s3d.sz").write_text(table)
        return path

    def add_slice(self, frames, label="SOOT DENSITY", keyword="SLCF", mesh_number=1, results_dir=""):
        header = f"{keyword} {mesh_number} # STRUCTURED & 0 4 0 3 0 5 ! {self.file_count} 0 0"
        path = self.add_entry(header, label, ".sf", results_dir)
        data = 3 * pack_record(b" " * 30) + pack_record(struct.pack("<6i", 0, 4, 0, 3, 0, 5))
        for time_s, value in frames:
            data += pack_record(struct.pack("<f", time_s)) + pack_record(create_field(value).tobytes(order="F"))
        path.write_bytes(data)
        return path
