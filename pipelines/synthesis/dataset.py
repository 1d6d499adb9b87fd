"""The stage that synthesises a labelled dataset from smoke-free frames and a library of rendered plumes."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.cluster.execution.mapping import map_rows
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import Row, read_rows
from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.frames import Frame, compute_bounding_box, create_frame_row, read_stored_frames
from plumeforge.pipelines.grouping import group_items
from plumeforge.pipelines.imaging.codecs import encode_jpeg, encode_png
from plumeforge.pipelines.imaging.patches import encode_patch
from plumeforge.pipelines.imaging.resizing import resize_to_max_side
from plumeforge.pipelines.imaging.scenes import Scene
from plumeforge.pipelines.plugins import import_plugin
from plumeforge.pipelines.recipes.ranges import Region, sample_log_uniform
from plumeforge.pipelines.recipes.synthesis import SynthesisSettings
from plumeforge.pipelines.simulation.plumes import load_layers
from plumeforge.pipelines.synthesis.compositing import PlumeAppearance, composite_plume, compute_visible_mask
from plumeforge.pipelines.synthesis.fire_clips import PlumeLibrary
from plumeforge.pipelines.synthesis.placement import (
    Placement,
    Window,
    compute_valid_mask,
    sample_distractor_placement,
    sample_plume_placement,
)
from plumeforge.pipelines.synthesis.weather import WeatherRegion, sample_valley_fog, sample_weather
from plumeforge.pipelines.training.crops import DECOY_PARAMETER

MAX_BACKGROUND_ATTEMPTS = 10
MAX_PLUME_ATTEMPTS = 20
MAX_CLIPPED_TOP_FRACTION = 0.1
FOREGROUND_DIMMING = 0.4
WARMTH_RANGE = (-0.8, 1)
CACHE_ENTRY_COUNT = 1024
FRAMES_PER_SHARD = 100


class PaintedPlume(NamedTuple):
    """A plume's effect on its window of the frame."""

    pixels: np.ndarray
    alpha: np.ndarray
    parameters: dict[str, float]
    """The sampled values, which the dataset records."""


class PlumeLabel(NamedTuple):
    """The annotation of one plume."""

    box: list[float]
    alpha_png: bytes
    """The plume's alpha inside `box`."""
    parameters: dict[str, object]


@dataclass(frozen=True)
class Background:
    """A decoded smoke-free frame. Synthesis modifies `image` in place."""

    frame: Frame
    image: np.ndarray
    original_image: np.ndarray
    scene: Scene
    excluded_regions: list[Region]


