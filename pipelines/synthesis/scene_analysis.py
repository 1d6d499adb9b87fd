"""The stage that analyses each background."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from plumeforge.cluster.cache.hashing import hash_module_code, hash_value
from plumeforge.cluster.cache.stages import StageContext
from plumeforge.cluster.execution.mapping import map_rows
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import Row
from plumeforge.pipelines.datasets.frames import Frame, read_stored_frames
from plumeforge.pipelines.imaging.resizing import resize_to_max_side
from plumeforge.pipelines.imaging.scenes import Scene, analyze_scene

MAX_SKY_FRACTION = 0.97
FRAMES_PER_SHARD = 32


def _analyze_frame(frames: list[Frame], long_side_px: int, scene_cache: StoragePath, index: int) -> Iterator[Row]:
    frame = frames[index]
    scene_file = scene_cache / f"{frame.image_digest}.npz"
    if not scene_file.exists():
        scene_file.write(analyze_scene(resize_to_max_side(frame.read_pixels(), long_side_px)).to_bytes())
    scene_bytes = scene_file.read()
    has_land = bool(np.median(Scene.from_bytes(scene_bytes).ridges[0]) < MAX_SKY_FRACTION)
    yield {"digest": frame.digest, "scene": scene_bytes, "has_land": has_land}


def analyze_scenes(context: StageContext, long_side_px: int, backgrounds: list[StoragePath]) -> None:
    """Write the `Scene` of each clear frame in `backgrounds`, shrunk to `long_side_px`.

    Scenes are also cached by image digest, next to the stages' outputs, so that no image is analysed twice.
    """
    frames = [frame for frame in read_stored_frames(*backgrounds) if frame.label == "clear"]
    scene_cache = context.output_path.parent / f"scenes-{hash_value([hash_module_code(__name__), long_side_px])}"
    analyze_frame = partial(_analyze_frame, frames, long_side_px, scene_cache)
    map_rows(context, lambda: analyze_frame, len(frames), FRAMES_PER_SHARD)
