"""A directory that cameras upload to. File events report new frames, and scans find those that events miss."""

import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path

from plumeforge.pipelines.monitoring.config import SourceConfig
from plumeforge.pipelines.monitoring.frames import MAX_FRAME_BYTES, CameraFrame, FrameContent
from plumeforge.pipelines.monitoring.sources.base import FrameSource, SourceContext, SourceError
from plumeforge.pipelines.monitoring.sources.file_events import FileEventListener
from plumeforge.pipelines.monitoring.sources.file_frames import FileFrameFactory
from plumeforge.pipelines.monitoring.sources.scan_schedule import ScanSchedule
from plumeforge.pipelines.monitoring.sources.scanner import (
    FileCursors,
    FileSignature,
    FileVersion,
    TreeScanner,
    read_versions,
)

POLL_INTERVAL_S = 2.0
PRUNE_INTERVAL_S = 86_400.0
# At the start, a camera's newest file is live if it is younger than this.
LIVE_AGE_S = 600.0
# Of a longer backlog, this many of the newest files are queued first, since resolving all of it takes seconds.
FIRST_BATCH_SIZE = 1000
# File events wait this long for the first scan, so that a restart continues each camera's frames in order.
FIRST_SCAN_WAIT_S = 2.0
UPLOAD_RETRY_DELAY_S = 5.0
READ_TIMEOUT_S = 3.0


