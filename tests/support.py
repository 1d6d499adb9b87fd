"""Small synthetic camera datasets, and helpers that run Plumeforge in a subprocess."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

ROOT = Path(__file__).parent.parent
SKYLINE = 40
TINY = [
    "solver.fires=1",
    "solver.times=3",
    "solver.particles=8000",
    "solver.refine=1",
    "render.size_px=48",
    "render.samples=2",
    "render.distractors=2",
    "synthesis.size=[0.2,0.5]",
]
TINY_STUDY = [
    *TINY,
    "synthesis.count=40",
    "detector.history=false",
    "detector.trunk=test_resnet",
    "detector.input_px=[128,96]",
    "detector.crop_px=[96,64]",
    "detector.steps=120",
    "detector.batch=8",
    "detector.learning_rate=0.004",
    "detector.precision=fp32",
    "check.fires=1",
    "check.frames=24",
]


def create_landscape(site=0, frame_index=0, box=None):
    """Return a 128x96 RGB frame: sky above row SKYLINE, textured land below it, and a pale ellipse in `box`.

    `site` seeds the land's texture, and `frame_index` the sensor noise.
    """
    land = cv2.GaussianBlur(np.random.default_rng(site).normal(0, 30, (96, 128)), (0, 0), 1)
    image = land[..., None] + (70, 85, 50)
    image[:SKYLINE] = np.linspace((90, 140, 220), (170, 200, 240), SKYLINE)[:, None]
    if box:
        x0, y0, x1, y1 = box
        center = ((x0 + x1) / 2, (y0 + y1) / 2)
        alpha = cv2.ellipse(np.zeros((96, 128)), (center, (x1 - x0, y1 - y0), 0), 0.9, -1)
        image += cv2.GaussianBlur(alpha, (0, 0), 1)[..., None] * (215 - image)
    sensor_noise = np.random.default_rng([site, frame_index]).normal(0, 1, image.shape)
    return (image + sensor_noise).clip(0, 255).astype(np.uint8)


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(image, Image.Image):
        image = Image.fromarray(image)
    image.save(path, **options)
    return path


def format_voc(boxes, size=(128, 96), name="smoke", extra=""):
    objects = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin>"  # VOC counts from 1.
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for x0, y0, x1, y1 in boxes
    )
    return f"<annotation>{extra}<size><width>{size[0]}</width><height>{size[1]}</height></size>{objects}</annotation>"


def write_camera_splits(root):
    """Write backgrounds, train, val and test under `root`, and return the overrides that select them.

    A camera has one directory and ten frames a minute apart, of which the last five show smoke. The five minutes
    before those of a val or test camera are backgrounds.
    """
    for split, sites in {"train": (0, 1), "val": (2,), "test": (3, 4)}.items():
        first_minute = 0 if split == "train" else -5
        drift_px_per_minute = 6 if split == "train" else 1
        for site in sites:
            for minute in range(first_minute, 10):
                left = 10 + 17 * site + drift_px_per_minute * minute
                box = (left, 44, left + 26, 66) if minute >= 5 else None
                directory = root / ("backgrounds" if minute < 0 else split) / f"camera{site}"
                path = directory / f"{1_600_000_000 + 60 * minute}.jpg"
                save_image(create_landscape(site, minute + 5, box), path, quality=95)
                if minute >= 0:
                    path.with_suffix(".xml").write_text(format_voc([box] if box else []))
    return [f"data.root={root}", *(f"data.{name}={name}" for name in ("backgrounds", "train", "val", "test"))]


def build_command(*arguments):
    return [sys.executable, "-m", "plumeforge", *map(str, arguments)]


def build_environment(**variables):
    return os.environ | {"PYTHONPATH": str(ROOT)} | {name: str(value) for name, value in variables.items()}


def run_command(*arguments, status=0, cwd=None, **variables):
    """Run `plumeforge` with the extra environment `variables`, and assert that it exits with `status`."""
    completed = subprocess.run(
        build_command(*arguments), cwd=cwd, env=build_environment(**variables), capture_output=True, text=True
    )
    assert completed.returncode == status, completed.stderr
    return completed


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout_s=180):
    """Poll `condition` and return its first true value, or fail after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_s} s"
        time.sleep(0.05)
    return value


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def list_mlflow_runs(uri):
    """Return the MLflow runs at a tracking URI, or in the database of the run directory `uri`."""
    import mlflow

    client = mlflow.MlflowClient(f"sqlite:///{uri}/mlflow.db" if isinstance(uri, Path) else uri)
    return client.search_runs([client.get_experiment_by_name("plumeforge").experiment_id])
