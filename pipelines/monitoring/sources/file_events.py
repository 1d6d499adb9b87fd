"""File events for a directory tree, in batches."""

import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer

from plumeforge.pipelines.datasets.file_index import is_image_path

logger = logging.getLogger(__name__)

# Files that are copied together arrive in any order. A batch ends at a pause, so that they can be sorted by time.
BATCH_PAUSE_S = 0.2
MAX_BATCH_DURATION_S = 1.0
EVENT_TYPES = [events.FileCreatedEvent, events.FileClosedEvent, events.FileMovedEvent, events.EventsLostEvent]


class FileEventListener(events.FileSystemEventHandler):
    """Calls `on_batch` with the relative paths of written images, and `on_loss` when any may have gone unreported."""

    def __init__(
        self, root: Path, excluded_directory: Path, on_batch: Callable[[set[str]], None], on_loss: Callable[[], None]
    ) -> None:
        self.has_events = False
        self._root = root.resolve()
        self._excluded_directory = excluded_directory
        self._on_batch = on_batch
        self._on_loss = on_loss
        self._observer = Observer()
        self._condition = threading.Condition()
        self._paths: set[str] = set()
        self._is_closed = False

    def __enter__(self) -> FileEventListener:
        try:
            self._observer.schedule(self, self._root, recursive=True, event_filter=EVENT_TYPES)
            self._observer.start()
        except OSError as error:
            logger.warning("%s: file events are unavailable (%s), so it is polled.", self._root, error.strerror)
        else:
            threading.Thread(target=self._deliver_batches, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._observer.stop()
        with self._condition:
            self._is_closed = True
            self._condition.notify()

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        if isinstance(event, events.EventsLostEvent):
            self._on_loss()
            return
        path = Path(os.fsdecode(event.dest_path or event.src_path))
        if not path.is_relative_to(self._excluded_directory) and is_image_path(self._root, path):
            self.has_events = True
            with self._condition:
                self._paths.add(str(path.relative_to(self._root)))
                self._condition.notify()

    def _deliver_batches(self) -> None:
        while paths := self._wait_for_batch():
            try:
                self._on_batch(paths)
            except Exception:  # The scan that follows meets the same fault, and reports it.
                self._on_loss()

    def _wait_for_batch(self) -> set[str]:
        """Return the next batch, which is empty once the listener is closed."""
        with self._condition:
            self._condition.wait_for(lambda: self._paths or self._is_closed)
            deadline_s = time.monotonic() + MAX_BATCH_DURATION_S
            while not self._is_closed and time.monotonic() < deadline_s and self._condition.wait(BATCH_PAUSE_S):
                pass
            paths = set() if self._is_closed else self._paths
            self._paths = set()
            return paths
