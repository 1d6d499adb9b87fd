"""Workarounds for Ray 2.61, and every use of its private names. Recheck each one when Ray is upgraded.

Each function imports the Ray library that it needs: each takes up to seconds to load, and a cached run needs none.
"""

import logging
import os
import secrets
import socket
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from plumeforge.cluster.console import is_terminal_attached
from plumeforge.cluster.execution.environment import override_environment

TASK_POLL_TIMEOUT_S = 0.03

TRAIN_ENV_VARS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",  # Ray Train 2.61 notices that training ended only at a health check.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # It starts a process for notices that the training loop doesn't read.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "30",  # Then the workers are allocated again, on the present nodes.
}

_execution_checks: dict[str, Callable[[], None]] = {}


@contextmanager
def _override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    original_value = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original_value)


@contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """Make a `ray.init("local")` inside the block listen only on loopback and request no cloud metadata."""
    from ray._private import ray_constants, services

    def skip_api_server(*args: object, **kwargs: object) -> tuple[str, None]:
        return "", None

    with (
        # Ray 2.61 listens on the external address unless multi-node clusters are disabled. Child processes read the
        # variable, and this process has already read it into the constant.
        override_environment({ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}),
        _override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Ray 2.61's API server requests cloud metadata even with the dashboard and usage statistics disabled.
        _override_attribute(services, "start_api_server", skip_api_server),
    ):
        yield


def create_auth_token_file() -> None:
    """Write Ray's default token file if it is missing. Ray 2.61 would do the same, and announce it on stderr."""
    token_path = Path.home() / ".ray" / "auth_token"
    with suppress(OSError):  # The file exists, or Ray will report why it can't be written.
        token_path.parent.mkdir(mode=0o700, exist_ok=True)
        with NamedTemporaryFile(dir=token_path.parent, buffering=0) as file:
            file.write(secrets.token_hex(32).encode())
            token_path.hardlink_to(file.name)


def disable_auto_connect() -> None:
    """Stop a thread that outlives a cancelled run from starting a cluster with Ray's defaults at its next call."""
    from ray._private import auto_init_hook

    auto_init_hook.enable_auto_connect = False


def _read_cluster_status() -> Any:
    import ray
    from ray._raylet import GcsClient  # type: ignore[attr-defined]
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

    return GetClusterStatusReply.FromString(GcsClient(ray.get_runtime_context().gcs_address).get_cluster_status())


def is_autoscaling() -> bool:
    """Return whether the nodes have instance IDs, which the launcher and KubeRay set for an autoscaler (v2)."""
    return any(node.instance_id for node in _read_cluster_status().cluster_resource_state.node_states)


def has_autoscaler_reported() -> bool:
    """Return whether an autoscaler has reported on the cluster at least once."""
    return _read_cluster_status().autoscaling_state.last_seen_cluster_resource_state_version > 0


def is_reported_infeasible(group: Any) -> bool:
    """Return whether the autoscaler has found that no nodes that it may add can hold the placement `group`."""
    requests = _read_cluster_status().autoscaling_state.infeasible_gang_resource_requests
    return any(request.details.startswith(group.id.hex()) for request in requests)


@contextmanager
def configure_ray_libraries() -> Iterator[None]:
    """Configure the Ray Data datasets and the Ray Train runs that start inside the block, on any thread.

    Datasets schedule tasks promptly and draw no progress bars. Under the Python API they log only errors.
    """
    from ray.data import DataContext
    from ray.data._internal.execution import streaming_executor_state

    # Ray Data 2.61's logger has its own handlers and ignores `ray.init(logging_level=...)`. It even warns that
    # progress bars are disabled.
    data_logger = logging.getLogger("ray.data")
    original_level = data_logger.level
    if not is_terminal_attached():
        data_logger.setLevel(logging.ERROR)
    # The dashboard's Train page needs this. A cluster that Plumeforge starts has no dashboard.
    dashboard_variables = {"RAY_TRAIN_ENABLE_STATE_TRACKING": "1"} if os.environ.get("RAY_ADDRESS") else {}
    try:
        with (
            override_environment(TRAIN_ENV_VARS | dashboard_variables),
            _override_attribute(DataContext.get_current(), "enable_progress_bars", False),
            # While another task runs, Ray 2.61 leaves a free worker idle for two of these timeouts, 0.1 s by default.
            _override_attribute(streaming_executor_state, "WAIT_FOR_TASK_COMPLETION_TIMEOUT_S", TASK_POLL_TIMEOUT_S),
        ):
            yield
    finally:
        data_logger.setLevel(original_level)


