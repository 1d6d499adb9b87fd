"""A fire that grows through consecutive frames, with one viewpoint, light and scale."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache

import cv2
import numpy as np

from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import Blob, read_rows
from plumeforge.errors import InputError
from plumeforge.models.physics.compositing import scale_optical_depth, to_linear
from plumeforge.pipelines.datasets.frames import compute_bounding_box
from plumeforge.pipelines.imaging.scenes import Scene
from plumeforge.pipelines.recipes.ranges import Region, sample_log_uniform
from plumeforge.pipelines.recipes.synthesis import SynthesisSettings
from plumeforge.pipelines.simulation.plumes import load_layers
from plumeforge.pipelines.synthesis.compositing import (
    PlumeAppearance,
    composite_plume,
    compute_visible_mask,
    estimate_horizon_light,
)
from plumeforge.pipelines.synthesis.placement import (
    Placement,
    Shape,
    Window,
    compute_valid_mask,
    get_ridge_rows,
    sample_plume_placement,
)

STEADY_SNAPSHOT_COUNT = 3
MIN_SIDE_PX = 3
MAST_WIDTH_FRACTION = 0.02
MAST_CONTRAST_LEVELS = 30
MIN_IN_FRAME_FRACTION = 0.6
MAX_GROUND_BLUE_RATIO = 0.88
FOREGROUND_DIMMING = 0.4
WARMTH_RANGE = (-1.0, 1.3)
FADING_RANGE = (0, 4)
TURBULENCE_RANGE = (0.005, 0.03)
DENSITY_NOISE_GAIN = 6


@dataclass(frozen=True)
class Snapshot:
    """One rendered time step of a simulated fire."""

    layers: Blob
    foot: float
    """The source's position, as a fraction of the width."""
    width_m: float
    height_m: float
    progress: float
    """The simulated time, as a fraction of the last snapshot's."""


class PlumeLibrary:
    """The output of the render stage: each fire's snapshots in time order, and the clouds."""

    def __init__(self, plumes: StoragePath):
        rows_by_fire = defaultdict(list)
        self.clouds: list[Blob] = []
        for row in read_rows(plumes):
            if row["kind"] == "smoke":
                rows_by_fire[row["sequence"], row["view"]].append(row)
            elif row["kind"] == "cloud":
                self.clouds.append(row["layers"])
        if not rows_by_fire:
            raise InputError("there is no smoke to composite: set solver.fires or fds.cases")
        self.fires = [
            [
                Snapshot(
                    row["layers"], row["foot"], row["width_m"], row["height_m"], row["time_s"] / rows[-1]["time_s"]
                )
                for row in rows
            ]
            for rows in rows_by_fire.values()
        ]
        self.load_layers = lru_cache(1024)(load_layers)


def _select_snapshot(snapshots: list[Snapshot], progress: float) -> tuple[Snapshot, float, float]:
    """Return the snapshot to show at `progress`, and the width and height in metres to stretch it to."""
    times = [0.0, *(snapshot.progress for snapshot in snapshots)]
    width_m = float(np.interp(progress, times, [0.0, *(snapshot.width_m for snapshot in snapshots)]))
    height_m = float(np.interp(progress, times, [0.0, *(snapshot.height_m for snapshot in snapshots)]))
    if progress <= 1:
        return min(snapshots, key=lambda snapshot: abs(snapshot.progress - progress)), width_m, height_m
    # A plume that has stopped growing cycles through its last snapshots.
    steady = snapshots[-STEADY_SNAPSHOT_COUNT:]
    return steady[-1 - int((progress - 1) * len(snapshots) / 2) % len(steady)], width_m, height_m


def _sample_smooth_noise(shape: tuple[int, ...], channel_count: int, rng: np.random.Generator) -> np.ndarray:
    coarse = rng.standard_normal((6, 7, channel_count), np.float32)
    return cv2.resize(coarse, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC)


