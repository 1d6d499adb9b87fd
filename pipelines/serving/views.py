"""Recognition of a camera's views from the picture, and the health of the picture: dark, moved or frozen.

A view's signature is its fine detail with the local contrast normalised, which exposure, haze and shadows leave
nearly unchanged. On lookout cameras a frame correlates with its own view at over 0.6 and with another at under 0.2.
"""

import math
import zlib
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import cv2
import numpy as np

from plumeforge.pipelines.serving.alarm_tracker import AlarmTracker

HealthChange = Literal["dark", "light", "moved", "frozen"]
Offset = tuple[float, float]

SIGNATURE_WIDTH = 160
SIGNATURE_HEIGHT = 120
# Rows at the top and at the bottom, where a burned-in clock or caption is the same in all views.
CAPTION_FRACTION = 0.08
DETAIL_SIGMAS_PX = (0.6, 1.2)
CONTRAST_SIGMA_PX = 3.0
NOISE_GREY_LEVELS = 0.5
SIGNATURE_INT8_SCALE = 40.0
SIGNATURE_UPDATE_WEIGHT = 0.2
MIN_SIGNATURE_STD = 0.15

MIN_SIMILARITY = 0.3
# A camera that has stayed on one view is more probably in cloud than on a new view.
STEADY_FRAME_COUNT = 5
MIN_STEADY_SIMILARITY = 0.15
# Views that score within this ratio of the best are duplicates, and the most recent one continues.
DUPLICATE_SIMILARITY_RATIO = 0.75
MAX_OFFSET_FRACTION = 0.1
MOVED_FRACTION = 0.03
MAX_VIEW_COUNT = 32
# After this many new views in a row the picture is unrecognisable. It then counts as one view, so that it can alarm.
MAX_NEW_VIEW_STREAK = 8
ACTIVE_VIEW_S = 3600.0

DARK_PERCENTILE = 90
DARK_GREY_LEVEL = 30
LIGHT_GREY_LEVEL = 39  # Above DARK_GREY_LEVEL, so that dusk does not alternate between the two states.


@dataclass
class ViewState:
    """One fixed framing of a camera, and all the state that belongs to it."""

    view_id: int
    hint: str | None
    signature: bytes
    """The running mean of the view's signatures, as int8."""
    time_s: float
    frame_index: int = 0
    """The camera's frame count at the view's last frame."""
    offset: Offset = (0.0, 0.0)
    tracker: AlarmTracker = field(default_factory=AlarmTracker)


class Observation(NamedTuple):
    view: ViewState | None
    """None for a dark frame, which is not judged."""
    offset: Offset
    """The frame's displacement from its view, in fractions of the width and the height."""
    changes: list[HealthChange]
    is_frozen: bool


class _Match(NamedTuple):
    view: ViewState
    similarity: float
    offset: Offset


