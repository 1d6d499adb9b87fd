"""Measure `watch` as a process, on 1080p frames.

`backlog MODEL`: the delay of a new frame behind 100,000 unjudged files.
`idle MODEL`: the CPU use beside 100,000 judged files.
`cameras MODEL`: the delays and the memory with 200 HTTP cameras. The cameras' server runs on the same machine.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cv2
import httpx
import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.timing import PLUMEFORGE_COMMAND
from plumeforge.pipelines.imaging.codecs import encode_jpeg
from plumeforge.pipelines.monitoring.sources.scanner import FileCursors, read_versions
from plumeforge.pipelines.monitoring.store import StateStore
from plumeforge.pipelines.outputs import OutputDirectory

FRAME_SIZE_PX = (1920, 1080)
FRAME_VARIANT_COUNT = 4
DIRECTORY_FORMATS = {"flat": "", "days": "%Y-%m-%d/", "minutes": "%Y-%m-%d/%H/%M/"}
LINKS_PER_FILE = 1000
NEW_FRAME_COUNT = 8
NEW_FRAME_SPACING_S = 2.0
POLL_INTERVAL_S = 0.1
IDLE_SETTLE_S = 30
DRAIN_TIMEOUT_S = 60


def create_frames():
    """Return JPEGs of one textured scene that differ in their noise."""
    rng = np.random.default_rng(0)
    scene = cv2.resize(rng.normal(90, 20, (135, 240, 3)), FRAME_SIZE_PX)
    noisy_scenes = (scene + rng.normal(0, 3, scene.shape) for _ in range(FRAME_VARIANT_COUNT))
    return [encode_jpeg(noisy.clip(0, 255).astype(np.uint8), 85) for noisy in noisy_scenes]


def write_old_files(root, frames, file_count, layout):
    """Write one file a minute up to yesterday, as hard links, and return their paths relative to `root`."""
    first_time_s = int(time.time()) - 86_400 - 60 * file_count
    relative_paths = []
    for index in range(file_count):
        time_s = first_time_s + 60 * index
        relative_paths.append(format_frame_path(time_s, layout))
        path = root / relative_paths[-1]
        path.parent.mkdir(parents=True, exist_ok=True)
        if index % LINKS_PER_FILE:
            path.hardlink_to(root / relative_paths[index - index % LINKS_PER_FILE])
        else:
            path.write_bytes(frames[0])
            os.utime(path, (time_s, time_s))
    return relative_paths


def format_frame_path(time_s, layout):
    return f"{time.strftime(DIRECTORY_FORMATS[layout], time.gmtime(time_s))}{time_s}.jpg"


@contextmanager
def start_watch(model, sources, output_directory):
    """Yield the process and a client of its page, as soon as the page is served."""
    command = [*PLUMEFORGE_COMMAND, "watch", model, *sources, "--out", output_directory, "--listen", "0"]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = "watch printed nothing"
            for line in process.stderr:
                if line.startswith("Review page: "):
                    break
            else:
                sys.exit(line)
            threading.Thread(target=sys.stderr.writelines, args=(process.stderr,), daemon=True).start()
            with httpx.Client(base_url=line.split()[-1], timeout=60, trust_env=False) as client:
                yield process, client
        finally:
            process.kill()
            process.wait()


def read_metrics(client):
    """Return the sums of the samples by name, and the latency buckets by their upper bounds."""
    values = Counter()
    for family in text_string_to_metric_families(client.get("/metrics").text):
        for sample in family.samples:
            values[float(sample.labels["le"]) if "le" in sample.labels else sample.name] += sample.value
    return values


def measure_backlog(arguments, directory):
    frames = create_frames()
    root = directory / "camera"
    write_old_files(root, frames, arguments.files, arguments.layout)
    launch_time = time.perf_counter()
    with start_watch(arguments.model, [root], directory / "out") as (process, client):
        print(f"started in {time.perf_counter() - launch_time:.1f} s")
        delays_s = []
        for index in range(NEW_FRAME_COUNT):
            time_s = int(time.time())
            path = root / format_frame_path(time_s, arguments.layout)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(frames[1 + index % (FRAME_VARIANT_COUNT - 1)])
            start_time = time.perf_counter()
            while client.get("/api/state").json()["cameras"][0]["frame_time_s"] != time_s:
                time.sleep(POLL_INTERVAL_S)
            delays_s.append(time.perf_counter() - start_time)
            time.sleep(NEW_FRAME_SPACING_S)
        print("seconds until each new frame was judged:", " ".join(f"{delay_s:.1f}" for delay_s in delays_s))
        backlog_count = client.get("/api/state").json()["backlog_count"]
        print(f"{backlog_count:,} files still waiting, in {process.memory_info().rss / 1e6:.0f} MB")


def measure_idle(arguments, directory):
    root = directory / "camera"
    relative_paths = write_old_files(root, create_frames(), arguments.files, arguments.layout)
    store = StateStore(OutputDirectory(directory / "out", "watch").create_marker())
    cursors = FileCursors(store, root.name)
    store.write_changes(map(cursors.create_change, read_versions(root, relative_paths)))
    store.close()
    with start_watch(arguments.model, [root], directory / "out") as (process, client):
        time.sleep(IDLE_SETTLE_S)
        process.cpu_percent()
        time.sleep(60 * arguments.minutes)
        print(f"{process.cpu_percent():.1f}% of a core over {arguments.minutes:g} minutes")
        print(f"{read_metrics(client)['plumeforge_frames_judged_total']:.0f} frames judged")


def measure_cameras(arguments, directory):
    frames = create_frames()
    served_counts = Counter()
    is_finished = threading.Event()

    class CameraHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not is_finished.is_set():  # Afterwards the same bytes are served again, which are no new frame.
                served_counts[self.path] += 1
            self.send_response(200)
            self.end_headers()
            self.wfile.write(frames[served_counts[self.path] % FRAME_VARIANT_COUNT])

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), CameraHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sources = [f"camera{index}=http://127.0.0.1:{server.server_port}/{index}" for index in range(arguments.count)]
    with start_watch(arguments.model, sources, directory / "out") as (process, client):
        process.cpu_percent()
        for minute in range(1, arguments.minutes + 1):
            time.sleep(60)
            print(f"minute {minute}: {process.memory_info().rss / 1e6:.0f} MB, {process.cpu_percent():.0f}% of a core")
        is_finished.set()
        served_count = served_counts.total()
        for elapsed_s in itertools.count():
            metrics = read_metrics(client)
            judged_count = metrics["plumeforge_frames_judged_total"]
            if judged_count >= served_count or elapsed_s >= DRAIN_TIMEOUT_S:
                break
            time.sleep(1)
    skipped_count = metrics["plumeforge_frames_skipped_total"]
    print(f"{served_count} frames served, {judged_count:.0f} judged, {skipped_count:.0f} skipped")
    for bound_s in (1.0, 5.0, 15.0):
        print(f"judged within {bound_s:g} s of arrival: {metrics[bound_s] / served_count:.1%}")


def main():
    measurements = {"backlog": measure_backlog, "idle": measure_idle, "cameras": measure_cameras}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--files", type=int, default=100_000, help="old files, for backlog and idle")
    parser.add_argument("--layout", choices=DIRECTORY_FORMATS, default="flat", help="directories of the files")
    parser.add_argument("--count", type=int, default=200, help="cameras")
    parser.add_argument("--minutes", type=int, default=5, help="duration, for idle and cameras")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        measurements[arguments.measurement](arguments, Path(directory))


if __name__ == "__main__":
    main()
