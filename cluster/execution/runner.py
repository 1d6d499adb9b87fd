"""Running a graph of stages against a cache."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

from plumeforge.cluster.cache.locks import acquire_stage_lock
from plumeforge.cluster.cache.mirroring import mirror_remote_inputs
from plumeforge.cluster.cache.stages import (
    CHECKPOINT_FILE,
    MANIFEST_FILE,
    Stage,
    StageContext,
    StageUpdate,
    list_lost_files,
    read_metric_history,
    sort_topologically,
    write_manifest,
)
from plumeforge.cluster.console import ProgressCallback, show_progress
from plumeforge.cluster.execution.ray_compat import configure_ray_libraries, disable_auto_connect
from plumeforge.cluster.execution.resources import allocate_data_workers, allocate_training_workers, get_node_resources
from plumeforge.cluster.execution.scheduling import StageScheduler, run_in_daemon_thread
from plumeforge.cluster.execution.session import connect_to_cluster
from plumeforge.cluster.execution.trainers import train_on_ray
from plumeforge.cluster.settings import ComputeSettings
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import BLOB_FILE_SUFFIX

logger = logging.getLogger(__name__)

SHORT_KEY_LENGTH = 8
MAX_CONCURRENT_STAGES = 64
STAGES_PER_CPU = 2
CANCELLATION_TIMEOUT_S = 5


@dataclass
class StageRunner:
    """Runs each stage once its inputs exist, skipping those whose output is in `cache`."""

    cache: StoragePath
    compute: ComputeSettings = field(default_factory=ComputeSettings)
    in_process: bool = False
    """Run the stages one at a time in this process, without Ray Data or Ray Train."""
    on_stage_update: Callable[[StageUpdate], None] = lambda update: None
    """Called on the driver, never concurrently, when a stage starts, when its training progresses, and when it ends."""
    validation: StoragePath | None = None
    """Passed to each stage as `StageContext.validation`."""
    _seen_keys: set[str] = field(default_factory=set, init=False)
    _update_lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    def describe_stages(self, targets: Iterable[Stage]) -> list[str]:
        """Return one line for each stage that `targets` need: its cache status, abbreviated key and name."""
        lines = []
        for stage in sort_topologically(targets):
            status = "cached" if stage.is_finished(self.cache) else "to run"
            lines.append(f"{status}  {stage.key[:SHORT_KEY_LENGTH]}  {stage.name}")
        return lines

    def run(self, targets: Iterable[Stage]) -> None:
        """Run the unfinished stages among `targets` and their inputs. Ray starts only if there are any."""
        pending_stages = []
        for stage in sort_topologically(targets):
            if stage.is_finished(self.cache):
                if stage.key not in self._seen_keys:
                    logger.info("cached  %s", stage.name)
                self._notify_finished(stage)
            else:
                pending_stages.append(stage)
            self._seen_keys.add(stage.key)
        if self.in_process:
            with show_progress() as update_progress:
                for stage in pending_stages:
                    self._run_stage(stage, update_progress)
        elif pending_stages:
            connect_to_cluster(self.compute, self.cache)
            self._check_resources(pending_stages)
            with configure_ray_libraries(), show_progress() as update_progress:
                self._run_concurrently(pending_stages, update_progress)

    def _check_resources(self, stages: list[Stage]) -> None:
        """Raise InputError before any stage runs if the requested workers can never be scheduled."""
        nodes = get_node_resources()
        allocate_data_workers(self.compute, nodes, "preferred")
        if any(stage.trains for stage in stages):
            allocate_training_workers(self.compute, nodes)

    def _run_concurrently(self, stages: list[Stage], update_progress: ProgressCallback) -> None:
        scheduler = StageScheduler()
        job_counts = count_independent_trainings(stages)
        cpu_count = sum(node.cpus for node in get_node_resources())
        max_running_count = min(MAX_CONCURRENT_STAGES, STAGES_PER_CPU * cpu_count)
        waiting_stages = sorted(stages, key=lambda stage: not stage.trains)  # Training is the critical path.
        running_stages: dict[Future[None], Stage] = {}
        try:
            while waiting_stages or running_stages:
                unfinished_keys = {stage.key for stage in (*waiting_stages, *running_stages.values())}
                ready_stages = [
                    stage
                    for stage in waiting_stages
                    if unfinished_keys.isdisjoint(parent.key for parent in stage.parents)
                ]
                for stage in ready_stages[: max_running_count - len(running_stages)]:
                    waiting_stages.remove(stage)
                    run_stage = partial(self._run_stage, stage, update_progress, scheduler, job_counts.get(stage.key))
                    running_stages[run_in_daemon_thread(run_stage)] = stage
                for future in wait(running_stages, return_when=FIRST_COMPLETED).done:
                    del running_stages[future]
                    future.result()
        except BaseException:
            disable_auto_connect()
            scheduler.cancel_stages()
            wait(running_stages, CANCELLATION_TIMEOUT_S)
            raise

    def _run_stage(
        self,
        stage: Stage,
        update_progress: ProgressCallback,
        scheduler: StageScheduler | None = None,
        training_job_count: int | None = None,
    ) -> None:
        output_path = stage.get_output_path(self.cache)

        def report_progress(completed_count: int, total_count: int) -> None:
            context.raise_if_cancelled()
            update_progress(stage.name, completed_count, total_count)

        context = StageContext(
            output_path,
            self.compute,
            scheduler,
            report_progress=report_progress,
            publish_metric_history=lambda history: self._notify_update(StageUpdate(stage, output_path, history)),
            validation=self.validation,
        )
        with acquire_stage_lock(output_path), scheduler.hold_driver() if scheduler else nullcontext():
            # Another process may have finished the stage while this one waited for its lock.
            if not stage.is_finished(self.cache):
                _reopen_damaged_output(stage.name, output_path)
                self._notify_update(StageUpdate(stage, output_path))
                if training_job_count:
                    train_on_ray(stage, self.cache, context, training_job_count)
                else:
                    self._run_on_driver(stage, context)
        output_path.list_names()  # NFS would otherwise remember that the manifest was absent.
        logger.info("done    %s (%.0f s)", stage.name, (output_path / MANIFEST_FILE).read_json()["seconds"])
        self._notify_finished(stage)

    def _run_on_driver(self, stage: Stage, context: StageContext) -> None:
        start_time = time.time()
        arguments = stage.resolve_arguments(self.cache)
        with mirror_remote_inputs(arguments) if stage.trains else nullcontext(arguments) as arguments:
            summary = stage.function(context, **arguments)
        write_manifest(context.output_path, summary, start_time + sum(context.queue_times_s))
        if stage.trains:
            (context.output_path / CHECKPOINT_FILE).delete()

    def _notify_finished(self, stage: Stage) -> None:
        output_path = stage.get_output_path(self.cache)
        metric_history = read_metric_history(output_path) if stage.trains else []
        self._notify_update(StageUpdate(stage, output_path, metric_history, is_finished=True))

    def _notify_update(self, update: StageUpdate) -> None:
        with self._update_lock:
            self.on_stage_update(update)


def _reopen_damaged_output(stage_name: str, output_path: StoragePath) -> None:
    """If an unfinished stage has a manifest, delete it, and each shard whose blob file is lost."""
    manifest_path = output_path / MANIFEST_FILE
    if not manifest_path.exists():
        return
    lost_names = list_lost_files(output_path, output_path.list_names())
    logger.warning("%s: %d files are missing from %s, so it runs again", stage_name, len(lost_names), output_path)
    for name in lost_names:
        (output_path / name.removesuffix(BLOB_FILE_SUFFIX)).delete()
    manifest_path.delete()


def count_independent_trainings(stages: list[Stage]) -> dict[str, int]:
    """Return, by key, the number of training stages that can run beside each one, itself included."""
    ancestor_keys = {
        stage.key: {ancestor.key for ancestor in sort_topologically(stage.parents)} for stage in stages if stage.trains
    }
    return {
        key: sum(other not in ancestor_keys[key] and key not in ancestor_keys[other] for other in ancestor_keys)
        for key in ancestor_keys
    }
