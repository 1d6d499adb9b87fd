"""Alarms with their raw clips, the operator's verdicts and ignore regions, and the retention of clips."""

import shutil
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from plumeforge.cluster.storage import StoragePath
from plumeforge.errors import InputError
from plumeforge.pipelines.monitoring.archive import ArchivedFrame
from plumeforge.pipelines.monitoring.store import Change, StateStore
from plumeforge.pipelines.serving.alarm_pipeline import IgnoreRegion

Verdict = Literal["fire", "false"]
Box = tuple[float, float, float, float]

ALARMS_COLLECTION = "alarms"
CLIPS_DIRECTORY = "clips"
FALSE_ALARMS_DIRECTORY = "false-alarms"
# One click must not blind a camera, as the whole-frame box of a classifier would.
MAX_IGNORED_AREA_FRACTION = 0.25


@dataclass(frozen=True)
class RetentionLimit:
    days: float = 30.0
    gigabytes: float = 10.0


class AlarmRecord(BaseModel):
    id: str
    camera: str
    time_s: float
    created_s: float
    score: float
    view_id: int
    frame_box: Box
    """In fractions of the frame."""
    view_box: Box
    """In fractions of the view."""
    picture_name: str | None
    clip_times_s: list[float] = []
    clip_bytes: int = 0
    verdict: Verdict | None = None
    is_ignored: bool = False

    def to_change(self) -> Change:
        return Change(ALARMS_COLLECTION, self.id, self.model_dump_json().encode())


class AlarmBook:
    """The alarms within the retention limit, and older ones whose regions are ignored."""

    def __init__(self, output_directory: Path, store: StateStore, retention: RetentionLimit) -> None:
        self._output_directory = output_directory
        self._store = store
        self._retention = retention
        self._lock = threading.RLock()
        stored = store.read_collection(ALARMS_COLLECTION)
        self._alarms = {alarm_id: AlarmRecord.model_validate_json(value) for alarm_id, value in stored.items()}
        self.ignore_regions = self._collect_ignore_regions()

    def get_alarm(self, alarm_id: str) -> AlarmRecord | None:
        return self._alarms.get(alarm_id)

    def list_alarms(self) -> list[AlarmRecord]:
        """Return the alarms, most recently raised first."""
        with self._lock:
            return sorted(self._alarms.values(), key=lambda alarm: -alarm.created_s)

    def get_clip_path(self, alarm_id: str, time_s: float) -> Path:
        return self._output_directory / CLIPS_DIRECTORY / alarm_id / f"{time_s:.3f}.jpg"

    def add_alarm(self, alarm: AlarmRecord, frames: Sequence[ArchivedFrame]) -> None:
        """Copy `frames` as the clip of `alarm`. The caller commits `alarm.to_change()` with the alarm's event."""
        for frame in frames:
            with suppress(OSError):  # An alarm without a clip is still an alarm.
                jpeg_bytes = frame.path.read_bytes()
                StoragePath.parse(self.get_clip_path(alarm.id, frame.time_s)).write(jpeg_bytes)
                alarm.clip_times_s.append(frame.time_s)
                alarm.clip_bytes += len(jpeg_bytes)
        with self._lock:
            self._alarms[alarm.id] = alarm

    def review_alarm(self, alarm: AlarmRecord, verdict: Verdict | None, *, is_ignored: bool) -> None:
        """Store the operator's decision, and bring the false-alarm dataset and the ignore regions in line with it."""
        x0, y0, x1, y1 = alarm.view_box
        if is_ignored and verdict != "false":
            raise InputError("only the region of a false alarm can be ignored")
        if is_ignored and not 0 < (x1 - x0) * (y1 - y0) <= MAX_IGNORED_AREA_FRACTION:
            raise InputError(
                f"a region of over {MAX_IGNORED_AREA_FRACTION:.0%} of the view cannot be ignored from here"
            )
        with self._lock:
            alarm.verdict = verdict
            alarm.is_ignored = is_ignored
            self._store.write_changes([alarm.to_change()], sync=True)
            self.ignore_regions = self._collect_ignore_regions()
            self._update_false_alarm_frames(alarm)

    def clear_ignore_regions(self, camera: str) -> None:
        """Stop ignoring the regions of `camera`, whose views are no longer known."""
        for alarm in self.list_alarms():
            if alarm.camera == camera and alarm.is_ignored:
                self.review_alarm(alarm, alarm.verdict, is_ignored=False)

    def apply_retention(self) -> None:
        """Delete the clips past the age or size limit, oldest first. Pictures and false-alarm frames stay."""
        oldest_s = time.time() - self._retention.days * 86_400
        total_bytes = 0
        with self._lock:
            for alarm in self.list_alarms():
                total_bytes += alarm.clip_bytes
                is_expired = alarm.created_s < oldest_s
                if alarm.clip_times_s and (is_expired or total_bytes > self._retention.gigabytes * 1e9):
                    shutil.rmtree(self._output_directory / CLIPS_DIRECTORY / alarm.id, ignore_errors=True)
                    alarm.clip_times_s = []
                    alarm.clip_bytes = 0
                    self._store.write_changes([alarm.to_change()])
                if is_expired and not alarm.is_ignored:
                    del self._alarms[alarm.id]
                    self._store.write_changes([Change(ALARMS_COLLECTION, alarm.id, None)])

    def _collect_ignore_regions(self) -> list[IgnoreRegion]:
        ignored = [alarm for alarm in self._alarms.values() if alarm.is_ignored]
        return [IgnoreRegion(alarm.view_box, alarm.camera, alarm.view_id) for alarm in ignored]

    def _update_false_alarm_frames(self, alarm: AlarmRecord) -> None:
        """A frame of the clip belongs in the dataset if it is in a false alarm's clip, and in no fire's."""
        # The directory's name is the camera's, so that a threshold calibrated on it applies to that camera.
        directory = (
            self._output_directory / FALSE_ALARMS_DIRECTORY / (alarm.camera.replace("/", "_").lstrip(".") or "_")
        )
        reviewed = [other for other in self._alarms.values() if other.camera == alarm.camera and other.verdict]
        for time_s in alarm.clip_times_s:
            verdicts = {other.verdict for other in reviewed if time_s in other.clip_times_s}
            path = directory / f"{int(time_s)}.jpg"
            if verdicts == {"false"}:
                StoragePath.parse(path).write(self.get_clip_path(alarm.id, time_s).read_bytes())
            else:
                path.unlink(missing_ok=True)
