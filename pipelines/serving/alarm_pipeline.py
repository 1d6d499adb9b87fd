"""The one path from frames to alarms, shared by `watch`, evaluation and calibration. It does no I/O.

frame -> view and health -> history -> predictor -> ignore regions -> NMS -> threshold -> alarm tracker -> alarms
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from pydantic import ConfigDict, TypeAdapter

from plumeforge.errors import InputError
from plumeforge.pipelines.serving.alarm_tracker import AlarmRule, AlarmTracker
from plumeforge.pipelines.serving.history import CameraHistory
from plumeforge.pipelines.serving.inference import Predictor
from plumeforge.pipelines.serving.nms import apply_nms
from plumeforge.pipelines.serving.views import CameraState, HealthChange, Observation, Offset

# A list, because pydantic applies `config` to a dataclass only inside another type.
_STATE_ADAPTER = TypeAdapter(list[CameraState], config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"))


class PipelineFrame(NamedTuple):
    camera: str
    view_hint: str | None
    """A preset's name, where one is known. Frames with different hints are never one view."""
    time_s: float
    pixels: np.ndarray
    """(H, W, 3) RGB bytes."""


@dataclass(frozen=True)
class IgnoreRegion:
    """A region in which a detection's centre is dropped, on one view, on one camera, or on all."""

    box: tuple[float, float, float, float]
    """x0, y0, x1, y1 in fractions of the frame, or of the view when `view_id` is set."""
    camera: str | None = None
    view_id: int | None = None

    def __post_init__(self) -> None:
        x0, y0, x1, y1 = self.box
        if not (0 <= x0 < x1 <= 1 and 0 <= y0 < y1 <= 1):
            raise InputError(f"an ignore region requires 0 <= X0 < X1 <= 1 and 0 <= Y0 < Y1 <= 1; got {self.box}")


@dataclass(frozen=True)
class FrameDetections:
    """All that is known of a frame before a threshold is applied. It holds no pixels, so it is cheap to cache."""

    camera: str
    time_s: float
    size_px: tuple[int, int]
    """Width and height."""
    view_id: int | None
    """None for a frame that cannot alarm: a dark one."""
    offset: Offset
    changes: list[HealthChange]
    is_frozen: bool
    has_history: bool
    detections_N5: np.ndarray
    """(x0, y0, x1, y1, score) in the frame's pixels, best first, after ignore regions and NMS."""


class FrameResult(NamedTuple):
    frame: FrameDetections
    alarms_N5: np.ndarray
    """The rows of `frame.detections_N5` that raise an alarm."""


