"""The recipe: every setting of a study."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from plumeforge.cluster.settings import ComputeSettings, Settings
from plumeforge.pipelines.plugins import is_plugin_name
from plumeforge.pipelines.recipes.data import DataSettings, DomainSettings
from plumeforge.pipelines.recipes.evaluation import CheckSettings, ThresholdSettings
from plumeforge.pipelines.recipes.simulation import FdsSettings, OutlineSettings, RenderSettings, SolverSettings
from plumeforge.pipelines.recipes.synthesis import SynthesisSettings, TranslationSettings, WildlandSettings
from plumeforge.pipelines.recipes.training import (
    AdaptationSettings,
    ClassifierSettings,
    CompressionSettings,
    CycleGanSettings,
    DetectorSettings,
    PainterModel,
    PainterSettings,
)

RECIPE_FORMAT = 1

GENERATORS = ("composited", "translated", "painted")


def _check_generator_name(name: str) -> str:
    if name not in GENERATORS and not is_plugin_name(name):
        raise ValueError(f"expected {', '.join(GENERATORS)} or module:Class")
    return name


GeneratorName = Annotated[str, AfterValidator(_check_generator_name)]


def _check_detector_name(name: str) -> str:
    # The name becomes a directory under `arms/`.
    if not re.fullmatch(r"[^./\\\0][^/\\\0]{0,63}", name):
        raise ValueError("expected a name of 1 to 64 characters, with no slash or leading dot")
    return name


class Recipe(Settings):
    format: int = Field(default=RECIPE_FORMAT, ge=1, le=RECIPE_FORMAT)
    """Version of the recipe format."""
    name: str = Field(default="recipe", max_length=255)
    """Name of the run in MLflow and in the results. A recipe file defaults to its file name."""
    study: Literal["detection", "classification"] = "detection"
    """Whether to compare detectors' training sets, or a tile classifier's domain adaptation methods."""
    seed: int = Field(default=0, ge=0, le=2**31 - 1)
    """Random seed of simulation, synthesis and every arm's first training run."""
    seeds: int = Field(default=1, ge=1, le=1000)
    """Training runs per arm, with consecutive seeds from `seed`. They use the same synthetic frames."""
    arms: list[str] | None = None
    """Arms to train. Detection: `real`, `real+backgrounds`, `generated`, `mixed`. Classification: `source`, `target`,
    `pda`, `coral`, `adda`, `adda+coral`, `pda+adda+coral`. Null selects all that the data allows."""
    generators: list[GeneratorName] = Field(default=["composited"], min_length=1, max_length=16)
    """Sources of the detectors' synthetic frames: `composited` plumes, those `translated` by CycleGAN, smoke `painted`
    by MEF-GAN, or your own `module:Class`."""
    compare: dict[Annotated[str, AfterValidator(_check_detector_name)], dict[str, Any]] = {}
    """Further detectors by name, as the keys that differ from `detector`. Their arms are `NAME/real` and so on."""
    data: DataSettings = DataSettings()
    """Input datasets."""
    compute: ComputeSettings = ComputeSettings()
    """Resources to request from Ray. Changing them reruns no stage."""
    wildland: WildlandSettings = WildlandSettings()
    """Rendered landscapes, for `data.rendered` and `domains.source_on=wildland`."""
    solver: SolverSettings = SolverSettings()
    """The built-in plume solver."""
    fds: FdsSettings = FdsSettings()
    """Smoke from the Fire Dynamics Simulator."""
    render: RenderSettings = RenderSettings()
    """Rendering of smoke volumes with Blender."""
    synthesis: SynthesisSettings = SynthesisSettings()
    """Compositing of smoke into clear frames."""
    detector: DetectorSettings = DetectorSettings()
    """The detector and its training."""
    threshold: ThresholdSettings = ThresholdSettings()
    """Calibration of a detector's score thresholds on clear frames."""
    check: CheckSettings = CheckSettings()
    """The check on synthetic fires. It runs for a detector with history, or if there is no `data.val` or `.test`."""
    cyclegan: CycleGanSettings = CycleGanSettings()
    """CycleGAN's training, for the `translated` generator and the `pda` arms."""
    compression: CompressionSettings = CompressionSettings()
    """Compression of CycleGAN's generator."""
    translation: TranslationSettings = TranslationSettings()
    """How CycleGAN is applied to composited frames."""
    domains: DomainSettings = DomainSettings()
    """Source and target domains of the classification study."""
    classifier: ClassifierSettings = ClassifierSettings()
    """The tile classifier and its supervised training."""
    adaptation: AdaptationSettings = AdaptationSettings()
    """Unsupervised adaptation of the classifier with ADDA and CORAL."""
    outlines: OutlineSettings = OutlineSettings()
    """Smoke outlines for the `painted` generator."""
    painter: PainterSettings = PainterSettings()
    """MEF-GAN and its training, for the `painted` generator."""
    compare_painters: list[PainterModel] = []
    """Further values of `painter.model`, each trained like `painter` and scored on `data.masks_test`."""
