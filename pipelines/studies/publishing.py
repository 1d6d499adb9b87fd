"""A run's outputs: its models, `results.json` and `report.html`, all of which are also logged to MLflow."""

import re
import time
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np

from plumeforge.cluster.cache.hashing import hash_value
from plumeforge.cluster.cache.stages import Stage, read_summary, sort_topologically
from plumeforge.cluster.storage import StoragePath, check_format_version
from plumeforge.cluster.tracking.runs import MlflowRun
from plumeforge.errors import InputError
from plumeforge.pipelines.evaluation.frame_metrics import to_json_numbers
from plumeforge.pipelines.evaluation.scoring import load_trained_predictor
from plumeforge.pipelines.recipes.loading import format_recipe_yaml
from plumeforge.pipelines.recipes.schema import Recipe
from plumeforge.pipelines.serving.metadata import METADATA_FILE, NETWORK_FILE, ModelMetadata
from plumeforge.pipelines.serving.model_directory import write_model_directory
from plumeforge.pipelines.serving.weights import WEIGHTS_FILE
from plumeforge.pipelines.studies.check import evaluate_check
from plumeforge.pipelines.studies.ingestion import get_ingested_frames
from plumeforge.pipelines.studies.model_directory import ModelFiles, write_model, write_model_with_backup
from plumeforge.pipelines.studies.report import render_report
from plumeforge.pipelines.studies.result_types import RESULTS_FORMAT, ArmResults, StudyResults
from plumeforge.pipelines.studies.results import EvaluatedModel, summarise_study
from plumeforge.pipelines.studies.study import Study
from plumeforge.pipelines.studies.training_record import create_training_record

RESULTS_FILE = "results.json"
REPORT_FILE = "report.html"
RECIPE_FILE = "recipe.yaml"
TIMING_REPEAT_COUNT = 4

MLFLOW_MODEL_SOURCE = Path(__file__).parent.parent / "serving" / "mlflow_model.py"
MLFLOW_SIGNATURE = {
    "inputs": [
        {"name": "image", "type": "string", "required": False},
        {"name": "image_bytes", "type": "binary", "required": False},
        {"name": "camera", "type": "string", "required": False},
        {"name": "time", "type": "double", "required": False},
    ],
    "outputs": [
        {"name": "smoke", "type": "boolean"},
        {"name": "score", "type": "double"},
        {"name": "boxes", "type": "string"},
    ],
}


def check_results_format(out: Path) -> None:
    """Raise InputError if `out` holds the results of a later release, which a rerun would overwrite."""
    path = StoragePath.parse(out) / RESULTS_FILE
    if path.exists():
        try:
            version = path.read_json()["format"]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path}: not a Plumeforge results file ({error!r}); move or delete it") from error
        check_format_version(version, RESULTS_FORMAT, path)


def _create_model_files(model: EvaluatedModel, arm_name: str, recipe: Recipe, cache: StoragePath) -> ModelFiles:
    source = model.training.model.get_output_path(cache)
    training_frames = get_ingested_frames(sort_topologically([model.training.model]))
    metadata = ModelMetadata.read_file(source / NETWORK_FILE).replace_fields(
        **model.thresholds,
        arm=arm_name,
        seed=model.training.seed,
        trained_on=create_training_record(training_frames).model_dump(mode="json"),
        licences=recipe.data.licences,
        recipe=recipe.model_dump(mode="json"),
    )
    weights = (source / WEIGHTS_FILE).read()
    with TemporaryDirectory(prefix="plumeforge-") as directory:
        write_model_directory(StoragePath.parse(directory), metadata, {WEIGHTS_FILE: weights})
        return ModelFiles(weights, Path(directory, METADATA_FILE).read_bytes())


def _measure_latency_ms(model: StoragePath) -> float:
    """Return the shortest time that the network in `model` takes on one image of its input size."""
    predictor = load_trained_predictor(model)
    width, height = predictor.metadata.input_px
    image = np.zeros((height, width, 3), np.uint8)
    durations_s = []
    for _ in range(TIMING_REPEAT_COUNT):
        start_time = time.perf_counter()
        predictor.find_candidates(image)
        durations_s.append(time.perf_counter() - start_time)
    return round(1000 * min(durations_s), 1)


