"""Minutes to alarm on the service benchmark's ignitions, early alarms included: `ignitions MODEL DIRECTORY OUT`.

Some frames just after a fire's onset have no box. The benchmark's own rule gives no credit for an alarm on one of
them, and `watch` alarms once for each plume, so it counts such a fire as missed. Here that alarm counts if it hits
the fire's first box.
"""

import json
import statistics
import sys
from operator import attrgetter
from pathlib import Path

import numpy as np

import plumeforge
from benchmarks.timing import time_command
from plumeforge.pipelines.grouping import group_items
from plumeforge.pipelines.studies.check import is_hit

MAX_DELAY_MINUTES = 20


def find_delay_minutes(frames, alarms):
    """Return the minutes from onset to the first alarm on the plume of `frames`, which all have a box."""
    onset_s = frames[0].time - frames[0].seconds
    for alarm_time_s, box in alarms:
        frame = next((frame for frame in frames if frame.time >= alarm_time_s), None)
        if frame and alarm_time_s >= onset_s and is_hit(np.array([box]), frame.boxes[0], frame.width * frame.height):
            return round((alarm_time_s - onset_s) / 60, 1)
    return None


def main(model, directory, out):
    time_command("watch", model, directory, "--once", "--out", out)
    events = map(json.loads, (out / "events.jsonl").read_text().splitlines())
    alarms = [(directory / event["frame"], event["box"]) for event in events if event["event"] == "alarm"]
    boxed_frames = sorted(
        (frame for frame in plumeforge.read_dataset(directory).frames if frame.boxes), key=attrgetter("time")
    )
    delays = []
    for sequence, frames in group_items(boxed_frames, lambda frame: frame.sequence).items():
        sequence_directory = (directory / frames[0].name).parent
        own_alarms = sorted((int(path.stem), box) for path, box in alarms if path.parent == sequence_directory)
        delays.append(find_delay_minutes(frames, own_alarms))
        print(f"{sequence}: {delays[-1]}")
    minutes = [MAX_DELAY_MINUTES if delay is None else min(delay, MAX_DELAY_MINUTES) for delay in delays]
    found_count = len(delays) - delays.count(None)
    print(f"{found_count} found, median {statistics.median(minutes):.1f}, mean {statistics.mean(minutes):.1f} minutes")


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
