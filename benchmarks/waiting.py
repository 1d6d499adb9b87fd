"""Measure the fraction of a command's time in which no stage is busy: `waiting OUT [COMMAND ...]`, by default `demo`.

A stage is busy while it writes a shard or trains. Everything else is idle time: imports, Ray's startup and shutdown,
loading a model for scoring, reading the data, the report and MLflow.
"""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import PLUMEFORGE_COMMAND
from plumeforge.cluster.cache.stages import MANIFEST_FILE, METRIC_HISTORY_FILE
from plumeforge.pipelines.commands.locking import LOG_FILE

SAMPLE_INTERVAL_S = 0.01


def read_busy_intervals(out):
    """Yield the start and end, in Unix seconds, of every shard and training stage."""
    for start_time, end_time in re.findall(r"busy from (\S+) to (\S+)", (out / LOG_FILE).read_text()):
        yield float(start_time), float(end_time)
    for history_path in out.glob(f"cache/*/{METRIC_HISTORY_FILE}"):
        manifest_path = history_path.with_name(MANIFEST_FILE)
        end_time = manifest_path.stat().st_mtime
        yield end_time - json.loads(manifest_path.read_text())["seconds"], end_time


def main(out, arguments):
    start_time = time.time()
    subprocess.run([*PLUMEFORGE_COMMAND, *arguments, "--out", out], check=True)
    end_time = time.time()
    sample_times = np.arange(start_time, end_time, SAMPLE_INTERVAL_S)
    is_busy = np.any(
        [(sample_times >= start) & (sample_times < end) for start, end in read_busy_intervals(out)], axis=0
    )
    print(f"{end_time - start_time:.0f} s, of which {1 - is_busy.mean():.1%} with no stage busy")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or ["demo"])
