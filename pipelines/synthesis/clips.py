"""The stage that synthesises clips: consecutive frames of one view, in which a fire ignites and grows."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.cluster.execution.mapping import map_rows
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import Row
from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.frames import Frame, create_frame_row, read_stored_frames
from plumeforge.pipelines.imaging.codecs import encode_jpeg
from plumeforge.pipelines.imaging.resizing import resize_to_max_side
from plumeforge.pipelines.imaging.scenes import Scene
from plumeforge.pipelines.recipes.ranges import Region
from plumeforge.pipelines.recipes.synthesis import SynthesisSettings
from plumeforge.pipelines.synthesis.fire_clips import PlumeLibrary, SyntheticFire, sample_fire
from plumeforge.pipelines.synthesis.footage import SceneIndex, group_sequences, sample_sequence
from plumeforge.pipelines.synthesis.weather import WeatherRegion, perturb_camera, sample_weather

DEFAULT_INTERVAL_S = 60
DEFAULT_START_TIME_S = 1_700_000_000
MAX_CLIP_ATTEMPTS = 10
MAX_FIRE_ATTEMPTS = 40
LABEL_CONTRAST_LEVELS = 3
STILL_NOISE_STRENGTH = 0.7
CLIPS_PER_SHARD = 4


@dataclass(frozen=True)
class Footage:
    """Consecutive smoke-free frames of one view. A view with too few has one frame repeated, with fresh noise."""

    frames: list[Frame]
    times_s: list[float]
    scene: Scene
    long_side_px: int

    def read_image(self, index: int, rng: np.random.Generator) -> np.ndarray:
        """Return a writable copy of frame `index`."""
        image = resize_to_max_side(self.frames[index].read_pixels(), self.long_side_px)
        is_repeated = self.frames[0] is self.frames[-1]
        return perturb_camera(image, STILL_NOISE_STRENGTH, rng) if is_repeated else image.copy()


def sample_footage(
    sequence: list[Frame], length: int, scenes: SceneIndex, long_side_px: int, rng: np.random.Generator
) -> Footage:
    """Sample `length` consecutive frames of `sequence`, at the camera's own interval where it has times."""
    timed_frames = [frame for frame in sequence if frame.time is not None]
    if len(timed_frames) >= length:
        start = int(rng.integers(len(timed_frames) - length + 1))
        frames = timed_frames[start : start + length]
        times_s = [frame.time or 0 for frame in frames]
    else:
        frames = [sequence[rng.integers(len(sequence))]] * length
        times_s = [(frames[0].time or DEFAULT_START_TIME_S) + DEFAULT_INTERVAL_S * index for index in range(length)]
    return Footage(frames, times_s, scenes.get_scene(frames[-1], sequence), long_side_px)


def sample_visible_fire(
    library: PlumeLibrary,
    image_HW3: np.ndarray,
    scene: Scene,
    age_s: float,
    settings: SynthesisSettings,
    excluded_regions: list[Region],
    rng: np.random.Generator,
) -> SyntheticFire | None:
    """Sample a fire that reaches `settings.contrast` on `image_HW3` at `age_s`. Return None if many samples fail."""
    for _ in range(MAX_FIRE_ATTEMPTS):
        fire = sample_fire(library, scene, image_HW3.shape, age_s, settings, rng)
        if fire.is_usable(image_HW3, age_s, settings.contrast, excluded_regions, rng):
            return fire
    return None


class ClipSynthesiser:
    """A row generator of the frames of one clip."""

    def __init__(
        self,
        settings: SynthesisSettings,
        length: int,
        seed: int,
        backgrounds: list[StoragePath],
        scenes: StoragePath,
        plumes: StoragePath,
    ):
        cv2.setNumThreads(1)
        self.settings = settings
        self.length = length
        self.seed = seed
        self.library = PlumeLibrary(plumes)
        self.scenes = SceneIndex(scenes)
        self.sequences = group_sequences(frame for frame in read_stored_frames(*backgrounds) if frame.label == "clear")

    def _sample_scenario(self, has_fire: bool, rng: np.random.Generator) -> tuple[Footage, SyntheticFire | None, float]:
        """Return footage, its fire, and the time of ignition, which is in the first third of the clip."""
        for _ in range(MAX_CLIP_ATTEMPTS):
            sequence = sample_sequence(self.sequences, rng)
            footage = sample_footage(sequence, self.length, self.scenes, self.settings.long_side_px, rng)
            ignition_s = footage.times_s[rng.integers(math.ceil(self.length / 3))]
            if not has_fire:
                return footage, None, ignition_s
            age_s = max(footage.times_s[-1] - ignition_s, 1)
            regions = self.settings.get_excluded_regions(sequence[0].camera)
            image = footage.read_image(-1, rng)
            fire = sample_visible_fire(self.library, image, footage.scene, age_s, self.settings, regions, rng)
            if fire:
                return footage, fire, ignition_s
        raise InputError(
            f"no plume is visible on {MAX_CLIP_ATTEMPTS} sampled clips; "
            f"check synthesis.exclude and synthesis.contrast={self.settings.contrast:g}"
        )

    def __call__(self, index: int) -> Iterator[Row]:
        """Yield the rows of clip `index`. Its `seconds` count from ignition."""
        settings = self.settings
        rng = np.random.default_rng([self.seed, index])
        footage, fire, ignition_s = self._sample_scenario(settings.has_smoke_at(index), rng)
        parameters: dict[str, object] = {}
        draw_weather = None
        if rng.random() < settings.distractor_share:
            image = footage.read_image(0, rng)
            region = WeatherRegion(image, footage.scene, np.s_[0 : len(image), 0 : image.shape[1]], self.library)
            parameters["distractor"], draw_weather = sample_weather(region, rng)
        if fire:
            parameters |= {
                "fire": fire.fire_index,
                "growth_s": fire.growth_s,
                **vars(fire.anchor),
                **vars(fire.appearance),
            }

        name = f"clip-{index:05d}"
        for frame_index, (frame, time_s) in enumerate(zip(footage.frames, footage.times_s, strict=True)):
            image = footage.read_image(frame_index, rng)
            age_s = time_s - ignition_s
            if draw_weather:
                draw_weather(image, age_s / 60)
            box_4 = fire.draw_visible_plume(image, age_s, LABEL_CONTRAST_LEVELS, rng) if fire else None
            row = create_frame_row(
                f"{name}/{frame_index:04d}.jpg",
                encode_jpeg(image, settings.quality),
                image,
                camera=frame.camera,
                site=frame.site,
                view=frame.view,
                sequence=name,
                time=float(time_s),
                seconds=float(age_s) if fire else None,
                seed=self.seed,
                parameters=json.dumps({"background": frame.name} | parameters),
            )
            yield row if box_4 is None else row | {"label": "smoke", "boxes": [box_4.tolist()], "difficult": [False]}


def synthesise_clips(
    context: StageContext,
    settings: SynthesisSettings,
    length: int,
    seed: int,
    backgrounds: list[StoragePath],
    scenes: StoragePath,
    plumes: StoragePath,
) -> None:
    """Write `settings.count` clips of `length` frames each."""
    create_synthesiser = partial(ClipSynthesiser, settings, length, seed, backgrounds, scenes, plumes)
    map_rows(context, create_synthesiser, settings.count, CLIPS_PER_SHARD)