@dataclass
class CameraState:
    """The views and the health of one camera."""

    views: list[ViewState] = field(default_factory=list)
    time_s: float | None = None
    frame_count: int = 0
    same_view_streak: int = 0
    new_view_streak: int = 0
    dark_streak: int = 0
    is_dark: bool = False
    is_frozen: bool = False
    picture_checksum: int | None = None

    def observe_frame(self, pixels_HW3: np.ndarray, time_s: float, hint: str | None = None) -> Observation:
        """Assign an RGB frame to a view with the same `hint`, and update the camera's health.

        A frame that is older than the camera's newest reports no health change.
        """
        thumbnail_HW = create_thumbnail(pixels_HW3)
        grey_level = float(np.percentile(thumbnail_HW, DARK_PERCENTILE))
        is_late = self.time_s is not None and time_s < self.time_s
        changes: list[HealthChange] = []
        if not is_late:
            self.time_s = time_s
            changes += self._update_darkness(grey_level, time_s)
            changes += self._update_frozen(pixels_HW3, grey_level)
        if grey_level < DARK_GREY_LEVEL:
            return Observation(None, (0.0, 0.0), changes, is_frozen=False)

        view, offset, has_moved = self._assign_view(compute_signature(thumbnail_HW), time_s, hint)
        if not is_late:
            view.offset = offset
            view.time_s = time_s
            if has_moved:
                changes.append("moved")
        return Observation(view, offset, changes, is_frozen=self.is_frozen and not is_late)

    def _update_darkness(self, grey_level: float, time_s: float) -> list[HealthChange]:
        self.dark_streak = self.dark_streak + 1 if grey_level < DARK_GREY_LEVEL else 0
        # A patrol camera is dark only once a whole round of its views is.
        active_view_count = sum(time_s - view.time_s <= ACTIVE_VIEW_S for view in self.views)
        if not self.is_dark and self.dark_streak >= max(active_view_count, 1):
            self.is_dark = True
            return ["dark"]
        if self.is_dark and grey_level >= LIGHT_GREY_LEVEL:
            self.is_dark = False
            return ["light"]
        return []

    def _update_frozen(self, pixels_HW3: np.ndarray, grey_level: float) -> list[HealthChange]:
        # The middle rows only: the clock of a frozen camera may still run.
        margin = 2 * round(CAPTION_FRACTION * len(pixels_HW3))
        checksum = zlib.crc32(pixels_HW3[margin : len(pixels_HW3) - margin : 4].tobytes())
        was_frozen = self.is_frozen
        self.is_frozen = checksum == self.picture_checksum and grey_level >= DARK_GREY_LEVEL
        self.picture_checksum = checksum
        return ["frozen"] if self.is_frozen and not was_frozen else []

    def _assign_view(self, signature_HW: np.ndarray, time_s: float, hint: str | None) -> tuple[ViewState, Offset, bool]:
        """Return the frame's view, its offset from that view, and whether the camera has moved."""
        self.frame_count += 1
        views = [view for view in self.views if view.hint == hint]
        if not views and self.new_view_streak >= MAX_NEW_VIEW_STREAK:  # Hints that never repeat would prevent alarms.
            views = self.views
        views = sorted(views, key=lambda view: -view.frame_index)
        if views and signature_HW.std() < MIN_SIGNATURE_STD:  # Dense fog shows nothing to recognise.
            return views[0], views[0].offset, False

        match = self._match_view(views, signature_HW)
        if match is not None:
            view = match.view
            offset = match.offset
            has_moved = math.dist(offset, view.offset) > MOVED_FRACTION
            _blend_signature(view, signature_HW, offset)
            self.new_view_streak = 0
        elif views and (self.new_view_streak >= MAX_NEW_VIEW_STREAK or _is_blank(views[0])):
            view = views[0]
            offset = (0.0, 0.0)
            has_moved = False
            view.signature = _encode_signature(signature_HW)
        else:
            view = self._add_view(signature_HW, time_s, hint)
            offset = (0.0, 0.0)
            has_moved = bool(views)
            self.new_view_streak += 1
        self.same_view_streak = self.same_view_streak + 1 if views and view is views[0] else 1
        view.frame_index = self.frame_count
        return view, offset, has_moved

    def _match_view(self, views: list[ViewState], signature_HW: np.ndarray) -> _Match | None:
        """Return the match among `views`, which are sorted most recent first, or None."""
        matches = [_Match(view, *correlate_signatures(_decode_signature(view), signature_HW)) for view in views]
        if not matches:
            return None
        best_similarity = max(match.similarity for match in matches)
        if best_similarity >= MIN_SIMILARITY:
            return next(match for match in matches if match.similarity >= DUPLICATE_SIMILARITY_RATIO * best_similarity)
        if self.same_view_streak >= STEADY_FRAME_COUNT and matches[0].similarity >= MIN_STEADY_SIMILARITY:
            return matches[0]._replace(offset=views[0].offset)  # So weak a peak gives no reliable offset.
        return None

    def _add_view(self, signature_HW: np.ndarray, time_s: float, hint: str | None) -> ViewState:
        view_id = max((view.view_id for view in self.views), default=0) + 1
        if len(self.views) >= MAX_VIEW_COUNT:
            self.views.remove(min(self.views, key=lambda view: view.frame_index))
        view = ViewState(view_id, hint, _encode_signature(signature_HW), time_s)
        self.views.append(view)
        return view