class Synthesiser:
    """A row generator of synthetic frames. Each frame depends only on `seed` and its index.

    It composites rendered plumes. Subclasses override the five public methods to generate smoke in other ways.
    """

    def __init__(
        self,
        settings: SynthesisSettings,
        seed: int,
        backgrounds: list[StoragePath],
        scenes: StoragePath,
        plumes: StoragePath,
    ):
        cv2.setNumThreads(1)
        self.settings = settings
        self.seed = seed
        scene_files = {row["digest"]: row["scene"] for row in read_rows(scenes) if row["has_land"]}
        frames = read_stored_frames(*backgrounds)
        usable_frames = (frame for frame in frames if frame.label == "clear" and frame.digest in scene_files)
        self.sequences = list(group_items(usable_frames, lambda frame: frame.sequence).values())
        self.backgrounds = [frame for sequence in self.sequences for frame in sequence]
        plume_rows = list(read_rows(plumes))
        self.plumes = sorted((row for row in plume_rows if row["kind"] == "smoke"), key=lambda row: row["step"])
        self.distractors = [row for row in plume_rows if row["kind"] != "smoke"]
        self.weather_library = PlumeLibrary(plumes) if settings.weather else None
        self._load_layers = lru_cache(CACHE_ENTRY_COUNT)(load_layers)
        self._load_scene = lru_cache(CACHE_ENTRY_COUNT)(lambda digest: Scene.from_bytes(scene_files[digest].read()))
        if not self.backgrounds:
            raise InputError("no background shows land for a plume to stand on")
        if not self.plumes:
            raise InputError("the plume library is empty: set solver.fires or fds.cases")

    def paint_plume(
        self, image: np.ndarray, scene: Scene, layers: np.ndarray, placement: Placement, rng: np.random.Generator
    ) -> PaintedPlume:
        """Sample an appearance and draw the plume, without modifying `image`."""
        skyline_clearness = rng.uniform(*self.settings.clearness)
        dimming = 1 - FOREGROUND_DIMMING * placement.nearness
        appearance = PlumeAppearance(
            brightness=sample_log_uniform(rng, self.settings.brightness) * dimming,
            thickness=sample_log_uniform(rng, self.settings.thickness),
            clearness=min(1.0, skyline_clearness + placement.nearness),
            warmth=rng.uniform(*WARMTH_RANGE),
            backlight=rng.random(),
        )
        pixels, alpha = composite_plume(image, scene, layers, placement, appearance)
        return PaintedPlume(pixels, alpha, vars(appearance))

    def compute_label_mask(self, background_pixels: np.ndarray, plume: PaintedPlume) -> np.ndarray | None:
        """Return the window's smoke mask, or None to reject the plume."""
        return compute_visible_mask(background_pixels, plume.pixels, plume.alpha, self.settings.contrast)

    def paste_plume(self, image: np.ndarray, window: Window, pixels: np.ndarray) -> None:
        """Write an accepted plume's `pixels` into `image`."""
        image[window] = pixels

    def postprocess_frame(self, image: np.ndarray) -> np.ndarray:
        """Return the image to encode. Smoke and clear frames both pass through here."""
        return image

    def add_decoy(self, background: Background, rng: np.random.Generator) -> list[float] | None:
        """Draw on a clear frame something that only this generator leaves, and return its box. By default, nothing."""
        return None

    def _sample_background_frame(self, rng: np.random.Generator) -> Frame:
        """Sample a sequence first, so that long sequences do not dominate the dataset."""
        sequence = self.sequences[rng.integers(len(self.sequences))]
        return sequence[rng.integers(len(sequence))]

    def _load_background(self, frame: Frame) -> Background:
        image = resize_to_max_side(frame.read_pixels(), self.settings.long_side_px)
        return Background(
            frame=frame,
            image=image.copy(),
            original_image=image,
            scene=self._load_scene(frame.digest),
            excluded_regions=self.settings.get_excluded_regions(frame.camera),
        )

    def _add_weather(self, background: Background, library: PlumeLibrary, rng: np.random.Generator) -> str:
        """Draw valley fog and one random kind of weather anywhere in `background`, and return that kind."""
        height, width = background.image.shape[:2]
        region = WeatherRegion(background.image, background.scene, (slice(0, height), slice(0, width)), library)
        kind, effect = sample_weather(region, rng)
        for draw_effect in (sample_valley_fog(region, rng), effect):
            draw_effect(background.image, 0)
        return kind

    def _add_distractor(self, background: Background, rng: np.random.Generator) -> str:
        """Composite a random cloud, fog bank or haze layer into `background`, and return its kind."""
        image = background.image
        row = self.distractors[rng.integers(len(self.distractors))]
        kind = row["kind"]
        layers = self._load_layers(row["layers"])
        placement = sample_distractor_placement(background.scene, image.shape, layers.shape[1] / len(layers), kind, rng)
        window = placement.get_window(image.shape)
        if image[window].size:
            appearance = PlumeAppearance(
                brightness=rng.uniform(0.8, 1.5) if kind == "cloud" else rng.uniform(0.6, 1.0),
                thickness=sample_log_uniform(rng, (0.3, 1.2)),
                clearness=rng.uniform(0.5, 1),
                warmth=rng.uniform(-0.3, 0.3),
                backlight=rng.random(),
            )
            valid_mask = compute_valid_mask(background.scene, background.excluded_regions, window, image.shape)
            image[window], _ = composite_plume(image, background.scene, layers, placement, appearance, valid_mask)
        return kind

    def _try_add_plume(
        self, background: Background, plume_index: int | None, rng: np.random.Generator
    ) -> PlumeLabel | None:
        """Add plume `plume_index`, or a random one, to `background`. Return None if the sample is rejected."""
        image = background.image
        size_quantile = rng.random()
        if plume_index is None:
            # Large plumes come from late time steps, which have enough detail.
            plume_index = int(rng.uniform(0.6 * size_quantile, 1) * len(self.plumes))
        row = self.plumes[plume_index]
        layers = self._load_layers(row["layers"])
        min_size, max_size = self.settings.size
        placement = sample_plume_placement(
            background.scene,
            image.shape,
            aspect_ratio=layers.shape[1] / len(layers),
            foot_fraction=row["foot"],
            size_fraction=min_size * (max_size / min_size) ** size_quantile,
            occlusion_probability=self.settings.hidden_share,
            rng=rng,
        )
        if placement.foot[1] >= len(image) or placement.top < -MAX_CLIPPED_TOP_FRACTION * placement.height:
            return None
        window = placement.get_window(image.shape)
        valid_mask = compute_valid_mask(background.scene, background.excluded_regions, window, image.shape)
        if not valid_mask.size or not valid_mask.all():  # Masking the plume would leave a straight edge.
            return None
        plume = self.paint_plume(image, background.scene, layers, placement, rng)
        mask = self.compute_label_mask(image[window], plume)
        if mask is None:
            return None
        self.paste_plume(image, window, plume.pixels)

        x0, y0, x1, y1 = map(int, compute_bounding_box(mask))
        alpha = (np.where(mask, plume.alpha, 0) * 255 + 0.5).astype(np.uint8)
        top, left = (span.start for span in window)
        source = {"plume": plume_index, "fire": row["sequence"], "step": row["step"]}
        return PlumeLabel(
            box=[float(left + x0), float(top + y0), float(left + x1), float(top + y1)],
            alpha_png=encode_png(alpha[y0:y1, x0:x1]),
            parameters=source | vars(placement) | plume.parameters,
        )

    def _create_row(
        self,
        index: int,
        background: Background,
        distractor: str | None,
        label: PlumeLabel | None = None,
        decoy_box: list[float] | None = None,
    ) -> Row:
        frame = background.frame
        quality = self.settings.quality
        image = self.postprocess_frame(background.image)
        origin = {
            "camera": frame.camera,
            "site": frame.site,
            "view": frame.view,
            "sequence": frame.sequence,
            "seed": self.seed,
        }
        row = create_frame_row(f"{index:07d}.jpg", encode_jpeg(image, quality), background.image, **origin)
        if patch := encode_patch(background.original_image, image, quality):
            row |= {"background_digest": frame.digest, "patch": patch[0], "patch_box": patch[1], "quality": quality}
        parameters: dict[str, object] = {"background": frame.name}
        if distractor:
            parameters["distractor"] = distractor
        if decoy_box:
            parameters[DECOY_PARAMETER] = decoy_box
        if label:
            row |= {"label": "smoke", "boxes": [label.box], "difficult": [False], "alpha": label.alpha_png}
            parameters |= label.parameters
        return row | {"parameters": json.dumps(parameters)}

    def __call__(self, index: int) -> Iterator[Row]:
        """Yield the row of frame `index`."""
        settings = self.settings
        rng = np.random.default_rng([self.seed, index])
        has_smoke = settings.has_smoke_at(index)
        for background_attempt in range(MAX_BACKGROUND_ATTEMPTS):
            # A pair whose plume is never visible falls back to random sampling.
            if settings.every_pair and background_attempt < MAX_BACKGROUND_ATTEMPTS // 2:
                rng.integers(len(self.sequences))  # Unused, but seeded datasets depend on this draw.
                frame = self.backgrounds[index % len(self.backgrounds)]
                plume_index = index // len(self.backgrounds) % len(self.plumes)
            else:
                frame = self._sample_background_frame(rng)
                plume_index = None
            background = self._load_background(frame)
            distractor = None
            library = self.weather_library
            if (library or self.distractors) and rng.random() < settings.distractor_share:
                distractor = (
                    self._add_weather(background, library, rng) if library else self._add_distractor(background, rng)
                )
            if not has_smoke:
                yield self._create_row(index, background, distractor, decoy_box=self.add_decoy(background, rng))
                return
            for _ in range(MAX_PLUME_ATTEMPTS):
                label = self._try_add_plume(background, plume_index, rng)
                if label:
                    yield self._create_row(index, background, distractor, label)
                    return
        raise InputError(
            f"no plume is visible on {frame.name} or {MAX_BACKGROUND_ATTEMPTS - 1} other sampled backgrounds; "
            f"check synthesis.exclude and synthesis.contrast={settings.contrast:g}"
        )


def synthesise_frames(
    context: StageContext,
    settings: SynthesisSettings,
    seed: int,
    backgrounds: list[StoragePath],
    scenes: StoragePath,
    plumes: StoragePath,
    plugin: str | None = None,
) -> None:
    """Write `settings.count` composited frames, or those of the `Synthesiser` that `plugin` names as `module:Class`."""

    def create_synthesiser() -> Synthesiser:
        synthesiser_class = import_plugin(plugin, Synthesiser) if plugin else Synthesiser
        return synthesiser_class(settings, seed, backgrounds, scenes, plumes)

    map_rows(context, create_synthesiser, settings.count, FRAMES_PER_SHARD)
