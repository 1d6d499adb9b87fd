"""Starting the first nodes of an autoscaling cluster, whose possible node types Ray doesn't publish."""

import time

from plumeforge.cluster.execution.ray_compat import has_autoscaler_reported, is_autoscaling, is_reported_infeasible
from plumeforge.cluster.execution.resources import (
    CapacityWatchdog,
    WorkerAllocation,
    count_schedulable_workers,
    get_node_resources,
    remember_live_nodes,
)
from plumeforge.cluster.settings import ComputeSettings

POLL_TIMEOUT_S = 1
FIRST_REPORT_TIMEOUT_S = 60


def _request_nodes(allocation: WorkerAllocation, timeout_s: float) -> None:
    """Wait until the autoscaler has added nodes for `allocation`, or has reported that it never can."""
    from ray.util import placement_group, remove_placement_group

    if count_schedulable_workers(get_node_resources(), allocation.cpus, allocation.gpus) >= allocation.workers:
        return
    bundle = {"CPU": allocation.cpus, "GPU": allocation.gpus} if allocation.gpus else {"CPU": float(allocation.cpus)}
    group = placement_group([bundle] * allocation.workers)
    first_report_deadline = time.monotonic() + FIRST_REPORT_TIMEOUT_S
    watchdog = CapacityWatchdog(timeout_s)
    try:
        while not group.wait(POLL_TIMEOUT_S):
            is_unanswered = time.monotonic() > first_report_deadline and not has_autoscaler_reported()
            if is_unanswered or is_reported_infeasible(group):
                return
            watchdog.check_capacity(allocation)
        remember_live_nodes()
    finally:
        remove_placement_group(group)


def start_first_nodes(compute: ComputeSettings) -> None:
    """On an autoscaling cluster, start nodes for one model's training workers: with GPUs, if the cluster has any.

    Workers are then allocated as if those nodes stayed, and pending work makes the autoscaler add more.
    """
    if not is_autoscaling():
        return
    worker_count = compute.workers or 1
    gpus_per_worker = 1 if compute.gpus_per_worker is None else compute.gpus_per_worker
    _request_nodes(WorkerAllocation(worker_count, 1, gpus_per_worker), compute.wait_s)
    _request_nodes(WorkerAllocation(worker_count, 1, 0), compute.wait_s)
    _request_nodes(WorkerAllocation(1, 1, compute.render_gpus or 0), compute.wait_s)
