"""Ranking clear frames by how much they seem to hold smoke, without a model, against their own sequence."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from plumeforge.pipelines.datasets.frames import Frame
from plumeforge.pipelines.imaging.resizing import resize_to_max_side
from plumeforge.pipelines.imaging.scenes import ANALYSIS_SIZE_PX, analyze_scene

MIN_WINDOW_SIZE = 5
MAX_WINDOW_SIZE = 30
MAX_WINDOW_COUNT = 64
MAX_SUSPECT_COUNT = 8
MAX_SUSPECTS_PER_SEQUENCE = 3

MIN_BRIGHTENING = 5
"""In grey levels, beyond the pixel's usual variation."""
MAX_FIXED_VIEW_DEVIATION = 12
DEVIATION_WEIGHT = 3
MAX_TEXTURE_INCREASE = 0.3
BLUR_SIGMA_PX = 1.5
MIN_AREA_PX = 10
MAX_AREA_FRACTION = 0.08
"""A larger patch is fog or lens flare."""
GLINT_LEVEL = 250
MAX_GLINT_FRACTION = 0.2
SKY_BAND_FRACTION = 0.08
"""Of the frame's height: how far above the skyline a plume is sought."""
CLUTTER_PERCENTILE = 75
MIN_SCORE = 20
CLUTTER_SCALE = 10


@dataclass(frozen=True)
class SuspectFrame:
    frame: Frame
    score: float
    box: list[float]
    """The pale patch: x0, y0, x1, y1 in the frame's pixels."""
    reference: Frame
    """The frame of the same sequence that is the most typical there."""


@dataclass(frozen=True)
class MislabeledSearch:
    suspects: list[SuspectFrame]
    """Highest score first."""
    examined_count: int


class _Patch(NamedTuple):
    score: float
    box: list[int]


def find_mislabeled_negatives(frames: Sequence[Frame]) -> MislabeledSearch:
    """Rank the clear `frames`. In a large dataset, MAX_WINDOW_COUNT evenly spread windows of them are examined."""
    windows = list(_split_into_windows(frames))
    if len(windows) > MAX_WINDOW_COUNT:
        windows = [windows[index * len(windows) // MAX_WINDOW_COUNT] for index in range(MAX_WINDOW_COUNT)]
    candidates = [suspect for window in windows for suspect in _examine_window(window)]
    suspects = []
    counts_by_sequence: Counter[str | None] = Counter()
    for suspect in sorted(candidates, key=lambda suspect: suspect.score, reverse=True):
        counts_by_sequence[suspect.frame.sequence] += 1
        if counts_by_sequence[suspect.frame.sequence] <= MAX_SUSPECTS_PER_SEQUENCE:
            suspects.append(suspect)
    return MislabeledSearch(suspects[:MAX_SUSPECT_COUNT], sum(map(len, windows)))


def _split_into_windows(frames: Sequence[Frame]) -> Iterator[list[Frame]]:
    """Yield runs of consecutive clear daylight frames, short enough that the light changes little."""
    sequences = defaultdict(list)
    for frame in frames:
        if frame.label == "clear" and not frame.is_dark:
            sequences[frame.sequence, frame.width, frame.height].append(frame)
    for sequence in sequences.values():
        if len(sequence) >= MIN_WINDOW_SIZE:
            sequence.sort(key=lambda frame: frame.time or 0)
            size = len(sequence)
            count = math.ceil(size / MAX_WINDOW_SIZE)
            yield from (sequence[index * size // count : (index + 1) * size // count] for index in range(count))


def _read_thumbnail(frame: Frame) -> np.ndarray:
    shrink = max(frame.width, frame.height) // ANALYSIS_SIZE_PX
    return resize_to_max_side(frame.read_pixels(shrink), ANALYSIS_SIZE_PX)


def _measure_texture(image: np.ndarray) -> np.ndarray:
    grey = cv2.cvtColor(image.astype(np.float32), cv2.COLOR_RGB2GRAY)
    return cv2.blur(np.abs(grey - cv2.blur(grey, (3, 3))), (9, 9))


def _measure_brightening(image: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return how much paler each pixel is in its least changed color, apart from the change of its whole row."""
    change = cv2.GaussianBlur(image.astype(np.float32) - background, (0, 0), BLUR_SIGMA_PX)
    change -= np.median(change[:, ::8], axis=1, keepdims=True)
    return np.minimum(np.minimum(change[..., 0], change[..., 1]), change[..., 2])


def _examine_window(frames: list[Frame]) -> Iterator[SuspectFrame]:
    """Yield the frames in which a patch of land is paler, and no more textured, than in the window's median."""
    thumbnails = [_read_thumbnail(frame) for frame in frames]
    height, width = thumbnails[0].shape[:2]
    images_NHWC = np.stack([cv2.resize(thumbnail, (width, height)) for thumbnail in thumbnails])
    background = np.sort(images_NHWC, axis=0, kind="stable")[len(frames) // 2]
    if np.median(np.abs(images_NHWC[:, ::4, ::4].astype(np.int16) - background[::4, ::4])) > MAX_FIXED_VIEW_DEVIATION:
        return
    brightening_NHW = np.stack([_measure_brightening(image, background) for image in images_NHWC])
    # Where cloud shadows come and go, the pixels also darken, and a pale patch means less.
    variation = np.maximum(-brightening_NHW, 0).mean(axis=0)
    excess_NHW = brightening_NHW - MIN_BRIGHTENING - DEVIATION_WEIGHT * variation
    if excess_NHW.max() <= 0:
        return
    skyline = analyze_scene(background).ridges[0]
    is_searched = np.arange(height)[:, None] > (skyline - SKY_BAND_FRACTION) * height
    max_texture = _measure_texture(background) + MAX_TEXTURE_INCREASE
    patches = []
    for image, excess in zip(images_NHWC, excess_NHW, strict=True):
        # Smoke hides what is behind it, whereas sunlight that moves over land adds to its texture.
        is_pale = (excess > 0) & is_searched & (_measure_texture(image) < max_texture)
        patches.append(_find_strongest_patch(is_pale, excess, is_glint=image[..., 1] >= GLINT_LEVEL))
    # Where many frames have some pale patch, the weather is changing.
    clutter = 1 + float(np.percentile([patch.score for patch in patches], CLUTTER_PERCENTILE)) / CLUTTER_SCALE
    for frame, patch in zip(frames, patches, strict=True):
        if patch.score / clutter >= MIN_SCORE:
            x0, y0, x1, y1 = patch.box
            reference = frames[np.abs(brightening_NHW[:, y0:y1, x0:x1]).mean(axis=(1, 2)).argmin()]
            box = [value * frame.width / width for value in patch.box]
            yield SuspectFrame(frame, patch.score / clutter, box, reference)


def _find_strongest_patch(is_pale: np.ndarray, excess: np.ndarray, is_glint: np.ndarray) -> _Patch:
    """Return the connected patch with the greatest excess brightening. Its score is 0 if there is none."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(is_pale.astype(np.uint8))
    areas = statistics[:, cv2.CC_STAT_AREA]
    scores = np.bincount(labels[is_pale], excess[is_pale], len(areas)) / np.sqrt(np.maximum(areas, 1))
    scores[(areas < MIN_AREA_PX) | (areas > MAX_AREA_FRACTION * is_pale.size)] = 0
    scores[np.bincount(labels[is_glint], minlength=len(areas)) > MAX_GLINT_FRACTION * areas] = 0
    best = scores.argmax()
    x, y, width, height = statistics[best, :4].tolist()
    return _Patch(float(scores[best]), [x, y, x + width, y + height])
