"""Running independent stages at the same time, each with its own reservation of the cluster's resources."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace

from plumeforge.cluster.execution.resources import WorkerAllocation, get_node_resources
from plumeforge.errors import ProcessingError


def run_in_daemon_thread[T](function: Callable[[], T]) -> Future[T]:
    """Start `function` on a daemon thread. An executor's thread would block the process's exit after Ctrl-C."""
    future: Future[T] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    return future


class StageScheduler:
    """Coordinates the threads of concurrent stages.

    Only one thread runs a stage's code at a time, so that code needn't be thread-safe. A thread lets the others run
    while it waits for its workers.
    """

    def __init__(self) -> None:
        self._condition = threading.Condition(threading.Lock())
        self._reservations: list[WorkerAllocation] = []
        self._cancellation = threading.Event()

    def cancel_stages(self) -> None:
        """Make `raise_if_cancelled` raise in every stage."""
        self._cancellation.set()

    def raise_if_cancelled(self) -> None:
        """Raise ProcessingError if another stage failed or the user interrupted the run."""
        if self._cancellation.is_set():
            raise ProcessingError("the stage was cancelled")

    @contextmanager
    def hold_driver(self) -> Iterator[None]:
        """Run the block while no other stage's code runs."""
        with self._condition:
            self.raise_if_cancelled()
            yield

    @contextmanager
    def reserve_workers(self, allocation: WorkerAllocation, *, is_elastic: bool) -> Iterator[float]:
        """Wait until `allocation` fits, then let other stages run during the block. Yields the seconds of waiting.

        Call it inside `hold_driver`. An elastic stage starts once half of its workers fit, and Ray adds the others as
        resources become free.
        """
        start_time = time.monotonic()
        required = replace(allocation, workers=math.ceil(allocation.workers / 2)) if is_elastic else allocation
        self._condition.wait_for(lambda: self._cancellation.is_set() or self._has_capacity(required))
        self.raise_if_cancelled()
        self._reservations.append(allocation)
        self._condition.release()
        try:
            yield time.monotonic() - start_time
        finally:
            self._condition.acquire()
            self._reservations.remove(allocation)
            self._condition.notify_all()

    def _has_capacity(self, allocation: WorkerAllocation) -> bool:
        if not self._reservations:
            return True
        nodes = get_node_resources()
        allocations = [allocation, *self._reservations]
        cpu_count = sum(item.workers * item.cpus for item in allocations)
        gpu_count = sum(item.workers * item.gpus for item in allocations) if allocation.gpus else 0
        return cpu_count <= sum(node.cpus for node in nodes) and gpu_count <= sum(node.gpus for node in nodes)
