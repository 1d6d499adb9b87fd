"""The training loop of every learner: devices, checkpoints, resumption, validation and metric logging."""

import io
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from plumeforge.cluster.cache.stages import CHECKPOINT_FILE, Metrics, StageContext, write_metric_history
from plumeforge.cluster.settings import ScheduleSettings
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.training.batches import Sampler, prefetch_examples, stack_examples
from plumeforge.cluster.training.distributed import get_rank_and_world_size
from plumeforge.cluster.training.step import Learner, TrainStepRunner, has_fast_bfloat16
from plumeforge.errors import InputError

LOG_POINT_COUNT = 48
# These divide LOG_POINT_COUNT, so each of their steps is a logging step.
VALIDATION_COUNT = 4
REPORT_COUNT = 12  # A report to Ray Train blocks until its controller has taken the previous one.
STEP_SEED_STRIDE = 1_000_003  # Separates the per-step seeds of runs with consecutive seeds.

type ValidationHook[BatchT: NamedTuple] = Callable[[TrainStepRunner[BatchT], int], Metrics]


def get_local_device() -> torch.device:
    """Return this worker's device. Ray exposes only the worker's own GPUs, and Ray Train selects among them."""
    # With its index, since each thread has its own current GPU.
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def get_evenly_spaced_steps(step_count: int, count: int) -> set[int]:
    """Return up to `count` evenly spaced steps from 1 to `step_count`, including the last."""
    return {math.ceil(step_count * index / count) for index in range(1, count + 1)}


def _shard_example_indices(schedule: ScheduleSettings, completed_steps: int) -> Iterator[range]:
    """Yield this worker's part of the global batch's example indices, for each remaining step."""
    rank, world_size = get_rank_and_world_size()
    for step in range(completed_steps, schedule.steps):
        yield range(step * schedule.batch + rank, (step + 1) * schedule.batch, world_size)


def _create_weight_average(networks: torch.nn.Module, schedule: ScheduleSettings) -> AveragedModel | None:
    """Return an exponential moving average of the weights and batch statistics, if `schedule` asks for one."""
    if not schedule.averaging:
        return None
    decay = math.exp(-1 / (schedule.averaging * schedule.steps))
    return AveragedModel(networks, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True)


def _load_checkpoint(path: StoragePath, runner: TrainStepRunner, average: AveragedModel | None) -> list[Metrics]:
    """Restore the networks and optimisers from `path`, and return the metric history."""
    state = torch.load(io.BytesIO(path.read()), map_location=runner.device, weights_only=True)
    runner.learner.networks.load_state_dict(state["networks"])
    if average:
        average.load_state_dict(state["average"])
    for name, optimiser in runner.optimisers.items():
        optimiser.load_state_dict(state["optimisers"][name])
    return state["metric_history"]


def _save_checkpoint(
    path: StoragePath, runner: TrainStepRunner, average: AveragedModel | None, metric_history: list[Metrics]
) -> None:
    state = {
        "networks": runner.learner.networks.state_dict(),
        "average": average.state_dict() if average else None,
        "optimisers": {name: optimiser.state_dict() for name, optimiser in runner.optimisers.items()},
        "metric_history": metric_history,
    }
    buffer = io.BytesIO()
    torch.save(state, buffer)
    path.write(buffer.getvalue())


def run_training_loop[ExampleT, BatchT: NamedTuple](
    context: StageContext,
    learner: Learner[BatchT],
    sampler: Sampler[ExampleT],
    schedule: ScheduleSettings,
    seed: int,
    *,
    learning_rate_key: str,
    collate_examples: Callable[[list[ExampleT]], BatchT] = stack_examples,
    validation_hook: ValidationHook[BatchT] | None = None,
) -> bool:
    """Train `learner` to the end of `schedule`, resuming from a checkpoint in `context.output_path` if there is one.

    Args:
        learning_rate_key: The recipe key that the error names if training diverges.
        collate_examples: Makes a batch of the examples that `sampler` draws. It runs on the training thread.
        validation_hook: Called with the step runner and the step, `VALIDATION_COUNT` times, on the primary worker and
            in evaluation mode. The metrics that it returns join the metric history.

    Returns:
        Whether this is the primary worker, which should save the result.
    """
    rank, world_size = get_rank_and_world_size()
    is_primary = rank == 0
    device = get_local_device()
    mixed_precision = has_fast_bfloat16(device) if schedule.precision == "auto" else schedule.precision == "bf16"
    shard_fraction = len(range(rank, schedule.batch, world_size)) / schedule.batch
    runner = TrainStepRunner(learner, device, mixed_precision=mixed_precision, loss_weight=shard_fraction * world_size)
    average = _create_weight_average(learner.networks, schedule)

    checkpoint_path = context.checkpoint_path or context.output_path / CHECKPOINT_FILE
    metric_history = _load_checkpoint(checkpoint_path, runner, average) if checkpoint_path.exists() else []
    completed_steps = int(metric_history[-1]["step"]) if metric_history else 0
    logging_steps = get_evenly_spaced_steps(schedule.steps, LOG_POINT_COUNT)
    validation_steps = get_evenly_spaced_steps(schedule.steps, VALIDATION_COUNT)
    report_steps = get_evenly_spaced_steps(schedule.steps, REPORT_COUNT)
    batches = map(collate_examples, prefetch_examples(sampler, seed, _shard_example_indices(schedule, completed_steps)))
    last_checkpoint_time = last_logging_time = time.monotonic()

    learner.networks.train()
    for step, batch in enumerate(batches, completed_steps + 1):
        torch.manual_seed(seed * STEP_SEED_STRIDE + step)
        losses = runner.run_step(batch, progress=(step - 1) / schedule.steps)
        if average:
            average.update_parameters(learner.networks)
        is_checkpoint_due = time.monotonic() - last_checkpoint_time > context.compute.checkpoint_s
        if not is_primary and step in report_steps:
            context.report_metrics({})
        if not is_primary or not (is_checkpoint_due or step in logging_steps):
            continue

        metrics = {name: float(loss) for name, loss in losses.items()}
        if not all(map(math.isfinite, metrics.values())):
            raise InputError(f"training diverged at step {step} with losses {metrics}; lower {learning_rate_key}")
        logging_time = time.monotonic()  # Reading the losses has waited for the device.
        interval_step_count = step - (metric_history[-1]["step"] if metric_history else 0)
        metrics["step_milliseconds"] = 1000 * (logging_time - last_logging_time) / interval_step_count
        last_logging_time = logging_time
        if validation_hook and step in validation_steps:
            learner.networks.eval()
            with torch.no_grad():
                metrics |= validation_hook(runner, step)
            learner.networks.train()
        if device.type == "cuda":
            metrics["gpu_memory_megabytes"] = torch.cuda.max_memory_reserved() / 1e6
        metric_history.append({"step": step, **metrics})
        if is_checkpoint_due:
            _save_checkpoint(checkpoint_path, runner, average, metric_history)
            last_checkpoint_time = time.monotonic()
        context.publish_metric_history(metric_history)
        context.report_progress(step, schedule.steps)
        if step in report_steps:
            context.report_metrics(metric_history[-1])
    if is_primary:
        write_metric_history(context.output_path, metric_history)
    if average:
        learner.networks.load_state_dict(average.module.state_dict())
    learner.networks.eval()
    return is_primary
