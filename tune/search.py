"""The sweep command: search a recipe's keys on the val split with Ray Tune, then score the best trial on test, once."""

import logging
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import optuna
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from plumeforge.cluster.console import is_terminal_attached
from plumeforge.cluster.execution.environment import override_environment
from plumeforge.cluster.execution.resources import (
    allocate_training_workers,
    count_schedulable_workers,
    get_node_resources,
)
from plumeforge.cluster.execution.runner import StageRunner
from plumeforge.cluster.execution.session import connect_to_cluster
from plumeforge.cluster.settings import ComputeSettings
from plumeforge.cluster.storage import StoragePath
from plumeforge.errors import InputError, ProcessingError
from plumeforge.pipelines.commands.run import finish_study, open_run
from plumeforge.pipelines.outputs import OutputDirectory, resolve_cache_path
from plumeforge.pipelines.recipes.loading import format_recipe_yaml
from plumeforge.pipelines.recipes.schema import Recipe
from plumeforge.pipelines.studies.data_sources import DataSources
from plumeforge.pipelines.studies.result_types import StudyResults
from plumeforge.tune.planning import find_shared_stages, plan_trial, probe_search_space
from plumeforge.tune.records import TRIALS_FILE, TrialRecord
from plumeforge.tune.searcher import ResumableSearcher, is_complete
from plumeforge.tune.spaces import SweepSettings, load_sweep
from plumeforge.tune.trial import FINAL_RUNG, run_trial

logger = logging.getLogger(__name__)

BEST_RECIPE_FILE = "best.yaml"
ASHA_GRACE_RUNGS = 2
ASHA_REDUCTION_FACTOR = 2


def sweep(
    sweep: str | Path, out: str | Path, overrides: Iterable[str] = (), *, cache: str | Path | None = None
) -> StudyResults:
    """Run or resume a sweep, and return the contents of its `results.json`.

    Args:
        sweep: The name of a shipped sweep, or the path of a sweep's YAML file.
        out: The output directory.
        overrides: `key=value` strings, for the sweep's own settings or its recipe's.
        cache: A directory or `s3://` URI for stage outputs; by default, `cache` in `out`.
    """
    settings, fixed_values = load_sweep(sweep, overrides)
    output_directory = OutputDirectory(out, "sweep")
    output_path = StoragePath.parse(output_directory.path)
    cache_path = resolve_cache_path(cache, output_directory)
    sources = DataSources(skip=output_directory.path)
    planner = partial(plan_trial, settings, fixed_values.trials, sources)
    probe_plans = probe_search_space(settings, planner)
    base_plan = probe_plans[0]
    run_name = f"sweep {Path(sweep).stem}"

    with open_run(output_directory, run_name) as run, _silence_optuna():
        run.log_params({"sweep": settings.model_dump(mode="json")})
        runner = StageRunner(cache_path, base_plan.recipe.compute, on_stage_update=run.log_stage)
        runner.run(find_shared_stages(probe_plans))
        searcher = ResumableSearcher(settings, planner, base_plan, runner, output_path / TRIALS_FILE, run)
        if searcher.pending_numbers:
            _run_trials(settings, base_plan.recipe, searcher, cache_path, run_name)

        best_trial = _select_best_trial(searcher, settings.mode)
        logger.info("Best is trial %d: %s", best_trial["number"], best_trial["values"])
        best_plan = plan_trial(settings, fixed_values.winner, sources, best_trial["values"])
        (output_path / BEST_RECIPE_FILE).write(format_recipe_yaml(best_plan.recipe).encode())
        sweep_results = {
            "trials": searcher.records,
            "best_trial": best_trial["number"],
            "objective": settings.objective,
            "problems": sources.list_read_errors(),
        }
        return finish_study(best_plan.recipe, best_plan.study, cache_path, output_directory.path, run, sweep_results)


@contextmanager
def _silence_optuna() -> Iterator[None]:
    """Drop the INFO messages that Optuna would print on stderr."""
    original_verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(original_verbosity)


