"""The stage that passes composited smoke through CycleGAN, and keeps its labels valid."""

from functools import partial
from typing import override

import cv2
import numpy as np
import torch

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.cluster.execution.mapping import map_rows
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.training.loop import get_local_device
from plumeforge.pipelines.imaging.scenes import Scene
from plumeforge.pipelines.recipes.synthesis import SynthesisSettings
from plumeforge.pipelines.synthesis.dataset import PaintedPlume, Synthesiser
from plumeforge.pipelines.synthesis.placement import Placement
from plumeforge.pipelines.training.translation import load_translator

CONTEXT_PX = 24
GENERATOR_STRIDE = 4
FRAMES_PER_SHARD = 50


class TranslatingSynthesiser(Synthesiser):
    """A synthesiser that translates each whole frame or, if `confined`, only its plume.

    A confined plume that is no longer visible after translation is rejected and resampled.
    """

    def __init__(
        self,
        settings: SynthesisSettings,
        seed: int,
        backgrounds: list[StoragePath],
        scenes: StoragePath,
        plumes: StoragePath,
        generator: StoragePath,
        confined: bool,
    ):
        super().__init__(settings, seed, backgrounds, scenes, plumes)
        self.confined = confined
        self.device = get_local_device()
        self.generator = load_translator(generator).to(self.device)

    @torch.no_grad()
    def _translate_image(self, image: np.ndarray) -> np.ndarray:
        height, width = image.shape[:2]
        bottom_padding = -height % GENERATOR_STRIDE
        right_padding = -width % GENERATOR_STRIDE
        padded = cv2.copyMakeBorder(image, 0, bottom_padding, 0, right_padding, cv2.BORDER_REFLECT)
        output_1CHW = self.generator(torch.from_numpy(padded).to(self.device).permute(2, 0, 1)[None] / 255)
        output_CHW = (output_1CHW[0, :, :height, :width].clamp(0, 1) * 255).round().byte()
        return output_CHW.permute(1, 2, 0).cpu().contiguous().numpy()

    @override
    def paint_plume(
        self, image: np.ndarray, scene: Scene, layers: np.ndarray, placement: Placement, rng: np.random.Generator
    ) -> PaintedPlume:
        plume = super().paint_plume(image, scene, layers, placement, rng)
        if not self.confined:
            return plume
        rows, columns = placement.get_window(image.shape)
        top_margin = min(rows.start, CONTEXT_PX)
        left_margin = min(columns.start, CONTEXT_PX)
        crop = image[
            rows.start - top_margin : rows.stop + CONTEXT_PX, columns.start - left_margin : columns.stop + CONTEXT_PX
        ].copy()
        height, width = plume.alpha.shape
        window_in_crop = np.s_[top_margin : top_margin + height, left_margin : left_margin + width]
        crop[window_in_crop] = plume.pixels
        translated = self._translate_image(crop)[window_in_crop].astype(np.float32)
        if scene.monochrome:
            translated = translated.mean(axis=2, keepdims=True)
        blend_weight = (2 * plume.alpha).clip(0, 1)[..., None]
        pixels = plume.pixels + blend_weight * (translated - plume.pixels)
        return plume._replace(pixels=(pixels + 0.5).astype(np.uint8))

    @override
    def postprocess_frame(self, image: np.ndarray) -> np.ndarray:
        return image if self.confined else self._translate_image(image)


def translate_frames(
    context: StageContext,
    settings: SynthesisSettings,
    seed: int,
    backgrounds: list[StoragePath],
    scenes: StoragePath,
    plumes: StoragePath,
    generator: StoragePath,
    confined: bool,
) -> None:
    """Write `settings.count` composited frames, translated by the CycleGAN generator in `generator`."""
    create_synthesiser = partial(
        TranslatingSynthesiser, settings, seed, backgrounds, scenes, plumes, generator, confined
    )
    map_rows(context, create_synthesiser, settings.count, FRAMES_PER_SHARD, gpu_use="preferred")