def _find_masts(image_HW3: np.ndarray, scene: Scene, placement: Placement) -> np.ndarray:
    """Return how much of each window pixel is a thin, dark structure against the sky, from 0 to 1."""
    rows, columns = placement.get_window(image_HW3.shape)
    kernel = np.ones((1, round(MAST_WIDTH_FRACTION * image_HW3.shape[1]) | 1), np.uint8)
    darkness = cv2.morphologyEx(image_HW3[rows, columns, 2], cv2.MORPH_BLACKHAT, kernel)
    skyline = get_ridge_rows(scene, 0, np.arange(columns.start, columns.stop), image_HW3.shape)
    is_sky = np.arange(rows.start, rows.stop)[:, None] < skyline - 2
    return (darkness / np.float32(MAST_CONTRAST_LEVELS) - 0.5).clip(0, 1) * is_sky


@dataclass(frozen=True)
class SyntheticFire:
    """A simulated fire, placed in a scene."""

    library: PlumeLibrary
    fire_index: int
    scene: Scene
    anchor: Placement
    """Its placement at the age for which it was sampled."""
    pixels_per_m: tuple[float, float]
    appearance: PlumeAppearance
    growth_s: float
    """The time from ignition until the plume stops growing."""
    fading: float
    """How far the optical depth falls from the source to the plume's far end, as a natural logarithm."""
    turbulence: float
    """The random displacement in each frame, as a fraction of the plume's size."""

    def get_placement(self, age_s: float) -> tuple[Snapshot, Placement]:
        """Return what to draw `age_s` seconds after ignition, and where."""
        snapshot, width_m, height_m = _select_snapshot(self.library.fires[self.fire_index], age_s / self.growth_s)
        width = round(width_m * self.pixels_per_m[0])
        height = round(height_m * self.pixels_per_m[1])
        foot_x, foot_y = self.anchor.foot
        left = round(foot_x - width * (1 - snapshot.foot if self.anchor.mirrored else snapshot.foot))
        return snapshot, replace(self.anchor, left=left, top=foot_y - height, width=width, height=height)

    def has_valid_position(self, image_HW3: np.ndarray, excluded_regions: list[Region]) -> bool:
        """Return whether the source is on visible ground, and the plume in view and outside `excluded_regions`."""
        anchor = self.anchor
        foot_x, foot_y = anchor.foot
        valid_mask = compute_valid_mask(
            self.scene, excluded_regions, anchor.get_window(image_HW3.shape), image_HW3.shape
        )
        if foot_y >= len(image_HW3) or valid_mask.size < MIN_IN_FRAME_FRACTION * anchor.width * anchor.height:
            return False
        # Sky, and cloud on a slope, are as bright in blue as the horizon. A plume that starts there would float.
        ground_blue = to_linear(image_HW3[foot_y : foot_y + 6, max(foot_x - 4, 0) : foot_x + 5, 2]).mean()
        horizon_blue = estimate_horizon_light(image_HW3, self.scene, foot_x)[2]
        return bool(valid_mask.all() and ground_blue <= MAX_GROUND_BLUE_RATIO * horizon_blue)

    def _perturb_layers(self, snapshot: Snapshot, rng: np.random.Generator) -> np.ndarray:
        """Return the snapshot's layers, thinned away from the source and stirred by this frame's own eddies."""
        layers = self.library.load_layers(snapshot.layers)
        height, width = layers.shape[:2]
        long_side = max(height, width)
        x, y = np.meshgrid(np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32))
        distance = np.hypot(x - np.float32(snapshot.foot * width), y - height) / long_side
        noise = _sample_smooth_noise(layers.shape, 3, rng) * np.float32(self.turbulence)
        # The displacement is zero on the border, which would otherwise cut the smoke.
        reach = np.sqrt(np.sin(np.pi * (x + 0.5) / width) * np.sin(np.pi * (y + 0.5) / height)) * (0.3 + distance)
        layers = cv2.remap(
            layers, x + noise[..., 0] * reach * width, y + noise[..., 1] * reach * height, cv2.INTER_LINEAR
        )
        density = np.exp(self.fading * (0.3 - distance) + DENSITY_NOISE_GAIN * noise[..., 2])
        alpha = scale_optical_depth(layers[..., 3], density)
        return layers * (alpha / (layers[..., 3] + np.float32(1e-5)))[..., None]

    def draw_plume(
        self, image_HW3: np.ndarray, age_s: float, rng: np.random.Generator
    ) -> tuple[Window, np.ndarray] | None:
        """Composite the plume at `age_s` into `image_HW3` in place.

        Returns its window and its opacity there, or None if there is nothing to draw yet.
        """
        snapshot, placement = self.get_placement(age_s)
        window = placement.get_window(image_HW3.shape)
        if min(image_HW3[window].shape[:2]) < MIN_SIDE_PX:
            return None
        layers = self._perturb_layers(snapshot, rng)
        unmasked = 1 - _find_masts(image_HW3, self.scene, placement)
        image_HW3[window], alpha = composite_plume(
            image_HW3, self.scene, layers, placement, self.appearance, unmasked, rng
        )
        return window, alpha

    def draw_visible_plume(
        self, image_HW3: np.ndarray, age_s: float, min_contrast: float, rng: np.random.Generator
    ) -> np.ndarray | None:
        """Draw as `draw_plume` does. Return the visible smoke's box, or None if under `min_contrast` grey levels."""
        background = image_HW3[self.get_placement(age_s)[1].get_window(image_HW3.shape)].copy()
        drawn = self.draw_plume(image_HW3, age_s, rng)
        if drawn is None:
            return None
        window, alpha = drawn
        mask = compute_visible_mask(background, image_HW3[window], alpha, min_contrast)
        return None if mask is None else np.add(compute_bounding_box(mask), (window[1].start, window[0].start) * 2)

    def is_usable(
        self,
        image_HW3: np.ndarray,
        age_s: float,
        min_contrast: float,
        excluded_regions: list[Region],
        rng: np.random.Generator,
    ) -> bool:
        """Return whether the position is valid, and the plume would reach `min_contrast` on `image_HW3` at `age_s`."""
        return (
            self.has_valid_position(image_HW3, excluded_regions)
            and self.draw_visible_plume(image_HW3.copy(), age_s, min_contrast, rng) is not None
        )


