"""The stage that inpaints smoke into projected outlines with MEF-GAN."""

from dataclasses import replace
from functools import partial
from typing import override

import cv2
import numpy as np
import torch

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.cluster.execution.mapping import map_rows
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.training.loop import get_local_device
from plumeforge.models.physics.compositing import scale_optical_depth
from plumeforge.models.physics.volume import compute_contour_mask
from plumeforge.pipelines.datasets.frames import compute_bounding_box
from plumeforge.pipelines.imaging.resizing import resize_image
from plumeforge.pipelines.imaging.scenes import Scene
from plumeforge.pipelines.recipes.ranges import sample_log_uniform
from plumeforge.pipelines.recipes.synthesis import SynthesisSettings
from plumeforge.pipelines.synthesis.billows import add_billows, shade_billows
from plumeforge.pipelines.synthesis.compositing import add_sensor_noise
from plumeforge.pipelines.synthesis.dataset import MAX_PLUME_ATTEMPTS, Background, PaintedPlume, Synthesiser
from plumeforge.pipelines.synthesis.placement import Placement, Window, compute_occlusion_mask
from plumeforge.pipelines.training.painting import CONTEXT_RATIO, load_painter

MIN_PLUME_SIDE_PX = 20
MAX_INPUT_OPACITY = 0.4
INPUT_BLUR_PX = 1.5
OUTPUT_BLUR_PX = 0.8
FEATHER_PX = 3
MAX_MONOCHROME_SPREAD = 6
THICKNESS_FACTOR = 0.4
ARTIFACT_BLUR_PX = 1.5
MAX_GROUND_GAP_FRACTION = 0.1
MIN_FOOT_OPACITY_RATIO = 0.5
FRAMES_PER_SHARD = 50


def _get_context_window(mask: np.ndarray) -> Window:
    """Return the square around `mask` that the generator was trained to see."""
    x0, y0, x1, y1 = compute_bounding_box(mask)
    radius = max(x1 - x0, y1 - y0, MIN_PLUME_SIDE_PX) * CONTEXT_RATIO / 2
    centre_x = (x0 + x1) / 2
    centre_y = (y0 + y1) / 2
    return (
        slice(max(round(centre_y - radius), 0), round(centre_y + radius)),
        slice(max(round(centre_x - radius), 0), round(centre_x + radius)),
    )


class InpaintingPredictor:
    """A trained MEF-GAN generator, applied to a window of a frame of any size."""

    def __init__(self, model_directory: StoragePath):
        generator, self.size_px = load_painter(model_directory)
        self.device = get_local_device()
        self.generator = generator.to(self.device)

    def _create_condition(self, mask: np.ndarray, opacity: np.ndarray) -> np.ndarray:
        """Return the generator's fourth input channel."""
        if not self.generator.veil:
            return (resize_image(mask.astype(np.float32), self.size_px, self.size_px) > 0).astype(np.float32)
        # The generator was trained on thin, smooth opacity, and outputs saturated colours for anything denser.
        condition = cv2.GaussianBlur(resize_image(opacity, self.size_px, self.size_px), (0, 0), INPUT_BLUR_PX)
        return condition * np.float32(min(1.0, MAX_INPUT_OPACITY / (float(condition.max()) + 1e-6)))

    @torch.no_grad()
    def _generate_layers(self, background: np.ndarray, condition: np.ndarray) -> np.ndarray:
        """Return the smoke's colour and density as (H, W, 4), at the size of `background`."""
        resized = resize_image(background, self.size_px, self.size_px) / np.float32(255)
        inputs_1CHW = torch.from_numpy(np.dstack([resized, condition])).permute(2, 0, 1)[None].to(self.device)
        outputs_1CHW = torch.cat(self.generator.predict_layers(inputs_1CHW[:, :3], inputs_1CHW[:, 3:]), dim=1)
        layers = outputs_1CHW[0].permute(1, 2, 0).cpu().numpy()
        if self.generator.veil:
            layers = cv2.GaussianBlur(layers, (0, 0), OUTPUT_BLUR_PX)
        return resize_image(layers, background.shape[1], background.shape[0])

    def __call__(self, image: np.ndarray, opacity: np.ndarray, noise: float = 0.0) -> np.ndarray:
        """Return a copy of the RGB `image` with smoke inside the contour of the (H, W) `opacity`.

        `noise` is the sensor noise to restore under the smoke, in grey levels.
        """
        result = image.copy()
        mask = compute_contour_mask(opacity)
        if not mask.any():
            return result
        window = _get_context_window(mask)
        background = image[window]
        mask = mask[window]
        opacity = np.where(mask, opacity[window], 0).astype(np.float32)
        layers = self._generate_layers(background, self._create_condition(mask, opacity))

        alpha = (cv2.distanceTransform(mask.astype(np.uint8), cv2.DIST_L2, 3) / FEATHER_PX).clip(0, 1)
        if self.generator.veil:
            alpha = alpha * scale_optical_depth(opacity, layers[..., 3])
        colour = layers[..., :3]
        if np.ptp(background, axis=2).max() <= MAX_MONOCHROME_SPREAD:
            colour = colour.mean(axis=2, keepdims=True)
        result[window] = background + alpha[..., None] * (255 * colour - background) + 0.5
        if self.generator.veil:
            result[window] = add_sensor_noise(result[window], alpha, noise)
        return result


