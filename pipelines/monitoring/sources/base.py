"""The thread that every source runs in, and the polling loop of network cameras."""

import threading
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from plumeforge.errors import InputError
from plumeforge.pipelines.monitoring.config import DEFAULT_LIVE_INTERVAL_S, SourceConfig
from plumeforge.pipelines.monitoring.frames import CameraFrame, FrameContent
from plumeforge.pipelines.monitoring.health import HealthMonitor
from plumeforge.pipelines.monitoring.scheduler import FrameScheduler
from plumeforge.pipelines.monitoring.store import StateStore
from plumeforge.pipelines.monitoring.urls import SecretUrl

RETRY_INTERVAL_S = 15.0
# At a longer interval a stream is opened for each frame, which saves the bandwidth and the decoding in between.
MAX_OPEN_STREAM_INTERVAL_S = 10.0


class SourceError(Exception):
    """A source has no frame. `is_permanent` means that a retry is unlikely to help, as after HTTP 401."""

    def __init__(self, cause: str, *, is_permanent: bool = False) -> None:
        super().__init__(cause)
        self.is_permanent = is_permanent


@dataclass(frozen=True)
class SourceContext:
    scheduler: FrameScheduler
    health: HealthMonitor
    store: StateStore
    output_directory: Path
    once: bool


class FrameSource(ABC):
    def __init__(self, config: SourceConfig, context: SourceContext) -> None:
        self.name = config.name
        self.config = config
        self.context = context
        self.has_frames = False
        self.input_error: InputError | None = None
        """Invalid input, which is raised when all other sources have ended."""
        self._stop_event = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def is_finite(self) -> bool:
        return self.context.once

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @abstractmethod
    def produce_frames(self) -> None:
        """Submit frames until the source is stopped or, if it is finite, exhausted. Called again after an error."""

    def start(self, delay_s: float = 0.0) -> None:
        self._thread = threading.Thread(target=self._run_with_retries, args=(delay_s,), name=self.name, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stop_event.set()

    def join(self, timeout_s: float) -> None:
        if self._thread is not None:
            self._thread.join(timeout_s)

    def read_frame(self, frame: CameraFrame) -> FrameContent | None:
        return frame.content

    def retry_frame(self, frame: CameraFrame) -> bool:
        return False

    def release_frame(self, frame: CameraFrame) -> None:  # noqa: B027  Most sources keep no record of a frame.
        pass

    def _run_with_retries(self, delay_s: float) -> None:
        while not self._stop_event.wait(delay_s):
            try:
                self.produce_frames()
            except Exception as error:  # No fault of one source may end the others.
                if not self._stop_event.is_set():
                    is_permanent = isinstance(error, SourceError) and error.is_permanent
                    self.context.health.record_failure(
                        self.name, self._describe_error(error), is_permanent=is_permanent
                    )
            if self.is_finite and not self._stop_event.is_set():
                self.context.health.record_source_end(self.name, has_frames=self.has_frames)
                return
            delay_s = min(self.config.every_s or RETRY_INTERVAL_S, RETRY_INTERVAL_S)

    def _describe_error(self, error: Exception) -> str:
        cause = str(error) if isinstance(error, SourceError) else f"{type(error).__name__}: {error}"
        location = self.config.location
        return location.redact_secrets(cause) if isinstance(location, SecretUrl) else cause


class NetworkSource(FrameSource):
    """A camera that is asked for a frame every `interval_s`."""

    def __init__(self, config: SourceConfig, context: SourceContext) -> None:
        super().__init__(config, context)
        assert isinstance(config.location, SecretUrl)
        self.url = config.location
        self.interval_s = config.every_s or DEFAULT_LIVE_INTERVAL_S
        self._due_s: float | None = None

    @property
    def keeps_stream_open(self) -> bool:
        is_frequent = self.interval_s <= MAX_OPEN_STREAM_INTERVAL_S
        return is_frequent and not self.context.once and not self._stop_event.is_set()

    @property
    def is_frame_due(self) -> bool:
        return self._due_s is None or time.monotonic() >= self._due_s

    @abstractmethod
    def fetch_frames(self) -> None:
        """Connect, and call `submit_image` once, or for each frame that is due while `keeps_stream_open`."""

    def produce_frames(self) -> None:
        while not self._stop_event.is_set():
            self._due_s = self._due_s or time.monotonic()
            self.fetch_frames()
            if self.context.once:
                return
            self._stop_event.wait(self._due_s - time.monotonic())

    def submit_image(self, image_bytes: bytes) -> None:
        """Queue an encoded image as the camera's current frame."""
        self.schedule_next_frame()
        if self._stop_event.is_set():
            return
        self.has_frames = True
        self.context.health.record_arrival(self.name, self.name, is_new=True, interval_s=self.interval_s)
        frame = CameraFrame(self, self.name, time.time(), self.name, content=FrameContent(image_bytes))
        self.context.scheduler.submit_live(frame)

    def schedule_next_frame(self) -> None:
        """Advance by whole intervals, so that cameras which started at different times stay apart."""
        now_s = time.monotonic()
        due_s = self._due_s or now_s
        self._due_s = due_s + ((now_s - due_s) // self.interval_s + 1) * self.interval_s
