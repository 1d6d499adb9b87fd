"""The host's CPU time for a detector's batch: `batches DATA CACHE [CHECKOUT]`, where CHECKOUT is one of 0.1.0.

It samples the `mixed` arm of `lookouts`, whose frames it first makes in CACHE if they are missing.
"""

import json
import math
import subprocess
import sys
import time
from functools import partial

import cv2
import torch

from plumeforge.cluster.execution.runner import StageRunner
from plumeforge.cluster.execution.session import open_ray_session
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.training.batches import sample_examples
from plumeforge.pipelines.datasets.frames import read_stored_frames
from plumeforge.pipelines.recipes.loading import load_recipe
from plumeforge.pipelines.studies.data_sources import DataSources
from plumeforge.pipelines.studies.planning import plan_study
from plumeforge.pipelines.training.detection_crops import create_crop_sampler
from plumeforge.pipelines.training.device_crops import assemble_crops
from plumeforge.pipelines.training.pixel_cache import PixelCache

ROUND_COUNT = 5
MEASURED_BATCH_COUNT = 200
CACHE_CAPACITY_GB = 10  # The default on an 80 GB GPU.
BASELINE_SCRIPT = """
import json, sys, time, cv2
from plumeforge.cluster.loop import draw
from plumeforge.cluster.storage import Location
from plumeforge.pipelines.datasets.frames import Frame, read_rows
from plumeforge.pipelines.training.detection import DetectorSettings, sampler

def read_frames(paths):
    rows = (row for path in paths for row in read_rows(Location.of(path)))
    return [Frame(**{name: row[name] for name in row.keys() & Frame.__annotations__}) for row in rows]

cv2.setNumThreads(1)
sample_example = sampler(DetectorSettings(), *map(read_frames, json.loads(sys.argv[1])))
batch_count = int(sys.argv[2])
start_time = time.process_time()
for step in range(batch_count):
    draw(sample_example, 0, range(16 * step, 16 * step + 16))
print(1000 * (time.process_time() - start_time) / batch_count)
"""


def measure_batch_ms(process_step, step_count):
    start_time = time.process_time()
    for step in range(step_count):
        process_step(step)
    return 1000 * (time.process_time() - start_time) / step_count


def create_planner(settings, real, synthetic, device_name):
    """Return a function from a step to its crops' plans, with an empty cache on the device."""
    pixel_cache = PixelCache(CACHE_CAPACITY_GB, torch.device(device_name), synthetic)
    sampler = create_crop_sampler(settings, real, synthetic, pixel_cache)
    return lambda step: sample_examples(sampler, 0, range(step * settings.batch, (step + 1) * settings.batch))


def measure_with_device(settings, real, synthetic, device_name):
    """Return the process's CPU-ms for a batch: over a default run, and then with its frames cached."""
    plan_batch = create_planner(settings, real, synthetic, device_name)

    def assemble_batch(step):
        assemble_crops(plan_batch(step), settings.crop_px, torch.device(device_name))

    return [measure_batch_ms(assemble_batch, count) for count in (settings.steps, MEASURED_BATCH_COUNT)]


def measure_without_kernels(settings, real, synthetic):
    """Return the same for the host's part alone, on a machine without a GPU.

    Images are decoded and sent to torch's `meta` device, which stores nothing. The calls that launch the device's
    kernels are timed on windows of 2x2 pixels.
    """
    plan_batch = create_planner(settings, real, synthetic, "meta")
    planning_ms = [measure_batch_ms(plan_batch, count) for count in (settings.steps, MEASURED_BATCH_COUNT)]
    plans = [plan._replace(window=(0, 0, 2, 2)) for plan in create_planner(settings, real, synthetic, "cpu")(0)]
    launch_ms = measure_batch_ms(lambda step: assemble_crops(plans, (1, 1), torch.device("cpu")), MEASURED_BATCH_COUNT)
    return [duration_ms + launch_ms for duration_ms in planning_ms]


def measure_baseline_ms(checkout, arguments):
    paths = json.dumps([[path.path for path in arguments[name]] for name in ("real", "synthetic")])
    command = [sys.executable, "-c", BASELINE_SCRIPT, paths, str(MEASURED_BATCH_COUNT)]
    return float(subprocess.check_output(command, cwd=checkout))


def report_batch_times(arguments, checkout):
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    settings = arguments["settings"]
    real, synthetic = (list(read_stored_frames(*arguments[name])) for name in ("real", "synthetic"))
    functions = {"the host of a GPU": partial(measure_with_device, device_name="cuda")}
    if not torch.cuda.is_available():
        functions = {
            "the host's part": measure_without_kernels,
            "with the CPU as the device": partial(measure_with_device, device_name="cpu"),
        }
    for _ in range(ROUND_COUNT):
        baseline_ms = measure_baseline_ms(checkout, arguments) if checkout else math.nan
        for title, measure_durations in functions.items():
            run_ms, cached_ms = measure_durations(settings, real, synthetic)
            print(
                f"{title}: {run_ms:.1f} CPU-ms over a default run and {cached_ms:.1f} with its frames cached, "
                f"which are {run_ms / baseline_ms:.2f} and {cached_ms / baseline_ms:.2f} of 0.1.0's {baseline_ms:.1f}"
            )


def main(data_root, cache, checkout=None):
    recipe = load_recipe("lookouts", [f"data.root={data_root}", "arms=[mixed]"])
    training = plan_study(recipe, DataSources()).arms["mixed"][0].model
    with open_ray_session():
        StageRunner(cache).run(training.parents)
    report_batch_times(training.resolve_arguments(cache), checkout)


if __name__ == "__main__":
    main(sys.argv[1], StoragePath.parse(sys.argv[2]), *sys.argv[3:])
