"""The messages from a Ray Train run to the driver, which `fit` blocks until the run has ended."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from plumeforge.cluster.cache.stages import Metrics, StageContext


class TrainingChannel:
    """A queue on the driver's node. The workers and the controller get copies, through which they only send."""

    def __init__(self) -> None:
        import ray
        from ray.util.queue import Queue
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        strategy = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._queue = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": strategy})
        self._abort_run: Callable[[], Any] = lambda: None

    def send_abort_function(self, abort_run: Callable[[], Any]) -> None:
        """Give the driver the function with which `close` ends the run."""
        self._queue.put(("abort function", abort_run))

    def send_progress(self, step: int, step_count: int) -> None:
        """Send the arguments of the driver's `report_progress`."""
        self._queue.put(("progress", step, step_count))

    def send_metric_history(self, metric_history: list[Metrics]) -> None:
        """Send the argument of the driver's `publish_metric_history`."""
        self._queue.put(("metric history", metric_history))

    def deliver_messages(self, context: StageContext) -> None:
        """Pass the messages that have arrived to the callbacks of the driver's `context`."""
        for message in self._queue.get_nowait_batch(self._queue.size()):
            match message:
                case "abort function", abort_run:
                    self._abort_run = abort_run
                case "progress", step, step_count:
                    context.report_progress(step, step_count)
                case "metric history", metric_history:
                    context.publish_metric_history(metric_history)

    def close(self) -> None:
        """Abort the run unless it has ended. One that is still starting fails at its first message."""
        with suppress(Exception):  # After Ctrl-C, Ray may have shut down already, which also ends the run.
            self._abort_run()
            self._queue.shutdown(force=True)
