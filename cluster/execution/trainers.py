"""Running a training stage as a Ray Train run.

Ray Train's controller imports this module, and so does a fully cached run. Functions therefore import torch and Ray
where they need them.
"""

import logging
import re
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from plumeforge.cluster.cache.mirroring import mirror_remote_inputs
from plumeforge.cluster.cache.stages import (
    CHECKPOINT_FILE,
    Metrics,
    Stage,
    StageContext,
    write_manifest,
)
from plumeforge.cluster.execution.ray_compat import (
    create_abort_callback,
    create_torch_trainer,
    init_process_group,
    is_start_timeout,
)
from plumeforge.cluster.execution.resources import (
    CapacityWatchdog,
    WorkerAllocation,
    allocate_training_workers,
    get_node_resources,
)
from plumeforge.cluster.execution.scheduling import run_in_daemon_thread
from plumeforge.cluster.execution.training_channel import TrainingChannel
from plumeforge.cluster.execution.worker_errors import REPORTED_ERRORS, WorkerError
from plumeforge.cluster.settings import ComputeSettings
from plumeforge.cluster.storage import StoragePath
from plumeforge.errors import InputError, ProcessingError

logger = logging.getLogger(__name__)

MAX_RESTARTS = 3
PROGRESS_POLL_INTERVAL_S = 0.5


@dataclass(frozen=True)
class _TrainingTask:
    """What every worker of one attempt receives."""

    function: Callable[..., Any]
    arguments: dict[str, Any]
    output_path: StoragePath
    compute: ComputeSettings
    validation: StoragePath | None
    allocation: WorkerAllocation
    run_directory: StoragePath
    """Ray Train's directory for this stage, which holds the checkpoint."""
    channel: TrainingChannel

    def run_worker(self) -> None:
        """Run the stage's function on this worker's part of every batch."""
        import torch
        from ray.train import get_context

        torch.set_num_threads(self.allocation.cpus)
        rank = get_context().get_world_rank()
        if self.allocation.gpus:
            _select_gpu()
        if self.allocation.workers > 1:
            # NCCL rejects two workers on one GPU.
            init_process_group("nccl" if self.allocation.gpus >= 1 else "gloo", rank, self.allocation.workers)
        self._run_stage(is_primary=rank == 0)

    def _run_stage(self, *, is_primary: bool) -> None:
        from ray.train import Checkpoint, CheckpointUploadMode, report

        checkpoint_directory = self.run_directory / "checkpoint"
        checkpoint_path = checkpoint_directory / CHECKPOINT_FILE

        def report_metrics(metrics: Metrics) -> None:
            checkpoint = None
            if is_primary and checkpoint_path.exists():
                checkpoint = Checkpoint(checkpoint_directory.path, checkpoint_directory.filesystem)
            report(metrics, checkpoint, checkpoint_upload_mode=CheckpointUploadMode.NO_UPLOAD)

        context = StageContext(
            self.output_path,
            self.compute,
            report_progress=self.channel.send_progress,
            publish_metric_history=self.channel.send_metric_history,
            report_metrics=report_metrics,
            checkpoint_path=checkpoint_path,
            validation=self.validation,
        )
        start_time = time.time()
        with mirror_remote_inputs(self.arguments) as arguments:
            summary = self.function(context, **arguments)
        if is_primary:
            write_manifest(self.output_path, summary, start_time)


def _select_gpu() -> None:
    """Make this worker's GPU the current device, or raise ProcessingError if torch can't compute on it."""
    import torch
    from ray.train.torch import get_device

    try:
        torch.cuda.set_device(get_device())
        torch.ones(1, device="cuda").sum().item()
    except (RuntimeError, AssertionError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ProcessingError(
            f"Ray assigned a GPU that torch can't use ({cause}); run `plumeforge doctor` on that node, or set "
            "compute.gpus_per_worker=0 and compute.render_gpus=0"
        ) from error


def _run_attempt(task: _TrainingTask, context: StageContext, watchdog: CapacityWatchdog) -> None:
    """Run `task` once, and pass its messages to `context`. A crash raises Ray's TrainingFailedError."""
    from ray.train import FailureConfig, RunConfig, ScalingConfig, WorkerGroupError

    allocation = task.allocation
    trainer = create_torch_trainer(
        lambda: task.run_worker(),
        ScalingConfig(
            num_workers=allocation.workers,
            use_gpu=allocation.gpus > 0,
            resources_per_worker={"CPU": allocation.cpus, "GPU": allocation.gpus},
        ),
        RunConfig(
            name=task.run_directory.name,
            storage_path=task.run_directory.parent.path,
            storage_filesystem=task.run_directory.filesystem,
            # The caller retries instead, on the nodes that are left.
            failure_config=FailureConfig(max_failures=0, controller_failure_limit=0),
            callbacks=[create_abort_callback(task.channel.send_abort_function)],
        ),
    )
    fit_future = run_in_daemon_thread(trainer.fit)
    while not wait([fit_future], timeout=PROGRESS_POLL_INTERVAL_S).done:
        task.channel.deliver_messages(context)
        context.raise_if_cancelled()
        watchdog.check_capacity(allocation)
    task.channel.deliver_messages(context)
    if isinstance(failure := fit_future.exception(), WorkerGroupError):
        for error in failure.worker_failures.values():
            if isinstance(error, REPORTED_ERRORS):
                raise WorkerError.from_exception(error).to_exception()
    fit_future.result()


def train_on_ray(stage: Stage, cache: StoragePath, context: StageContext, job_count: int) -> None:
    """Run the training `stage`, which shares the cluster with `job_count - 1` others, and write its manifest.

    After a worker or node is lost, training restarts from the last checkpoint on the nodes that are left. A worker's
    InputError is raised here as InputError, and any other failure as ProcessingError.
    """
    from ray.train import TrainingFailedError

    assert context.scheduler
    run_directory = cache / "ray-train" / stage.key / re.sub(r"[^\w+]+", "-", stage.name or "train")
    watchdog = CapacityWatchdog(context.compute.wait_s)
    allocation = allocate_training_workers(context.compute, get_node_resources(), stage.batch_size, job_count)
    restart_count = 0
    while not stage.is_finished(cache):
        try:
            with context.scheduler.reserve_workers(allocation, is_elastic=False), closing(TrainingChannel()) as channel:
                task = _TrainingTask(
                    function=stage.function,
                    arguments=stage.resolve_arguments(cache),
                    output_path=context.output_path,
                    compute=context.compute,
                    validation=context.validation,
                    allocation=allocation,
                    run_directory=run_directory,
                    channel=channel,
                )
                _run_attempt(task, context, watchdog)
            break
        except TrainingFailedError as error:
            # The watchdog limits the wait for resources, so those attempts aren't counted.
            if not is_start_timeout(error):
                restart_count += 1
                if restart_count > MAX_RESTARTS:
                    raise ProcessingError(f"{stage.name} failed after {MAX_RESTARTS} restarts: {error}") from error
                logger.warning("%s: a worker failed, so training restarts from its last checkpoint", stage.name)
        with suppress(InputError):  # If the nodes that are left aren't enough, wait for others.
            allocation = allocate_training_workers(context.compute, get_node_resources(), stage.batch_size, job_count)
    run_directory.parent.delete_tree()
