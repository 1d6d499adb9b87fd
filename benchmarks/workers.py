"""Time `generate` and its stages on one worker and on two: `workers BACKGROUNDS OUT [key=value ...]`."""

import json
import sys
from pathlib import Path

from benchmarks.timing import time_command
from plumeforge.cluster.cache.stages import MANIFEST_FILE

FRAME_COUNT = 13_400


def time_stages(backgrounds, out, worker_count, overrides):
    """Return the seconds of every stage, by its function's name, and of the whole command."""
    arguments = ["generate", backgrounds, "--out", out, "--count", FRAME_COUNT, *overrides]
    total_s = time_command(*arguments, f"compute.data_workers={worker_count}")
    seconds = {}
    for manifest_path in sorted(out.glob(f"cache/*/{MANIFEST_FILE}")):
        stage_name = manifest_path.parent.name.rpartition("-")[0]
        seconds[stage_name] = json.loads(manifest_path.read_text())["seconds"]
    return seconds | {"total": total_s}


def main(backgrounds, out, overrides):
    one_worker_seconds = time_stages(backgrounds, out / "1", 1, overrides)
    two_worker_seconds = time_stages(backgrounds, out / "2", 2, overrides)
    for name, serial_s in one_worker_seconds.items():
        parallel_s = two_worker_seconds[name]
        print(f"{name}: {serial_s:.1f} s on one worker, {parallel_s:.1f} s on two, {serial_s / parallel_s:.2f} times")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
