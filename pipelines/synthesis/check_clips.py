"""The stage that lights synthetic fires in each camera's footage, to check a model before it is deployed.

The rule that draws the fires is fixed. It depends neither on the model nor on the settings of its training smoke.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Literal, NamedTuple, TypedDict

import cv2
import numpy as np

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.cluster.execution.mapping import RowGenerator, map_rows
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import Row
from plumeforge.pipelines.datasets.frames import Frame, create_frame_row, read_stored_frames
from plumeforge.pipelines.imaging.codecs import encode_jpeg, encode_png
from plumeforge.pipelines.imaging.resizing import resize_to_max_side
from plumeforge.pipelines.imaging.scenes import Scene, analyze_scene
from plumeforge.pipelines.recipes.ranges import Region
from plumeforge.pipelines.recipes.synthesis import SynthesisSettings
from plumeforge.pipelines.serving.history import MAX_AGE_S
from plumeforge.pipelines.synthesis.clips import (
    DEFAULT_INTERVAL_S,
    DEFAULT_START_TIME_S,
    LABEL_CONTRAST_LEVELS,
    Footage,
)
from plumeforge.pipelines.synthesis.fire_clips import PlumeLibrary, SyntheticFire, sample_fire
from plumeforge.pipelines.synthesis.footage import SKYLINE_PERCENTILE, group_sequences
from plumeforge.pipelines.synthesis.placement import Placement, Shape, compute_valid_mask, get_ridge_rows

FIRE_RULE = SynthesisSettings(brightness=(0.28, 1.35), growth_minutes=(6, 15), hidden_share=0.3, contrast=12)
"""A fire has this contrast at the end of its clip."""
FIRES_PER_CLIP = 4
MAX_FIRE_ATTEMPTS = 200
MIN_SEPARATION_FRACTION = 0.04

LEAD_IN_FRAME_COUNT = 2
MIN_FIRE_FRAME_COUNT = 3
FIRE_DURATION_S = 600
TIME_JITTER_S = 30
MIN_INTERVAL_S = 45
SCENE_FRAME_COUNT = 3
JPEG_QUALITY = 92

type FootageSource = Literal["held_out", "training"]


class ClipParameters(TypedDict):
    """The `parameters` of every frame of a clip."""

    source: FootageSource
    is_still: bool
    """Whether one frame is repeated, because the camera has too few consecutive ones."""
    feet: list[tuple[int, int]]
    boxes: list[list[float] | None]
    """For each fire, its visible smoke in this frame."""


class _ClipPlan(NamedTuple):
    frames: list[Frame]
    times_s: list[float]
    source: FootageSource


def get_mask_name(sequence: str | None) -> str:
    """Return the name of the PNG that is white where a fire can be placed in the clip `sequence`."""
    return f"{sequence}.png"


def _cut_clips(sequence: list[Frame], source: FootageSource) -> Iterator[_ClipPlan]:
    """Cut consecutive frames into clips that last for the lead-in and then for `FIRE_DURATION_S`."""
    clip = _ClipPlan([], [], source)
    for frame in sequence:
        if frame.time is None or (clip.times_s and frame.time - clip.times_s[-1] < MIN_INTERVAL_S):
            continue
        if clip.times_s and frame.time - clip.times_s[-1] > MAX_AGE_S:
            clip = _ClipPlan([], [], source)
        clip.frames.append(frame)
        clip.times_s.append(frame.time)
        if len(clip.frames) < LEAD_IN_FRAME_COUNT + MIN_FIRE_FRAME_COUNT:
            continue
        if frame.time - clip.times_s[LEAD_IN_FRAME_COUNT - 1] >= FIRE_DURATION_S - TIME_JITTER_S:
            yield clip
            clip = _ClipPlan([], [], source)


def _list_camera_clips(frames: list[Frame], source: FootageSource) -> list[_ClipPlan]:
    clips = [clip for sequence in group_sequences(frames) for clip in _cut_clips(sequence, source)]
    if clips:
        return clips
    length = LEAD_IN_FRAME_COUNT + FIRE_DURATION_S // DEFAULT_INTERVAL_S
    times_s = [float(DEFAULT_START_TIME_S + DEFAULT_INTERVAL_S * index) for index in range(length)]
    return [_ClipPlan([frame] * length, times_s, source) for frame in frames]


def _plan_clips(held_out: list[Frame], training: list[Frame], max_frame_count: int, seed: int) -> list[_ClipPlan]:
    """Give the cameras clips in turn, until the next clip would exceed `max_frame_count`. There is at least one."""
    rng = np.random.default_rng(seed)
    clips_by_camera: dict[str, Iterator[_ClipPlan]] = {}
    sources: dict[FootageSource, list[Frame]] = {"held_out": held_out, "training": training}
    for source, frames in sources.items():
        frames_by_camera = defaultdict(list)
        for frame in frames:
            if frame.label == "clear" and (frame.camera or "") not in clips_by_camera:
                frames_by_camera[frame.camera or ""].append(frame)
        for camera in sorted(frames_by_camera):
            clips = _list_camera_clips(frames_by_camera[camera], source)
            clips_by_camera[camera] = cycle([clips[index] for index in rng.permutation(len(clips))])

    plans: list[_ClipPlan] = []
    frame_count = 0
    for camera_clips in cycle(clips_by_camera.values()):
        clip = next(camera_clips)
        frame_count += len(clip.frames)
        if plans and frame_count > max_frame_count:
            break
        plans.append(clip)
    return plans


def _analyze_clip(images: list[np.ndarray]) -> Scene:
    scenes = [analyze_scene(images[index]) for index in np.linspace(0, len(images) - 1, SCENE_FRAME_COUNT, dtype=int)]
    return replace(scenes[-1], ridges=np.percentile([scene.ridges for scene in scenes], SKYLINE_PERCENTILE, axis=0))


def _compute_ground_mask(scene: Scene, excluded_regions: list[Region], shape: Shape) -> np.ndarray:
    height, width = shape[:2]
    is_land = np.arange(height)[:, None] >= get_ridge_rows(scene, 0, np.arange(width), shape)
    return is_land & compute_valid_mask(scene, excluded_regions, np.s_[0:height, 0:width], shape)


def _are_separated(first: Placement, second: Placement, min_distance_px: float) -> bool:
    gap_x = max(first.left - second.left - second.width, second.left - first.left - first.width)
    gap_y = max(first.top - second.top - second.height, second.top - first.top - first.height)
    return max(gap_x, gap_y) >= min_distance_px


def _sample_fires(
    library: PlumeLibrary,
    image_HW3: np.ndarray,
    scene: Scene,
    age_s: float,
    settings: SynthesisSettings,
    excluded_regions: list[Region],
    rng: np.random.Generator,
) -> list[SyntheticFire]:
    """Sample up to `FIRES_PER_CLIP` fires that are apart from one another, and visible on `image_HW3` at `age_s`."""
    fires: list[SyntheticFire] = []
    min_distance_px = MIN_SEPARATION_FRACTION * image_HW3.shape[1]
    for _ in range(MAX_FIRE_ATTEMPTS):
        fire = sample_fire(library, scene, image_HW3.shape, age_s, settings, rng)
        is_separated = all(_are_separated(fire.anchor, other.anchor, min_distance_px) for other in fires)
        if is_separated and fire.is_usable(image_HW3, age_s, settings.contrast, excluded_regions, rng):
            fires.append(fire)
        if len(fires) == FIRES_PER_CLIP:
            break
    return fires


def _synthesise_clip(
    plans: list[_ClipPlan],
    library: PlumeLibrary,
    settings: SynthesisSettings,
    seed: int,
    output_path: StoragePath,
    index: int,
) -> Iterator[Row]:
    """Yield the frames of clip `index`. All its fires ignite at the last frame of the lead-in."""
    frames, times_s, source = plans[index]
    rng = np.random.default_rng([seed, index])
    scene = _analyze_clip([resize_to_max_side(frame.read_pixels(), settings.long_side_px) for frame in frames])
    footage = Footage(frames, times_s, scene, settings.long_side_px)
    images = [footage.read_image(frame_index, rng) for frame_index in range(len(frames))]
    ages_s = [time_s - times_s[LEAD_IN_FRAME_COUNT - 1] for time_s in times_s]
    excluded_regions = settings.get_excluded_regions(frames[0].camera)
    fires = _sample_fires(library, images[-1], scene, ages_s[-1], settings, excluded_regions, rng)

    sequence = f"clip-{index:05d}"
    ground_mask = _compute_ground_mask(scene, excluded_regions, images[0].shape)
    (output_path / get_mask_name(sequence)).write(encode_png(ground_mask * np.uint8(255)))
    for frame_index, (image, time_s, age_s) in enumerate(zip(images, times_s, ages_s, strict=True)):
        boxes = [fire.draw_visible_plume(image, age_s, LABEL_CONTRAST_LEVELS, rng) for fire in fires]
        parameters = ClipParameters(
            source=source,
            is_still=frames[0] is frames[-1],
            feet=[fire.anchor.foot for fire in fires],
            boxes=[None if box is None else box.tolist() for box in boxes],
        )
        yield create_frame_row(
            f"{sequence}/{frame_index:04d}.jpg",
            encode_jpeg(image, JPEG_QUALITY),
            image,
            camera=frames[0].camera,
            view=frames[0].view,
            sequence=sequence,
            time=float(time_s),
            seconds=float(age_s),
            parameters=json.dumps(parameters),
        )


def synthesise_check_clips(
    context: StageContext,
    settings: SynthesisSettings,
    max_frame_count: int,
    seed: int,
    held_out: list[StoragePath],
    training: list[StoragePath],
    plumes: StoragePath,
) -> None:
    """Write clips of each camera's `held_out` footage or, if it has none, of its `training` footage.

    `settings` are `FIRE_RULE`, with the plumes' size, the excluded regions and the frames' resolution.
    """
    plans = _plan_clips(list(read_stored_frames(*held_out)), list(read_stored_frames(*training)), max_frame_count, seed)

    output_path = context.output_path

    def create_row_generator() -> RowGenerator:
        cv2.setNumThreads(1)
        return partial(_synthesise_clip, plans, PlumeLibrary(plumes), settings, seed, output_path)

    map_rows(context, create_row_generator, len(plans), 1)
