"""Judging one frame: decode it, run the alarm pipeline, and commit its events with the state that they result from."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from plumeforge.cluster.storage import StoragePath
from plumeforge.errors import InputError
from plumeforge.pipelines.imaging.codecs import UnreadableImageError, decode_image, encode_jpeg
from plumeforge.pipelines.imaging.drawing import draw_boxes
from plumeforge.pipelines.monitoring.archive import DARK_VIEW_ID, ArchivedFrame, FrameArchive, create_slug
from plumeforge.pipelines.monitoring.events import WatchEvent, create_event
from plumeforge.pipelines.monitoring.frames import CameraFrame, FrameContent
from plumeforge.pipelines.monitoring.health import FROZEN_CAUSE, HealthMonitor
from plumeforge.pipelines.monitoring.journal import EventJournal
from plumeforge.pipelines.monitoring.review import AlarmBook, AlarmRecord
from plumeforge.pipelines.monitoring.store import Change, StateStore
from plumeforge.pipelines.serving.alarm_pipeline import (
    AlarmPipeline,
    FrameDetections,
    IgnoreRegion,
    PipelineFrame,
    to_view_boxes,
)

logger = logging.getLogger(__name__)

CAMERA_STATE_COLLECTION = "camera-state"
JPEG_MAGIC = b"\xff\xd8"
ARCHIVE_JPEG_QUALITY = 95


class FrameProcessor:
    """Only one thread calls `process_frame`. Any thread may replace `ignore_regions`."""

    def __init__(
        self,
        pipeline: AlarmPipeline,
        output_directory: Path,
        store: StateStore,
        journal: EventJournal,
        health: HealthMonitor,
        archive: FrameArchive,
        alarm_book: AlarmBook,
    ) -> None:
        self.ignore_regions: list[IgnoreRegion] = []
        self.model_error: str | None = None
        """The last exception of the model on a decoded frame."""
        self._pipeline = pipeline
        self._output_directory = output_directory
        self._store = store
        self._journal = journal
        self._health = health
        self._archive = archive
        self._alarm_book = alarm_book
        self._restored_cameras: set[str] = set()

    def process_frame(self, frame: CameraFrame) -> bool:
        """Return whether `frame` was judged. A fault in it becomes an event, and is never raised."""
        try:
            content = frame.source.read_frame(frame)
        except OSError as error:
            # Neither recorded nor released: the file is read again when it changes, or after a restart.
            if not frame.source.retry_frame(frame):
                self._report_unreadable(frame, str(error.strerror), ())
            return False
        if content is None:
            frame.source.release_frame(frame)
            return False
        try:
            pixels = decode_image(content.image) if isinstance(content.image, bytes) else content.image
        except UnreadableImageError as error:
            if not frame.source.retry_frame(frame):
                self._report_unreadable(frame, str(error), content.cursor_changes)
                frame.source.release_frame(frame)
            return False
        try:
            self._judge_frame(frame, content, pixels)
        except Exception as error:  # One frame that the model cannot take must not end the other cameras.
            self.model_error = f"the model failed on {frame.name}: {type(error).__name__}: {error}"
            self._report_unreadable(frame, f"the model failed: {type(error).__name__}: {error}", ())
            return False
        frame.source.release_frame(frame)
        return True

    def _report_unreadable(self, frame: CameraFrame, cause: str, cursor_changes: Sequence[Change]) -> None:
        # A network camera's fault would repeat at every poll, so it is logged once, and ends in `dead`.
        if frame.is_file:
            event = create_event("unreadable", frame.camera, frame.time_s, frame=frame.name, cause=cause)
            self._journal.publish_events([event], cursor_changes)
        self._health.record_faulty_frame(frame, cause)

    def _judge_frame(self, frame: CameraFrame, content: FrameContent, pixels: np.ndarray) -> None:
        if frame.camera not in self._restored_cameras:
            self._restored_cameras.add(frame.camera)
            self._restore_camera(frame.camera)
        self._pipeline.ignore_regions = self.ignore_regions + self._alarm_book.ignore_regions
        (result,) = self._pipeline.process_frames([PipelineFrame(frame.camera, frame.view_hint, frame.time_s, pixels)])
        detections = result.frame

        if detections.is_frozen:
            self._health.record_faulty_frame(frame, FROZEN_CAUSE)
        else:
            self._health.record_good_frame(frame)
        image = content.image
        is_jpeg = isinstance(image, bytes) and image.startswith(JPEG_MAGIC)
        jpeg_bytes = bytes(image) if is_jpeg else encode_jpeg(pixels, ARCHIVE_JPEG_QUALITY)
        clip_frames = self._archive.add_frame(frame.camera, detections.view_id, frame.time_s, jpeg_bytes)

        events = [
            create_event(change, frame.camera, frame.time_s, frame=frame.name)
            for change in detections.changes
            if change != "frozen"
        ]
        state_change = Change(CAMERA_STATE_COLLECTION, frame.camera, self._pipeline.dump_camera_state(frame.camera))
        changes = [state_change, *content.cursor_changes]
        for alarm_5 in result.alarms_N5:
            event = _create_alarm_event(frame, detections, alarm_5)
            if self._alarm_book.get_alarm(event["id"]) is None:
                changes.append(self._record_alarm(event, detections, pixels, clip_frames).to_change())
                events.append(event)
        self._journal.publish_events(events, changes)
        score = float(detections.detections_N5[:, 4].max(initial=0))
        self._health.record_judgement(frame, score, is_dark=detections.view_id is None)

    def _record_alarm(
        self, event: WatchEvent, detections: FrameDetections, pixels: np.ndarray, clip_frames: list[ArchivedFrame]
    ) -> AlarmRecord:
        """Write the picture and the clip of an alarm, and set its `picture`."""
        path = self._output_directory / f"{create_slug(event['camera'])}-{event['time']:.0f}-{event['id'][:6]}.jpg"
        event["picture"] = None
        with suppress(OSError):  # On a full disk the alarm goes out without its picture.
            picture = draw_boxes(pixels, detections=[[*event["box"], event["score"]]])
            StoragePath.parse(path).write(encode_jpeg(picture))
            event["picture"] = str(path)
        box_4 = np.array(event["box"])
        alarm = AlarmRecord(
            id=event["id"],
            camera=event["camera"],
            time_s=event["time"],
            created_s=time.time(),
            score=event["score"],
            view_id=event["view"],
            frame_box=to_view_boxes(box_4, detections.size_px, (0.0, 0.0)).tolist(),
            view_box=to_view_boxes(box_4, detections.size_px, detections.offset).clip(0, 1).tolist(),
            picture_name=path.name if event["picture"] else None,
        )
        self._alarm_book.add_alarm(alarm, clip_frames)
        return alarm

    def _restore_camera(self, camera: str) -> None:
        state_json = self._store.read_record(CAMERA_STATE_COLLECTION, camera)
        if state_json is None:
            return
        try:
            self._pipeline.load_camera_state(camera, state_json)
        except ValueError:
            logger.warning("%s: its stored views are invalid, so they and their ignore regions are dropped.", camera)
            with suppress(OSError, InputError):
                self._alarm_book.clear_ignore_regions(camera)
        else:
            self._pipeline.warm_up(self._iterate_archived_frames(camera))

    def _iterate_archived_frames(self, camera: str) -> Iterator[tuple[int, PipelineFrame]]:
        judged_until_s = self._pipeline.cameras[camera].time_s or 0.0
        for archived in self._archive.list_frames(camera):
            # SIGKILL can leave a frame that is archived but not committed. It is judged again.
            if archived.view_id == DARK_VIEW_ID or archived.time_s > round(judged_until_s, 3):
                continue
            try:
                pixels = decode_image(archived.path.read_bytes())
            except OSError, UnreadableImageError:
                continue
            yield archived.view_id, PipelineFrame(camera, None, archived.time_s, pixels)


def _create_alarm_event(frame: CameraFrame, detections: FrameDetections, alarm_5: np.ndarray) -> WatchEvent:
    *box, score = alarm_5.tolist()
    return create_event(
        "alarm",
        frame.camera,
        frame.time_s,
        frame=frame.name,
        view=detections.view_id,
        score=round(score, 4),
        box=[round(coordinate, 1) for coordinate in box],
    )
