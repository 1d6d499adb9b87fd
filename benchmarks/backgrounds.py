"""Time `run cameras` from cold on 2,000 and on 20,000 backgrounds: `backgrounds OUT [ARGUMENT ...]`.

The frames are small and the training is tiny, which is the harshest case: listing the archive is the only cost that
grows with it, and here little else hides it. The arguments go to `run`; with `--dry-run`, only that cost is timed.
"""

import shutil
import sys
from pathlib import Path

from benchmarks.timing import time_command
from tests.support import TINY_STUDY, create_landscape, save_image

FRAME_COUNTS = (2_000, 20_000)
CAMERA_COUNT = 2
FRAMES_PER_DAY = 200
START_TIME_S = 1_700_035_200  # 08:00 UTC.
SECONDS_PER_DAY = 86_400
FRAME_INTERVAL_S = 60
OVERRIDES = (*TINY_STUDY, "detector.history=true", "synthesis.count=400")


def write_archive(directory, frame_count):
    """Write distinct frames, a minute apart within each day."""
    for index in range(frame_count):
        frame_index, camera_index = divmod(index, CAMERA_COUNT)
        day, minute = divmod(frame_index, FRAMES_PER_DAY)
        time_s = START_TIME_S + SECONDS_PER_DAY * day + FRAME_INTERVAL_S * minute
        save_image(create_landscape(camera_index, frame_index), directory / f"camera-{camera_index}/{time_s}.jpg")


def main(output_directory, arguments):
    durations_s = []
    for frame_count in FRAME_COUNTS:
        archive = output_directory / f"frames-{frame_count}"
        run_directory = output_directory / f"run-{frame_count}"
        if not archive.exists():
            write_archive(archive, frame_count)
        shutil.rmtree(run_directory, ignore_errors=True)
        command = ["run", "cameras", "--out", run_directory, f"data.backgrounds={archive}", *OVERRIDES, *arguments]
        durations_s.append(time_command(*command))
        print(f"{frame_count:,} backgrounds: {durations_s[-1]:.1f} s", flush=True)
    print(f"ratio: {durations_s[-1] / durations_s[0]:.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
