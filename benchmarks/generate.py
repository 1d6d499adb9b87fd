"""Time synthesis from an empty cache, at a tenth of the count, and per frame: `generate BACKGROUNDS OUT`."""

import itertools
import json
import sys
import time
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import psutil
import pyarrow.parquet as pq

from benchmarks.timing import PLUMEFORGE_COMMAND, measure_interleaved
from plumeforge.cluster.cache.stages import MANIFEST_FILE
from plumeforge.cluster.storage import StoragePath
from plumeforge.pipelines.recipes.synthesis import SynthesisSettings
from plumeforge.pipelines.simulation.plumes import render_plumes
from plumeforge.pipelines.studies.ingestion import ingest_frames
from plumeforge.pipelines.synthesis.dataset import Synthesiser, synthesise_frames
from plumeforge.pipelines.synthesis.scene_analysis import analyze_scenes

FRAME_COUNT = 13_400
FRAMES_PER_ROUND = 500


def find_stage_directories(out, stage_function):
    return set(out.glob(f"cache/{stage_function.__name__}-*"))


def measure_private_bytes(process):
    memory_infos = [member.memory_info() for member in [process, *process.children(recursive=True)]]
    return sum(memory.rss - memory.shared for memory in memory_infos)


def time_generate(backgrounds, out, name, frame_count):
    """Run the command, and print its time and the peak private memory of all its processes."""
    earlier_stages = find_stage_directories(out, synthesise_frames)
    start_time = time.monotonic()
    peak_bytes = 0
    arguments = ["generate", backgrounds, "--out", out / name, "--cache", out / "cache", "--count", frame_count]
    process = psutil.Popen([*PLUMEFORGE_COMMAND, *map(str, arguments)])
    while process.poll() is None:
        with suppress(psutil.Error):
            peak_bytes = max(peak_bytes, measure_private_bytes(process))
        time.sleep(1)
    total_s = time.monotonic() - start_time
    (stage,) = find_stage_directories(out, synthesise_frames) - earlier_stages
    synthesis_s = json.loads((stage / MANIFEST_FILE).read_text())["seconds"]
    print(f"{name}: {total_s:.0f} s, of which frames {synthesis_s:.1f} s; peak {peak_bytes / 2**20:.0f} MB", flush=True)


def compare_with_transcoding(out):
    """Print the time to synthesise a frame, and the time to only decode and encode its background."""
    frames, scenes, plumes = (
        StoragePath.parse(find_stage_directories(out, function).pop())
        for function in (ingest_frames, analyze_scenes, render_plumes)
    )
    settings = SynthesisSettings()
    synthesiser = Synthesiser(settings, 5, [frames], scenes, plumes)
    frame_indices = itertools.count()
    jpeg_files = [frame.image.read() for frame in synthesiser.backgrounds]

    def transcode_backgrounds():
        for jpeg in itertools.islice(itertools.cycle(jpeg_files), FRAMES_PER_ROUND):
            image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)
            cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, settings.quality])

    def synthesise_next_frames():
        for index in itertools.islice(frame_indices, FRAMES_PER_ROUND):
            list(synthesiser(index))

    seconds = measure_interleaved({"transcoding": transcode_backgrounds, "synthesis": synthesise_next_frames}, rounds=3)
    for name, duration_s in seconds.items():
        frame_ms = 1000 * duration_s / FRAMES_PER_ROUND
        print(f"{name}: {frame_ms:.2f} ms per frame, {duration_s / seconds['transcoding']:.2f} times")


def main(backgrounds, out):
    time_generate(backgrounds, out, "cold", FRAME_COUNT)
    parameter_rows = pq.read_table(out / "cold/dataset.parquet")["parameters"].to_pylist()
    print("distinct plumes:", len({json.loads(row).get("plume") for row in parameter_rows} - {None}))
    time_generate(backgrounds, out, "tenth", FRAME_COUNT // 10)
    compare_with_transcoding(out)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