def create_asha_scheduler(records: list[TrialRecord]) -> ASHAScheduler:
    """Return a scheduler whose rungs hold the scores of the complete trials among `records`."""
    scheduler = ASHAScheduler(
        time_attr="rung",
        metric="objective",
        mode="max",
        max_t=FINAL_RUNG,
        grace_period=ASHA_GRACE_RUNGS,
        reduction_factor=ASHA_REDUCTION_FACTOR,
    )
    no_controller: Any = None
    for record in filter(is_complete, records):
        trial: Any = SimpleNamespace(trial_id=f"earlier-{record['number']}")
        scheduler.on_trial_add(no_controller, trial)
        for rung, score in enumerate(record.get("rungs", []), 1):
            scheduler.on_trial_result(no_controller, trial, {"rung": rung, "objective": score})
    return scheduler


class _TrialAllocation(NamedTuple):
    concurrency: int
    thread_count: int | None
    """None if a trial runs its stages on Ray workers, and not in its own process."""
    resources: dict[str, float]


def _allocate_trials(compute: ComputeSettings, max_concurrency: int) -> _TrialAllocation:
    nodes = get_node_resources()
    worker_allocation = allocate_training_workers(compute, nodes, job_count=max_concurrency)
    if (compute.workers or 1) > 1:
        # The trial only drives Ray Train. If it reserved a CPU, its workers might never be scheduled.
        return _TrialAllocation(concurrency=1, thread_count=None, resources={"memory": 1.0})
    concurrency = min(max_concurrency, count_schedulable_workers(nodes, 1, worker_allocation.gpus))
    cpu_count = worker_allocation.cpus
    return _TrialAllocation(concurrency, cpu_count, {"CPU": cpu_count, "GPU": worker_allocation.gpus})


def _run_trials(
    settings: SweepSettings, recipe: Recipe, searcher: ResumableSearcher, cache: StoragePath, name: str
) -> None:
    """Run the searcher's pending trials on Ray Tune."""
    connect_to_cluster(recipe.compute, cache)
    pending_count = len(searcher.pending_numbers)
    allocation = _allocate_trials(recipe.compute, min(pending_count, settings.concurrency or pending_count))
    uses_asha = settings.asha and recipe.study == "detection" and settings.objective != "delay"
    scheduler = create_asha_scheduler(searcher.records) if uses_asha else None
    trainable = partial(
        run_trial,
        cache=cache,
        objective=settings.objective,
        thread_count=allocation.thread_count,
        use_early_stopping=uses_asha,
    )
    tune_config = tune.TuneConfig(
        search_alg=searcher,
        scheduler=scheduler,
        num_samples=pending_count,
        max_concurrent_trials=allocation.concurrency,
        reuse_actors=True,
        trial_dirname_creator=lambda trial: trial.trial_id,
    )
    run_config = tune.RunConfig(
        name=f"{name.replace(' ', '-')}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}",
        storage_path=(cache / "ray-tune").path,
        storage_filesystem=cache.filesystem,
        verbose=1 if is_terminal_attached() else 0,  # Tune's tables go to the log file.
    )
    variables = {
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_DISABLE_SIGINT_HANDLER": "1",
        "TUNE_MAX_PENDING_TRIALS_PG": str(allocation.concurrency),
    }
    with override_environment(variables):
        trainable = tune.with_resources(trainable, tune.PlacementGroupFactory([allocation.resources]))
        param_space = settings.create_param_space()
        tune.Tuner(trainable, param_space=param_space, tune_config=tune_config, run_config=run_config).fit()
    if searcher.pending_numbers or any(record["status"] == "running" for record in searcher.records):
        raise KeyboardInterrupt  # Tune catches it and returns normally, but an incomplete sweep has no best trial.


def _select_best_trial(searcher: ResumableSearcher, mode: str) -> TrialRecord:
    """Return the finished trial with the best objective. If none finished, raise the first failed trial's error."""
    finished_trials = [record for record in searcher.records if record["status"] == "finished"]
    if finished_trials:
        return (max if mode == "max" else min)(finished_trials, key=lambda record: record["objective"])
    if not searcher.errors_by_number:
        raise InputError("no trial finished, because ASHA stopped them all; increase trials")
    number = min(searcher.errors_by_number)
    error = searcher.errors_by_number[number]
    error_class = InputError if isinstance(error, InputError) else ProcessingError
    raise error_class(f"no trial finished; trial {number} failed: {error}")
