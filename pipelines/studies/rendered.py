"""The splits of `data.rendered`: rendered landscapes, with synthetic smoke that stands in for real smoke."""

from dataclasses import replace

from plumeforge.cluster.cache.stages import Stage, define_stage
from plumeforge.errors import InputError
from plumeforge.pipelines.recipes.schema import Recipe
from plumeforge.pipelines.studies.smoke import SmokePlan
from plumeforge.pipelines.studies.study import DataSplits
from plumeforge.pipelines.synthesis.rendered_footage import animate_landscapes
from plumeforge.pipelines.synthesis.wildland import render_wildland, select_frames

SPLIT_NAMES = ("train", "val", "test")
MIN_RENDERED_FRAMES = 3
STAND_IN_SEED_OFFSET = 10**6
STAND_IN_FRAMES_PER_SITE = 12
STAND_IN_SMOKE_FRACTION = 0.5

STAND_IN_CLIP_LENGTH = 6
STAND_IN_CLIPS_PER_SITE = {"train": 3, "val": 3, "test": 5}
STAND_IN_CLIP_SETTINGS = {"smoke_share": 1.0, "distractor_share": 0.7, "size": (0.08, 0.24), "contrast": 11}
"""Young, small plumes among weather, so that the arms can differ."""


def _create_stand_in_stage(recipe: Recipe, split_name: str, backgrounds: Stage, uses_history: bool) -> Stage:
    """Return frames that stand in for real smoke, from fires that the synthetic training set doesn't have."""
    site_count = recipe.wildland.sites // len(SPLIT_NAMES)
    synthesis: dict[str, object] = {
        "count": STAND_IN_FRAMES_PER_SITE * site_count,
        "smoke_share": STAND_IN_SMOKE_FRACTION,
    }
    if uses_history:
        synthesis = {"count": STAND_IN_CLIPS_PER_SITE[split_name] * site_count, **STAND_IN_CLIP_SETTINGS}
    changes = {
        "seed": recipe.seed + STAND_IN_SEED_OFFSET,
        "solver": recipe.solver.model_copy(update={"fires": max(1, recipe.solver.fires // len(SPLIT_NAMES))}),
        "render": recipe.render.model_copy(update={"library": None}),
        "synthesis": recipe.synthesis.model_copy(update=synthesis),
    }
    plan = SmokePlan(recipe.model_copy(update=changes), [backgrounds], "stand-in ")
    if uses_history:
        stage = plan.create_clips_stage(STAND_IN_CLIP_LENGTH, seed_offset=SPLIT_NAMES.index(split_name))
    else:
        stage = plan.composited
    return replace(stage, name=f"stand-in {split_name} frames")


def create_rendered_splits(recipe: Recipe, uses_history: bool) -> DataSplits:
    """Divide the rendered sites equally between train, val and test.

    With `uses_history`, each rendered frame becomes a day of footage, and a day of the val and test sites is held out.
    """
    settings = recipe.wildland
    if settings.sites < len(SPLIT_NAMES) or settings.frames < MIN_RENDERED_FRAMES:
        raise InputError(
            f"data.rendered needs wildland.sites >= {len(SPLIT_NAMES)} and wildland.frames >= "
            f"{MIN_RENDERED_FRAMES}; got {settings.sites} and {settings.frames}"
        )
    wildland = define_stage("render wildland", render_wildland)(settings=settings, seed=recipe.seed)

    def create_subset_stage(name: str, sites: range, frame_indices: range) -> Stage:
        names = [f"site-{site}/{index:04d}.jpg" for site in sites for index in frame_indices]
        stills = define_stage(f"pick {name}", select_frames)(names=names, frames=wildland.output)
        if not uses_history:
            return stills
        return define_stage(f"animate {name}", animate_landscapes)(
            seed=recipe.seed,
            adds_untimed_copies=name == "held_out",
            stills=stills.output,
            plumes=SmokePlan(recipe, []).plumes.output,
        )

    sites = range(settings.sites)
    frame_indices = range(settings.frames)
    val_start = settings.sites // len(SPLIT_NAMES)
    test_start = 2 * val_start
    train_clear = create_subset_stage("train's clear frames", sites[:val_start], frame_indices)
    val_clear = create_subset_stage("val sites", sites[val_start:test_start], frame_indices[-1:])
    test_clear = create_subset_stage("test sites", sites[test_start:], frame_indices[-1:])
    background_indices = frame_indices[:-1]
    scored = {}
    if uses_history:
        scored["held_out"] = create_subset_stage("held_out", sites[val_start:], background_indices[-1:])
        background_indices = background_indices[:-1]
    scored["val"] = _create_stand_in_stage(recipe, "val", val_clear, uses_history)
    scored["test"] = _create_stand_in_stage(recipe, "test", test_clear, uses_history)
    return DataSplits(
        train=[_create_stand_in_stage(recipe, "train", train_clear, uses_history)],
        train_clear=[train_clear],
        backgrounds=[create_subset_stage("backgrounds", sites[val_start:], background_indices)],
        scored=scored,
        cameras={f"site-{site}" for site in sites},
    )
