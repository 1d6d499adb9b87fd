"""At-least-once delivery of events, from a queue that survives restarts. Each destination has its own thread."""

import json
import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from plumeforge.pipelines.monitoring.destinations import DeliveryError, Destination
from plumeforge.pipelines.monitoring.events import WatchEvent
from plumeforge.pipelines.monitoring.store import Change, StateStore

logger = logging.getLogger(__name__)

OUTBOX_COLLECTION = "outbox"
FIRST_BACKOFF_S = 0.5
MAX_BACKOFF_S = 30.0
MAX_REJECTION_BACKOFF_S = 300.0
MAX_RETRY_AFTER_S = 3600.0
# After this many failures an event yields its turn, in case the destination fails on that event alone.
ATTEMPTS_PER_TURN = 8
# Undelivered events other than alarms are dropped at this age. An alarm is never dropped.
STATUS_EVENT_LIFETIME_S = 86_400.0


class DestinationStatus(NamedTuple):
    label: str
    pending_count: int
    error: str | None


@dataclass(eq=False)
class _Entry:
    destination_key: str
    event: WatchEvent
    created_s: float
    failure_count: int = 0
    rejection_count: int = 0
    due_s: float = 0.0
    """On the monotonic clock."""

    @property
    def is_alarm(self) -> bool:
        return self.event["event"] == "alarm"

    def to_change(self, *, delete: bool = False) -> Change:
        value = json.dumps([self.destination_key, self.event, self.created_s]).encode()
        return Change(OUTBOX_COLLECTION, f"{self.destination_key}/{self.event['id']}", None if delete else value)


def compute_backoff(failure_count: int, max_backoff_s: float) -> float:
    """Return the seconds to wait after `failure_count` failures in a row."""
    return min(FIRST_BACKOFF_S * 2 ** min(failure_count - 1, 20), max_backoff_s)


