"""Mao et al.'s ablation: the separate contributions of pixel-level and feature-level adaptation."""

from functools import cached_property

from plumeforge.cluster.cache.stages import Stage, define_stage, get_outputs
from plumeforge.errors import InputError
from plumeforge.pipelines.evaluation.scoring import score_frames
from plumeforge.pipelines.recipes.schema import Recipe
from plumeforge.pipelines.studies.data_sources import SCORED_SPLITS, DataSources, drop_fire_only_frames
from plumeforge.pipelines.studies.external_stages import create_weights_stages
from plumeforge.pipelines.studies.ingestion import check_splits_disjoint, create_frames_stage
from plumeforge.pipelines.studies.smoke import SmokePlan
from plumeforge.pipelines.studies.study import Study, TrainingRun, select_arms
from plumeforge.pipelines.synthesis.wildland import render_wildland
from plumeforge.pipelines.training.classification import (
    adapt_classifier,
    check_classifier,
    pretrain_classifier,
    score_tokens,
)
from plumeforge.pipelines.training.tiles import augment_tiles, cut_tiles, cut_windows, embed_tiles, strip_labels

ARMS = ["source", "target", "pda", "coral", "adda", "adda+coral", "pda+adda+coral"]


class _ClassificationPlanner:
    """Creates the stages of the source and target domains, and of the classifiers trained on them."""

    def __init__(self, recipe: Recipe, sources: DataSources):
        self.recipe = recipe
        self.splits = sources.read_splits(recipe.data)
        self.user_source = drop_fire_only_frames(
            "domains.source", sources.read_frames(recipe.data, recipe.domains.source)
        )
        if not self.splits["train"] or not (self.splits["backgrounds"] or self.user_source):
            raise InputError("adaptation needs data.train, the target images, and data.backgrounds or domains.source")
        for name in SCORED_SPLITS:
            check_splits_disjoint(("domains.source", self.user_source), (name, self.splits[name]), sites=True)
        check_classifier(recipe.classifier)
        self.weights = create_weights_stages(recipe.classifier.trunk)
        self.backgrounds = create_frames_stage("backgrounds", self.splits["backgrounds"] + self.splits["negatives"])
        self.unlabelled_frames = create_frames_stage("the target, unlabelled", strip_labels(self.splits["train"]))
        wildland = define_stage("render wildland", render_wildland)(settings=recipe.wildland, seed=recipe.seed)
        self.smoke = SmokePlan(recipe, [wildland if recipe.domains.source_on == "wildland" else self.backgrounds])

    @cached_property
    def source(self) -> list[Stage]:
        if self.user_source:
            return [create_frames_stage("the source", self.user_source)]
        return self._create_tile_stages(self.smoke.composited)

    @cached_property
    def translated_source(self) -> list[Stage]:
        target = self.unlabelled_frames
        if self.recipe.translation.target == "smoke":
            smoke_frames = [frame for frame in self.splits["train"] if frame.label == "smoke"]
            target = create_frames_stage("the target's smoke", strip_labels(smoke_frames))
        return self._create_tile_stages(self.smoke.create_translated_stage(target))

    @cached_property
    def unlabelled_target(self) -> list[Stage]:
        return [self._augment_target(self.unlabelled_frames)]

    @cached_property
    def labelled_target(self) -> list[Stage]:
        """The pixels of `unlabelled_target` in the same order, so that both use the same tokens."""
        frames = sorted(self.splits["train"], key=lambda frame: frame.digest)
        return [self._augment_target(create_frames_stage("the target", frames))]

    def list_available_arms(self) -> list[str]:
        """Return the arms that the data allows."""
        arms = ARMS
        is_clear = [frame.label == "clear" for frame in self.splits["train"]]
        if all(is_clear) or not any(is_clear):
            arms = [arm for arm in arms if arm != "target"]
        if self.user_source:
            arms = [arm for arm in arms if "pda" not in arm]
        return arms

    def create_model_stage(self, arm: str, seed: int) -> Stage:
        """Return the last training stage of `arm`."""
        methods = arm.split("+")
        if arm == "target":
            pretraining_arm = "target"
            frames = self.labelled_target
        elif "pda" in methods:
            pretraining_arm = "pda"
            frames = self.translated_source
        else:
            pretraining_arm = "source"
            frames = self.source
        target_tokens = self._create_token_stages(self.unlabelled_target)
        tokens = target_tokens if arm == "target" else self._create_token_stages(frames)
        pretrained = define_stage(f"train {pretraining_arm}, seed {seed}", pretrain_classifier, trains=True)(
            settings=self.recipe.classifier,
            seed=seed,
            frames=get_outputs(frames),
            tokens=get_outputs(tokens),
            weights=get_outputs(self.weights),
        )
        if arm == pretraining_arm:
            return pretrained

        adaptation = self.recipe.adaptation
        if "coral" not in methods:
            adaptation = adaptation.model_copy(update={"coral_peak": 0.0, "coral_ramp": 1.0})
        if arm == "coral" and not adaptation.coral_peak:
            raise InputError("the coral arm needs adaptation.coral_peak above 0")
        return define_stage(f"train {arm}, seed {seed}", adapt_classifier, trains=True)(
            settings=adaptation,
            adversarial="adda" in methods,
            seed=seed,
            frames=get_outputs(frames),
            tokens=get_outputs(tokens),
            model=pretrained.output,
            target_frames=get_outputs(self.unlabelled_target),
            target_tokens=get_outputs(target_tokens),
        )

    def create_scoring_stage(self, name: str, model: Stage, frames: Stage) -> Stage:
        """Return the stage that scores `frames`, from their stored tokens if the backbone is frozen."""
        if not self.recipe.classifier.frozen:
            return define_stage(name, score_frames)(model=model.output, frames=frames.output)
        (tokens,) = self._create_token_stages([frames], exact=True)
        return define_stage(name, score_tokens)(model=model.output, frames=frames.output, tokens=tokens.output)

    def _create_token_stages(self, frame_stages: list[Stage], exact: bool = False) -> list[Stage]:
        """Return the stages that store a frozen backbone's features, or none if the backbone is trained."""
        classifier = self.recipe.classifier
        if not classifier.frozen:
            return []
        return [
            define_stage(f"embed ({frames.name})", embed_tiles)(
                trunk=classifier.trunk,
                size_px=classifier.size_px,
                exact=exact,
                frames=frames.output,
                weights=get_outputs(self.weights),
            )
            for frames in frame_stages
        ]

    def _create_tile_stages(self, synthetic_frames: Stage) -> list[Stage]:
        domains = self.recipe.domains
        synthetic_clear_count = round(domains.synthetic_clear_share * domains.source_tiles)
        if synthetic_clear_count and self.recipe.synthesis.has_only_smoke():
            raise InputError("domains.synthetic_clear_share needs clear frames; lower synthesis.smoke_share")
        parts = [
            (f"cut tiles of {synthetic_frames.name}", synthetic_frames, True, domains.source_tiles),
            (f"cut clear tiles of {synthetic_frames.name}", synthetic_frames, False, synthetic_clear_count),
            ("cut clear tiles", self.backgrounds, False, domains.source_tiles - synthetic_clear_count),
        ]
        return [
            define_stage(name, cut_tiles)(
                count=count, seed=self.recipe.seed, smoke=is_smoke, zoom=domains.zoom, frames=frames.output
            )
            for name, frames, is_smoke, count in parts
            if count
        ]

    def _augment_target(self, frames: Stage) -> Stage:
        count = self.recipe.domains.target_tiles
        if count <= len(self.splits["train"]):
            return frames
        return define_stage(f"augment ({frames.name})", augment_tiles)(
            count=count, seed=self.recipe.seed, frames=frames.output
        )


