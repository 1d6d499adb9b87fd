"""Our loop against ultralytics' trainer: `ultralytics_trainer DATA OUT [OVERRIDE ...]`. The overrides go to `generate`.

Both train yolov8n.yaml from random weights, with their own default augmentation, for the same steps on the same windows
of generated frames. `evaluate` scores both on held-out generated windows, and on windows of the real `lookouts/val`.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import yaml
from ultralytics import YOLO

import plumeforge
from plumeforge.pipelines.imaging.codecs import encode_jpeg
from plumeforge.pipelines.recipes.training import DetectorSettings
from plumeforge.pipelines.training.detection_crops import plan_detection_crop
from plumeforge.pipelines.training.device_crops import assemble_crops
from plumeforge.pipelines.training.pixel_cache import PixelCache

LAYOUT = "yolov8n.yaml"
WINDOW_PX = 128
FRAME_PX = (640, 480)
BATCH_SIZE = 16
EPOCH_COUNT = 8
TRAINING_COUNT = 960
HELD_OUT_COUNT = 400


def write_windows(frames, directory):
    """Write one window of each frame as a YOLO dataset."""
    for kind in ("images", "labels"):
        (directory / kind).mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    settings = DetectorSettings(crop_px=(WINDOW_PX, WINDOW_PX), input_px=FRAME_PX, augmentation=0)
    pixel_cache = PixelCache(0, torch.device("cpu"))
    for index, frame in enumerate(frames):
        plan = plan_detection_crop(frame, None, settings, rng, pixel_cache)
        image = assemble_crops([plan], settings.crop_px, pixel_cache.device).images[0].contiguous().numpy()
        corners_N22 = plan.boxes_M4[plan.boxes_M4.any(axis=1)].reshape(-1, 2, 2) / WINDOW_PX
        rows = [(0, *corners.mean(axis=0), *np.ptp(corners, axis=0)) for corners in corners_N22]
        (directory / f"images/{index}.jpg").write_bytes(encode_jpeg(image))
        (directory / f"labels/{index}.txt").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    (directory / "data.yaml").write_text(yaml.safe_dump({"train": "images", "val": "images", "names": ["smoke"]}))


def train_ours(dataset, out):
    side = f"[{WINDOW_PX},{WINDOW_PX}]"
    settings = {"model": LAYOUT, "crop_px": side, "input_px": side, "batch": BATCH_SIZE, "averaging": 0.1}
    settings["steps"] = EPOCH_COUNT * TRAINING_COUNT // BATCH_SIZE
    overrides = [f"detector.{name}={value}" for name, value in settings.items()]
    plumeforge.run("cameras", out, [f"data.train={dataset}", "arms=[real]", "check.frames=0", *overrides])
    return out / "model"


def train_theirs(dataset, out):
    # `nbs` equal to the batch makes every batch one optimiser step.
    options = {"imgsz": WINDOW_PX, "epochs": EPOCH_COUNT, "batch": BATCH_SIZE, "nbs": BATCH_SIZE}
    YOLO(LAYOUT).train(data=dataset / "data.yaml", project=out, name="run", val=False, plots=False, **options)
    return out / "run/weights/last.pt"


def main(data_root, out, overrides):
    count = TRAINING_COUNT + HELD_OUT_COUNT
    generated = plumeforge.generate(data_root / "lookouts/backgrounds", out / "frames", count, overrides=overrides)
    frames = plumeforge.read_dataset(generated).frames
    real_frames = [
        frame for frame in plumeforge.read_dataset(data_root / "lookouts/val").frames if frame.label != "faint"
    ]
    sets = {"train": frames[:TRAINING_COUNT], "generated": frames[TRAINING_COUNT:], "real": real_frames}
    for name, set_frames in sets.items():
        write_windows(set_frames, out / name)
    models = {"ours": train_ours(out / "train", out / "ours"), "theirs": train_theirs(out / "train", out / "theirs")}
    for trainer, model in models.items():
        for name in ("generated", "real"):
            results = plumeforge.evaluate(model, out / name)
            print(f"{trainer} on {name} windows: AP {results['AP']:.1f}, AP50 {results['AP50']:.1f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3:])
