"""Analysis of a smoke-free frame: its skyline, ridges, lens border, sensor noise and blur."""

import io
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from plumeforge.pipelines.imaging.resizing import resize_to_max_side

ANALYSIS_SIZE_PX = 320
FOREGROUND_RIDGE_COUNT = 2
MAX_PATH_STEP_PX = 3
SKYLINE_STEP_COST = 0.04
RIDGE_STEP_COST = 0.03
FULL_SKYLINE_CONTRAST = 0.06
MIN_SKYLINE_GRADIENT = 0.012
CLOUD_TO_LAND_BLUE_RATIO = 2
MAX_LENS_BORDER_LEVEL = 20
MAX_MONOCHROME_SPREAD = 4
BLUR_RANGE_PX = (0.4, 2.5)


@dataclass(frozen=True)
class Scene:
    """The geometry and camera properties of one background."""

    ridges: np.ndarray
    """(ridge, column): distances from the top, as fractions of the frame's height. Ridge 0 is the skyline."""
    valid_pixel_mask: np.ndarray
    """A reduced-size mask that is False on the lens's black corners."""
    monochrome: bool
    noise: float
    """The sensor noise in grey levels."""
    blur_px: float
    """The standard deviation of the lens blur."""

    def to_bytes(self) -> bytes:
        """Serialise the fields as an `.npz` archive."""
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **vars(self))
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Parse the output of `to_bytes`."""
        arrays = np.load(io.BytesIO(data))
        return cls(**{name: array if array.ndim else array.item() for name, array in arrays.items()})


def _find_best_path(reward_HW: np.ndarray, step_cost: float) -> np.ndarray:
    """Return one row per column that maximises the total reward less `step_cost` per row moved (Viterbi)."""
    height = len(reward_HW)
    steps = np.arange(-MAX_PATH_STEP_PX, MAX_PATH_STEP_PX + 1)
    reachable_rows = (np.arange(height)[:, None] + steps).clip(0, height - 1)
    totals = reward_HW[:, 0]
    backpointers = []
    for column_rewards in reward_HW.T[1:]:
        candidates = totals[reachable_rows] - step_cost * np.abs(steps)
        backpointers.append(reachable_rows[np.arange(height), candidates.argmax(axis=1)])
        totals = candidates.max(axis=1) + column_rewards
    path = [int(totals.argmax())]
    for previous_rows in reversed(backpointers):
        path.append(previous_rows[path[-1]])
    return np.array(path[::-1])


def _compute_valid_pixel_mask(thumbnail: np.ndarray) -> np.ndarray:
    """Mask out black regions that touch a corner, in the outer fifths only, so that dark ground stays valid."""
    is_black = cv2.blur(thumbnail.max(axis=2), (3, 3)) < MAX_LENS_BORDER_LEVEL
    _, labels = cv2.connectedComponents(is_black.astype(np.uint8))
    corner_labels = [label for label in (labels[0, 0], labels[0, -1], labels[-1, 0], labels[-1, -1]) if label]
    is_outer_column = np.abs(np.linspace(-1, 1, thumbnail.shape[1])) > 0.6
    lens_border = np.isin(labels, corner_labels) & is_outer_column
    return cv2.dilate(lens_border.astype(np.uint8), np.ones((3, 3), np.uint8)) == 0


def _compute_skyline_reward(blue: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Score each pixel as a skyline point. Sky and cloud are bright in blue, so land starts where blue stays low."""
    height = len(blue)
    rows = np.arange(height)
    below = np.stack([blue[np.minimum(rows + offset, height - 1)] for offset in range(3, height // 7 + 4, 2)])
    above = np.stack([blue[np.maximum(rows - offset, 0)] for offset in range(2, height // 16 + 3, 2)])
    contrast = ((above.min(axis=0) - below.max(axis=0)) / FULL_SKYLINE_CONTRAST).clip(0, 1)
    mean_above = above.mean(axis=0)
    max_above = np.maximum.accumulate(blue, axis=0)
    sky_likelihood = (mean_above / (max_above + 0.02)) ** 3 * mean_above
    return np.sqrt(gradient) * (0.15 + contrast) * sky_likelihood


def _find_skyline(thumbnail: np.ndarray, blue: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Return the skyline's row in each column: 0 if no sky is in view, the height if no land is."""
    height, width = blue.shape
    skyline = _find_best_path(_compute_skyline_reward(blue, gradient), SKYLINE_STEP_COST)
    # Masts and cloud can pull the path up into the sky, whereas a line that is too low only loses a peak.
    skyline = np.maximum(skyline, int(np.percentile(skyline, 60)) - height // 30)

    is_sky = np.arange(height)[:, None] < skyline - 2
    green = thumbnail[..., 1]
    texture = np.abs(green - cv2.blur(green.astype(np.float32), (3, 3)))
    is_sky_textured = is_sky.any() and np.median(texture[is_sky]) > max(1.0, 0.7 * np.median(texture[~is_sky]))
    # Broken cloud can be rougher than dark land, but it is far brighter.
    if is_sky_textured and np.median(blue[is_sky]) < CLOUD_TO_LAND_BLUE_RATIO * np.median(blue[~is_sky]):
        return np.zeros_like(skyline)
    has_edge = np.percentile(gradient[skyline, np.arange(width)], 75) >= MIN_SKYLINE_GRADIENT
    if not has_edge and np.median(texture) < 1:
        return np.full_like(skyline, height)
    return skyline


def _find_ridges(thumbnail: np.ndarray) -> np.ndarray:
    """Return the skyline and the ridges in front of it, as `Scene.ridges`."""
    blue = cv2.GaussianBlur(thumbnail[..., 2].astype(np.float32) / 255, (0, 0), 1.5, sigmaY=0.6)
    height = len(blue)
    gradient = np.pad(blue[:-2] - blue[2:], ((1, 1), (0, 0))).clip(0)  # Positive where blue decreases downwards.
    skyline = _find_skyline(thumbnail, blue, gradient)
    rows = np.arange(height)[:, None]
    ridges = [skyline]
    for _ in range(FOREGROUND_RIDGE_COUNT):
        search_band = (rows > ridges[-1] + 3) & (rows < skyline + height // 4)
        ridge = _find_best_path(np.where(search_band, np.sqrt(gradient), 0), RIDGE_STEP_COST)
        ridges.append(np.maximum(ridge, ridges[-1]))
    return (np.array(ridges, np.float32) + 0.5) / height


def _estimate_blur_px(image: np.ndarray, skyline: np.ndarray) -> float:
    """Estimate the lens blur from the sharpest parts of `skyline`, which is in fractions of the height."""
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
    height, width = grey.shape
    columns = ((np.arange(len(skyline)) + 0.5) * width / len(skyline)).astype(int)
    rows = ((skyline * height).astype(int) + np.arange(-5, 6)[:, None]).clip(0, height - 1)
    profiles = grey[rows, columns]
    edge_widths = np.ptp(profiles, axis=0) / (np.abs(np.diff(profiles, axis=0)).max(axis=0) + 1e-3)
    # A step blurred by sigma is 2.5 sigma times as high as its steepest slope.
    return float(np.clip(np.percentile(edge_widths, 10) / 2.5, *BLUR_RANGE_PX))


def estimate_sensor_noise(image: np.ndarray) -> float:
    """Estimate the noise of an RGB `image` in grey levels, from its smoothest quarter."""
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
    residual = np.abs(grey - cv2.blur(grey, (3, 3)))
    return float(np.percentile(cv2.blur(residual, (9, 9))[::4, ::4], 25) * 1.3)


def analyze_scene(image: np.ndarray) -> Scene:
    """Analyse a smoke-free (H, W, 3) RGB `image`."""
    thumbnail = resize_to_max_side(image, ANALYSIS_SIZE_PX)
    ridges = _find_ridges(thumbnail)
    return Scene(
        ridges=ridges,
        valid_pixel_mask=_compute_valid_pixel_mask(thumbnail),
        monochrome=bool(np.percentile(np.ptp(thumbnail, axis=2), 95) <= MAX_MONOCHROME_SPREAD),
        noise=estimate_sensor_noise(image),
        blur_px=_estimate_blur_px(image, ridges[0]),
    )
