"""The threads of `watch`: one for each source, one that judges frames, and one that supervises.

sources -> FrameScheduler -> FrameProcessor -> EventJournal -> events.jsonl, Outbox, the caller
"""

import difflib
import logging
import queue
import resource
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from prometheus_client import Histogram

from plumeforge.errors import InputError, ProcessingError
from plumeforge.pipelines.monitoring.archive import FrameArchive
from plumeforge.pipelines.monitoring.cameras_file import CamerasFile
from plumeforge.pipelines.monitoring.config import SourceKind, WatchConfig
from plumeforge.pipelines.monitoring.destinations import Destination, create_destinations
from plumeforge.pipelines.monitoring.events import NO_CAMERA, EventKind, WatchEvent, create_event
from plumeforge.pipelines.monitoring.health import HealthMonitor
from plumeforge.pipelines.monitoring.journal import EventJournal
from plumeforge.pipelines.monitoring.outbox import Outbox
from plumeforge.pipelines.monitoring.processor import FrameProcessor
from plumeforge.pipelines.monitoring.review import AlarmBook, RetentionLimit
from plumeforge.pipelines.monitoring.scheduler import OVERLOAD_WINDOW_S, FrameScheduler
from plumeforge.pipelines.monitoring.sources.base import FrameSource, NetworkSource, SourceContext
from plumeforge.pipelines.monitoring.sources.directory import DirectorySource
from plumeforge.pipelines.monitoring.sources.http import HttpSource
from plumeforge.pipelines.monitoring.sources.rtsp import RtspSource
from plumeforge.pipelines.monitoring.sources.video import VideoSource
from plumeforge.pipelines.monitoring.store import STORE_FILE, StateStore
from plumeforge.pipelines.monitoring.systemd import ping_watchdog
from plumeforge.pipelines.serving.alarm_pipeline import AlarmPipeline

logger = logging.getLogger(__name__)

SOURCE_CLASSES: dict[SourceKind, type[FrameSource]] = {
    "directory": DirectorySource,
    "video": VideoSource,
    "http": HttpSource,
    "rtsp": RtspSource,
}
TICK_S = 0.25
RETENTION_INTERVAL_S = 600.0
# Network cameras start this far apart, so that their frames reach the model one by one.
MAX_START_SPACING_S = 0.3
MODEL_STALL_S = 120.0
STORAGE_REPORT_INTERVAL_S = 3600.0
# How long delivery may go on after the last frame of finite sources, and after an interruption.
FINAL_DELIVERY_TIMEOUT_S = 30.0
INTERRUPTED_DELIVERY_TIMEOUT_S = 3.0
SOURCE_JOIN_TIMEOUT_S = 1.0
BASE_DESCRIPTOR_COUNT = 256
DESCRIPTORS_PER_SOURCE = 8
LATENCY_BUCKETS_S = (0.25, 0.5, 1, 2, 5, 10, 15, 30, 60, 300)


