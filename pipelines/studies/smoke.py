"""The stages from simulated smoke to synthetic frames, common to every study."""

from collections.abc import Iterable
from difflib import get_close_matches
from functools import cached_property
from typing import NamedTuple, TypedDict

from plumeforge.cluster.cache.stages import Stage, define_stage, get_outputs
from plumeforge.cluster.storage import StoragePath
from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.contact_sheets import write_contact_sheet
from plumeforge.pipelines.plugins import hash_plugin
from plumeforge.pipelines.recipes.schema import Recipe
from plumeforge.pipelines.recipes.simulation import FdsSettings
from plumeforge.pipelines.simulation.fires import simulate_fires
from plumeforge.pipelines.simulation.library import create_library_stage
from plumeforge.pipelines.simulation.outlines import choose_outlines, project_volumes
from plumeforge.pipelines.simulation.plumes import render_plumes
from plumeforge.pipelines.studies.external_stages import create_fds_stages, create_weights_stages
from plumeforge.pipelines.studies.ingestion import get_ingested_frames
from plumeforge.pipelines.synthesis.check_clips import FIRE_RULE, synthesise_check_clips
from plumeforge.pipelines.synthesis.clips import synthesise_clips
from plumeforge.pipelines.synthesis.dataset import Synthesiser, synthesise_frames
from plumeforge.pipelines.synthesis.history_samples import CropGeometry, synthesise_samples, write_sample_sheet
from plumeforge.pipelines.synthesis.scene_analysis import analyze_scenes

MAX_TRACE_FRAMES = 60
CHECK_SEED_OFFSET = 2 * 10**6


class PaintedStages(NamedTuple):
    frames: Stage
    traces: Stage
    """Frames that MEF-GAN repainted without smoke, to test whether a detector learns its artefacts."""


class _SceneInputs(TypedDict):
    backgrounds: list[StoragePath]
    scenes: StoragePath


