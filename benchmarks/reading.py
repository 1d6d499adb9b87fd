"""CPU time and peak memory of `inspect`, as a dataset grows.

python -m benchmarks.reading [--images 100000] [--layouts archive ...] [--baseline OTHER_CHECKOUT]

Each layout is measured at a tenth of the size and at the full size. `--baseline` also runs another checkout's code.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np

from plumeforge.pipelines.imaging.codecs import encode_jpeg

CHECKOUT = Path(__file__).parent.parent
WIDTH = 96
HEIGHT = 64
CAMERA_COUNT = 20
FRAMES_PER_CLIP = 4
FIRST_TIME = 1_600_000_000


def write_image(path, view_index, rng):
    """Write a fixed texture for `view_index`, with new sensor noise."""
    texture = cv2.resize(np.random.default_rng(view_index).integers(60, 160, (8, 12, 3), np.uint8), (WIDTH, HEIGHT))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_jpeg(texture + rng.integers(0, 4, texture.shape, np.uint8)))


def write_archive(root, image_count, rng):
    """Unlabelled cameras, with one frame a minute."""
    for index in range(image_count):
        minute, camera = divmod(index, CAMERA_COUNT)
        write_image(root / f"camera{camera}/{FIRST_TIME + 60 * minute}.jpg", camera, rng)


def list_clip_frames(image_count):
    return [f"video{index // FRAMES_PER_CLIP}/{index % FRAMES_PER_CLIP:04d}" for index in range(image_count)]


def write_yolo_clips(root, image_count, rng):
    """YOLO, with a directory for each clip and the same file names in all of them."""
    for name in list_clip_frames(image_count):
        write_image(root / f"images/{name}.jpg", 0, rng)
        label_file = root / f"labels/{name}.txt"
        label_file.parent.mkdir(parents=True, exist_ok=True)
        label_file.write_text("0 0.5 0.5 0.2 0.2\n")
    (root / "data.yaml").write_text("names: [smoke]\n")


def write_stale_coco(root, image_count, rng):
    """The same clips in COCO, with the absolute paths of another computer."""
    names = list_clip_frames(image_count)
    for name in names:
        write_image(root / f"images/{name}.jpg", 0, rng)
    document = {
        "categories": [{"id": 1, "name": "smoke"}],
        "images": [{"id": index, "file_name": f"/old/disk/{name}.jpg"} for index, name in enumerate(names)],
        "annotations": [{"image_id": index, "category_id": 1, "bbox": [9, 9, 9, 9]} for index in range(image_count)],
    }
    (root / "annotations.json").write_text(json.dumps(document))


LAYOUTS = {"archive": write_archive, "yolo-clips": write_yolo_clips, "stale-coco": write_stale_coco}


def measure_inspect(checkout, dataset, image_count):
    """Return the CPU seconds and the peak resident megabytes of `inspect`, run from `checkout`."""
    command = [sys.executable, "-m", "plumeforge", "inspect", dataset, "--json"]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    with subprocess.Popen(command, cwd=checkout, env=environment, stdout=subprocess.PIPE) as process:
        report = json.load(process.stdout)
        _, _, usage = os.wait4(process.pid, 0)
    assert report["images"] == image_count, report["problems"][:3]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--baseline", type=Path)
    options = parser.parse_args()
    for layout in options.layouts:
        for image_count in (options.images // 10, options.images):
            with tempfile.TemporaryDirectory() as directory:
                LAYOUTS[layout](Path(directory), image_count, np.random.default_rng(0))
                for checkout in filter(None, (CHECKOUT, options.baseline)):
                    cpu_s, memory_mb = measure_inspect(checkout, directory, image_count)
                    print(
                        f"{layout}, {image_count} images, {checkout}: {cpu_s:.1f} CPU-s, {memory_mb:.0f} MB", flush=True
                    )


if __name__ == "__main__":
    main()
