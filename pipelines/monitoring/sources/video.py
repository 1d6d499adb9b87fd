"""A video file, judged once from start to end."""

import json
from pathlib import Path

from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.file_names import escape_undecodable
from plumeforge.pipelines.datasets.videos import read_video_frames
from plumeforge.pipelines.monitoring.frames import CameraFrame, FrameContent
from plumeforge.pipelines.monitoring.sources.base import FrameSource, SourceError
from plumeforge.pipelines.monitoring.store import Change

CURSOR_COLLECTION = "video-cursors"
DEFAULT_VIDEO_INTERVAL_S = 1.0
STOP_CHECK_INTERVAL_S = 0.5


class VideoSource(FrameSource):
    @property
    def is_finite(self) -> bool:
        return True

    def produce_frames(self) -> None:
        path = self.config.location
        assert isinstance(path, Path)
        try:
            self._submit_frames(path)
        except InputError as error:
            self.input_error = error
            raise SourceError(str(error)) from error

    def _submit_frames(self, path: Path) -> None:
        status = path.stat()
        signature = [status.st_size, status.st_mtime_ns]
        cursor = self.context.store.read_record(CURSOR_COLLECTION, self.name)
        judged_signature, judged_until_s = json.loads(cursor) if cursor else (None, 0.0)

        for time_s, pixels in read_video_frames(path, self.config.every_s or DEFAULT_VIDEO_INTERVAL_S):
            self.has_frames = True
            # Decoded frames are large, so only one waits. A video that waits for the model is not dead.
            while not self._stop_event.is_set():
                self.context.health.record_arrival(self.name, self.name, is_new=True)
                if self.context.scheduler.wait_for_backlog(self.name, STOP_CHECK_INTERVAL_S):
                    break
            if self._stop_event.is_set():
                return
            if signature == judged_signature and time_s <= judged_until_s:
                continue
            cursor_change = Change(CURSOR_COLLECTION, self.name, json.dumps([signature, time_s]).encode())
            content = FrameContent(pixels, [cursor_change])
            frame = CameraFrame(self, self.name, time_s, escape_undecodable(path.name), content=content)
            self.context.scheduler.submit_backlog([frame])