def create_thumbnail(pixels_HW3: np.ndarray) -> np.ndarray:
    """Return the grey levels of an RGB frame of any size as float32, at the signature's size."""
    grey_HW = cv2.cvtColor(pixels_HW3, cv2.COLOR_RGB2GRAY)
    return cv2.resize(grey_HW, (SIGNATURE_WIDTH, SIGNATURE_HEIGHT), interpolation=cv2.INTER_AREA).astype(np.float32)


def compute_signature(thumbnail_HW: np.ndarray) -> np.ndarray:
    """Return the band-passed `thumbnail_HW`, divided by its local contrast."""
    fine_HW, coarse_HW = (cv2.GaussianBlur(thumbnail_HW, (0, 0), sigma) for sigma in DETAIL_SIGMAS_PX)
    detail_HW = fine_HW - coarse_HW
    contrast_HW = np.sqrt(cv2.GaussianBlur(detail_HW**2, (0, 0), CONTRAST_SIGMA_PX))
    signature_HW = detail_HW / (contrast_HW + NOISE_GREY_LEVELS)
    signature_HW -= signature_HW.mean(axis=1, keepdims=True)  # A level horizon is the same in every direction.
    margin = round(CAPTION_FRACTION * SIGNATURE_HEIGHT)
    signature_HW[:margin] = 0
    signature_HW[-margin:] = 0
    return signature_HW


def correlate_signatures(reference_HW: np.ndarray, signature_HW: np.ndarray) -> tuple[float, Offset]:
    """Return the peak normalised cross-correlation within MAX_OFFSET_FRACTION, and the offset of that peak."""
    spectrum = cv2.mulSpectrums(cv2.dft(signature_HW), cv2.dft(reference_HW), 0, conjB=True)
    correlation_HW = cv2.idft(spectrum, flags=cv2.DFT_SCALE | cv2.DFT_REAL_OUTPUT)
    radius_x = round(MAX_OFFSET_FRACTION * SIGNATURE_WIDTH)
    radius_y = round(MAX_OFFSET_FRACTION * SIGNATURE_HEIGHT)
    window = np.roll(correlation_HW, (radius_y, radius_x), axis=(0, 1))[: 2 * radius_y + 1, : 2 * radius_x + 1]
    _, peak, _, (peak_x, peak_y) = cv2.minMaxLoc(window)
    norm = float(np.linalg.norm(signature_HW) * np.linalg.norm(reference_HW))
    offset = ((peak_x - radius_x) / SIGNATURE_WIDTH, (peak_y - radius_y) / SIGNATURE_HEIGHT)
    return (peak / norm if norm else 0.0), offset


def _encode_signature(signature_HW: np.ndarray) -> bytes:
    return np.round(signature_HW * SIGNATURE_INT8_SCALE).clip(-127, 127).astype(np.int8).tobytes()


def _decode_signature(view: ViewState) -> np.ndarray:
    stored_HW = np.frombuffer(view.signature, np.int8).reshape(SIGNATURE_HEIGHT, SIGNATURE_WIDTH)
    return stored_HW.astype(np.float32) / SIGNATURE_INT8_SCALE


def _is_blank(view: ViewState) -> bool:
    return bool(_decode_signature(view).std() < MIN_SIGNATURE_STD)


def _blend_signature(view: ViewState, signature_HW: np.ndarray, offset: Offset) -> None:
    shift_yx = (-round(offset[1] * SIGNATURE_HEIGHT), -round(offset[0] * SIGNATURE_WIDTH))
    aligned_HW = np.roll(signature_HW, shift_yx, axis=(0, 1))
    reference_HW = _decode_signature(view)
    view.signature = _encode_signature(reference_HW + SIGNATURE_UPDATE_WEIGHT * (aligned_HW - reference_HW))
