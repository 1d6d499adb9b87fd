"""Generating a table on Ray Data, in shards that survive a killed run or a lost node."""

import logging
import math
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from plumeforge.cluster.cache.stages import StageContext
from plumeforge.cluster.execution.ray_compat import is_autoscaling, poll_during_execution
from plumeforge.cluster.execution.resources import CapacityWatchdog, GpuUse, allocate_data_workers, get_node_resources
from plumeforge.cluster.execution.worker_errors import REPORTED_ERRORS, WorkerError
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tables import Row, get_shard_name, write_shard

logger = logging.getLogger(__name__)

MAX_BLOCKS_PER_WORKER = 24

RowGenerator = Callable[[int], Iterable[Row]]
"""Returns the rows for one index."""


@lru_cache(maxsize=2)  # A worker may alternate between two concurrent stages.
def _get_cached_row_generator(factory_ref: Any) -> Any:
    """Call the factory behind the Ray object reference `factory_ref`, once per worker process."""
    import ray

    return ray.get(factory_ref)()


@dataclass(frozen=True)
class _ShardWriter:
    directory: StoragePath
    index_count: int
    shard_size: int

    def __call__(self, generate_rows: RowGenerator, shard_index: int) -> str:
        """Generate and write one shard, and return a log line with its start and end as Unix times."""
        start_time = time.time()
        first_index = shard_index * self.shard_size
        indices = range(first_index, min(first_index + self.shard_size, self.index_count))
        write_shard(self.directory, shard_index, (row for index in indices for row in generate_rows(index)))
        return f"{self.directory / get_shard_name(shard_index)}: busy from {start_time:.2f} to {time.time():.2f}"


def map_rows(
    context: StageContext,
    create_generator: Callable[[], RowGenerator],
    count: int,
    shard_size: int,
    *,
    gpu_use: GpuUse = "none",
) -> None:
    """Write the rows for indices 0 to `count - 1` to `context.output_path`, `shard_size` indices to a shard.

    Each worker calls `create_generator` once. A generator's rows must depend only on the index, because shards are
    retried and run in any order. Shards that exist already are skipped.
    """
    shard_count = math.ceil(count / shard_size)
    existing_names = set(context.output_path.list_names())
    missing_shards = [index for index in range(shard_count) if get_shard_name(index) not in existing_names]
    if not missing_shards:
        return

    shard_writer = _ShardWriter(context.output_path, count, shard_size)
    if context.scheduler is None:
        generate_rows = create_generator()
        log_lines: Generator[str] = (shard_writer(generate_rows, index) for index in missing_shards)
    else:
        log_lines = _write_shards_on_ray(context, shard_writer, create_generator, missing_shards, gpu_use)

    completed_count = shard_count - len(missing_shards)
    with closing(log_lines):
        for log_line in log_lines:
            logger.debug("%s", log_line)
            completed_count += 1
            context.report_progress(min(completed_count * shard_size, count), count)


def _write_shards_on_ray(
    context: StageContext,
    shard_writer: _ShardWriter,
    create_generator: Callable[[], RowGenerator],
    shard_indices: list[int],
    gpu_use: GpuUse,
) -> Generator[str]:
    """Yield each shard's log line when the shard is complete."""
    import ray.data

    assert context.scheduler
    allocation = allocate_data_workers(context.compute, get_node_resources(), gpu_use)
    worker_count = min(allocation.workers, len(shard_indices))
    allocation = replace(allocation, workers=worker_count)
    pool_size = worker_count
    if is_autoscaling():  # Ray Data asks for more nodes while the pool has room.
        pool_size = min(len(shard_indices), context.compute.data_workers or len(shard_indices))
    factory_ref = ray.put(create_generator)

    def run_shard_task(task: Row) -> Row:
        try:
            return {"log_line": shard_writer(_get_cached_row_generator(factory_ref), int(task["item"])), "error": ""}
        except REPORTED_ERRORS as error:
            return {"log_line": "", "error": WorkerError.from_exception(error).model_dump_json()}

    class ShardActor:
        def __call__(self, task: Row) -> Row:
            return run_shard_task(task)

    # Tasks reuse processes whose imports are done, but Ray ends a process after each GPU task, so GPUs need actors.
    map_function: Callable[..., object] = run_shard_task
    strategy = ray.data.TaskPoolStrategy(size=pool_size)
    if allocation.gpus:
        map_function = ShardActor
        strategy = ray.data.ActorPoolStrategy(min_size=1, max_size=pool_size, initial_size=worker_count)

    # `from_items` has no read task, which could wait indefinitely behind a pool that holds every CPU.
    block_count = min(len(shard_indices), MAX_BLOCKS_PER_WORKER * pool_size)
    tasks = ray.data.from_items(shard_indices, override_num_blocks=block_count)
    results = tasks.map(map_function, compute=strategy, num_cpus=1, num_gpus=allocation.gpus)
    watchdog = CapacityWatchdog(context.compute.wait_s)

    def check_execution() -> None:
        context.raise_if_cancelled()
        watchdog.check_capacity(allocation, is_elastic=True)

    with (
        context.scheduler.reserve_workers(allocation, is_elastic=True) as queue_time_s,
        poll_during_execution(results, check_execution),
    ):
        context.queue_times_s.append(queue_time_s)
        for result in results.iter_rows():
            if result["error"]:
                raise WorkerError.model_validate_json(result["error"]).to_exception()
            yield result["log_line"]
