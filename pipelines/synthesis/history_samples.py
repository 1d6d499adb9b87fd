"""The stages that make a history detector's training samples: a crop of a frame, and of its two references.

Smoke is composited at the camera's own resolution and encoded as a JPEG, so it is no sharper than the scene.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import cv2
import numpy as np

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.cluster.execution.mapping import map_rows
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import Row, read_rows
from plumeforge.pipelines.datasets.frames import Frame, read_stored_frames
from plumeforge.pipelines.imaging.codecs import decode_image, encode_jpeg
from plumeforge.pipelines.imaging.drawing import draw_boxes, draw_contact_sheet
from plumeforge.pipelines.imaging.registration import register_images
from plumeforge.pipelines.imaging.resizing import resize_image, resize_to_max_side
from plumeforge.pipelines.imaging.scenes import Scene
from plumeforge.pipelines.recipes.ranges import Region, sample_log_uniform
from plumeforge.pipelines.recipes.synthesis import SynthesisSettings
from plumeforge.pipelines.serving.history import BASELINE_AGE_S, RECENT_AGE_S, select_references
from plumeforge.pipelines.synthesis.fire_clips import PlumeLibrary, sample_fire
from plumeforge.pipelines.synthesis.footage import SceneIndex, group_sequences, sample_sequence
from plumeforge.pipelines.synthesis.placement import Shape, Window, get_ridge_rows
from plumeforge.pipelines.synthesis.weather import WeatherRegion, perturb_camera, sample_weather

SAMPLES_PER_CLIP = 8
CLIPS_PER_SHARD = 50
MAX_REAL_CLIP_COUNT = 3000
REAL_CLIPS_PER_FRAME = 2
SHEET_SAMPLE_COUNT = 12
SHEET_CELL_PX = (192, 128)

FRAME_STRIDES = (1, 1, 1, 1, 2, 4, 8)  # Skipping frames imitates cameras with longer intervals.
SINGLE_FRAME_FRACTION = 0.35
UNTIMED_SINGLE_FRAME_FRACTION = 0.75
CAMERA_NOISE_FRACTION = 0.4
CAMERA_NOISE_RANGE = (0.2, 1.2)
JPEG_QUALITY_RANGE = (75, 96)

ZOOM_RANGE = (0.65, 1.15)
ASPECT_JITTER = 0.07
FOCUS_MARGIN_FRACTION = 0.06
SALIENT_FRACTION = 0.65
SKYLINE_FRACTION = 0.7
SALIENCY_STRIDE = 8
MAX_SALIENCY_LEVELS = 40
CHANGE_SALIENCY_FRACTION = 0.65

MAX_FIRE_ATTEMPTS = 12
MAX_PLUME_WINDOW_FRACTION = 0.4  # A crop that smoke fills, with no source in view, looks the same as fog.
AGE_RANGES_S = ((30, 180), (30, 180), (180, 600), (600, 3600))
# Where no change shows, a plume must be older and stand out more before it can be told from the scene.
STATIC_EXTRA_AGE_S = 180
STATIC_CONTRAST_RATIO = 1.6
MIN_SIGNAL_TO_CLUTTER_RATIO = 2.5
MIN_PLUME_SIDE_PX = 5
MAX_PLUME_ASPECT_RATIO = 6
STATIC_PLUME_FRACTION = 0.05  # These teach that an obvious plume is smoke even if it does not change.


@dataclass(frozen=True)
class Clip:
    """A frame, followed by its registered references if it has any."""

    frame: Frame
    images: list[np.ndarray]
    ages_s: list[float]
    is_repeated: bool
    """The frame had no earlier ones, so its references are copies of it."""

    @property
    def shape(self) -> Shape:
        return self.images[0].shape

    def sample_variant(self, rng: np.random.Generator) -> Clip:
        """Return a copy to draw on, sometimes without the references."""
        single_frame_fraction = UNTIMED_SINGLE_FRAME_FRACTION if self.is_repeated else SINGLE_FRAME_FRACTION
        count = 1 if rng.random() < single_frame_fraction else len(self.images)
        return replace(self, images=[image.copy() for image in self.images[:count]], ages_s=self.ages_s[:count])


@dataclass(frozen=True)
class CropGeometry:
    """The network's input size and the training crop's, each as width and height."""

    input_px: tuple[int, int]
    crop_px: tuple[int, int]

    def get_max_focus_height(self, shape: Shape) -> float:
        """Return the height, in a frame of `shape`, of the tallest box that fits a window at any zoom."""
        return shape[0] * self.crop_px[1] / self.input_px[1] * (1 - 2 * FOCUS_MARGIN_FRACTION) / ZOOM_RANGE[1]

    def sample_window(self, shape: Shape, focus_4: np.ndarray, rng: np.random.Generator) -> Window:
        """Sample a window on the box `focus_4` that, resized to `crop_px`, has about the scale of inference."""
        frame_size = np.array(shape[1::-1])
        jitter = sample_log_uniform(rng, ZOOM_RANGE) * np.exp(rng.normal(0, ASPECT_JITTER, 2))
        size = np.minimum(np.round(frame_size * self.crop_px / self.input_px / jitter), frame_size).clip(1).astype(int)
        margin = FOCUS_MARGIN_FRACTION * size
        limits = np.sort([focus_4[2:] + margin - size, focus_4[:2] - margin], axis=0)
        left, top = rng.uniform(*limits).clip(0, frame_size - size).astype(int).tolist()
        return slice(top, top + int(size[1])), slice(left, left + int(size[0]))


def load_clip(sequence: list[Frame], index: int, long_side_px: int, rng: np.random.Generator) -> Clip:
    """Decode frame `index` of `sequence` with the references that inference would choose for it."""
    frame = sequence[index]
    image = resize_to_max_side(frame.read_pixels(), long_side_px)
    earlier_frames = sequence[index :: -int(rng.choice(FRAME_STRIDES))][1:]
    ages_s = [frame.time - other.time if frame.time and other.time else 0 for other in earlier_frames]
    indices = select_references(ages_s)
    if indices is None:
        return Clip(frame, [image] * 3, [0, RECENT_AGE_S, BASELINE_AGE_S], is_repeated=True)
    sources = [resize_to_max_side(earlier_frames[index].read_pixels(), long_side_px) for index in indices]
    references = register_images(sources, image)
    return Clip(frame, [image, *references], [0, *(ages_s[index] for index in indices)], is_repeated=False)


def sample_salient_point(clip: Clip, rng: np.random.Generator) -> np.ndarray:
    """Sample an (x, y) at which a clear frame has a pale patch, or a local change, of a young plume's size."""
    scale = 1 / SALIENCY_STRIDE
    greys = [cv2.resize(image[..., 1], None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA) for image in clip.images]
    if len(greys) > 1 and not clip.is_repeated and rng.random() < CHANGE_SALIENCY_FRACTION:
        change = greys[0].astype(np.float32) - greys[-1]
        response = np.abs(change - cv2.medianBlur(change, 5))
    else:
        response = cv2.morphologyEx(greys[0], cv2.MORPH_TOPHAT, np.ones((7, 7), np.uint8))
    saliency = np.minimum(response, MAX_SALIENCY_LEVELS).astype(float) ** 3 + 1e-3
    cell = rng.choice(saliency.size, p=saliency.ravel() / saliency.sum())
    return np.array(np.unravel_index(cell, saliency.shape))[::-1] * SALIENCY_STRIDE


