"""Publication of events: once each to the outbox, to `events.jsonl` and to the caller of `watch`."""

import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from plumeforge.pipelines.monitoring.events import WatchEvent
from plumeforge.pipelines.monitoring.outbox import Outbox
from plumeforge.pipelines.monitoring.store import Change, StateStore

EVENTS_FILE = "events.jsonl"
UNLOGGED_COLLECTION = "unlogged"
TAIL_BYTES = 4_000_000


class EventJournal:
    """An event is committed to the store first. A restart therefore completes whatever SIGKILL interrupted."""

    def __init__(
        self, output_directory: Path, store: StateStore, outbox: Outbox, on_event: Callable[[WatchEvent], None]
    ) -> None:
        self.error: str | None = None
        """Why the last append to `events.jsonl` failed, until one succeeds."""
        self.event_counts: Counter[str] = Counter()
        self._path = output_directory / EVENTS_FILE
        self._store = store
        self._outbox = outbox
        self._on_event = on_event
        self._lock = threading.Lock()
        self._unlogged = dict(sorted(store.read_collection(UNLOGGED_COLLECTION).items()))
        self._needs_repair = True
        self.flush_log()

    def publish_events(self, events: Sequence[WatchEvent], changes: Sequence[Change] = ()) -> None:
        """Commit `events` in one transaction with the state `changes` that they result from, and send them on."""
        if not events:
            self._store.write_changes(changes)
            return
        with self._lock:
            start_ns = time.time_ns()
            lines = {str(start_ns + index): json.dumps(event).encode() + b"\n" for index, event in enumerate(events)}
            line_changes = [Change(UNLOGGED_COLLECTION, key, line) for key, line in lines.items()]
            self._outbox.commit_events(events, [*changes, *line_changes])
            self._unlogged |= lines
            self._append_unlogged()
            for event in events:
                self.event_counts[event["event"]] += 1
                self._on_event(event)

    def flush_log(self) -> None:
        """Append the events that an earlier failure, or an earlier process, left out of `events.jsonl`."""
        with self._lock:
            self._append_unlogged()

    def _append_unlogged(self) -> None:
        try:
            with self._path.open("a+b") as log:  # Opened each time, so that logrotate may move it.
                logged_lines = set()
                if self._needs_repair:
                    tail_offset = log.seek(max(log.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
                    tail = log.read()
                    log.truncate(tail_offset + tail.rfind(b"\n") + 1)  # Drop a partly written line.
                    logged_lines = set(tail.splitlines(keepends=True))
                log.write(b"".join(line for line in self._unlogged.values() if line not in logged_lines))
        except OSError as error:
            self.error = f"{EVENTS_FILE}: {error.strerror}"
            self._needs_repair = True
            return
        self._store.write_changes([Change(UNLOGGED_COLLECTION, key, None) for key in self._unlogged])
        self._unlogged.clear()
        self._needs_repair = False
        self.error = None