class _DeliveryWorker(threading.Thread):
    """Sends one destination's entries: alarms first, and otherwise in order."""

    def __init__(self, destination: Destination, store: StateStore) -> None:
        super().__init__(name=destination.label, daemon=True)
        self.destination = destination
        self.entries: list[_Entry] = []
        self.error: str | None = None
        self.condition = threading.Condition()
        self._store = store
        self._is_stopped = False
        self._failure_count = 0
        self._backoff_until_s = 0.0
        self._retry_after_until_s = 0.0

    def add_entry(self, entry: _Entry) -> None:
        with self.condition:
            self.entries.append(entry)
            if entry.is_alarm:
                self._backoff_until_s = 0.0
            self.condition.notify_all()

    def stop(self) -> None:
        with self.condition:
            self._is_stopped = True
            self.condition.notify_all()

    def run(self) -> None:
        while (entry := self._wait_for_entry()) is not None:
            failure = None
            try:
                self.destination.send_event(entry.event)
            except DeliveryError as error:
                failure = error
            except Exception as error:  # A fault in a library must not end delivery. Its text could hold the URL.
                failure = DeliveryError(type(error).__name__)
            with self.condition:
                if self._is_stopped:
                    return
                if failure is None:
                    self._record_success(entry)
                else:
                    self._record_failure(entry, failure)
                self.condition.notify_all()

    def _wait_for_entry(self) -> _Entry | None:
        with self.condition:
            while not self._is_stopped:
                if not self.entries:
                    self.condition.wait()
                    continue
                now_s = time.monotonic()
                first_due_s = min(entry.due_s for entry in self.entries)
                delay_s = max(first_due_s, self._backoff_until_s, self._retry_after_until_s) - now_s
                if delay_s <= 0:
                    return min(
                        (entry for entry in self.entries if entry.due_s <= now_s),
                        key=lambda entry: (entry.failure_count // ATTEMPTS_PER_TURN, not entry.is_alarm),
                    )
                self.condition.wait(delay_s)
        return None

    def _record_success(self, delivered: _Entry) -> None:
        self.entries.remove(delivered)
        self._store.write_changes([delivered.to_change(delete=True)])
        if self.error is not None:
            logger.info("Delivery to %s works again.", self.destination.label)
        for entry in self.entries:
            entry.failure_count = 0
        self._failure_count = 0
        self.error = None

    def _record_failure(self, failed: _Entry, failure: DeliveryError) -> None:
        if str(failure) != self.error:
            logger.warning("Delivery to %s failed, and will be retried: %s", self.destination.label, failure)
        self.error = str(failure)
        now_s = time.monotonic()
        self._retry_after_until_s = now_s + min(failure.retry_after_s, MAX_RETRY_AFTER_S)
        if failure.is_rejection:
            failed.rejection_count += 1
            failed.due_s = now_s + compute_backoff(failed.rejection_count, MAX_REJECTION_BACKOFF_S)
        else:
            failed.failure_count += 1
            self._failure_count += 1
            self._backoff_until_s = now_s + compute_backoff(self._failure_count, MAX_BACKOFF_S)

        oldest_s = time.time() - STATUS_EVENT_LIFETIME_S
        expired = {entry for entry in self.entries if not entry.is_alarm and entry.created_s < oldest_s}
        self.entries = [entry for entry in self.entries if entry not in expired]
        self._store.write_changes([entry.to_change(delete=True) for entry in expired])


class Outbox:
    def __init__(self, store: StateStore) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._workers: dict[str, _DeliveryWorker] = {}

    def set_destinations(self, destinations: Sequence[Destination]) -> None:
        """Deliver to `destinations` from now on.

        What a removed destination had not received goes to the added ones of its kind: the URL was corrected.
        """
        destinations_by_key = {destination.key: destination for destination in destinations}
        with self._lock:
            for key in self._workers.keys() - destinations_by_key.keys():
                self._workers.pop(key).stop()
            added = {
                key: _DeliveryWorker(destination, self._store)
                for key, destination in destinations_by_key.items()
                if key not in self._workers
            }
            stored = [_Entry(*json.loads(value)) for value in self._store.read_collection(OUTBOX_COLLECTION).values()]
            for entry in sorted(stored, key=lambda entry: entry.created_s):
                if entry.destination_key in added:
                    added[entry.destination_key].add_entry(entry)
                elif entry.destination_key not in self._workers:
                    self._reassign_entry(entry, list(added.values()))
            for worker in added.values():
                worker.start()
            self._workers |= added

    def commit_events(self, events: Sequence[WatchEvent], changes: Sequence[Change]) -> None:
        """Queue `events` for every destination that accepts them, in one transaction with `changes`."""
        with self._lock:
            entries = [
                _Entry(key, event, time.time())
                for event in events
                for key, worker in self._workers.items()
                if worker.destination.accepts_event(event)
            ]
            has_alarm = any(event["event"] == "alarm" for event in events)
            self._store.write_changes([*changes, *(entry.to_change() for entry in entries)], sync=has_alarm)
            for entry in entries:
                self._workers[entry.destination_key].add_entry(entry)

    def list_statuses(self) -> list[DestinationStatus]:
        workers = list(self._workers.values())
        return [DestinationStatus(worker.destination.label, len(worker.entries), worker.error) for worker in workers]

    def wait_for_deliveries(self, timeout_s: float) -> None:
        """Return once every event is delivered, or after `timeout_s`."""
        deadline_s = time.monotonic() + timeout_s
        for worker in self._workers.values():
            with worker.condition:
                while worker.entries and time.monotonic() < deadline_s:
                    worker.condition.wait(deadline_s - time.monotonic())

    def close(self) -> None:
        """Stop delivering. The next run sends what remains."""
        for worker in self._workers.values():
            worker.stop()
        for status in self.list_statuses():
            if status.pending_count:
                logger.warning(
                    "%d events for %s are not delivered yet. The next run with this --out sends them.",
                    status.pending_count,
                    status.label,
                )

    def _reassign_entry(self, entry: _Entry, workers: Sequence[_DeliveryWorker]) -> None:
        for worker in workers:
            if entry.destination_key.startswith(f"{worker.destination.kind}:"):
                copy = _Entry(worker.destination.key, entry.event, entry.created_s)
                self._store.write_changes([entry.to_change(delete=True), copy.to_change()])
                worker.add_entry(copy)
