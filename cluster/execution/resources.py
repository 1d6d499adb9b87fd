"""Allocating workers on the CPUs and GPUs of a cluster's nodes."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from plumeforge.cluster.settings import ComputeSettings
from plumeforge.errors import InputError, ProcessingError

logger = logging.getLogger(__name__)

DEFAULT_GPUS_PER_DATA_WORKER = 0.25
MIN_GPU_TO_CPU_WORKER_RATIO = 0.5
MAX_CPUS_PER_GPU_WORKER = 8
WATCHDOG_INTERVAL_S = 2

GpuUse = Literal["none", "optional", "preferred"]
"""Rendering and simulation run well on a core, so a GPU is "optional". For a network it is "preferred"."""


class NodeResources(NamedTuple):
    """The CPU and GPU counts that a node declares to Ray."""

    cpus: int
    gpus: float


@dataclass(frozen=True)
class WorkerAllocation:
    """A number of workers, and the CPUs and GPUs of each."""

    workers: int
    cpus: int
    gpus: float

    def __str__(self) -> str:
        return f"{self.workers} x ({self.cpus} CPUs, {self.gpus:g} GPUs)"


_restartable_nodes_by_cluster: dict[str, Counter[NodeResources]] = {}


def get_live_node_resources() -> list[NodeResources]:
    """Return the resources of every live node of the connected cluster."""
    import ray

    live_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [NodeResources(int(resources.get("CPU", 0)), resources.get("GPU", 0)) for resources in live_resources]


def _get_restartable_nodes() -> Counter[NodeResources]:
    import ray

    return _restartable_nodes_by_cluster.setdefault(ray.get_runtime_context().gcs_address, Counter())


def remember_live_nodes() -> None:
    """Record that the autoscaler can provide the live nodes again, after it has stopped them for being idle."""
    restartable_nodes = _get_restartable_nodes()
    restartable_nodes |= Counter(get_live_node_resources())


def get_node_resources() -> list[NodeResources]:
    """Return the resources of the live nodes, and of those that the autoscaler is known to provide on demand."""
    return list((_get_restartable_nodes() | Counter(get_live_node_resources())).elements())


def count_schedulable_workers(nodes: Sequence[NodeResources], cpus_per_worker: int, gpus_per_worker: float) -> int:
    """Return how many workers of this size can run on `nodes` at the same time."""
    worker_count = 0
    for node in nodes:
        capacity = node.cpus // cpus_per_worker
        if gpus_per_worker:
            capacity = min(capacity, int(node.gpus / gpus_per_worker))
        worker_count += capacity
    return worker_count


def allocate_training_workers(
    compute: ComputeSettings, nodes: Sequence[NodeResources], batch_size: int | None = None, job_count: int = 1
) -> WorkerAllocation:
    """Allocate the workers of one of `job_count` independent training jobs, which share `nodes` equally.

    Unless `compute.workers` is set, a job has one worker for each GPU of its part, or one worker without GPUs. It
    never has more workers than `batch_size`. Raises InputError if the workers can never be scheduled.
    """
    gpus_per_worker = compute.gpus_per_worker
    if gpus_per_worker is None:
        gpus_per_worker = min(1, int(max(node.gpus for node in nodes)))
    capacity = count_schedulable_workers(nodes, 1, gpus_per_worker)
    # Small networks use a second core poorly: two jobs in parallel finish 1.4 times as fast as in sequence.
    worker_count = compute.workers or (max(1, capacity // job_count) if gpus_per_worker else 1)
    if worker_count > capacity:
        request = f"compute.workers={worker_count} with 1 CPU and {gpus_per_worker:g} GPUs per worker"
        raise _make_unschedulable_error(request, nodes)
    worker_count = min(worker_count, batch_size or worker_count)

    total_worker_count = worker_count * min(job_count, capacity // worker_count)
    max_cpu_count = MAX_CPUS_PER_GPU_WORKER if gpus_per_worker else max(node.cpus for node in nodes)
    cpus_per_worker = max(
        cpu_count
        for cpu_count in range(1, max_cpu_count + 1)
        if count_schedulable_workers(nodes, cpu_count, gpus_per_worker) >= total_worker_count
    )
    return WorkerAllocation(worker_count, cpus_per_worker, gpus_per_worker)


def allocate_data_workers(
    compute: ComputeSettings, nodes: Sequence[NodeResources], gpu_use: GpuUse
) -> WorkerAllocation:
    """Allocate as many one-CPU workers as fit, up to `compute.data_workers`.

    A worker that can use a GPU gets `compute.render_gpus` of them. By default that is a quarter, unless the GPU is
    only "optional" and would leave over half of the CPUs without a worker.
    """

    def count_workers(gpus_per_worker: float) -> int:
        capacity = count_schedulable_workers(nodes, 1, gpus_per_worker)
        return min(capacity, compute.data_workers or capacity)

    gpus_per_worker = 0.0 if gpu_use == "none" else compute.render_gpus
    if gpus_per_worker is None:
        min_worker_count = MIN_GPU_TO_CPU_WORKER_RATIO * count_workers(0) if gpu_use == "optional" else 1
        has_enough_gpus = count_workers(DEFAULT_GPUS_PER_DATA_WORKER) >= max(1, min_worker_count)
        gpus_per_worker = DEFAULT_GPUS_PER_DATA_WORKER if has_enough_gpus else 0.0
    if not count_workers(gpus_per_worker):
        raise _make_unschedulable_error(f"a worker with 1 CPU and compute.render_gpus={gpus_per_worker:g}", nodes)
    return WorkerAllocation(count_workers(gpus_per_worker), 1, gpus_per_worker)


def _make_unschedulable_error(request: str, nodes: Sequence[NodeResources]) -> InputError:
    available = ", ".join(
        f"{node.cpus} CPUs and {node.gpus:g} GPUs" + (f" ({count} nodes)" if count > 1 else "")
        for node, count in Counter(nodes).items()
    )
    return InputError(f"{request} can never be scheduled: the cluster's nodes have {available}")


class CapacityWatchdog:
    """Reports workers that no live node can run, and gives up on them after `timeout_s`."""

    def __init__(self, timeout_s: float):
        self._timeout_s = timeout_s
        self._deadline: float | None = None
        self._next_check_time = 0.0

    def check_capacity(self, allocation: WorkerAllocation, *, is_elastic: bool = False) -> None:
        """Raise ProcessingError if `allocation` hasn't fitted in time. Of an elastic one, one worker is enough."""
        now = time.monotonic()
        if now < self._next_check_time:
            return
        self._next_check_time = now + WATCHDOG_INTERVAL_S
        required = replace(allocation, workers=1) if is_elastic else allocation
        if count_schedulable_workers(get_live_node_resources(), required.cpus, required.gpus) >= required.workers:
            self._deadline = None
        elif self._deadline is None:
            self._deadline = now + self._timeout_s
            logger.warning("Waiting up to %g s for nodes that can run %s", self._timeout_s, required)
        elif now > self._deadline:
            raise ProcessingError(
                f"no nodes could run {required} within compute.wait_s={self._timeout_s:g}; the same command resumes"
            )