def create_sample_row(clip: Clip, window: Window, boxes_N4: np.ndarray, rng: np.random.Generator) -> Row:
    """Return the row of `window`, with `boxes_N4` moved from the frame's pixels to the window's."""
    crops = [np.ascontiguousarray(image[window]) for image in clip.images]
    if clip.is_repeated or rng.random() < CAMERA_NOISE_FRACTION:
        strength = rng.uniform(*CAMERA_NOISE_RANGE)
        crops = [perturb_camera(crop, strength, rng) for crop in crops]
    quality = int(rng.integers(*JPEG_QUALITY_RANGE))
    image, recent, baseline, *_ = [*(encode_jpeg(crop, quality) for crop in crops), None, None]
    boxes = (boxes_N4 - (window[1].start, window[0].start) * 2).tolist()
    height, width, _ = crops[0].shape
    return {"image": image, "recent": recent, "baseline": baseline, "width": width, "height": height, "boxes": boxes}


class SampleSynthesiser:
    """A row generator of the samples of one clip, with synthetic fires and weather."""

    def __init__(
        self,
        settings: SynthesisSettings,
        geometry: CropGeometry,
        seed: int,
        backgrounds: list[StoragePath],
        scenes: StoragePath,
        plumes: StoragePath,
    ):
        cv2.setNumThreads(1)
        self.settings = settings
        self.geometry = geometry
        self.seed = seed
        self.library = PlumeLibrary(plumes)
        self.scenes = SceneIndex(scenes)
        self.sequences = group_sequences(frame for frame in read_stored_frames(*backgrounds) if frame.label == "clear")

    def _draw_weather(self, clip: Clip, scene: Scene, window: Window, rng: np.random.Generator) -> None:
        if rng.random() < self.settings.distractor_share:
            _, draw_effect = sample_weather(WeatherRegion(clip.images[0], scene, window, self.library), rng)
            for image, age_s in zip(clip.images, clip.ages_s, strict=True):
                draw_effect(image, -age_s / 60)

    def _get_min_contrast(self, clip: Clip, window: Window, is_static: bool) -> float:
        """Return the grey levels by which a plume in `window` must stand out.

        A plume that the scene's own texture or changes would hide teaches the detector to report those.
        """
        pixels = clip.images[0][window]
        if is_static:
            texture = float(cv2.absdiff(pixels, cv2.blur(pixels, (9, 9))).mean())
            return max(STATIC_CONTRAST_RATIO * self.settings.contrast, MIN_SIGNAL_TO_CLUTTER_RATIO * texture)
        change = float(cv2.absdiff(pixels, clip.images[-1][window]).mean())
        return max(self.settings.contrast, MIN_SIGNAL_TO_CLUTTER_RATIO * change)

    def _try_smoke_sample(
        self, clip: Clip, scene: Scene, excluded: list[Region], rng: np.random.Generator
    ) -> Row | None:
        """Draw a fire on `clip`. Return None if it is misplaced or too faint."""
        age_s = rng.uniform(*AGE_RANGES_S[rng.integers(len(AGE_RANGES_S))])
        is_static = len(clip.images) == 1 or rng.random() < STATIC_PLUME_FRACTION
        if is_static:
            age_s += STATIC_EXTRA_AGE_S
        fire = sample_fire(self.library, scene, clip.shape, age_s, self.settings, rng)
        if not fire.has_valid_position(clip.images[0], excluded):
            return None
        anchor = fire.anchor
        focus_4 = np.array([anchor.left, anchor.top, anchor.left + anchor.width, anchor.top + anchor.height])
        focus_4[1] = max(focus_4[1], focus_4[3] - self.geometry.get_max_focus_height(clip.shape))
        window = self.geometry.sample_window(clip.shape, focus_4, rng)
        clip = replace(clip, images=[image.copy() for image in clip.images])
        self._draw_weather(clip, scene, window, rng)
        contrast = self._get_min_contrast(clip, anchor.get_window(clip.shape), is_static)
        eddy_seed = rng.integers(2**32)
        box_4 = fire.draw_visible_plume(clip.images[0], age_s, contrast, np.random.default_rng(eddy_seed))
        if box_4 is None:
            return None
        rows, columns = window
        box_4 = box_4.clip((columns.start, rows.start) * 2, (columns.stop, rows.stop) * 2)
        width, height = box_4[2:] - box_4[:2]
        if min(width, height) < MIN_PLUME_SIDE_PX or width > MAX_PLUME_ASPECT_RATIO * height:
            return None
        if width * height > MAX_PLUME_WINDOW_FRACTION * clip.images[0][window][..., 0].size:
            return None
        for image, reference_age_s in zip(clip.images[1:], clip.ages_s[1:], strict=True):
            if is_static:
                fire.draw_plume(image, age_s, np.random.default_rng(eddy_seed))
            else:
                fire.draw_plume(image, age_s - reference_age_s, rng)
        return create_sample_row(clip, window, box_4[None], rng)

    def _create_clear_sample(self, clip: Clip, scene: Scene, rng: np.random.Generator) -> Row:
        point = rng.random(2) * clip.shape[1::-1]
        if rng.random() < SALIENT_FRACTION:
            point = sample_salient_point(clip, rng)
        elif rng.random() < SKYLINE_FRACTION:
            point[1] = get_ridge_rows(scene, 0, point[0], clip.shape)
        window = self.geometry.sample_window(clip.shape, np.tile(point, 2), rng)
        self._draw_weather(clip, scene, window, rng)
        return create_sample_row(clip, window, np.zeros((0, 4)), rng)

    def __call__(self, index: int) -> Iterator[Row]:
        """Yield the samples of clip `index`. One on which no fire is visible becomes a clear sample."""
        rng = np.random.default_rng([self.seed, index])
        sequence = sample_sequence(self.sequences, rng)
        source = load_clip(sequence, int(rng.integers(len(sequence))), max(self.geometry.input_px), rng)
        scene = self.scenes.get_scene(source.frame, sequence)
        excluded = self.settings.get_excluded_regions(source.frame.camera)
        for _ in range(SAMPLES_PER_CLIP):
            clip = source.sample_variant(rng)
            attempt_count = MAX_FIRE_ATTEMPTS if rng.random() < self.settings.smoke_share else 0
            for _ in range(attempt_count):
                if row := self._try_smoke_sample(clip, scene, excluded, rng):
                    yield row
                    break
            else:
                yield self._create_clear_sample(clip, scene, rng)


