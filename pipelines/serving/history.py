"""The earlier frames of a view that a detector compares the current frame with."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np

from plumeforge.pipelines.imaging.codecs import decode_image, encode_jpeg
from plumeforge.pipelines.imaging.registration import register_images
from plumeforge.pipelines.imaging.resizing import resize_image
from plumeforge.pipelines.serving.views import Observation

RECENT_AGE_S = 60
BASELINE_AGE_S = 480
MIN_AGE_S = 20  # Distant smoke hardly changes in less.
MAX_AGE_S = 1500  # Two frames at the longest supported interval, 10 minutes, with some jitter.
SPACING_S = 40
JPEG_QUALITY = 95


def select_references(ages_s: Sequence[float]) -> tuple[int, int] | None:
    """Return the indices in `ages_s` of the recent and the baseline reference, or None if no frame is usable.

    Each is the frame whose age is nearest, as a ratio, to its target. They are one frame only if there is no older one.
    """
    usable = [index for index, age_s in enumerate(ages_s) if MIN_AGE_S <= age_s <= MAX_AGE_S]
    if not usable:
        return None
    recent = min(usable, key=lambda index: abs(np.log(ages_s[index] / RECENT_AGE_S)))
    older = [index for index in usable if ages_s[index] > ages_s[recent]]
    baseline = min(older, key=lambda index: abs(np.log(ages_s[index] / BASELINE_AGE_S)), default=recent)
    return recent, baseline


class FrameHistory:
    """The last minutes of one view at the network's input size. Frames are kept as JPEGs, about 2 MB in all."""

    def __init__(self) -> None:
        self._frames: deque[tuple[float, bytes]] = deque()

    @property
    def last_time_s(self) -> float:
        return self._frames[-1][0] if self._frames else -math.inf

    def add_frame(self, image_HW3: np.ndarray, time_s: float) -> None:
        """Keep the frame if it is the first of a new period of `SPACING_S`, so that no start point matters."""
        if self._frames and time_s // SPACING_S <= self._frames[-1][0] // SPACING_S:
            return
        self._frames.append((time_s, encode_jpeg(image_HW3, JPEG_QUALITY)))
        while len(self._frames) > 2 and time_s - self._frames[1][0] >= BASELINE_AGE_S - RECENT_AGE_S:
            self._frames.popleft()

    def get_references(self, image_HW3: np.ndarray, time_s: float) -> np.ndarray | None:
        """Return the recent and baseline frames registered with `image_HW3`, as (H, W, 6) uint8, or None."""
        indices = select_references([time_s - frame_time_s for frame_time_s, _ in self._frames])
        if indices is None:
            return None
        sources = [decode_image(self._frames[index][1]) for index in indices]
        return np.concatenate(register_images(sources, image_HW3), axis=2)


class CameraHistory:
    """The frame histories of one camera's views, for a network whose input is `input_px` wide and high."""

    def __init__(self, input_px: tuple[int, int]):
        self.input_px = input_px
        # Frames that arrive late, as a backlog's do, have a history of their own.
        self._histories: defaultdict[tuple[int, bool], FrameHistory] = defaultdict(FrameHistory)

    def _select_history(self, view_id: int, time_s: float) -> FrameHistory:
        for key, history in list(self._histories.items()):
            if time_s - history.last_time_s > MAX_AGE_S and not key[1]:
                del self._histories[key]
        is_late = time_s < self._histories[view_id, False].last_time_s
        if is_late and time_s < self._histories[view_id, True].last_time_s:
            del self._histories[view_id, True]
        return self._histories[view_id, is_late]

    def add_frame(self, view_id: int, image_HW3: np.ndarray, time_s: float) -> None:
        """Keep a frame of any size that is not to be scored."""
        self._select_history(view_id, time_s).add_frame(resize_image(image_HW3, *self.input_px), time_s)

    def exchange_frame(self, observation: Observation, image_HW3: np.ndarray, time_s: float) -> np.ndarray | None:
        """Keep a frame of any size, and return its references at `input_px`, or None if it has none."""
        # A frozen picture shows no change even where there is smoke, so it is scored as a single frame.
        if observation.view is None or observation.is_frozen:
            return None
        history = self._select_history(observation.view.view_id, time_s)
        resized_HW3 = resize_image(image_HW3, *self.input_px)
        references_HW6 = history.get_references(resized_HW3, time_s)
        history.add_frame(resized_HW3, time_s)
        return references_HW6
