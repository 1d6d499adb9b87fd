"""`fetch`: download what a recipe needs, so that it then runs offline."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from plumeforge.pipelines.blender.install import ensure_blender
from plumeforge.pipelines.recipes.loading import load_recipe
from plumeforge.pipelines.studies.planning import list_weight_names
from plumeforge.pipelines.training.pretrained import resolve_weights_path


def fetch_recipe_dependencies(recipe: str | Path, overrides: Iterable[str] = ()) -> Iterator[tuple[str, str]]:
    """Download the recipe's pretrained weights, then Blender. Yield the name and local path of each."""
    settings = load_recipe(recipe, overrides)
    for name in list_weight_names(settings):
        yield name, str(resolve_weights_path(name))
    renders_landscapes = settings.data.rendered or settings.domains.source_on == "wildland"
    if renders_landscapes or not settings.render.library:
        yield "Blender", str(ensure_blender())