def plan_classification(recipe: Recipe, sources: DataSources) -> Study:
    """Return the stages that train and score every arm and seed of `recipe`."""
    planner = _ClassificationPlanner(recipe, sources)
    arms = select_arms(recipe.arms, planner.list_available_arms())
    scored = {name: planner.splits[name] for name in SCORED_SPLITS} | sources.read_extra_sets(recipe.data)
    sets = {name: create_frames_stage(name, frames) for name, frames in scored.items() if frames}
    for name in recipe.domains.windowed:
        if name not in recipe.data.extra or any(frame.label != "clear" for frame in scored[name]):
            raise InputError(f"domains.windowed: {name!r} must name a set of clear frames in data.extra")
        sets[name] = define_stage(f"cut windows of {name}", cut_windows)(frames=sets[name].output)
    pairs = [(arms[-1], "target"), *((arm, "source") for arm in reversed(arms))]
    comparisons = [(arm, control) for arm, control in pairs if arm != control and control in arms]

    runs_by_arm: dict[str, list[TrainingRun]] = {arm: [] for arm in arms}
    for arm, runs in runs_by_arm.items():
        for seed in range(recipe.seed, recipe.seed + recipe.seeds):
            model = planner.create_model_stage(arm, seed)
            scores = {
                name: planner.create_scoring_stage(f"score {arm}, seed {seed} on {name}", model, frames)
                for name, frames in sets.items()
            }
            runs.append(TrainingRun(seed, model, scores))
    adapted_models = [runs_by_arm[arm][0].model for arm in arms if "adda" in arm or "coral" in arm]
    return Study(runs_by_arm, sets, comparisons, report_stages=planner.smoke.report_stages + adapted_models)
