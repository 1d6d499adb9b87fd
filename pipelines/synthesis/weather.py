"""Changes in a camera's picture that are not smoke: cloud, fog, light, glare, drops, specks, exposure and shake.

Each sampler returns an effect, which draws itself in place on a region of a frame at any time in a clip.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import cv2
import numpy as np

from plumeforge.models.physics.compositing import LUMINANCE, to_srgb
from plumeforge.pipelines.imaging.scenes import Scene
from plumeforge.pipelines.recipes.ranges import sample_log_uniform
from plumeforge.pipelines.synthesis.compositing import PlumeAppearance, composite_plume, estimate_horizon_light
from plumeforge.pipelines.synthesis.fire_clips import PlumeLibrary
from plumeforge.pipelines.synthesis.placement import Placement, Window, get_ridge_rows

TEXTURE_PX = 256

Effect = Callable[[np.ndarray, float], None]
"""Takes a whole (H, W, 3) uint8 frame and the time in minutes, which may be negative."""


@dataclass(frozen=True)
class WeatherRegion:
    """The part of a frame on which weather is drawn."""

    image_HW3: np.ndarray
    scene: Scene
    window: Window
    library: PlumeLibrary

    @property
    def frame_width(self) -> int:
        return self.image_HW3.shape[1]

    def get_coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the frame's x as (1, W) and y as (H, 1) for the window's pixels."""
        rows, columns = self.window
        x = np.arange(columns.start, columns.stop, dtype=np.float32)
        y = np.arange(rows.start, rows.stop, dtype=np.float32)
        return x[None], y[:, None]

    def compute_sky_mask(self, ridge: int = 0) -> np.ndarray:
        """Return 1 above `ridge` and 0 below it, with a soft edge."""
        x, y = self.get_coordinates()
        ridge_y = get_ridge_rows(self.scene, ridge, x, self.image_HW3.shape).astype(np.float32)
        return ((ridge_y - y) / 2 + 0.5).clip(0, 1)

    def sample_point(self, rng: np.random.Generator) -> np.ndarray:
        rows, columns = self.window
        return rng.uniform((columns.start, rows.start), (columns.stop, rows.stop))

    def estimate_sky_colour(self) -> np.ndarray:
        """Return the horizon's colour in linear light, desaturated as that of cloud is."""
        columns = self.window[1]
        light = estimate_horizon_light(self.image_HW3, self.scene, (columns.start + columns.stop) // 2)
        return 0.4 * light + 0.6 * (light @ LUMINANCE)

    def blend_colour(self, image_HW3: np.ndarray, colour: np.ndarray, alpha_HW: np.ndarray) -> None:
        """Blend the window of `image_HW3` towards `colour`, in grey levels, by `alpha_HW`."""
        pixels = image_HW3[self.window].astype(np.float32)
        image_HW3[self.window] = (pixels + alpha_HW[..., None] * (colour - pixels) + 0.5).clip(0, 255)


@cache
def _create_texture() -> np.ndarray:
    """Return two periodic fractal noise fields of unit variance, as (TEXTURE_PX, TEXTURE_PX, 2)."""
    frequencies = np.fft.fftfreq(TEXTURE_PX, 1 / TEXTURE_PX)
    amplitude = (np.hypot(frequencies[:, None], frequencies) + 2) ** -2.1
    amplitude[0, 0] = 0
    noise = np.random.default_rng(0).standard_normal((2, TEXTURE_PX, TEXTURE_PX))
    texture = np.fft.ifft2(np.fft.fft2(noise) * amplitude).real
    return np.ascontiguousarray((texture / texture.std()).transpose(1, 2, 0), np.float32)


def _sample_moving_noise(
    region: WeatherRegion, size_px: tuple[float, float], velocity_px: np.ndarray, rng: np.random.Generator
) -> Callable[[float], np.ndarray]:
    """Return a function of minutes that gives fractal noise, drifting at `velocity_px` a minute and evolving."""
    x, y = region.get_coordinates()
    scale = TEXTURE_PX / np.array(size_px)
    origin = rng.uniform(0, TEXTURE_PX, 2) / scale + (x[0, 0], y[0, 0])
    radians_per_minute = sample_log_uniform(rng, (0.02, 0.4))

    def compute_noise(minutes: float) -> np.ndarray:
        offset = (origin - velocity_px * minutes) * scale % TEXTURE_PX
        transform = np.array([[scale[0], 0, offset[0]], [0, scale[1], offset[1]]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        fields = cv2.warpAffine(_create_texture(), transform, (x.size, y.size), flags=flags, borderMode=cv2.BORDER_WRAP)
        angle = radians_per_minute * minutes
        return fields @ np.array([np.cos(angle), np.sin(angle)], np.float32)

    return compute_noise


def _sample_velocity(region: WeatherRegion, limits: tuple[float, float], rng: np.random.Generator) -> np.ndarray:
    """Return a mostly horizontal velocity in pixels a minute. `limits` are fractions of the frame's width."""
    speed = region.frame_width * sample_log_uniform(rng, limits)
    return speed * np.array([rng.choice([-1, 1]), rng.normal(0, 0.2)])


def _sample_vapour(region: WeatherRegion, is_cloud: bool, rng: np.random.Generator) -> Effect:
    """Sample ragged cloud over the skyline, or a bank of fog that rises from a valley."""
    x, y = region.get_coordinates()
    half_width = region.frame_width * sample_log_uniform(rng, (0.04, 0.5))
    half_height = half_width * (rng.uniform(0.15, 0.5) if is_cloud else sample_log_uniform(rng, (0.06, 0.4)))
    centre = region.sample_point(rng)
    velocity = _sample_velocity(region, (0.001, 0.03) if is_cloud else (0.0005, 0.01), rng)
    if not is_cloud:
        velocity[1] = -abs(velocity[0]) * rng.uniform(0, 0.6)
    noise_width = region.frame_width * sample_log_uniform(rng, (0.15, 0.7))
    compute_noise = _sample_moving_noise(region, (noise_width, noise_width * rng.uniform(0.3, 0.8)), velocity, rng)
    forming_per_minute = rng.normal(0.02, 0.05)
    sharpness = sample_log_uniform(rng, (0.3, 2.0))
    opacity = rng.uniform(0.4, 1.0)
    slope = rng.normal(0, 0.1)
    brightness = rng.uniform(0.6, 1.5) if is_cloud else rng.uniform(0.4, 1.1)
    colour = to_srgb(region.estimate_sky_colour() * brightness).astype(np.float32)
    shading = rng.uniform(-0.06, 0.06)
    ridge = 0 if is_cloud else int(rng.integers(1, 4))
    unoccluded = region.compute_sky_mask(ridge) if ridge < len(region.scene.ridges) else np.float32(1)

    def draw_vapour(image_HW3: np.ndarray, minutes: float) -> None:
        centre_x, centre_y = (centre + velocity * minutes).tolist()
        radius = np.hypot((x - centre_x) / half_width, (y - centre_y - slope * (x - centre_x)) / half_height)
        noise = compute_noise(minutes)
        density = (1.6 * (1 - radius**2) + 0.8 * noise + forming_per_minute * minutes).clip(0)
        alpha = opacity * np.tanh(sharpness * density**1.5) * unoccluded
        region.blend_colour(image_HW3, colour * (1 + shading * noise[..., None]), alpha)

    return draw_vapour


def sample_ragged_cloud(region: WeatherRegion, rng: np.random.Generator) -> Effect:
    return _sample_vapour(region, True, rng)


def sample_valley_fog(region: WeatherRegion, rng: np.random.Generator) -> Effect:
    return _sample_vapour(region, False, rng)


def sample_cumulus(region: WeatherRegion, rng: np.random.Generator) -> Effect:
    """Sample a cloud from the smoke's own renderer, so that being rendered does not identify smoke."""
    if not region.library.clouds:
        return sample_ragged_cloud(region, rng)
    layers = region.library.load_layers(region.library.clouds[rng.integers(len(region.library.clouds))])
    width = region.frame_width * sample_log_uniform(rng, (0.02, 0.2))
    height = width * len(layers) / layers.shape[1] * rng.uniform(0.5, 1.3)
    x, y = region.sample_point(rng)
    skyline = float(get_ridge_rows(region.scene, 0, np.array(x), region.image_HW3.shape))
    base = np.array([x, min(y, skyline - 0.02 * region.frame_width * rng.uniform(0.5, 3))])
    velocity = _sample_velocity(region, (0.0005, 0.02), rng) * (1, 0.3)
    forming_per_minute = rng.uniform(-0.03, 0.1)
    appearance = PlumeAppearance(rng.uniform(0.6, 1.5), 1.0, rng.uniform(0.5, 1), rng.uniform(-0.3, 0.3), rng.random())
    thickness = sample_log_uniform(rng, (0.2, 1.2))
    mirrored = bool(rng.random() < 0.5)

    def draw_cumulus(image_HW3: np.ndarray, minutes: float) -> None:
        growth = float(np.clip(1 + forming_per_minute * minutes, 0.2, 2))
        base_x, base_y = (base + velocity * minutes).round().astype(int).tolist()
        size = max(4, round(width * growth)), max(4, round(height * growth))
        placement = Placement(base_x - size[0] // 2, base_y - size[1], *size, mirrored, 0.0, (round(x), base_y), 0)
        window = placement.get_window(image_HW3.shape)
        if image_HW3[window].size:
            formed = replace(appearance, thickness=thickness * growth**2)
            image_HW3[window], _ = composite_plume(image_HW3, region.scene, layers, placement, formed, rng=rng)

    return draw_cumulus


def sample_cloud_shadow(region: WeatherRegion, rng: np.random.Generator) -> Effect:
    """Sample patches of sun and shade that move over the land. Unlike smoke, they keep its texture."""
    noise_width = region.frame_width * sample_log_uniform(rng, (0.3, 1.5))
    size_px = (noise_width, noise_width * rng.uniform(0.15, 0.5))
    compute_noise = _sample_moving_noise(region, size_px, _sample_velocity(region, (0.005, 0.06), rng), rng)
    land = 1 - region.compute_sky_mask()
    sharpness = rng.uniform(1, 4)
    cover = rng.normal(0, 0.8)
    gain = (rng.uniform(0.05, 0.25) * np.array([1.15, 1.0, 0.7])).astype(np.float32)
    if region.scene.monochrome:
        gain[:] = gain.mean()

    def draw_shadow(image_HW3: np.ndarray, minutes: float) -> None:
        sunlight = np.tanh(sharpness * (compute_noise(minutes) + cover)) * land
        image_HW3[region.window] = (image_HW3[region.window] * (1 + sunlight[..., None] * gain) + 0.5).clip(0, 255)

    return draw_shadow


def sample_glare(region: WeatherRegion, rng: np.random.Generator) -> Effect:
    """Sample a lens flare: a coloured disc or streak that drifts with the sun and dims behind cloud."""
    x, y = region.get_coordinates()
    centre = region.sample_point(rng)
    radius_px = region.frame_width * sample_log_uniform(rng, (0.008, 0.15))
    elongation = rng.choice([1, 1, rng.uniform(3, 12)])
    angle = rng.uniform(0, math.pi)
    cosine = math.cos(angle)
    sine = math.sin(angle)
    edge_power = rng.choice([2, 4, 12]).item()
    velocity = rng.normal(0, 0.002 * region.frame_width, 2)
    colour = np.full(3, 255, np.float32) if region.scene.monochrome else rng.uniform(130, 255, 3).astype(np.float32)
    strength = sample_log_uniform(rng, (0.05, 0.5))
    flicker = rng.uniform(0, 1)

    def draw_glare(image_HW3: np.ndarray, minutes: float) -> None:
        centre_x, centre_y = (centre + velocity * minutes).tolist()
        along = ((x - centre_x) * cosine + (y - centre_y) * sine) / float(elongation)
        across = (y - centre_y) * cosine - (x - centre_x) * sine
        radius = np.minimum(np.hypot(along, across) / radius_px, 3)
        region.blend_colour(image_HW3, colour, strength * (1 - flicker * rng.random()) * np.exp(-(radius**edge_power)))

    return draw_glare


def sample_lens_drops(region: WeatherRegion, rng: np.random.Generator) -> Effect:
    """Sample drops that land on the lens and stay. Each blurs the picture and refracts some sky into it."""
    x, y = region.get_coordinates()
    sky_colour = to_srgb(region.estimate_sky_colour()).astype(np.float32)
    radius_px = region.frame_width * sample_log_uniform(rng, (0.008, 0.05))
    skylight = rng.uniform(-0.1, 0.35)
    drops = [(*region.sample_point(rng).tolist(), rng.uniform(-12, 4)) for _ in range(rng.integers(1, 5))]

    def draw_drops(image_HW3: np.ndarray, minutes: float) -> None:
        distances = [np.hypot(x - drop_x, (y - drop_y) / 1.15) for drop_x, drop_y, landed in drops if landed <= minutes]
        if distances:
            blurred = cv2.blur(image_HW3[region.window], (round(radius_px) | 1,) * 2).astype(np.float32)
            alpha = (3 * (1 - np.min(distances, axis=0) / radius_px)).clip(0, 1)
            region.blend_colour(image_HW3, blurred + skylight * (sky_colour - blurred), alpha)

    return draw_drops


def sample_specks(region: WeatherRegion, rng: np.random.Generator) -> Effect:
    """Sample birds, insects, vehicles and glints: small, sharp, and elsewhere in each frame."""
    size_px = region.frame_width * sample_log_uniform(rng, (0.002, 0.01))

    def draw_specks(image_HW3: np.ndarray, minutes: float) -> None:
        for _ in range(rng.integers(3)):
            ellipse = (tuple(region.sample_point(rng)), tuple(size_px * rng.uniform(0.6, 2.5, 2)), rng.uniform(0, 180))
            level = float(rng.choice([rng.uniform(10, 70), rng.uniform(190, 255)]))
            cv2.ellipse(image_HW3, ellipse, (level, level, level), cv2.FILLED, cv2.LINE_AA)

    return draw_specks


def _sample_patch(region: WeatherRegion, edge_sharpness: float, rng: np.random.Generator) -> np.ndarray:
    """Return the mask of an irregular patch of land, about the size of a young plume."""
    x, y = region.get_coordinates()
    centre_x, centre_y = region.sample_point(rng).tolist()
    half_width = region.frame_width * sample_log_uniform(rng, (0.006, 0.06))
    half_height = half_width * rng.uniform(0.15, 0.8)
    slope = rng.normal(0, 0.3)
    radius = np.hypot((x - centre_x) / half_width, (y - centre_y - slope * (x - centre_x)) / half_height)
    noise = _sample_moving_noise(region, (8 * half_width, 8 * half_height), np.zeros(2), rng)(0)
    return (edge_sharpness * (1 - radius + 0.3 * noise)).clip(0, 1) * (1 - region.compute_sky_mask())


def sample_sunlit_patch(region: WeatherRegion, rng: np.random.Generator) -> Effect:
    """Sample a slope or a wall that the sun reaches or leaves. Its texture gains the contrast that smoke would take."""
    mask = _sample_patch(region, sample_log_uniform(rng, (1.5, 10)), rng)
    warmth = np.ones(3) if region.scene.monochrome else np.array([1.2, 1.0, 0.6])
    gain = (sample_log_uniform(rng, (0.15, 1.0)) * rng.choice([1, 1, -0.45]) * warmth).astype(np.float32)
    ramp_minutes = sample_log_uniform(rng, (1, 20))

    def draw_sunlight(image_HW3: np.ndarray, minutes: float) -> None:
        strength = min(max(1 + minutes / ramp_minutes, 0), 1)
        image_HW3[region.window] = (image_HW3[region.window] * (1 + strength * mask[..., None] * gain) + 0.5).clip(
            0, 255
        )

    return draw_sunlight


def sample_pale_ground(region: WeatherRegion, rng: np.random.Generator) -> Effect:
    """Sample a rock, a roof or a clearing: pale like smoke, but sharp, rough and still."""
    mask = _sample_patch(region, 12, rng)
    texture = _sample_moving_noise(region, (rng.uniform(20, 80),) * 2, np.zeros(2), rng)(0)
    level = to_srgb(region.estimate_sky_colour() * sample_log_uniform(rng, (0.08, 0.8))).astype(np.float32)
    tint = 1 if region.scene.monochrome else np.exp(rng.normal(0.04, 0.06) * np.array([1, 0, -1], np.float32))
    colour = level * tint * (1 + rng.uniform(0.05, 0.25) * texture[..., None])
    opacity = rng.uniform(0.4, 1)

    def draw_ground(image_HW3: np.ndarray, minutes: float) -> None:
        region.blend_colour(image_HW3, colour, opacity * mask)

    return draw_ground


WEATHER_SAMPLERS: dict[str, tuple[Callable[[WeatherRegion, np.random.Generator], Effect], float]] = {
    "cumulus": (sample_cumulus, 0.1),
    "ragged cloud": (sample_ragged_cloud, 0.08),
    "valley fog": (sample_valley_fog, 0.25),
    "cloud shadow": (sample_cloud_shadow, 0.09),
    "sunlit patch": (sample_sunlit_patch, 0.16),
    "pale ground": (sample_pale_ground, 0.13),
    "glare": (sample_glare, 0.08),
    "lens drops": (sample_lens_drops, 0.05),
    "specks": (sample_specks, 0.06),
}
"""Each kind's sampler and probability."""


def sample_weather(region: WeatherRegion, rng: np.random.Generator) -> tuple[str, Effect]:
    """Return the name and the effect of one random kind of weather."""
    name = str(rng.choice(list(WEATHER_SAMPLERS), p=[probability for _, probability in WEATHER_SAMPLERS.values()]))
    return name, WEATHER_SAMPLERS[name][0](region, rng)


def perturb_camera(image_HW3: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Return one frame's own shake, exposure step and sensor noise. At `strength` 1: 0.3 px, 2% and 1 grey level."""
    height, width = image_HW3.shape[:2]
    transform = np.column_stack([np.eye(2), rng.normal(0, 0.3 * strength, 2)])
    shaken = cv2.warpAffine(image_HW3, transform, (width, height), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
    gain = np.float32(np.exp(rng.normal(0, 0.02 * strength)))
    noise = rng.standard_normal((height, width, 1), np.float32) * np.float32(min(strength, 1.5))
    return (shaken * gain + noise + 0.5).clip(0, 255).astype(np.uint8)
