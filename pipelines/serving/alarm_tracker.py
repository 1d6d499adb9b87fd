"""Confirmation of per-frame detections over time: one alarm for each plume that persists in a view."""

from dataclasses import dataclass, field

import numpy as np

from plumeforge.errors import InputError
from plumeforge.models.metrics import compute_iou

SAME_PLUME_IOU = 0.02
SAME_OUTLINE_IOU = 0.5
# An alarmed track whose outline is unchanged for this long is stationary, as a false alarm on a fixed object is.
STATIONARY_AFTER_S = 600.0
STATIONARY_AFTER_HIT_COUNT = 10
# A detection that has grown to over three times a stationary outline is a new plume.
MIN_STATIONARY_OUTLINE_IOU = 0.3
# An alarmed track ends after this long without a detection, and at least the rule's window of frames.
ALARMED_TRACK_TIMEOUT_S = 900.0
# Any track ends after this long without a detection, however few frames the view had.
MAX_TRACK_GAP_S = 3600.0


@dataclass(frozen=True)
class AlarmRule:
    """A track alarms once it has a detection in `hit_count` of its view's last `window_frame_count` frames.

    With `strong_margin`, a single detection whose score exceeds the threshold by that much alarms at once.
    """

    hit_count: int = 3
    window_frame_count: int = 5
    strong_margin: float | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.hit_count <= self.window_frame_count:
            raise InputError(f"--confirm N M requires 1 <= N <= M; got N={self.hit_count}, M={self.window_frame_count}")


@dataclass
class Track:
    box: list[float]
    last_hit_time_s: float
    outline_box: list[float]
    """The box that every detection since `outline_time_s` has matched at SAME_OUTLINE_IOU."""
    outline_time_s: float
    outline_hit_count: int = 0
    margins: list[float | None] = field(default_factory=list)
    """One entry for each frame in the rule's window, oldest first. None is a frame without a detection."""
    has_alarmed: bool = False

    @property
    def is_stationary(self) -> bool:
        return (
            self.has_alarmed
            and self.outline_hit_count >= STATIONARY_AFTER_HIT_COUNT
            and self.last_hit_time_s - self.outline_time_s >= STATIONARY_AFTER_S
        )

    def matches_box(self, box: list[float]) -> bool:
        """Return whether a detection at `box` can continue the track.

        A plume grows and drifts, so any overlap continues it. A stationary track takes only its own outline, so that
        a plume which overlaps a standing false alarm gets a track, and an alarm, of its own.
        """
        last_iou, outline_iou = compute_iou(np.array(box), np.array([self.box, self.outline_box]))[0]
        if self.is_stationary:
            return last_iou >= SAME_OUTLINE_IOU and outline_iou >= MIN_STATIONARY_OUTLINE_IOU
        return last_iou >= SAME_PLUME_IOU

    def record_hit(self, time_s: float, box: list[float], margin: float) -> None:
        """Store a detection as the current frame's."""
        if not self.is_stationary and compute_iou(np.array(box), np.array(self.outline_box)).item() < SAME_OUTLINE_IOU:
            self.outline_box = box
            self.outline_time_s = time_s
            self.outline_hit_count = 0
        self.outline_hit_count += 1
        self.box = box
        self.last_hit_time_s = time_s
        self.margins[-1] = margin

    def has_expired(self, time_s: float) -> bool:
        """Return whether the track has ended before the frame at `time_s`."""
        gap_s = time_s - self.last_hit_time_s
        if gap_s > MAX_TRACK_GAP_S:
            return True
        if any(margin is not None for margin in self.margins):
            return False
        return not self.has_alarmed or gap_s > ALARMED_TRACK_TIMEOUT_S


@dataclass
class Timeline:
    """The tracks of frames that arrive in time order."""

    time_s: float | None = None
    tracks: list[Track] = field(default_factory=list)

    def is_ahead_of(self, time_s: float) -> bool:
        """Return whether a frame later than `time_s` has been added."""
        return self.time_s is not None and self.time_s > time_s

    def add_frame(self, time_s: float, detections_N5: np.ndarray, rule: AlarmRule) -> list[int]:
        """Advance by one frame, and return the row indices of the detections that confirm a track."""
        self.time_s = time_s
        self.tracks = [track for track in self.tracks if not track.has_expired(time_s)]
        for track in self.tracks:
            track.margins = [*track.margins, None][-rule.window_frame_count :]

        matches = [find_matching_track(self.tracks, detection[:4]) for detection in detections_N5]
        alarm_indices = []
        for index, match in enumerate(matches):
            *box, margin = detections_N5[index].tolist()
            track = match or Track(box, time_s, box, time_s, margins=[None])
            if match is None:
                self.tracks.append(track)
            elif track.margins[-1] is not None:
                continue  # A better detection in this frame is part of the same plume.
            track.record_hit(time_s, box, margin)
            if not track.has_alarmed and is_confirmed(track, rule):
                track.has_alarmed = True
                alarm_indices.append(index)
        return alarm_indices


@dataclass
class AlarmTracker:
    """The tracks of one view.

    A frame that is older than the newest one is confirmed on a timeline of its own, so that a late upload or a
    backlog is judged without breaking the confirmation of live frames.
    """

    live: Timeline = field(default_factory=Timeline)
    late: Timeline = field(default_factory=Timeline)

    def add_frame(self, time_s: float, detections_N5: np.ndarray, rule: AlarmRule) -> list[int]:
        """Add a frame's detections over the threshold, and return the row indices of those that raise an alarm.

        Rows are (x0, y0, x1, y1, margin), best first, in any coordinates that are the same for all frames. The
        margin is the score less the threshold.
        """
        if not self.live.is_ahead_of(time_s):
            return self.live.add_frame(time_s, detections_N5, rule)
        if self.late.is_ahead_of(time_s):
            self.late = Timeline()
        reported_tracks = [
            track
            for track in self.live.tracks
            if track.has_alarmed and track.last_hit_time_s - time_s <= MAX_TRACK_GAP_S
        ]
        return [
            index
            for index in self.late.add_frame(time_s, detections_N5, rule)
            if find_matching_track(reported_tracks, detections_N5[index, :4]) is None
        ]


def is_confirmed(track: Track, rule: AlarmRule) -> bool:
    """Return whether the detections of `track` satisfy `rule`."""
    margins = [margin for margin in track.margins if margin is not None]
    is_strong = rule.strong_margin is not None and margins[-1] >= rule.strong_margin
    return is_strong or len(margins) >= rule.hit_count


def find_matching_track(tracks: list[Track], box_4: np.ndarray) -> Track | None:
    """Return the track that a detection at `box_4` continues, or None."""
    return max(
        (track for track in tracks if track.matches_box(box_4.tolist())),
        key=lambda track: (track.is_stationary, track.has_alarmed, len(track.margins) - track.margins.count(None)),
        default=None,
    )
