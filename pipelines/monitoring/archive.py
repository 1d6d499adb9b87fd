"""The last minutes of every view as unmarked JPEG files, for alarm clips, the review page and restarts."""

import hashlib
import re
import shutil
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from plumeforge.cluster.storage import StoragePath

FRAMES_DIRECTORY = "frames"
# A view keeps its last RECENT_FRAME_COUNT frames, and before those about one a minute, back to HISTORY_S.
RECENT_FRAME_COUNT = 10
HISTORY_S = 900.0
HISTORY_SPACING_S = 55.0
DARK_VIEW_ID = 0
UNUSED_FRAME_LIFETIME_S = 86_400.0
# Below this much free space no frame is kept, which leaves the rest to the state and the alarms' pictures.
MIN_FREE_BYTES = 200_000_000
MAX_SLUG_LENGTH = 60


class ArchivedFrame(NamedTuple):
    time_s: float
    view_id: int
    path: Path


def create_slug(camera: str) -> str:
    """Return the letters, digits and hyphens of `camera`, for use in a file name."""
    return re.sub(r"[^A-Za-z0-9-]+", "_", camera)[:MAX_SLUG_LENGTH]


def select_history(frames: list[ArchivedFrame]) -> list[ArchivedFrame]:
    """Return the frames to keep of one view's `frames`, which are in time order."""
    kept: list[ArchivedFrame] = []
    for frame in frames[:-RECENT_FRAME_COUNT]:
        is_spaced = not kept or frame.time_s - kept[-1].time_s >= HISTORY_SPACING_S
        if is_spaced and frames[-1].time_s - frame.time_s <= HISTORY_S:
            kept.append(frame)
    return kept + frames[-RECENT_FRAME_COUNT:]


class _ViewHistory:
    def __init__(self) -> None:
        self.live: list[ArchivedFrame] = []
        self.late: list[ArchivedFrame] = []
        """Frames that were older than the newest, as those of a backlog are."""


class FrameArchive:
    def __init__(self, output_directory: Path) -> None:
        self.error: str | None = None
        """Why the last frame was not kept."""
        self._output_directory = output_directory
        self._lock = threading.Lock()
        self._cameras: dict[str, defaultdict[int, _ViewHistory]] = {}

    def add_frame(self, camera: str, view_id: int | None, time_s: float, jpeg_bytes: bytes) -> list[ArchivedFrame]:
        """Keep a frame, and return its view's frames up to it. A dark frame has no `view_id`."""
        view_id = view_id or DARK_VIEW_ID
        frame = ArchivedFrame(time_s, view_id, self._get_directory(camera) / f"{time_s:.3f}_{view_id}.jpg")
        with self._lock:
            history = self._get_views(camera)[view_id]
        try:
            if shutil.disk_usage(self._output_directory).free < MIN_FREE_BYTES:
                raise OSError(0, f"under {MIN_FREE_BYTES // 10**6} MB of disk space are free")
            StoragePath.parse(frame.path).write(jpeg_bytes)
        except OSError as error:
            self.error = f"{FRAMES_DIRECTORY}/: {error.strerror}"
            return []
        self.error = None

        with self._lock:
            previous_paths = {previous.path for previous in history.live + history.late}
            is_late = bool(history.live) and time_s < history.live[-1].time_s
            lane = history.late if is_late else history.live
            earlier = [previous for previous in lane if previous.time_s < time_s and previous.path != frame.path]
            lane[:] = [frame] if view_id == DARK_VIEW_ID else select_history([*earlier, frame])
            dropped_paths = previous_paths - {kept.path for kept in history.live + history.late}
            clip_frames = list(lane)
        for path in dropped_paths:
            with suppress(OSError):
                path.unlink()
        return clip_frames

    def list_frames(self, camera: str) -> list[ArchivedFrame]:
        """Return the live frames of all views of `camera`, oldest first."""
        with self._lock:
            return sorted(frame for history in self._get_views(camera).values() for frame in history.live)

    def prune_unused(self) -> None:
        """Delete the frames of cameras and views that are no longer seen, except each camera's newest."""
        oldest_s = time.time() - UNUSED_FRAME_LIFETIME_S
        deleted_paths = set()
        for directory in (self._output_directory / FRAMES_DIRECTORY).glob("*"):
            with suppress(OSError):
                for mtime_s, path in sorted((path.stat().st_mtime, path) for path in directory.iterdir())[:-1]:
                    if mtime_s < oldest_s:
                        path.unlink()
                        deleted_paths.add(path)
        with self._lock:
            for views in self._cameras.values():
                for history in views.values():
                    history.live[:] = [frame for frame in history.live if frame.path not in deleted_paths]
                    history.late[:] = [frame for frame in history.late if frame.path not in deleted_paths]

    def _get_directory(self, camera: str) -> Path:
        digest = hashlib.sha256(camera.encode()).hexdigest()[:6]  # Two names can have one slug.
        return self._output_directory / FRAMES_DIRECTORY / f"{create_slug(camera)}-{digest}"

    def _get_views(self, camera: str) -> defaultdict[int, _ViewHistory]:
        """Return the histories of `camera`, which the first call reads from its directory."""
        if camera not in self._cameras:
            frames = []
            for path in self._get_directory(camera).glob("*_*.jpg"):
                time_text, _, view_text = path.stem.partition("_")
                with suppress(ValueError):
                    frames.append(ArchivedFrame(float(time_text), int(view_text), path))
            self._cameras[camera] = defaultdict(_ViewHistory)
            for frame in sorted(frames):
                self._cameras[camera][frame.view_id].live.append(frame)
        return self._cameras[camera]
