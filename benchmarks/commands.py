"""Time every command, locally and as a Ray job: `commands DATA MODEL OUT [COMMAND ...]`, after `make cluster-up`.

The inputs are 20 frames, 600 frames (ten camera-hours), and 4 frames upscaled to 4K. Plumes are rendered once, before
any timing.
"""

import csv
import itertools
import shutil
import sys
from pathlib import Path

import cv2

from benchmarks.timing import PLUMEFORGE_COMMAND, time_command

WORKLOADS = {"20 frames": (20, (640, 480)), "600 frames": (600, (640, 480)), "4 at 4K": (4, (3840, 2160))}
LAUNCHERS = {"local": PLUMEFORGE_COMMAND, "job": ("cluster/deploy/local.sh", "submit")}
SHORT_RUN_OVERRIDES = ("detector.steps=40", "synthesis.count=800")
RETAINED_STAGE_PREFIXES = ("simulate", "render")
SMALL_WORKLOAD_FRAME_COUNT = 100
START_TIME_S = 1_700_000_000
FRAME_INTERVAL_S = 60


def write_frames(data_root, directory, frame_count, size_px):
    """Write the train sites' clear frames. A repeated frame gets a different corner, so that it is no duplicate."""
    with (data_root / "lookouts/frames.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["label"] == "clear" and row["file"].startswith("train")]
    stride = max(1, len(rows) // frame_count)
    for index, row in zip(range(frame_count), itertools.cycle(rows[::stride])):
        image = cv2.resize(cv2.imread(str(data_root / "lookouts" / row["file"])), size_px)
        image[:8, :8] = 20 * (index // len(rows))
        camera = index % 2 if frame_count < SMALL_WORKLOAD_FRAME_COUNT else row["camera"]
        camera_directory = directory / f"camera-{camera}"
        camera_directory.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(camera_directory / f"{START_TIME_S + FRAME_INTERVAL_S * index}.jpg"), image)


def list_frame_commands(model, frames, frame_count, out, cache):
    generate_options = (f"--count={10 * frame_count}", "solver.fires=32", "render.distractors=24")
    return {
        "inspect": ["inspect", frames],
        "convert": ["convert", frames, "--format=coco", "--out", out],
        "predict": ["predict", model, frames, "--out", out / "predictions.jsonl"],
        "evaluate": ["evaluate", model, frames],
        "watch": ["watch", model, frames, "--once", "--out", out],
        "generate": ["generate", frames, *generate_options, "--out", out, "--cache", cache],
        "run": ["run", "cameras", f"data.backgrounds={frames}", *SHORT_RUN_OVERRIDES, "--out", out, "--cache", cache],
    }


def list_other_commands(data_root, model, out):
    return {
        "masks, 0.5 m cells": ["masks", data_root / "fds/wind1", "--out", out],
        "masks, 0.2 m cells": ["masks", data_root / "fds/fine", "--out", out],
        "decks": ["decks", "--out", out],
        "export": ["export", model, "--format=openvino", "--out", out],
        "doctor": ["doctor"],
        "fetch": ["fetch", "lookouts"],
    }


def clear_outputs(out, cache):
    shutil.rmtree(out, ignore_errors=True)
    for stage_directory in cache.iterdir():
        if not stage_directory.name.startswith(RETAINED_STAGE_PREFIXES):
            shutil.rmtree(stage_directory, ignore_errors=True)


def main(data_root, model, work_directory, selected_commands):
    out = work_directory / "out"
    cache = work_directory / "cache"
    commands = list_other_commands(data_root, model, out)
    for workload, (frame_count, size_px) in WORKLOADS.items():
        frames = work_directory / f"frames-{frame_count}"
        write_frames(data_root, frames, frame_count, size_px)
        for name, arguments in list_frame_commands(model, frames, frame_count, out, cache).items():
            commands[f"{name}, {workload}"] = arguments

    time_command(*commands["generate, 20 frames"])  # Caches the plumes.
    for title, arguments in commands.items():
        if selected_commands and arguments[0] not in selected_commands:
            continue
        for launcher_name, launcher in LAUNCHERS.items():
            clear_outputs(out, cache)
            print(f"{title}, {launcher_name}: {time_command(*arguments, launcher=launcher):.1f} s", flush=True)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:4]), sys.argv[4:])