def synthesise_samples(
    context: StageContext,
    settings: SynthesisSettings,
    geometry: CropGeometry,
    seed: int,
    backgrounds: list[StoragePath],
    scenes: StoragePath,
    plumes: StoragePath,
) -> None:
    """Write `settings.count` samples, rounded up to whole clips, from the clear frames of `backgrounds`."""
    create_synthesiser = partial(SampleSynthesiser, settings, geometry, seed, backgrounds, scenes, plumes)
    map_rows(context, create_synthesiser, -(-settings.count // SAMPLES_PER_CLIP), CLIPS_PER_SHARD)


def write_sample_sheet(context: StageContext, samples: StoragePath) -> None:
    """Draw the first samples with smoke and history: the baseline, the recent reference, and the frame with its box."""
    rows = islice((row for row in read_rows(samples) if row["boxes"] and row["recent"]), SHEET_SAMPLE_COUNT)
    crops = []
    for row in rows:
        baseline, recent, image = (decode_image(row[column].read()) for column in ("baseline", "recent", "image"))
        crops += [resize_image(crop, *SHEET_CELL_PX) for crop in (baseline, recent, draw_boxes(image, row["boxes"]))]
    if crops:
        (context.output_path / "contact-sheet.jpg").write(encode_jpeg(draw_contact_sheet(crops, 6)))


def _cut_clip(sequences: list[list[Frame]], geometry: CropGeometry, seed: int, index: int) -> Iterator[Row]:
    rng = np.random.default_rng([seed, index])
    sequence = sample_sequence(sequences, rng)
    source = load_clip(sequence, int(rng.integers(len(sequence))), max(geometry.input_px), rng)
    boxes_N4 = np.reshape(source.frame.boxes, (-1, 4)) * source.shape[1] / source.frame.width
    for _ in range(SAMPLES_PER_CLIP):
        clip = source.sample_variant(rng)
        if len(boxes_N4):
            focus_4 = boxes_N4[rng.integers(len(boxes_N4))]
            if clip.is_repeated:  # Real smoke is never the same in two frames.
                clip = replace(clip, images=clip.images[:1])
        else:
            focus_4 = np.tile(sample_salient_point(clip, rng), 2)
        yield create_sample_row(clip, geometry.sample_window(clip.shape, focus_4, rng), boxes_N4, rng)


def cut_real_samples(context: StageContext, geometry: CropGeometry, seed: int, frames: StoragePath) -> None:
    """Write samples of labelled `frames` as they are: on their plumes, or on clear frames' salient points."""
    sequences = group_sequences(read_stored_frames(frames))
    clip_count = min(MAX_REAL_CLIP_COUNT, REAL_CLIPS_PER_FRAME * sum(map(len, sequences)))
    map_rows(context, lambda: partial(_cut_clip, sequences, geometry, seed), clip_count, CLIPS_PER_SHARD)
