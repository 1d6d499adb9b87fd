"""The detection study: whether synthetic smoke helps, against controls that differ in nothing else."""

from plumeforge.cluster.cache.stages import Stage, define_stage, get_outputs
from plumeforge.errors import InputError
from plumeforge.models.detectors.base import Detector
from plumeforge.pipelines.evaluation.scoring import score_frames
from plumeforge.pipelines.plugins import hash_plugin, is_plugin_name
from plumeforge.pipelines.recipes.loading import validate_settings
from plumeforge.pipelines.recipes.schema import Recipe
from plumeforge.pipelines.recipes.training import DetectorSettings
from plumeforge.pipelines.studies.data_sources import SCORED_SPLITS, DataSources
from plumeforge.pipelines.studies.external_stages import create_weights_stages
from plumeforge.pipelines.studies.hold_out import create_untimed_copies
from plumeforge.pipelines.studies.ingestion import (
    check_splits_disjoint,
    create_frames_stage,
    create_optional_frames_stage,
)
from plumeforge.pipelines.studies.rendered import create_rendered_splits
from plumeforge.pipelines.studies.smoke import PaintedStages, SmokePlan
from plumeforge.pipelines.studies.study import CheckPlan, DataSplits, Study, TrainingRun, select_arms
from plumeforge.pipelines.synthesis.history_samples import CropGeometry, cut_real_samples
from plumeforge.pipelines.training.detection import check_detector, train_detector

COMPARISONS = [("mixed", "real+backgrounds"), ("mixed", "real"), ("generated", "real"), ("real+backgrounds", "real")]
SYNTHETIC_ARMS = {"generated", "mixed"}
UNUSED_SYNTHETIC_FRACTION = 0.5
"""Replaces `detector.synthetic_share` in arms with one kind of smoke, so that their keys don't depend on it."""


def _create_user_splits(recipe: Recipe, sources: DataSources, uses_history: bool) -> DataSplits:
    splits = sources.read_splits_with_held_out(recipe.data, recipe.threshold, uses_history=uses_history)
    train = splits["train"]
    for frame in train:
        if frame.label != "clear" and not frame.boxes:
            raise InputError(f"{recipe.data.train}: a detector needs boxes, but {frame.name} has only a class")
    has_boxes = any(frame.boxes for frame in train)
    train_clear = [frame for frame in train if frame.label == "clear"]
    held_out = splits["held_out"]
    if uses_history:
        held_out = held_out + create_untimed_copies(held_out)
    scored = {"held_out": held_out, "val": splits["val"], "test": splits["test"]} | sources.read_extra_sets(recipe.data)
    return DataSplits(
        train=[create_frames_stage("train", train)] if has_boxes else [],
        train_clear=create_optional_frames_stage("train's clear frames", train_clear),
        backgrounds=create_optional_frames_stage("backgrounds", splits["backgrounds"] + splits["negatives"]),
        scored={name: create_frames_stage(name, frames) for name, frames in scored.items() if frames},
        cameras=sources.list_background_cameras(recipe.data),
    )


def _create_translated_stage(recipe: Recipe, sources: DataSources, plan: SmokePlan) -> Stage:
    target = sources.read_frames(recipe.data, recipe.data.train)
    if recipe.translation.target == "smoke":
        target = [frame for frame in target if frame.label == "smoke"]
    if not target:
        raise InputError("translated frames need real images in data.train")
    return plan.create_translated_stage(create_frames_stage("CycleGAN's target", target))


def _create_painted_stages(recipe: Recipe, sources: DataSources, plan: SmokePlan, train: list[Stage]) -> PaintedStages:
    data = recipe.data
    masks = sources.read_frames(data, data.masks)
    test_masks = sources.read_frames(data, data.masks_test)
    check_splits_disjoint(("masks", masks), ("masks_test", test_masks), sites=False)
    for name in SCORED_SPLITS:
        check_splits_disjoint(("masks", masks), (name, sources.read_frames(data, getattr(data, name))), sites=True)
    test_masks_stage = create_frames_stage("test masks", test_masks) if test_masks else None
    return plan.create_painted_stages(create_optional_frames_stage("masks", masks), train, test_masks_stage)


def _create_synthetic_stages(recipe: Recipe, sources: DataSources, splits: DataSplits, plan: SmokePlan) -> list[Stage]:
    """Return one stage per generator. The painted generator also adds the set `traces` to `splits.scored`."""
    stages = []
    for generator in recipe.generators:
        if generator == "composited":
            stages.append(plan.composited)
        elif generator == "translated":
            stages.append(_create_translated_stage(recipe, sources, plan))
        elif is_plugin_name(generator):
            stages.append(plan.create_plugin_stage(generator))
        else:
            painted = _create_painted_stages(recipe, sources, plan, splits.train)
            stages.append(painted.frames)
            splits.scored["traces"] = painted.traces
    return stages


def _get_real_sets_by_arm(splits: DataSplits) -> dict[str, list[Stage]]:
    """Return the non-synthetic training sets of every arm that the data allows."""
    clear = splits.train_clear + splits.backgrounds
    if not splits.train and not clear:
        raise InputError("there are no frames: set data.backgrounds to a directory of clear frames")
    sets_by_arm = {}
    if splits.train:
        sets_by_arm["real"] = splits.train
    if splits.train and splits.backgrounds:
        sets_by_arm["real+backgrounds"] = splits.train + splits.backgrounds
    if clear:
        sets_by_arm["generated"] = clear
    if splits.train and clear:
        sets_by_arm["mixed"] = splits.train + splits.backgrounds
    return sets_by_arm


