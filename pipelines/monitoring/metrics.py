"""The service's state in Prometheus's terms."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from plumeforge.pipelines.monitoring.service import WatchService


class _ServiceCollector(Collector):
    def __init__(self, service: WatchService) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_cameras()
        yield from self._collect_queues()
        events = CounterMetricFamily("plumeforge_events", "Events since the start.", labels=["event"])
        for kind, count in ({"alarm": 0} | dict(self._service.journal.event_counts)).items():
            events.add_metric([kind], count)
        yield events
        yield GaugeMetricFamily("plumeforge_healthy", "1 if /healthz passes.", value=not self._service.list_faults())

    def _collect_cameras(self) -> Iterator[Metric]:
        labels = ["camera"]
        up = GaugeMetricFamily("plumeforge_camera_up", "0 while the camera is dead.", labels=labels)
        dark = GaugeMetricFamily("plumeforge_camera_dark", "1 while it is too dark to judge.", labels=labels)
        score = GaugeMetricFamily("plumeforge_camera_score", "Best score in the latest frame.", labels=labels)
        judged = CounterMetricFamily("plumeforge_frames_judged", "Frames judged since the start.", labels=labels)
        for status in self._service.health.list_statuses():
            up.add_metric([status.name], status.dead_since_s is None)
            dark.add_metric([status.name], status.is_dark)
            score.add_metric([status.name], status.score)
            judged.add_metric([status.name], status.judged_count)
        yield from (up, dark, score, judged)

    def _collect_queues(self) -> Iterator[Metric]:
        scheduler = self._service.scheduler
        waiting = GaugeMetricFamily("plumeforge_frames_waiting", "Frames that wait for the model.", labels=["queue"])
        for queue, count in zip(("live", "backlog"), scheduler.count_frames(), strict=True):
            waiting.add_metric([queue], count)
        yield waiting
        yield CounterMetricFamily(
            "plumeforge_frames_skipped", "Times that a newer frame went first.", value=scheduler.skipped_count
        )
        pending_count = sum(status.pending_count for status in self._service.outbox.list_statuses())
        yield GaugeMetricFamily("plumeforge_deliveries_pending", "Events not yet delivered.", value=pending_count)


def create_registry(service: WatchService) -> CollectorRegistry:
    """Return a registry of the metrics of `service` and of this process."""
    registry = CollectorRegistry()
    registry.register(_ServiceCollector(service))
    registry.register(service.latency_histogram)
    ProcessCollector(registry=registry)
    return registry