class WatchService:
    """`argument_config` is fixed, and `cameras_file` adds to it and may change."""

    def __init__(
        self,
        pipeline: AlarmPipeline,
        output_directory: Path,
        argument_config: WatchConfig,
        cameras_file: CamerasFile | None,
        retention: RetentionLimit,
        dead_after_s: float | None,
        once: bool,
    ) -> None:
        self.pipeline = pipeline
        self.output_directory = output_directory
        self.config_error: str | None = None
        self.is_overloaded = False
        self._argument_config = argument_config
        self._cameras_file = cameras_file
        self._messages: queue.SimpleQueue[WatchEvent | Exception | None] = queue.SimpleQueue()
        self._stop_event = threading.Event()
        self._threads: list[threading.Thread] = []
        self._sources: dict[str, FrameSource] = {}
        self._storage_report_due_s = 0.0

        self.store = StateStore(output_directory)
        self.outbox = Outbox(self.store)
        self.journal = EventJournal(output_directory, self.store, self.outbox, self._messages.put)
        self.health = HealthMonitor(self.store, self.journal, dead_after_s, self._announce_camera)
        self.archive = FrameArchive(output_directory)
        self.alarm_book = AlarmBook(output_directory, self.store, retention)
        self.scheduler = FrameScheduler()
        self.processor = FrameProcessor(
            pipeline, output_directory, self.store, self.journal, self.health, self.archive, self.alarm_book
        )
        self.latency_histogram = Histogram(
            "plumeforge_frame_latency_seconds",
            "From a new frame's arrival to its judgement.",
            buckets=LATENCY_BUCKETS_S,
            registry=None,
        )
        self._context = SourceContext(self.scheduler, self.health, self.store, output_directory, once)

    def start(self, config: WatchConfig, destinations: list[Destination]) -> None:
        self._apply_config(config, destinations)
        for loop in (self._judge_frames, self._supervise_sources):
            self._threads.append(threading.Thread(target=self._run_loop, args=(loop,), daemon=True))
            self._threads[-1].start()

    def iterate_events(self) -> Iterator[WatchEvent]:
        """Yield events until all sources have ended. Then raise the error of an invalid source, or of the model."""
        while (message := self._messages.get()) is not None:
            if isinstance(message, Exception):
                raise message
            yield message
        self.outbox.wait_for_deliveries(FINAL_DELIVERY_TIMEOUT_S)
        for source in self._sources.values():
            if source.input_error is not None:
                raise source.input_error
        if self.processor.model_error is not None:
            raise ProcessingError(self.processor.model_error)

    def close(self) -> None:
        self._stop_event.set()
        for thread in self._threads:
            thread.join()
        for source in self._sources.values():
            source.stop()
        deadline_s = time.monotonic() + SOURCE_JOIN_TIMEOUT_S
        for source in self._sources.values():
            source.join(deadline_s - time.monotonic())
        try:
            self.outbox.wait_for_deliveries(INTERRUPTED_DELIVERY_TIMEOUT_S)
        finally:
            self.outbox.close()
            self.store.close()

    def list_faults(self) -> list[str]:
        """Return what keeps the service itself from working. A dead camera is not such a fault."""
        faults = [self._get_storage_error(), self.config_error]
        if self.scheduler.get_busy_duration() > MODEL_STALL_S:
            faults.append(f"the model has taken over {MODEL_STALL_S:g} s for one frame")
        return [fault for fault in faults if fault]

    def publish_event(self, kind: EventKind, cause: str) -> None:
        """Publish an event about the whole service."""
        self.journal.publish_events([create_event(kind, NO_CAMERA, time.time(), cause=cause)])

    def _run_loop(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except Exception as error:  # The process ends, rather than going on without a word.
            self._messages.put(error)

    def _judge_frames(self) -> None:
        while not self._stop_event.is_set():
            frame = self.scheduler.take_frame(TICK_S)
            if frame is None:
                continue
            is_judged = self.processor.process_frame(frame)
            if is_judged and frame.is_new:
                self.latency_histogram.observe(time.monotonic() - frame.queued_at_s)
            self.scheduler.finish_frame(frame, is_judged=is_judged)

    def _supervise_sources(self) -> None:
        retention_due_s = 0.0
        while not self._stop_event.wait(TICK_S):
            if not self._context.once:
                self.health.check_timeouts()
                self._reload_cameras_file()
            self._check_overload()
            self._check_storage()
            if time.monotonic() >= retention_due_s:
                retention_due_s = time.monotonic() + RETENTION_INTERVAL_S
                self.alarm_book.apply_retention()
                self.archive.prune_unused()
            if self.scheduler.get_busy_duration() < MODEL_STALL_S:
                ping_watchdog()
            can_gain_sources = self._cameras_file is not None and not self._context.once
            is_exhausted = not any(source.is_running for source in self._sources.values())
            if is_exhausted and not can_gain_sources and self.scheduler.is_idle():
                self.alarm_book.apply_retention()
                self._messages.put(None)
                return

    def _apply_config(self, config: WatchConfig, destinations: list[Destination]) -> None:
        _reserve_file_descriptors(len(config.sources))
        self.pipeline.thresholds = config.thresholds
        self.processor.ignore_regions = config.ignore_regions
        self.outbox.set_destinations(destinations)
        for name, source in list(self._sources.items()):
            if source.config not in config.sources:
                self._sources.pop(name).stop()
                self.scheduler.discard_frames(name)
        self.health.set_config(config)

        new_sources = [
            SOURCE_CLASSES[source.kind](source, self._context)
            for source in config.sources
            if source.name not in self._sources
        ]
        network_sources = [source for source in new_sources if isinstance(source, NetworkSource)]
        delays_s = {
            source.name: index * min(MAX_START_SPACING_S, source.interval_s / len(network_sources))
            for index, source in enumerate(network_sources)
        }
        for source in new_sources:
            self._sources[source.name] = source
            source.start(delays_s.get(source.name, 0.0))

    def _reload_cameras_file(self) -> None:
        if self._cameras_file is None or not self._cameras_file.poll_for_change():
            return
        try:
            config = load_config(self._argument_config, self._cameras_file)
            destinations = create_destinations(config)
        except InputError as error:
            self.config_error = f"{error}. The previous settings stay in use"
            logger.warning("%s.", self.config_error)
            self.publish_event("error", self.config_error)
            return
        self.config_error = None
        logger.info("Reloaded %s.", self._cameras_file.path)
        self._apply_config(config, destinations)

    def _announce_camera(self, camera: str) -> None:
        logger.info("%s: threshold %.3f", camera, self.pipeline.get_threshold(camera))
        calibrated_cameras = sorted(self.pipeline.predictor.metadata.camera_thresholds)
        if calibrated_cameras and camera not in calibrated_cameras and camera not in self.pipeline.thresholds:
            nearest = difflib.get_close_matches(camera, calibrated_cameras, cutoff=0)
            logger.warning(
                "%s: the model has no threshold for this camera, so it gets the general one. Nearest names: %s",
                camera,
                ", ".join(nearest),
            )

    def _check_overload(self) -> None:
        skip_count = self.scheduler.count_recent_skips()
        if skip_count and not self.is_overloaded:
            cause = (
                f"frames arrive faster than the model judges them ({skip_count} skips within {OVERLOAD_WINDOW_S:g} s)"
            )
            self.publish_event("overload", cause)
        elif self.is_overloaded and not skip_count:
            self.publish_event("recovered", "every frame is judged again")
        self.is_overloaded = bool(skip_count)

    def _get_storage_error(self) -> str | None:
        store_error = self.store.error and f"{STORE_FILE}: {self.store.error}"
        cause = store_error or self.journal.error or self.archive.error
        return cause and f"cannot write to {self.output_directory}: {cause}"

    def _check_storage(self) -> None:
        if self.store.error:
            self.store.retry_commit()
        if self.journal.error:
            self.journal.flush_log()
        error = self._get_storage_error()
        if error and time.monotonic() >= self._storage_report_due_s:
            self._storage_report_due_s = time.monotonic() + STORAGE_REPORT_INTERVAL_S
            logger.warning("%s. Alarms are still delivered.", error)
            self.publish_event("error", error)


def _reserve_file_descriptors(source_count: int) -> None:
    """Raise the soft limit if it is too low for a network outage, in which every source holds a connection."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    required_count = BASE_DESCRIPTOR_COUNT + DESCRIPTORS_PER_SOURCE * source_count
    if soft_limit < required_count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(required_count, hard_limit), hard_limit))


def load_config(argument_config: WatchConfig, cameras_file: CamerasFile | None) -> WatchConfig:
    """Return the arguments' configuration with the file's. Raise InputError if it has no source."""
    config = argument_config.merge_with(cameras_file.load_config() if cameras_file else WatchConfig())
    if not config.sources:
        raise InputError(
            f"{cameras_file.path}: no camera has a source" if cameras_file else "give a SOURCE, or --cameras FILE"
        )
    if not any(source.names_cameras for source in config.sources):
        cameras = {source.name for source in config.sources}
        for camera in sorted({region.camera for region in config.ignore_regions if region.camera} - cameras):
            logger.warning("An ignore region is for %r, which is not the name of a source.", camera)
    return config
