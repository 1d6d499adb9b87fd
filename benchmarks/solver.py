"""Compare the solver with FDS on Huo et al.'s scene, and FDS's SMOKE3D with its slice: `solver DATA`."""

import csv
import sys
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import measure_interleaved
from plumeforge.models.physics.solver import Fire, Grid, simulate_plume
from plumeforge.models.physics.volume import compute_contour_mask, measure_top_and_lean
from plumeforge.pipelines.simulation.fds.cases import FdsCase

WIND_SPEEDS_M_S = {"wind0": 0, "wind05": 0.5, "wind1": 1}
SEED_COUNT = 3
MIN_COMPARISON_TIME_S = 4
TIMED_DURATION_S = 30
TARGET_IOU = 0.95


def parse_tops_and_leans(rows):
    return np.array([[float(row["top_m"]), float(row["lean_deg"])] for row in rows])


def report_reader_error(case, rows):
    measured = np.array([measure_top_and_lean(case.read_volume(int(row["frame"]))) for row in rows])
    top_error_m, lean_error_deg = np.abs(measured - parse_tops_and_leans(rows)).max(axis=0)
    print(f"{case.name}: read within {top_error_m:.2f} m and {lean_error_deg:.2f} deg", end="; ")


def report_solver_error(fire, rows):
    rows = [row for row in rows if float(row["time_s"]) >= MIN_COMPARISON_TIME_S and not row["touches_edge"]]
    times_s = [float(row["time_s"]) for row in rows]
    expected = parse_tops_and_leans(rows)
    simulations = (simulate_plume(fire, Grid(), times_s, seed) for seed in range(SEED_COUNT))
    measured = np.array([list(map(measure_top_and_lean, volumes)) for volumes in simulations])
    top_error = np.abs(measured[..., 0] / expected[:, 0] - 1).max()
    lean_error_deg = np.abs(measured[..., 1] - expected[:, 1]).max()
    print(f"solved within {top_error:.0%} and {lean_error_deg:.1f} deg over {SEED_COUNT} seeds", end=", ")


def report_solver_time(fire):
    def run_solver():
        return list(simulate_plume(fire, Grid(), range(1, TIMED_DURATION_S + 1), 0))

    seconds = measure_interleaved({"solver": run_solver}, 2, time.process_time)
    print(f"{TIMED_DURATION_S} s of fire in {seconds['solver']:.2f} CPU-s")


def compute_masks(case):
    """Return the masks (T, H, W) of all frames but the first, which is empty."""
    return np.array([compute_contour_mask(volume.compute_opacity().numpy()) for volume in case][1:])


def report_output_agreement(smv_path):
    smoke3d_case = FdsCase(smv_path, "smoke3d")
    slice_case = FdsCase(smv_path, "slice")
    first_column = round((slice_case.axes_m[0][0] - smoke3d_case.axes_m[0][0]) / smoke3d_case.spacing_m)
    smoke3d_masks = compute_masks(smoke3d_case)[..., first_column:]
    slice_masks = compute_masks(slice_case)
    intersections = (smoke3d_masks & slice_masks).sum(axis=(1, 2))
    unions = (smoke3d_masks | slice_masks).sum(axis=(1, 2))
    ious = intersections / unions
    print(
        f"SMOKE3D and slice: IoU {intersections.sum() / unions.sum():.3f}, minimum {ious.min():.3f}, "
        f"{(ious < TARGET_IOU).sum()} of {len(ious)} under {TARGET_IOU}"
    )


def main(data_directory):
    torch.set_num_threads(1)
    with (data_directory / "fds/reference.csv").open() as file:
        reference_rows = list(csv.DictReader(file))
    for name, wind_m_s in WIND_SPEEDS_M_S.items():
        rows = [row for row in reference_rows if row["case"] == name]
        fire = Fire(wind_m_s=wind_m_s)
        report_reader_error(FdsCase(data_directory / f"fds/{name}/{name}.smv"), rows)
        report_solver_error(fire, rows)
        report_solver_time(fire)
    report_output_agreement(data_directory / "fds/wind05/wind05.smv")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
