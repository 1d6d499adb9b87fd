"""Whether each camera is alive. It depends on when frames arrive, so a busy model never makes a camera dead."""

import json
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from plumeforge.pipelines.monitoring.config import WatchConfig
from plumeforge.pipelines.monitoring.events import create_event
from plumeforge.pipelines.monitoring.frames import CameraFrame
from plumeforge.pipelines.monitoring.journal import EventJournal
from plumeforge.pipelines.monitoring.store import Change, StateStore

logger = logging.getLogger(__name__)

STATUS_COLLECTION = "camera-status"
DEFAULT_DEAD_AFTER_S = 300.0
# Without --dead-after, a camera that sends rarely gets this many of its intervals.
DEAD_AFTER_INTERVAL_COUNT = 3
MAX_OBSERVED_INTERVAL_S = 900.0
# A camera that only a directory's paths have named is forgotten after being dead for this long.
FORGET_DEAD_CAMERA_S = 7 * 86_400.0
NO_FRAME_CAUSE = "no new frame"
# Reported only with `dead`: a camera that is polled faster than it updates repeats pictures too.
FROZEN_CAUSE = "the picture is frozen"


@dataclass
class CameraStatus:
    name: str
    source_name: str | None
    dead_since_s: float | None = None
    """Unix seconds. The other times are on the monotonic clock."""
    interval_s: float = 0.0
    received_at_s: float = field(default_factory=time.monotonic)
    has_frames: bool = False
    faulty_since_s: float | None = None
    """The start of the current run of frozen or unreadable frames."""
    cause: str | None = None
    is_dark: bool = False
    judged_count: int = 0
    frame_time_s: float | None = None
    score: float = 0.0

    def to_change(self) -> Change:
        stored = [self.source_name, self.dead_since_s, self.interval_s]
        return Change(STATUS_COLLECTION, self.name, json.dumps(stored).encode())