class AlarmPipeline:
    """Judges the frames of any number of cameras, and holds their state.

    `ignore_regions` and `thresholds`, which overrides the model's threshold by camera, may be replaced between calls.
    """

    def __init__(
        self, predictor: Predictor, rule: AlarmRule | None = None, ignore_regions: Iterable[IgnoreRegion] = ()
    ) -> None:
        self.predictor = predictor
        self.rule = rule or predictor.metadata.alarm_rule
        self.ignore_regions = list(ignore_regions)
        self.thresholds: dict[str, float] = {}
        self.cameras: defaultdict[str, CameraState] = defaultdict(CameraState)
        self._histories: defaultdict[str, CameraHistory] = defaultdict(
            partial(CameraHistory, predictor.metadata.input_px)
        )

    def get_threshold(self, camera: str) -> float:
        """Return the score that a detection on `camera` must exceed."""
        return self.thresholds.get(camera, self.predictor.get_threshold(camera))

    def process_frames(self, frames: Sequence[PipelineFrame]) -> list[FrameResult]:
        """Run the whole path on `frames`, in the given order."""
        results = []
        for frame in frames:
            observation, references_HW6 = self.exchange_history(frame)
            detections = self._detect_frame(frame, observation, references_HW6)
            tracker = observation.view.tracker if observation.view else AlarmTracker()
            alarms_N5 = track_frame(tracker, detections, self.get_threshold(frame.camera), self.rule)
            results.append(FrameResult(detections, alarms_N5))
        return results

    def exchange_history(self, frame: PipelineFrame) -> tuple[Observation, np.ndarray | None]:
        """Recognise the view of `frame` and keep it as history. Return that observation, and the frame's references."""
        observation = self._observe_frame(frame)
        if not self.predictor.metadata.uses_history:
            return observation, None
        return observation, self._histories[frame.camera].exchange_frame(observation, frame.pixels, frame.time_s)

    def add_history(self, frame: PipelineFrame) -> None:
        """Keep `frame` as history for later frames, without scoring it."""
        observation = self._observe_frame(frame)
        if observation.view and not observation.is_frozen:
            self.warm_up([(observation.view.view_id, frame)])

    def warm_up(self, frames: Iterable[tuple[int, PipelineFrame]]) -> None:
        """Rebuild what `dump_camera_state` omits, from (view id, frame) pairs already judged, oldest first.

        A single-frame model has no such state.
        """
        if self.predictor.metadata.uses_history:
            for view_id, frame in frames:
                self._histories[frame.camera].add_frame(view_id, frame.pixels, frame.time_s)

    def dump_camera_state(self, camera: str) -> bytes:
        """Return the views, tracks and health of `camera` as JSON."""
        return _STATE_ADAPTER.dump_json([self.cameras[camera]])

    def load_camera_state(self, camera: str, state_json: bytes) -> None:
        """Restore what `dump_camera_state` returned. Raise ValueError if `state_json` is invalid."""
        (self.cameras[camera],) = _STATE_ADAPTER.validate_json(state_json)

    def _observe_frame(self, frame: PipelineFrame) -> Observation:
        return self.cameras[frame.camera].observe_frame(frame.pixels, frame.time_s, frame.view_hint)

    def _detect_frame(
        self, frame: PipelineFrame, observation: Observation, references_HW6: np.ndarray | None
    ) -> FrameDetections:
        size_px = (frame.pixels.shape[1], frame.pixels.shape[0])
        view_id = observation.view.view_id if observation.view else None
        detections_N5 = np.zeros((0, 5))
        if view_id is not None:
            candidates_N5 = self.predictor.find_raw_candidates(frame.pixels, references_HW6)
            regions = [
                region
                for region in self.ignore_regions
                if region.camera in (None, frame.camera) and region.view_id in (None, view_id)
            ]
            detections_N5 = apply_nms(filter_ignored_regions(candidates_N5, regions, size_px, observation.offset))
        return FrameDetections(
            camera=frame.camera,
            time_s=frame.time_s,
            size_px=size_px,
            view_id=view_id,
            offset=observation.offset,
            changes=observation.changes,
            is_frozen=observation.is_frozen,
            has_history=references_HW6 is not None,
            detections_N5=detections_N5,
        )


def to_view_boxes(boxes_N4: np.ndarray, size_px: tuple[int, int], offset: Offset) -> np.ndarray:
    """Convert boxes from a frame's pixels to fractions of its view, which resolution and sway do not change."""
    return boxes_N4 / np.tile(size_px, 2) - np.tile(offset, 2)


def filter_ignored_regions(
    candidates_N5: np.ndarray, regions: Iterable[IgnoreRegion], size_px: tuple[int, int], offset: Offset
) -> np.ndarray:
    """Return the candidates whose centres are in none of `regions`."""
    for region in regions:
        boxes_N4 = to_view_boxes(candidates_N5[:, :4], size_px, (0.0, 0.0) if region.view_id is None else offset)
        centres_N2 = (boxes_N4[:, :2] + boxes_N4[:, 2:]) / 2
        is_inside_N = ((centres_N2 >= region.box[:2]) & (centres_N2 <= region.box[2:])).all(axis=1)
        candidates_N5 = candidates_N5[~is_inside_N]
    return candidates_N5


def track_frame(tracker: AlarmTracker, frame: FrameDetections, threshold: float, rule: AlarmRule) -> np.ndarray:
    """Add the detections of `frame` over `threshold` to its view's `tracker`, and return those that alarm."""
    if frame.view_id is None:
        return np.zeros((0, 5))
    detections_N5 = frame.detections_N5[frame.detections_N5[:, 4] > threshold]
    view_boxes_N4 = to_view_boxes(detections_N5[:, :4], frame.size_px, frame.offset)
    alarm_indices = tracker.add_frame(frame.time_s, np.hstack([view_boxes_N4, detections_N5[:, 4:] - threshold]), rule)
    return detections_N5[alarm_indices]


def replay_alarms(
    frames: Iterable[FrameDetections], get_threshold: Callable[[str], float], rule: AlarmRule
) -> list[FrameResult]:
    """Return what `process_frames` would for the detections in `frames`, with a threshold by camera."""
    trackers: defaultdict[tuple[str, int | None], AlarmTracker] = defaultdict(AlarmTracker)
    return [
        FrameResult(frame, track_frame(trackers[frame.camera, frame.view_id], frame, get_threshold(frame.camera), rule))
        for frame in frames
    ]
