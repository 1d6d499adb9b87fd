"""What `precision=auto` means on the hardware that will train."""

import os
from functools import cache

import torch

from plumeforge.cluster.execution.resources import CapacityWatchdog, allocate_training_workers, get_node_resources
from plumeforge.cluster.execution.session import connect_to_cluster, open_ray_session
from plumeforge.cluster.settings import ComputeSettings
from plumeforge.cluster.training.step import has_fast_bfloat16

POLL_TIMEOUT_S = 1


def _detect_local_precision(use_gpu: bool) -> str:
    device = torch.device("cuda" if use_gpu and torch.cuda.is_available() else "cpu")
    return "bf16" if has_fast_bfloat16(device) else "fp32"


@cache
def _detect_worker_precision(compute: ComputeSettings, address: str) -> str:
    import ray

    with open_ray_session():
        connect_to_cluster(compute, None)
        allocation = allocate_training_workers(compute, get_node_resources())
        task = ray.remote(num_cpus=1, num_gpus=allocation.gpus)(_detect_local_precision).remote(allocation.gpus > 0)
        watchdog = CapacityWatchdog(compute.wait_s)
        while not ray.wait([task], timeout=POLL_TIMEOUT_S)[0]:
            watchdog.check_capacity(allocation, is_elastic=True)
        return ray.get(task)


def detect_precision(compute: ComputeSettings) -> str:
    """Return "bf16" if a training worker's device has it without emulation, and else "fp32".

    On the cluster at `RAY_ADDRESS` a worker answers, for which an autoscaler may have to start a node.
    """
    if address := os.environ.get("RAY_ADDRESS"):
        return _detect_worker_precision(compute, address)
    return _detect_local_precision(use_gpu=compute.gpus_per_worker != 0)
