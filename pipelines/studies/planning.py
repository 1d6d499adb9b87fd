"""The study that a recipe describes, and the pretrained weights that it needs."""

from plumeforge.cluster.settings import ScheduleSettings
from plumeforge.pipelines.recipes.schema import Recipe
from plumeforge.pipelines.studies.classification import plan_classification
from plumeforge.pipelines.studies.data_sources import DataSources
from plumeforge.pipelines.studies.detection import get_detector_settings, get_detector_weights_name, plan_detection
from plumeforge.pipelines.studies.precision import detect_precision
from plumeforge.pipelines.studies.study import Study
from plumeforge.pipelines.training.pretrained import is_pretrained


def resolve_precision(recipe: Recipe) -> Recipe:
    """Replace every `precision=auto` by what it means on the workers, so that it is part of the stages' keys."""
    sections = {
        name: section.model_copy(update={"precision": detect_precision(recipe.compute)})
        for name, section in recipe
        if isinstance(section, ScheduleSettings) and section.precision == "auto"
    }
    return recipe.model_copy(update=sections)


def plan_study(recipe: Recipe, sources: DataSources) -> Study:
    """Read and check the recipe's data, and return its stage graph. No stage runs."""
    recipe = resolve_precision(recipe)
    if recipe.study == "detection":
        return plan_detection(recipe, sources)
    return plan_classification(recipe, sources)


def list_weight_names(recipe: Recipe) -> list[str]:
    """Return the names of the pretrained weights that `recipe` needs, without reading its data."""
    is_detection = recipe.study == "detection"
    if is_detection:
        names = [get_detector_weights_name(settings) for settings in get_detector_settings(recipe).values()]
    else:
        names = [recipe.classifier.trunk]
    if recipe.translation.compressed and (not is_detection or "translated" in recipe.generators):
        names.append(recipe.compression.features)
    if is_detection and "painted" in recipe.generators:
        names.append(recipe.painter.vgg)
    return sorted({name for name in names if name and is_pretrained(name)})
