"""Measure all that needs a GPU: `gpu DATA OUT CHECKOUT [OVERRIDE ...]`, where CHECKOUT is one of 0.1.0.

It runs the shipped recipes and a sweep under Ray, with the overrides. It then compares the detector's step in the real
loop with the bare step, the steps at the papers' sizes with eager PyTorch, and the host's work for a batch and
`predict --ray` with 0.1.0's. Without a GPU it measures the CPU.
"""

import json
import shutil
import statistics
import sys
from contextlib import chdir
from itertools import cycle, islice
from pathlib import Path

import torch

from benchmarks import batches, steps
from benchmarks.timing import measure_interleaved, time_command
from plumeforge.cluster.cache.stages import read_metric_history
from plumeforge.cluster.storage import StoragePath
from plumeforge.pipelines.recipes.loading import load_recipe
from plumeforge.pipelines.serving.metadata import METADATA_FILE
from plumeforge.pipelines.studies.data_sources import DataSources
from plumeforge.pipelines.studies.planning import plan_study

COMMANDS = [
    ("run", "lookouts"),
    ("run", "service"),
    ("run", "adaptation"),
    ("run", "inpainting"),
    ("sweep", "detector"),
]
PREDICTED_IMAGE_COUNT = 10_000 if torch.cuda.is_available() else 200


def compare_loop_with_bare_step(settings, training_directory):
    """The first interval, in which cuDNN selects its kernels and the graph is captured, is left out."""
    durations_ms = [point["step_milliseconds"] for point in read_metric_history(training_directory)[1:]]
    side_px = round((settings.crop_px[0] * settings.crop_px[1]) ** 0.5 / 32) * 32
    workload = steps.SMALL_WORKLOADS["CenterNet"]._replace(batch_size=settings.batch, size_px=side_px)
    bare_ms = 1000 * measure_interleaved({"bare": steps.create_step_function(workload, optimised=True)})["bare"]
    for title, loop_ms in (("mean", statistics.fmean(durations_ms)), ("median", statistics.median(durations_ms))):
        print(
            f"detector's {title} step: {loop_ms:.1f} ms in the loop, {bare_ms:.1f} bare, ratio {loop_ms / bare_ms:.2f}"
        )


def compare_prediction(model, data_root, out, checkout):
    """0.1.0 gets a copy of the single-frame `model` that is marked as format 1, which it otherwise equals."""
    old_model = shutil.copytree(model, out / "format1-model", dirs_exist_ok=True)
    metadata = json.loads((model / METADATA_FILE).read_text())
    (old_model / METADATA_FILE).write_text(json.dumps(metadata | {"format": 1}))
    images = out / "images"
    images.mkdir(exist_ok=True)
    for index, path in enumerate(islice(cycle(sorted(data_root.glob("lookouts/**/*.jpg"))), PREDICTED_IMAGE_COUNT)):
        shutil.copyfile(path, images / f"{index}.jpg")

    new_s = time_command("predict", model, images, "--out", out / "new.jsonl", "--ray")
    with chdir(checkout):
        old_s = time_command("predict", old_model, images, "--out", out / "old.jsonl", "--ray")
    print(f"{PREDICTED_IMAGE_COUNT} predictions: {new_s:.0f} s, {old_s:.0f} with 0.1.0, speed-up {old_s / new_s:.1f}")


def main(data_root, out, checkout, overrides):
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU", "with torch", torch.__version__)
    overrides = [f"data.root={data_root}", *overrides]
    for command, name in COMMANDS:
        print(f"{command} {name}: {time_command(command, name, '--out', out / name, *overrides):.0f} s", flush=True)

    cache = StoragePath.parse(out / "lookouts/cache")
    training = plan_study(load_recipe("lookouts", overrides), DataSources()).arms["mixed"][0].model
    compare_loop_with_bare_step(training.settings["settings"], training.get_output_path(cache))
    steps.benchmark_steps(steps.PAPER_WORKLOADS)
    compare_prediction(out / "lookouts/model", data_root, out, checkout)
    batches.report_batch_times(training.resolve_arguments(cache), checkout)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:4]), sys.argv[4:])