def sample_fire(
    library: PlumeLibrary,
    scene: Scene,
    shape: Shape,
    age_s: float,
    settings: SynthesisSettings,
    rng: np.random.Generator,
) -> SyntheticFire:
    """Sample a fire whose plume has a size in `settings.size` when it is `age_s` seconds old."""
    fire_index = int(rng.integers(len(library.fires)))
    growth_s = 60 * sample_log_uniform(rng, settings.growth_minutes)
    progress = age_s / growth_s
    snapshot, width_m, height_m = _select_snapshot(library.fires[fire_index], progress)
    smallest, largest = settings.size
    size = smallest * (largest / smallest) ** (rng.random() * min(1.0, 0.5 + progress))  # A young plume is small.
    anchor = sample_plume_placement(scene, shape, width_m / height_m, snapshot.foot, size, settings.hidden_share, rng)
    appearance = PlumeAppearance(
        brightness=sample_log_uniform(rng, settings.brightness) * (1 - FOREGROUND_DIMMING * anchor.nearness),
        thickness=sample_log_uniform(rng, settings.thickness),
        clearness=min(1.0, rng.uniform(*settings.clearness) + anchor.nearness),
        warmth=rng.uniform(*WARMTH_RANGE),
        backlight=rng.random(),
    )
    pixels_per_m = (anchor.width / width_m, anchor.height / height_m)
    fading = rng.uniform(*FADING_RANGE)
    turbulence = sample_log_uniform(rng, TURBULENCE_RANGE)
    return SyntheticFire(library, fire_index, scene, anchor, pixels_per_m, appearance, growth_s, fading, turbulence)