def _write_arm_models(
    arms: dict[str, list[EvaluatedModel]], results: StudyResults, recipe: Recipe, cache: StoragePath, out: Path
) -> None:
    """Write the model of every arm and seed under `out`, and add its path and latency to `results`."""
    latencies_ms: dict[str, float] = {}  # By architecture, which most arms have in common.
    for arm_name, models in arms.items():
        arm_results = results["arms"][arm_name]
        directory_name = re.sub(r"[^A-Za-z0-9+-]", "_", arm_name)
        for model, seed_results in zip(models, arm_results["seeds"], strict=True):
            seed_results["model"] = f"arms/{directory_name}/seed-{model.training.seed}"
            write_model(out / seed_results["model"], _create_model_files(model, arm_name, recipe, cache))

        first_model = models[0].training.model.get_output_path(cache)
        architecture = hash_value((first_model / NETWORK_FILE).read_json())
        if architecture not in latencies_ms:
            latencies_ms[architecture] = _measure_latency_ms(first_model)
        arm_results["model"] = arm_results["seeds"][0]["model"]
        arm_results["ms_per_image"] = latencies_ms[architecture]


def _get_set_metrics(arm_results: ArmResults, study: Study) -> dict[str, Any]:
    return {name: arm_results[name] for name in study.sets if name in arm_results}


def _log_arms(run: MlflowRun, study: Study, results: StudyResults, out: Path) -> None:
    """Log every arm as a child of `run`, and the best arm's metrics to `run` itself."""
    for arm_name, arm_results in results["arms"].items():
        child = run.create_child(arm_name, "arm")
        child.log_params({"arm": arm_name, **study.arms[arm_name][0].model.settings})
        child.log_metrics(_get_set_metrics(arm_results, study))
        child.log_model(out / arm_results["model"], MLFLOW_MODEL_SOURCE, MLFLOW_SIGNATURE)
        child.close()
    run.log_metrics(_get_set_metrics(results["arms"][results["best"]], study))


def _read_report_stages(stages: list[Stage], cache: StoragePath) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return the summaries of `stages` and the last image that they wrote, both by title."""
    summaries = {}
    images = {}
    for stage in stages:
        output_path = stage.get_output_path(cache)
        title = stage.name[0].upper() + stage.name[1:]
        summary = read_summary(output_path)
        if summary:
            summaries[title] = to_json_numbers(summary)
        image_names = [name for name in output_path.list_names() if name.endswith((".jpg", ".png"))]
        if image_names:
            images[title] = (output_path / image_names[-1]).read()
    return summaries, images


def publish_study(
    recipe: Recipe,
    study: Study,
    arms: dict[str, list[EvaluatedModel]],
    cache: StoragePath,
    out: Path,
    run: MlflowRun,
    extra: Mapping[str, Any],
) -> StudyResults:
    """Write the outputs of a study whose stages have all run to `out`, and return its results.

    `extra` holds the keys of StudyResults that only the caller knows: `problems`, and those of a sweep.
    """
    check_results_format(out)
    stage_summaries, stage_images = _read_report_stages(study.report_stages, cache)
    description = {
        "recipe": recipe.name,
        "study": recipe.study,
        "rendered": recipe.data.rendered,
        "sets": list(study.sets),
        "stages": stage_summaries,
    }
    results = cast(StudyResults, {**summarise_study(study, arms), **extra, **description})
    best_model = arms[results["best"]][0]
    check = evaluate_check(study.check, best_model, cache) if study.check else None
    if check:
        results["check"] = check.results
    recipe_yaml = format_recipe_yaml(recipe)

    directory = StoragePath.parse(out)
    (directory / RESULTS_FILE).delete()  # Written last, so its presence means that the other outputs are complete.
    (directory / RECIPE_FILE).write(recipe_yaml.encode())
    _write_arm_models(arms, results, recipe, cache, out)
    write_model_with_backup(out / "model", _create_model_files(best_model, results["best"], recipe, cache))
    _log_arms(run, study, results, out)
    (directory / REPORT_FILE).write(render_report(results, best_model, check, stage_images, recipe_yaml).encode())
    (directory / RESULTS_FILE).write_json(results)
    for name in (REPORT_FILE, RESULTS_FILE):
        run.log_artifact(name, (directory / name).read())
    return results
