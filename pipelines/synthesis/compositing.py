"""Relighting a rendered plume from its background, compositing it, and labelling its visible pixels."""

from dataclasses import dataclass

import cv2
import numpy as np

from plumeforge.models.physics.compositing import (
    LUMINANCE,
    alpha_composite,
    relight_layers,
    scale_optical_depth,
    to_linear,
    to_srgb,
)
from plumeforge.pipelines.imaging.scenes import Scene
from plumeforge.pipelines.synthesis.placement import Placement, compute_occlusion_mask, get_ridge_rows

MIN_SKY_FRACTION = 0.02
WARM_TINT_RGB = np.array([0.13, 0, -0.2])
SKY_LIGHT_RATIO = 0.25
PLUME_BLUR_RATIO = 0.6

MIN_VISIBLE_GREY_LEVELS = 3
MIN_VISIBLE_ALPHA = 0.02
MIN_PLUME_BODY_ALPHA = 0.1
MIN_CONTRAST_PIXEL_COUNT = 24
MIN_CONTRAST_FRACTION = 0.15

NOISE_TILE_PX = 256
_NOISE_TILE = np.random.default_rng(0).standard_normal((NOISE_TILE_PX, NOISE_TILE_PX), np.float32)


@dataclass(frozen=True)
class PlumeAppearance:
    """The lighting and density of one composited plume. Datasets store these fields."""

    brightness: float
    """The smoke's mean radiance as a fraction of the horizon's."""
    thickness: float
    """A factor on the rendered optical depth."""
    clearness: float
    """The transmittance of the haze between the camera and the plume."""
    warmth: float
    """From bluish at -1 to brown at 1."""
    backlight: float
    """The fraction of the sunlight that comes from behind the plume."""


def estimate_horizon_light(image: np.ndarray, scene: Scene, x: int) -> np.ndarray:
    """Return the linear RGB colour of the low sky at column `x`, or of the brightest land if no sky is in view."""
    height, width = image.shape[:2]
    skyline_y = int(get_ridge_rows(scene, 0, x, image.shape))
    if skyline_y < MIN_SKY_FRACTION * height:
        return to_linear(np.percentile(image[::16, ::16], 99, axis=(0, 1)).astype(np.uint8)) + 0.05
    rows = slice(max(skyline_y - height // 10, 0), skyline_y, max(1, height // 120))
    columns = slice(max(x - width // 12, 0), x + width // 12 + 1, max(1, width // 80))
    return to_linear(image[rows, columns]).mean(axis=(0, 1)) + 1e-3


def _compute_light_colours(
    layers: np.ndarray, horizon_rgb: np.ndarray, nearness: float, appearance: PlumeAppearance, monochrome: bool
) -> np.ndarray:
    """Return the (3, 3) linear RGB colours of the front sun, back sun and sky that give `appearance`."""
    horizon_luminance = float(horizon_rgb @ LUMINANCE)
    # Only distant smoke takes the sky's hue.
    airlight = (0.55 - 0.35 * appearance.warmth) * max(0.3, 1 - 2 * nearness)
    sun_rgb = (horizon_rgb / horizon_luminance) ** airlight * np.exp(appearance.warmth * WARM_TINT_RGB)
    sky_rgb = SKY_LIGHT_RATIO * horizon_rgb / horizon_luminance
    lights = np.array([sun_rgb * (1 - appearance.backlight), sun_rgb * appearance.backlight, sky_rgb])
    if monochrome:
        lights = (lights @ LUMINANCE)[:, None].repeat(3, axis=1)
    layer_means = np.array(cv2.mean(layers)) + 1e-9
    target_luminance = appearance.brightness * horizon_luminance * layer_means[3]
    return lights * (target_luminance / (layer_means[:3] @ lights @ LUMINANCE))


def composite_plume(
    image: np.ndarray,
    scene: Scene,
    layers: np.ndarray,
    placement: Placement,
    appearance: PlumeAppearance,
    valid_mask: np.ndarray | None = None,
    rng: np.random.Generator | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the RGB pixels of the placement's window with the plume composited, and the plume's alpha there.

    `layers` is (H, W, 4): the radiance under three lights, and alpha. The window-sized `valid_mask` scales that
    alpha. With `rng`, the sensor noise is this frame's own. `image` is not modified.
    """
    layers = placement.resample_to_window(layers, image.shape)
    layers = cv2.GaussianBlur(layers, (0, 0), PLUME_BLUR_RATIO * scene.blur_px)
    horizon_rgb = estimate_horizon_light(image, scene, placement.foot[0])
    lights = _compute_light_colours(layers, horizon_rgb, placement.nearness, appearance, scene.monochrome)

    rendered_alpha = layers[..., 3]
    visibility = compute_occlusion_mask(scene, placement, image.shape) * np.float32(appearance.clearness)
    alpha = scale_optical_depth(rendered_alpha, appearance.thickness) * visibility
    if valid_mask is not None:
        alpha *= valid_mask
    radiance = relight_layers(layers, lights) * (alpha / (rendered_alpha + np.float32(1e-5)))[..., None]
    background = to_linear(image[placement.get_window(image.shape)])
    pixels = to_srgb(alpha_composite(radiance, alpha, background))
    return add_sensor_noise(pixels, alpha, scene.noise, rng), alpha


def add_sensor_noise(
    pixels: np.ndarray, alpha: np.ndarray, noise_level: float, rng: np.random.Generator | None = None
) -> np.ndarray:
    """Restore the sensor noise, of `noise_level` grey levels, that compositing with `alpha` removed from `pixels`."""
    height, width = alpha.shape
    if rng is None:
        noise = np.tile(_NOISE_TILE, (height // NOISE_TILE_PX + 1, width // NOISE_TILE_PX + 1))[:height, :width]
    else:
        noise = rng.standard_normal((height, width), np.float32)
    # Compositing leaves (1 - alpha)^2 of the noise's variance.
    noise = noise * np.sqrt(alpha * (2 - alpha)) * np.float32(noise_level)
    return cv2.add(pixels, cv2.merge([noise] * 3), dtype=cv2.CV_8U)


def compute_visible_mask(
    background: np.ndarray, composite: np.ndarray, alpha: np.ndarray, min_contrast: float
) -> np.ndarray | None:
    """Return where the plume changed `background`, or None if too few pixels changed by `min_contrast` grey levels."""
    difference = cv2.blur(cv2.cvtColor(cv2.absdiff(background, composite), cv2.COLOR_RGB2GRAY), (3, 3))
    # If most of a thin plume were invisible, its box would enclose only a part of it.
    body_pixel_count = np.count_nonzero(alpha > MIN_PLUME_BODY_ALPHA)
    required_count = max(MIN_CONTRAST_PIXEL_COUNT, MIN_CONTRAST_FRACTION * body_pixel_count)
    if np.count_nonzero(difference >= min_contrast) < required_count:
        return None
    mask = (difference >= MIN_VISIBLE_GREY_LEVELS) & (alpha > MIN_VISIBLE_ALPHA)
    return mask if mask.any() else None
