"""`run`: execute a recipe, from input frames to model and report."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

from plumeforge.cluster.cache.stages import Stage
from plumeforge.cluster.execution.runner import StageRunner
from plumeforge.cluster.execution.session import open_ray_session
from plumeforge.cluster.storage import StoragePath
from plumeforge.cluster.tracking.runs import MlflowRun, start_run
from plumeforge.pipelines.commands.locking import lock_output_directory
from plumeforge.pipelines.outputs import OutputDirectory, resolve_cache_path
from plumeforge.pipelines.recipes.loading import format_recipe_yaml, load_recipe
from plumeforge.pipelines.recipes.schema import Recipe
from plumeforge.pipelines.studies.data_sources import DataSources
from plumeforge.pipelines.studies.planning import plan_study
from plumeforge.pipelines.studies.publishing import check_results_format, publish_study
from plumeforge.pipelines.studies.report import (
    CHECK_TITLE,
    format_check_conclusion,
    format_conclusion,
    get_report_title,
    list_calibration_warnings,
    opens_with_check,
)
from plumeforge.pipelines.studies.result_types import StudyResults
from plumeforge.pipelines.studies.results import evaluate_arms, select_saved_model
from plumeforge.pipelines.studies.study import Study

logger = logging.getLogger(__name__)

SUMMARY_METRICS = {"detection": ("Ra", "Rf", "Rm", "AP"), "classification": ("CD", "ED", "MD")}


class DryRunResults(TypedDict):
    stages: list[str]


@contextmanager
def open_run(output_directory: OutputDirectory, name: str) -> Iterator[MlflowRun]:
    """Lock the output directory, start an MLflow run called `name` and a Ray session, and yield the run."""
    check_results_format(output_directory.path)
    with (
        lock_output_directory(output_directory) as output_path,
        start_run(output_path, name) as mlflow_run,
        open_ray_session(),
    ):
        yield mlflow_run


def _list_final_stages(study: Study) -> list[Stage]:
    check_stages = [study.check.clips] if study.check else []
    return study.report_stages + study.get_scoring_stages(*study.sets) + check_stages


def _log_summary(recipe: Recipe, results: StudyResults, output_path: Path) -> None:
    split = results["scored_on"]
    if split:
        for arm_name, arm in results["arms"].items():
            metrics = {name: arm[split][name] for name in SUMMARY_METRICS[recipe.study]}
            columns = [f"{name} {value:5.1f}" for name, value in metrics.items() if value is not None]
            logger.info("%-24s %s  %s", arm_name, split, "  ".join(columns))
    if results["differences"] or not opens_with_check(results):
        logger.info("%s %s", get_report_title(results), " ".join(format_conclusion(results)))
    if "check" in results:
        logger.info("%s %s", CHECK_TITLE, " ".join(format_check_conclusion(results["check"])))
    if recipe.data.rendered:
        logger.info("The test images are rendered, so these metrics do not measure detection of real fires.")
    for warning in list_calibration_warnings(results):
        logger.warning("Calibration: %s", warning)
    logger.info("Report: %s", output_path / "report.html")
    logger.info("Model:  %s (%s)", output_path / "model", results["best"])


def finish_study(
    recipe: Recipe, study: Study, cache: StoragePath, output_path: Path, mlflow_run: MlflowRun, extra: Mapping[str, Any]
) -> StudyResults:
    """Run the stages that `cache` lacks, publish the study, and return its results with the entries of `extra`."""
    mlflow_run.log_params(recipe.model_dump(mode="json"))
    mlflow_run.log_artifact("recipe.yaml", format_recipe_yaml(recipe).encode())
    runner = StageRunner(cache, recipe.compute, on_stage_update=mlflow_run.log_stage)
    runner.run(_list_final_stages(study))
    arms = evaluate_arms(recipe, study, cache, list(study.sets))
    if study.check:
        runner.run([study.check.create_scoring_stage(select_saved_model(arms).training)])
    results = publish_study(recipe, study, arms, cache, output_path, mlflow_run, extra)
    _log_summary(recipe, results, output_path)
    return results


def run(
    recipe: str | Path,
    out: str | Path,
    overrides: Iterable[str] = (),
    *,
    cache: str | Path | None = None,
    dry_run: bool = False,
) -> StudyResults | DryRunResults:
    """Run or resume a recipe in the directory `out`, and return the contents of its `results.json`.

    `recipe` is a shipped recipe's name or a YAML file, and `overrides` are `key.path=value` strings. `cache` is a
    directory or s3:// URI, by default `out/cache`. With `dry_run`, nothing runs and the result's `stages` has one line
    per stage.
    """
    settings = load_recipe(recipe, overrides)
    output_directory = OutputDirectory(out, "run")
    cache_path = resolve_cache_path(cache, output_directory)
    sources = DataSources(skip=output_directory.path)
    study = plan_study(settings, sources)
    if dry_run:
        return {"stages": StageRunner(cache_path).describe_stages(_list_final_stages(study))}
    with open_run(output_directory, settings.name) as mlflow_run:
        extra = {"problems": sources.list_read_errors()}
        return finish_study(settings, study, cache_path, output_directory.path, mlflow_run, extra)
