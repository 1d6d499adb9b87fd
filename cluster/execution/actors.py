"""Streaming tasks from the driver through a pool of Ray actors, each of which loads its model once."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ray

from plumeforge.cluster.execution.resources import CapacityWatchdog, GpuUse, allocate_data_workers, get_node_resources
from plumeforge.cluster.settings import ComputeSettings
from plumeforge.errors import ProcessingError

TASKS_PER_ACTOR = 2
MAX_ACTOR_RESTARTS = 3
POLL_TIMEOUT_S = 1


class _Worker:
    def __init__(self, create_function: Callable[[], Callable[[Any], Any]]):
        self._function = create_function()

    def signal_ready(self) -> None:
        pass

    def run_task(self, task: Any) -> Any:
        return self._function(task)


def map_on_actors[TaskT, ResultT](
    create_function: Callable[[], Callable[[TaskT], ResultT]],
    tasks: Iterable[TaskT],
    compute: ComputeSettings,
    gpu_use: GpuUse,
) -> Iterator[ResultT]:
    """Yield the result of each of `tasks`, in any order. Each actor calls `create_function` once.

    `tasks` is consumed only as fast as the actors work, and an actor gets none until it has started.
    """
    allocation = allocate_data_workers(compute, get_node_resources(), gpu_use)
    actor_class = ray.remote(
        num_cpus=1, num_gpus=allocation.gpus, max_restarts=MAX_ACTOR_RESTARTS, max_task_retries=MAX_ACTOR_RESTARTS
    )(_Worker)
    factory_ref = ray.put(create_function)
    actors: list[Any] = [actor_class.remote(factory_ref) for _ in range(allocation.workers)]
    starting = {actor.signal_ready.remote(): actor for actor in actors}
    running: dict[Any, Any] = {}
    free_slots: list[Any] = []
    pending_tasks = iter(tasks)
    next_task = next(pending_tasks, None)
    watchdog = CapacityWatchdog(compute.wait_s)
    try:
        while next_task is not None or running:
            watchdog.check_capacity(allocation, is_elastic=True)
            ready_refs, _ = ray.wait([*running, *starting], timeout=POLL_TIMEOUT_S)
            for ref in ready_refs:
                result = ray.get(ref)
                if ref in starting:
                    free_slots += [starting.pop(ref)] * TASKS_PER_ACTOR
                else:
                    free_slots.append(running.pop(ref))
                    yield result
            while free_slots and next_task is not None:
                actor = free_slots.pop()
                running[actor.run_task.remote(next_task)] = actor
                next_task = next(pending_tasks, None)
    except ray.exceptions.RayError as error:
        raise ProcessingError(f"a worker failed: {str(error).strip().splitlines()[-1]}") from error
    finally:
        for actor in actors:
            ray.kill(actor)