def remove_painted_smoke(painted: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return `background` with only the finest detail of the change that `painted` made to it."""
    smoke = cv2.GaussianBlur(painted.astype(np.float32) - background, (0, 0), ARTIFACT_BLUR_PX)
    return (painted - smoke + 0.5).clip(0, 255).astype(np.uint8)


def is_grounded(alpha_HW: np.ndarray, visibility_HW: np.ndarray) -> bool:
    """Return whether dense smoke reaches the ground or the ridge that hides its foot, where `visibility_HW` ends."""
    gap_px = max(1, round(MAX_GROUND_GAP_FRACTION * len(alpha_HW)))
    visibility_below = np.pad(np.broadcast_to(visibility_HW, alpha_HW.shape), ((0, gap_px), (0, 0)))[gap_px:]
    return bool(alpha_HW[visibility_below < 0.5].max(initial=0) > MIN_FOOT_OPACITY_RATIO * alpha_HW.max())


class InpaintingSynthesiser(Synthesiser):
    """A synthesiser whose smoke comes from MEF-GAN.

    With `traces_only`, a frame keeps its label but only the generator's high-frequency artifacts. Such frames test
    whether a detector responds to the artifacts.
    """

    def __init__(
        self,
        settings: SynthesisSettings,
        seed: int,
        backgrounds: list[StoragePath],
        scenes: StoragePath,
        plumes: StoragePath,
        painter: StoragePath,
        traces_only: bool,
    ):
        super().__init__(settings, seed, backgrounds, scenes, plumes)
        self.inpaint = InpaintingPredictor(painter)
        self.traces_only = traces_only

    @override
    def paint_plume(
        self, image: np.ndarray, scene: Scene, layers: np.ndarray, placement: Placement, rng: np.random.Generator
    ) -> PaintedPlume:
        window = placement.get_window(image.shape)
        thickness = sample_log_uniform(rng, self.settings.thickness) * THICKNESS_FACTOR
        plume_opacity = scale_optical_depth(placement.resample_to_window(layers[..., -1], image.shape), thickness)
        veil = self.inpaint.generator.veil
        visibility = compute_occlusion_mask(scene, placement, image.shape)
        opacity = np.zeros(image.shape[:2], np.float32)
        if veil:
            clearness = min(1.0, rng.uniform(*self.settings.clearness) + placement.nearness)
            plume_opacity = clearness * add_billows(plume_opacity, rng)
        opacity[window] = plume_opacity * visibility
        alpha = np.where(compute_contour_mask(opacity[window]), opacity[window], 0)
        if not is_grounded(alpha, visibility):
            return PaintedPlume(image[window], 0 * alpha, {})  # It is invisible, so another plume is sampled.
        pixels = self.inpaint(image, opacity, scene.noise)[window]
        return PaintedPlume(shade_billows(pixels, alpha) if veil else pixels, alpha, {"thickness": thickness})

    @override
    def compute_label_mask(self, background_pixels: np.ndarray, plume: PaintedPlume) -> np.ndarray | None:
        """Label the whole outline, as the paper does, provided that the smoke is visible."""
        if super().compute_label_mask(background_pixels, plume) is None:
            return None
        return plume.alpha > 0

    @override
    def paste_plume(self, image: np.ndarray, window: Window, pixels: np.ndarray) -> None:
        image[window] = remove_painted_smoke(pixels, image[window]) if self.traces_only else pixels

    @override
    def add_decoy(self, background: Background, rng: np.random.Generator) -> list[float] | None:
        """Leave the traces of a plume, so that they don't predict smoke."""
        if rng.random() >= self.settings.trace_share:
            return None
        painted = replace(background, image=background.image.copy())
        for _ in range(MAX_PLUME_ATTEMPTS):
            if label := self._try_add_plume(painted, None, rng):
                background.image[:] = remove_painted_smoke(painted.image, background.image)
                return label.box
        return None


def paint_frames(
    context: StageContext,
    settings: SynthesisSettings,
    seed: int,
    backgrounds: list[StoragePath],
    scenes: StoragePath,
    plumes: StoragePath,
    painter: StoragePath,
    traces_only: bool = False,
) -> None:
    """Write `settings.count` frames, with the outlines in `plumes` inpainted by the generator in `painter`."""
    create_synthesiser = partial(
        InpaintingSynthesiser, settings, seed, backgrounds, scenes, plumes, painter, traces_only
    )
    map_rows(context, create_synthesiser, settings.count, FRAMES_PER_SHARD, gpu_use="preferred")