def _create_real_sample_stages(
    sets_by_arm: dict[str, list[Stage]], geometry: CropGeometry, seed: int
) -> dict[str, list[Stage]]:
    """Return the stages that cut every arm's real frames into samples with history."""
    stages_by_arm = {
        arm: [
            define_stage(f"cut samples ({frames.name})", cut_real_samples)(
                geometry=geometry, seed=seed, frames=frames.output
            )
            for frames in frame_sets
        ]
        for arm, frame_sets in sets_by_arm.items()
    }
    return stages_by_arm | {"generated": []}  # Its synthetic samples include the clear ones.


def _create_training_run(arm_name: str, seed: int, model: Stage, scored: dict[str, Stage]) -> TrainingRun:
    scores = {}
    for set_name, frames in scored.items():
        create_stage = define_stage(f"score {arm_name}, seed {seed} on {set_name}", score_frames)
        scores[set_name] = create_stage(model=model.output, frames=frames.output)
    return TrainingRun(seed, model, scores)


def get_detector_settings(recipe: Recipe) -> dict[str, DetectorSettings]:
    """Return the settings of `detector` and of every entry of `compare`, by the prefix of their arms' names.

    `history` is turned off where the model or the generators cannot provide it.
    """
    compared = {
        f"{name}/": validate_settings(DetectorSettings, recipe.detector.model_dump() | changes, f"compare.{name}")
        for name, changes in recipe.compare.items()
    }
    settings_by_prefix = {"": recipe.detector} | compared
    for prefix, settings in settings_by_prefix.items():
        if settings.history and not settings.can_use_history(recipe.generators):
            settings_by_prefix[prefix] = settings.model_copy(update={"history": False})
    return settings_by_prefix


def get_detector_weights_name(settings: DetectorSettings) -> str | None:
    """Return the name of an ultralytics model, or else of the backbone."""
    return settings.model if settings.model.endswith((".pt", ".yaml", ".yml")) else settings.trunk


def plan_detection(recipe: Recipe, sources: DataSources) -> Study:
    """Return the stages that train and score every arm, detector and seed of `recipe`."""
    settings_by_prefix = get_detector_settings(recipe)
    uses_history = any(settings.history for settings in settings_by_prefix.values())
    if recipe.data.rendered:
        splits = create_rendered_splits(recipe, uses_history)
    else:
        splits = _create_user_splits(recipe, sources, uses_history)
    real_sets_by_arm = _get_real_sets_by_arm(splits)
    arms = select_arms(recipe.arms, list(real_sets_by_arm))
    plan = SmokePlan(recipe, splits.train_clear + splits.backgrounds, other_cameras=splits.cameras)
    needs_synthesis = bool(SYNTHETIC_ARMS & set(arms))
    needs_frames = needs_synthesis and not all(settings.history for settings in settings_by_prefix.values())
    synthetic_frames = _create_synthetic_stages(recipe, sources, splits, plan) if needs_frames else []
    comparisons = [(arm, control) for arm, control in COMPARISONS if arm in arms and control in arms]

    study = Study(arms={}, sets=splits.scored, comparisons=[], report_stages=plan.report_stages)
    has_scored_smoke = any(name in splits.scored for name in SCORED_SPLITS)
    if recipe.check.frames and plan.backgrounds and (uses_history or not has_scored_smoke):
        held_out = [splits.scored["held_out"]] if "held_out" in splits.scored else []
        study.check = CheckPlan(plan.create_check_stage(held_out), splits.cameras)
    for prefix, recipe_settings in settings_by_prefix.items():
        settings = check_detector(recipe_settings)
        real_sets = real_sets_by_arm
        synthetic_sets = synthetic_frames
        if settings.history:
            geometry = CropGeometry(settings.input_px, settings.crop_px)
            real_sets = _create_real_sample_stages(real_sets_by_arm, geometry, recipe.seed)
            synthetic_sets = [plan.create_samples_stage(geometry)] if needs_synthesis else []
        unmixed_settings = settings.model_copy(update={"synthetic_share": UNUSED_SYNTHETIC_FRACTION})
        plugin_hash = hash_plugin(settings.model, Detector) if is_plugin_name(settings.model) else ""
        weights = create_weights_stages(get_detector_weights_name(settings))
        study.comparisons += [(prefix + arm, prefix + control) for arm, control in comparisons]
        for arm in arms:
            arm_name = prefix + arm
            scored = {name: frames for name, frames in splits.scored.items() if name != "traces" or arm != "real"}
            study.arms[arm_name] = []
            for seed in range(recipe.seed, recipe.seed + recipe.seeds):
                model = define_stage(
                    f"train {arm_name}, seed {seed}", train_detector, trains=True, external_input_hash=plugin_hash
                )(
                    settings=settings if arm == "mixed" else unmixed_settings,
                    seed=seed,
                    real=get_outputs(real_sets[arm]),
                    synthetic=get_outputs(synthetic_sets if arm in SYNTHETIC_ARMS else []),
                    weights=get_outputs(weights),
                )
                study.arms[arm_name].append(_create_training_run(arm_name, seed, model, scored))
    return study