class HealthMonitor:
    """Publishes `dead` and `alive`. `on_new_camera` is called once with each camera's name."""

    def __init__(
        self, store: StateStore, journal: EventJournal, dead_after_s: float | None, on_new_camera: Callable[[str], None]
    ) -> None:
        self._store = store
        self._journal = journal
        self._dead_after_s = dead_after_s
        self._on_new_camera = on_new_camera
        self._lock = threading.RLock()
        self._config = WatchConfig()
        self._cameras: dict[str, CameraStatus] = {}

    def set_config(self, config: WatchConfig) -> None:
        """Expect frames from the cameras of `config`, and from those that its directories have named before."""
        shared_names = {source.name for source in config.sources if source.names_cameras}
        with self._lock:
            self._config = config
            stored = {
                name: CameraStatus(name, *json.loads(value))
                for name, value in self._store.read_collection(STATUS_COLLECTION).items()
            }
            oldest_s = time.time() - FORGET_DEAD_CAMERA_S
            expected: dict[str, str | None] = dict.fromkeys(config.expected_cameras)
            for status in stored.values():
                if status.source_name in shared_names and (status.dead_since_s or oldest_s) >= oldest_s:
                    expected[status.name] = status.source_name
            for source in config.sources:
                if source.name not in expected.values():
                    expected[source.name] = source.name

            for name in stored.keys() - expected.keys():
                self._remove_camera(name)
            for name, source_name in expected.items():
                if name not in self._cameras:
                    self._add_camera(stored.get(name) or CameraStatus(name, source_name))
                self._cameras[name].source_name = source_name

    def list_statuses(self) -> list[CameraStatus]:
        """Return a snapshot of all cameras."""
        with self._lock:
            return [replace(status) for status in self._cameras.values()]

    def record_arrival(self, source_name: str, camera: str, *, is_new: bool, interval_s: float | None = None) -> None:
        """Note that a source has a frame of `camera`. `interval_s` is its polling interval, if it has one."""
        with self._lock:
            status = self._cameras.get(camera) or self._add_camera(CameraStatus(camera, source_name))
            if status.source_name is None:
                status.source_name = source_name
                self._store.write_changes([status.to_change()])
            directory_status = self._cameras.get(source_name)
            if camera != source_name and directory_status is not None and not directory_status.has_frames:
                self._remove_camera(source_name)  # The directory is not a camera itself.
            if is_new:
                gap_s = time.monotonic() - status.received_at_s
                if status.has_frames and gap_s <= MAX_OBSERVED_INTERVAL_S:
                    # The mean keeps a burst of uploads from hiding the interval between bursts.
                    status.interval_s = interval_s or max(gap_s, (status.interval_s + gap_s) / 2)
                status.received_at_s = time.monotonic()
            status.interval_s = interval_s or status.interval_s
            status.has_frames = True

    def record_failure(self, source_name: str, cause: str, *, is_permanent: bool) -> None:
        """Log why a source has no frame. A permanent failure makes its cameras dead at once."""
        with self._lock:
            statuses = [status for status in self._cameras.values() if status.source_name == source_name]
            if cause != FROZEN_CAUSE and any(status.cause != cause for status in statuses):
                logger.warning("%s: %s", source_name, cause)
            for status in statuses:
                status.cause = cause
                if is_permanent:
                    self._mark_dead(status)

    def record_faulty_frame(self, frame: CameraFrame, cause: str) -> None:
        """Note a frozen or unreadable frame. A camera that sends nothing else is dead."""
        with self._lock:
            status = self._cameras.get(frame.camera)
            if status is None or not frame.is_new:
                return
            if cause not in (status.cause, FROZEN_CAUSE) and not frame.is_file:
                logger.warning("%s: %s", frame.camera, cause)
            status.cause = cause
            status.faulty_since_s = status.faulty_since_s or frame.queued_at_s
            if frame.queued_at_s - status.faulty_since_s > self._get_timeout(status):
                self._mark_dead(status)

    def record_good_frame(self, frame: CameraFrame) -> None:
        """Note a readable frame that differs from the one before it."""
        with self._lock:
            status = self._cameras.get(frame.camera)
            if status is None or not frame.is_new:
                return
            if time.monotonic() - status.received_at_s > self._get_timeout(status):
                return  # The frame waited in the backlog, and the camera has been silent since.
            status.cause = None
            status.faulty_since_s = None
            if status.dead_since_s is not None:
                status.dead_since_s = None
                self._journal.publish_events([create_event("alive", status.name, frame.time_s)], [status.to_change()])

    def record_judgement(self, frame: CameraFrame, score: float, *, is_dark: bool) -> None:
        """Keep the figures of a judged frame for the review page and the metrics."""
        with self._lock:
            status = self._cameras.get(frame.camera)
            if status is None:
                return
            status.judged_count += 1
            if status.frame_time_s is None or frame.time_s >= status.frame_time_s:
                status.frame_time_s = frame.time_s
                status.score = score
                status.is_dark = is_dark

    def record_source_end(self, source_name: str, *, has_frames: bool) -> None:
        """Stop expecting frames from a finite source. One that had none is dead."""
        with self._lock:
            for status in self._cameras.values():
                if status.source_name == source_name:
                    if not has_frames:
                        self._mark_dead(status)
                    status.received_at_s = float("inf")

    def check_timeouts(self) -> None:
        """Publish `dead` for each camera whose last frame arrived too long ago."""
        with self._lock:
            now_s = time.monotonic()
            for status in self._cameras.values():
                if now_s - status.received_at_s > self._get_timeout(status):
                    self._mark_dead(status)

    def _get_timeout(self, status: CameraStatus) -> float:
        default_s = max(DEFAULT_DEAD_AFTER_S, DEAD_AFTER_INTERVAL_COUNT * status.interval_s)
        return self._config.dead_after_s.get(status.name, self._dead_after_s or default_s)

    def _mark_dead(self, status: CameraStatus) -> None:
        if status.dead_since_s is None:
            status.dead_since_s = time.time()
            event = create_event("dead", status.name, status.dead_since_s, cause=status.cause or NO_FRAME_CAUSE)
            self._journal.publish_events([event], [status.to_change()])

    def _add_camera(self, status: CameraStatus) -> CameraStatus:
        self._cameras[status.name] = status
        self._store.write_changes([status.to_change()])
        self._on_new_camera(status.name)
        return status

    def _remove_camera(self, name: str) -> None:
        self._cameras.pop(name, None)
        self._store.write_changes([Change(STATUS_COLLECTION, name, None)])