class SmokePlan:
    """Creates the stages that synthesise frames on `backgrounds`. `name_prefix` goes in their names.

    `synthesis.exclude` may name the cameras of `backgrounds`, and `other_cameras`, of which no frame was sampled.
    The GANs' modules import torch, which `generate` doesn't need on the driver, so they are imported on use.
    """

    def __init__(
        self, recipe: Recipe, backgrounds: list[Stage], name_prefix: str = "", other_cameras: Iterable[str] = ()
    ):
        self.recipe = recipe
        self.backgrounds = backgrounds
        self.name_prefix = name_prefix
        self.other_cameras = other_cameras
        self.report_stages: list[Stage] = []

    @cached_property
    def volumes(self) -> list[Stage]:
        """The stages that write smoke volumes, from the solver and from FDS."""
        stages = []
        if self.recipe.solver.fires:
            create_stage = define_stage(f"simulate {self.name_prefix}fires", simulate_fires)
            stages.append(create_stage(settings=self.recipe.solver, seed=self.recipe.seed))
        return stages + create_fds_stages(self.recipe.fds)

    @cached_property
    def plumes(self) -> Stage:
        """The stage that renders the volumes, or reads `render.library`."""
        if library := self.recipe.render.library:
            return create_library_stage(library, "training", needs_clips=self.recipe.render.fixed_view)
        return define_stage(f"render {self.name_prefix}plumes", render_plumes)(
            settings=self.recipe.render, seed=self.recipe.seed, volumes=get_outputs(self.volumes)
        )

    @cached_property
    def check_plumes(self) -> Stage:
        """The stage with the plumes of the check, which no other stage uses."""
        recipe = self.recipe
        if recipe.render.library:
            return create_library_stage(recipe.render.library, "check", needs_clips=True)
        changes = {
            "seed": recipe.seed + CHECK_SEED_OFFSET,
            "solver": recipe.solver.model_copy(update={"fires": recipe.check.fires, "from_ignition": True}),
            "render": recipe.render.model_copy(update={"views": 1, "distractors": 0, "fixed_view": True}),
            "fds": FdsSettings(),
        }
        return SmokePlan(recipe.model_copy(update=changes), [], "the check's ").plumes

    @cached_property
    def composited(self) -> Stage:
        """The stage that composites the plumes onto the backgrounds."""
        frames = define_stage(f"composited {self.name_prefix}frames", synthesise_frames)(
            settings=self.recipe.synthesis, seed=self.recipe.seed, **self._scene_inputs, plumes=self.plumes.output
        )
        self._add_contact_sheet(frames)
        return frames

    def create_plugin_stage(self, generator: str) -> Stage:
        """Return the stage whose frames the user's `Synthesiser`, named as `module:Class`, makes."""
        plugin_hash = hash_plugin(generator, Synthesiser)
        frames = define_stage(f"frames of {generator}", synthesise_frames, external_input_hash=plugin_hash)(
            settings=self.recipe.synthesis,
            seed=self.recipe.seed,
            **self._scene_inputs,
            plumes=self.plumes.output,
            plugin=generator,
        )
        self._add_contact_sheet(frames)
        return frames

    def create_samples_stage(self, geometry: CropGeometry) -> Stage:
        """Return the stage that synthesises the training samples of a detector with history."""
        samples = define_stage(f"{self.name_prefix}samples with history", synthesise_samples)(
            settings=self.recipe.synthesis,
            geometry=geometry,
            seed=self.recipe.seed,
            **self._scene_inputs,
            plumes=self.plumes.output,
        )
        self.report_stages.append(define_stage(f"sheet of {samples.name}", write_sample_sheet)(samples=samples.output))
        return samples

    def create_clips_stage(self, length: int, seed_offset: int = 0) -> Stage:
        """Return the stage that synthesises `synthesis.count` clips of `length` frames."""
        return define_stage(f"{self.name_prefix}clips", synthesise_clips)(
            settings=self.recipe.synthesis,
            length=length,
            seed=self.recipe.seed + seed_offset,
            **self._scene_inputs,
            plumes=self.plumes.output,
        )

    def create_check_stage(self, held_out: list[Stage]) -> Stage:
        """Return the stage that lights fires in the `held_out` frames."""
        recipe = self.recipe
        rule_changes = {
            "size": recipe.check.size,
            "exclude": recipe.synthesis.exclude,
            "long_side_px": recipe.synthesis.long_side_px,
        }
        return define_stage("light the check's fires", synthesise_check_clips)(
            settings=FIRE_RULE.model_copy(update=rule_changes),
            max_frame_count=recipe.check.frames,
            seed=recipe.seed + CHECK_SEED_OFFSET,
            held_out=get_outputs(held_out),
            training=get_outputs(self.backgrounds),
            plumes=self.check_plumes.output,
        )

    def create_translated_stage(self, target: Stage) -> Stage:
        """Return the stage whose plumes a CycleGAN translates to the domain of the `target` frames."""
        from plumeforge.pipelines.synthesis.translated import translate_frames
        from plumeforge.pipelines.training.translation import compress_generator, train_cyclegan

        recipe = self.recipe
        generator = define_stage("train CycleGAN", train_cyclegan, trains=True)(
            settings=recipe.cyclegan, seed=recipe.seed, source=self.composited.output, target=target.output
        )
        self.report_stages.append(generator)
        if recipe.translation.compressed:
            generator = define_stage("compress CycleGAN", compress_generator, trains=True)(
                settings=recipe.compression,
                size_px=recipe.cyclegan.size_px,
                seed=recipe.seed,
                teacher=generator.output,
                weights=get_outputs(create_weights_stages(recipe.compression.features)),
                source=self.composited.output,
                target=target.output,
            )
            self.report_stages.append(generator)
        frames = define_stage(f"translated {self.name_prefix}frames", translate_frames)(
            settings=recipe.synthesis,
            seed=recipe.seed,
            confined=recipe.translation.confined,
            **self._scene_inputs,
            plumes=self.plumes.output,
            generator=generator.output,
        )
        self._add_contact_sheet(frames)
        return frames

    def create_painted_stages(self, masked: list[Stage], boxed: list[Stage], test_masks: Stage | None) -> PaintedStages:
        """Return the stages that MEF-GAN paints, after training on real frames with masks or with boxes."""
        from plumeforge.pipelines.synthesis.painted import paint_frames

        recipe = self.recipe
        painter = self._create_painter_stage(masked, boxed, test_masks)
        projected = define_stage("project volumes", project_volumes)(
            settings=recipe.outlines, seed=recipe.seed, volumes=get_outputs(self.volumes)
        )
        outlines = define_stage("choose outlines", choose_outlines)(
            settings=recipe.outlines, projected=projected.output, real=get_outputs(masked)
        )
        frames = define_stage(f"painted {self.name_prefix}frames", paint_frames)(
            settings=recipe.synthesis,
            seed=recipe.seed,
            **self._scene_inputs,
            plumes=outlines.output,
            painter=painter.output,
        )
        trace_count = min(MAX_TRACE_FRAMES, recipe.synthesis.count)
        traces = define_stage(f"repainted {self.name_prefix}frames", paint_frames)(
            settings=recipe.synthesis.model_copy(update={"count": trace_count, "smoke_share": 1.0}),
            seed=recipe.seed + 1,
            traces_only=True,
            **self._scene_inputs,
            plumes=outlines.output,
            painter=painter.output,
        )
        self._add_contact_sheet(frames)
        self._add_contact_sheet(traces)
        return PaintedStages(frames, traces)

    def _create_painter_stage(self, masked: list[Stage], boxed: list[Stage], test_masks: Stage | None) -> Stage:
        from plumeforge.models.generative.inpainting.registry import GENERATOR_TITLES
        from plumeforge.pipelines.synthesis.image_quality import BASELINES, measure_image_quality
        from plumeforge.pipelines.training.painting import derive_masks, train_painter

        vgg_weights = get_outputs(create_weights_stages(self.recipe.painter.vgg))
        derived = [define_stage("derive masks from boxes", derive_masks)(frames=stage.output) for stage in boxed]
        if self.recipe.compare_painters and not test_masks:
            raise InputError("compare_painters needs data.masks_test, on which the generators are compared")
        painters: list[Stage] = []
        for model in dict.fromkeys([self.recipe.painter.model, *self.recipe.compare_painters]):
            title = GENERATOR_TITLES[model]
            painter = define_stage(f"train {title}", train_painter, trains=True)(
                settings=self.recipe.painter.model_copy(update={"model": model}),
                seed=self.recipe.seed,
                frames=get_outputs(masked + derived),
                weights=vgg_weights,
            )
            self.report_stages.append(painter)
            if test_masks:
                image_quality = define_stage(
                    f"image quality{f' of {title}' if painters else ''}", measure_image_quality
                )(
                    painter=painter.output,
                    methods=[model] if painters else [model, *BASELINES],
                    frames=test_masks.output,
                    weights=vgg_weights,
                )
                self.report_stages.append(image_quality)
            painters.append(painter)
        return painters[0]

    @cached_property
    def _scene_inputs(self) -> _SceneInputs:
        """The arguments that every generator of frames takes."""
        self._check_excluded_cameras()
        backgrounds = get_outputs(self.backgrounds)
        scenes = define_stage(f"study {self.name_prefix}scenes", analyze_scenes)(
            long_side_px=self.recipe.synthesis.long_side_px, backgrounds=backgrounds
        )
        return _SceneInputs(backgrounds=backgrounds, scenes=scenes.output)

    def _check_excluded_cameras(self) -> None:
        """Raise InputError if `synthesis.exclude` names a camera that no background has."""
        frames = get_ingested_frames(self.backgrounds)
        if frames:
            cameras = {frame.camera for frame in frames if frame.camera}
        else:  # The backgrounds are rendered.
            cameras = {f"site-{site}" for site in range(self.recipe.wildland.sites)}
        valid_names = {*cameras, *self.other_cameras, "all"}
        for name in self.recipe.synthesis.exclude:
            if name not in valid_names:
                (closest,) = get_close_matches(name, valid_names, n=1, cutoff=0)
                raise InputError(f"synthesis.exclude: no background has the camera {name!r}; did you mean {closest!r}?")

    def _add_contact_sheet(self, frames: Stage) -> None:
        self.report_stages.append(define_stage(f"sheet of {frames.name}", write_contact_sheet)(frames=frames.output))