class DirectorySource(FrameSource):
    """Called from three threads: its own for scans, the listener's for file events, and the model's for reads."""

    def __init__(self, config: SourceConfig, context: SourceContext) -> None:
        super().__init__(config, context)
        assert isinstance(config.location, Path)
        self.root = config.location
        self._cursors = FileCursors(context.store, self.name)
        self._scanner = TreeScanner(self.root, context.output_directory, self._cursors)
        self._scan_factory = FileFrameFactory(self, config, self.root)
        self._event_factory = FileFrameFactory(self, config, self.root)
        self._queued: dict[str, FileSignature] = {}
        self._retried: dict[str, FileSignature] = {}
        self._retries: deque[tuple[float, str]] = deque()
        self._reader: threading.Thread | None = None
        self._first_scan_done = threading.Event()
        self._first_scan_deadline_s = 0.0
        self._needs_full_scan = False

    def produce_frames(self) -> None:
        try:
            if self.context.once:
                self._scan_existing_files()
                self.input_error = self._scan_factory.table_error
                return
            while not self._stop_event.is_set():
                root_identity = self._read_root_identity()
                self._first_scan_done.clear()
                self._first_scan_deadline_s = time.monotonic() + FIRST_SCAN_WAIT_S
                with FileEventListener(
                    self.root, self.context.output_directory, self._submit_reported_paths, self._request_full_scan
                ) as listener:
                    self._scan_existing_files()
                    self._poll_until_remount(root_identity, listener)
        except OSError as error:
            raise SourceError(f"{self.root}: {error.strerror}", is_permanent=not self.has_frames) from error

    def read_frame(self, frame: CameraFrame) -> FrameContent | None:
        """Read in a thread with a timeout, because a read from a stalled NFS server blocks without limit."""
        if self._reader is None:
            future: Future[FrameContent | None] = Future()
            self._reader = threading.Thread(target=self._read_file, args=(frame.relative_path, future), daemon=True)
            self._reader.start()
            self._reader.join(None if self.context.once else READ_TIMEOUT_S)
            if future.done():
                self._reader = None
                return future.result()
            cause = f"{self.root}: a read took over {READ_TIMEOUT_S:g} s"
            self.context.health.record_failure(self.name, cause, is_permanent=False)
        elif not self._reader.is_alive():
            self._reader = None
            return self.read_frame(frame)
        self._request_full_scan()
        return None

    def retry_frame(self, frame: CameraFrame) -> bool:
        signature = self._queued.get(frame.relative_path)
        if self.context.once or signature is None or self._retried.get(frame.relative_path) == signature:
            self._retried.pop(frame.relative_path, None)
            return False
        self._retried[frame.relative_path] = signature
        self._queued.pop(frame.relative_path, None)
        delay_s = min(self.config.every_s or UPLOAD_RETRY_DELAY_S, UPLOAD_RETRY_DELAY_S)
        self._retries.append((time.monotonic() + delay_s, frame.relative_path))
        return True

    def release_frame(self, frame: CameraFrame) -> None:
        self._queued.pop(frame.relative_path, None)
        self._retried.pop(frame.relative_path, None)

    def _read_file(self, relative_path: str, future: Future[FrameContent | None]) -> None:
        try:
            with open(self.root / relative_path, "rb") as file:
                status = os.fstat(file.fileno())
                version = FileVersion(relative_path, FileSignature(status.st_mtime_ns, status.st_size))
                if status.st_size > MAX_FRAME_BYTES:
                    raise OSError(0, f"over the limit of {MAX_FRAME_BYTES // 10**6} MB")
                content = FrameContent(file.read(status.st_size), [self._cursors.create_change(version)])
            future.set_result(None if self._cursors.is_judged(version) else content)
        except FileNotFoundError:
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    def _read_root_identity(self) -> tuple[int, int]:
        status = self.root.stat()
        return status.st_dev, status.st_ino

    def _request_full_scan(self) -> None:
        self._needs_full_scan = True

    def _scan_existing_files(self) -> None:
        """Queue the unjudged files as backlog, and each camera's newest as live if it is recent."""
        versions = self._scanner.find_unjudged_files(is_full=True)
        self.has_frames = self._scanner.has_images
        versions.sort(key=lambda version: version.signature, reverse=True)
        live_after_ns = (time.time() - LIVE_AGE_S) * 1e9
        recent_paths = {
            version.relative_path
            for version in versions[:FIRST_BATCH_SIZE]
            if version.signature.mtime_ns > live_after_ns and not self.context.once
        }
        batches = [versions[:FIRST_BATCH_SIZE], versions[FIRST_BATCH_SIZE:]] if recent_paths else [versions]
        for batch in batches:
            frames = self._queue_versions(batch, self._scan_factory, is_new=False)
            newest_frames = {frame.camera: frame for frame in frames}.values()
            live_frames = {frame for frame in newest_frames if frame.relative_path in recent_paths}
            self.context.scheduler.submit_backlog([frame for frame in frames if frame not in live_frames])
            for frame in live_frames:
                frame.is_new = True
                self.context.health.record_arrival(self.name, frame.camera, is_new=True)
                self.context.scheduler.submit_live(frame)
            self._first_scan_done.set()

    def _poll_until_remount(self, root_identity: tuple[int, int], listener: FileEventListener) -> None:
        poll_interval_s = min(self.config.every_s or POLL_INTERVAL_S, POLL_INTERVAL_S)
        schedule = ScanSchedule()
        prune_due_s = time.monotonic() + PRUNE_INTERVAL_S
        while not self._stop_event.wait(poll_interval_s) and self._read_root_identity() == root_identity:
            while self._retries and self._retries[0][0] <= time.monotonic():
                _, relative_path = self._retries.popleft()
                versions = read_versions(self.root, [relative_path])
                if not versions:
                    self._retried.pop(relative_path, None)
                self._submit_versions(versions, self._scan_factory)
            is_full = self._needs_full_scan or schedule.is_full_scan_due()
            if is_full or schedule.is_scan_due(has_file_events=listener.has_events):
                self._scan_for_new_files(schedule, is_full=is_full)
            if time.monotonic() >= prune_due_s and self._scanner.has_images:
                self._cursors.prune_missing(self.root)
                prune_due_s = time.monotonic() + PRUNE_INTERVAL_S

    def _scan_for_new_files(self, schedule: ScanSchedule, *, is_full: bool) -> None:
        if is_full:
            self._needs_full_scan = False
        start_s = time.thread_time()
        versions = self._scanner.find_unjudged_files(is_full=is_full)
        cost_s = time.thread_time() - start_s
        versions = [version for version in versions if version.relative_path not in self._retried]
        new_count = self._submit_versions(versions, self._scan_factory)
        schedule.record_scan(cost_s, self._scanner.listing_cost_s, is_full=is_full, has_unreported_files=new_count > 0)

    def _submit_reported_paths(self, relative_paths: Iterable[str]) -> None:
        self._first_scan_done.wait(self._first_scan_deadline_s - time.monotonic())
        self._submit_versions(read_versions(self.root, relative_paths), self._event_factory)

    def _submit_versions(self, versions: Sequence[FileVersion], factory: FileFrameFactory) -> int:
        """Queue as live those of `versions` that are neither queued nor judged, and return their count."""
        unqueued = [version for version in versions if self._queued.get(version.relative_path) != version.signature]
        unjudged = [version for version in unqueued if not self._cursors.is_judged(version)]
        frames = self._queue_versions(unjudged, factory, is_new=True)
        for frame in frames:
            self.context.scheduler.submit_live(frame)
        return len(frames)

    def _queue_versions(
        self, versions: Sequence[FileVersion], factory: FileFrameFactory, *, is_new: bool
    ) -> list[CameraFrame]:
        """Record `versions` as queued, and return their frames for the scheduler."""
        if not versions:
            return []
        frames = factory.create_frames(versions, is_new=is_new)
        if self._stop_event.is_set():
            return []
        self._queued.update(versions)
        self.has_frames = True
        for camera in dict.fromkeys(frame.camera for frame in frames):
            self.context.health.record_arrival(self.name, camera, is_new=is_new)
        return frames
