"""Connecting to an existing Ray cluster, or starting a private local one."""

import logging
import os
import signal
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from plumeforge import privacy
from plumeforge.cluster.console import is_terminal_attached
from plumeforge.cluster.execution.autoscaling import start_first_nodes
from plumeforge.cluster.execution.environment import override_environment
from plumeforge.cluster.execution.ray_compat import create_auth_token_file, restrict_to_loopback
from plumeforge.cluster.settings import ComputeSettings
from plumeforge.cluster.storage import StoragePath
from plumeforge.errors import InputError

OBJECT_STORE_BYTES = 2**29

WORKER_ENV_VARS = {
    # By default glibc returns each large tensor's memory to the kernel. Keeping it saves a fifth of a CPU step.
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",  # Otherwise a worker that asked for no GPU sees every GPU.
}
LOOPBACK_ENV_VARS = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


@contextmanager
def open_ray_session() -> Iterator[None]:
    """Shut down, on exit, a Ray connection that was opened inside the block. An earlier connection stays open."""
    was_connected = _is_connected()
    try:
        yield
    finally:
        if _is_connected() and not was_connected:
            sys.modules["ray"].shutdown()


def connect_to_cluster(compute: ComputeSettings, storage: StoragePath | None) -> None:
    """Join the cluster at `RAY_ADDRESS`, which `ray job submit` sets, or start a local one with `compute.cpus` CPUs.

    Does nothing if Ray is connected already. Raises InputError if a node of a joined cluster can't read `storage`.
    """
    if _is_connected():
        return
    if address := os.environ.get("RAY_ADDRESS"):
        _join_cluster(address)
        start_first_nodes(compute)
        if storage:
            _check_shared_storage(storage)
    else:
        _start_local_cluster(compute.cpus)


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _init_ray(address: str, **options: Any) -> None:
    """Call `ray.init`. Only the command line, which redirects them to a file, gets INFO records and worker output."""
    import ray

    is_verbose = is_terminal_attached()
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    ray.init(
        address, log_to_driver=is_verbose, logging_level=logging.INFO if is_verbose else logging.WARNING, **options
    )
    if signal.getsignal(signal.SIGTERM) is not sigterm_handler:  # With Ray's handler, the process would abort.
        signal.signal(signal.SIGTERM, sigterm_handler or signal.SIG_DFL)


def _join_cluster(address: str) -> None:
    telemetry_variables = {name: os.environ.get(name, value) for name, value in privacy.TELEMETRY_ENV_VARS.items()}
    try:
        with override_environment({"RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"}):
            _init_ray(address, runtime_env={"env_vars": telemetry_variables | WORKER_ENV_VARS})
    except ConnectionError as error:
        raise InputError(f"RAY_ADDRESS: no Ray cluster answers at {address} ({error})") from error


def _start_local_cluster(cpu_count: int | None) -> None:
    create_auth_token_file()
    # Ray's processes inherit these variables. glibc read its own when this process started, so it is unaffected.
    with override_environment(LOOPBACK_ENV_VARS | WORKER_ENV_VARS), restrict_to_loopback():
        _init_ray("local", num_cpus=cpu_count, include_dashboard=False, object_store_memory=OBJECT_STORE_BYTES)


def _check_shared_storage(storage: StoragePath) -> None:
    """Raise InputError unless every live node sees a file that the driver writes to `storage`."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    nodes = [node for node in ray.nodes() if node["Alive"]]
    probe_path = storage / f"probe-{uuid.uuid4().hex}"
    probe_path.write(b"")
    try:
        check_probe = ray.remote(num_cpus=0)(lambda: probe_path.exists())
        strategies = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in nodes]
        visibility = ray.get([check_probe.options(scheduling_strategy=strategy).remote() for strategy in strategies])
    finally:
        probe_path.delete()
    failed_nodes = [node["NodeName"] for node, is_visible in zip(nodes, visibility, strict=True) if not is_visible]
    if failed_nodes:
        raise InputError(
            f"{storage}: not visible on node {', '.join(failed_nodes)}; set --cache to a shared directory or s3:// URI"
        )