def _run_execution_check(check_id: str) -> None:
    if check := _execution_checks.get(check_id):
        check()


@contextmanager
def poll_during_execution(dataset: Any, check: Callable[[], None]) -> Iterator[None]:
    """Call `check` repeatedly while `dataset` executes inside the block. An exception from it ends the execution.

    Ray Data 2.61 has no timeout and no way to cancel: a consumer waits for ever if no node can run a task.
    """
    from ray.data._internal.execution.execution_callback import ExecutionCallback

    check_id = uuid.uuid4().hex  # Workers receive the callback's class, and `check` can't be pickled.

    class PollingCallback(ExecutionCallback):
        def on_execution_step(self, executor: object) -> None:
            _run_execution_check(check_id)

    dataset.context.custom_execution_callback_classes = [PollingCallback]
    _execution_checks[check_id] = check
    try:
        yield
    finally:
        del _execution_checks[check_id]


def create_torch_trainer(train_function: Callable[[], None], scaling_config: Any, run_config: Any) -> Any:
    """Return a `TorchTrainer` whose workers have no process group until they call `init_process_group`."""
    from ray.train.backend import Backend, BackendConfig
    from ray.train.torch import TorchTrainer

    class NoProcessGroupBackend(Backend):
        share_cuda_visible_devices = True

    class NoProcessGroupConfig(BackendConfig):  # With a TorchConfig, the controller would import torch.
        backend = "none"

        @property
        def backend_cls(self) -> type[Backend]:
            return NoProcessGroupBackend

    config: Any = NoProcessGroupConfig()
    trainer = TorchTrainer(train_function, torch_config=config, scaling_config=scaling_config, run_config=run_config)
    # In Ray 2.61 each of these takes seconds to start. No datasets are passed, and a placement group is removed with
    # its job anyway.
    unused_names = {"DatasetsCallback", "PlacementGroupCleanerCallback"}
    callbacks = [item for item in trainer._create_default_callbacks() if type(item).__name__ not in unused_names]
    trainer._create_default_callbacks = lambda: callbacks
    return trainer


def create_abort_callback(send_abort_function: Callable[[Callable[[], Any]], None]) -> Any:
    """Return a callback that passes, from a run's controller, a function that aborts the run from any process.

    Ray Train 2.61 aborts a run only at SIGINT, and only if the main thread started it.
    """
    from ray.train.v2._internal.execution.callback import ControllerCallback

    class AbortCallback(ControllerCallback):
        def after_controller_start(self, train_run_context: object) -> None:
            import ray

            controller = ray.get_runtime_context().current_actor
            send_abort_function(lambda: controller.abort.remote())

    return AbortCallback()


def is_start_timeout(error: Exception) -> bool:
    """Return whether a Ray Train run failed with `error` because its workers' resources weren't free in time."""
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    return isinstance(getattr(error, "controller_failure", None), WorkerGroupStartupTimeoutError)


def init_process_group(backend: str, rank: int, world_size: int) -> None:
    """Join torch's process group from a Ray Train worker, through a store that listens only on the node's address.

    The store that Ray 2.61's `TorchTrainer` creates listens on every interface.
    """
    import torch.distributed as dist
    from ray.train.collective import broadcast_from_rank_zero
    from ray.util import get_node_ip_address

    address = None
    listener_fd = None
    if rank == 0:
        listener = socket.create_server((get_node_ip_address(), 0))
        address = listener.getsockname()
        listener_fd = listener.detach()
    host, port = broadcast_from_rank_zero(address)
    store = dist.TCPStore(host, port, world_size, is_master=rank == 0, master_listen_fd=listener_fd)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
