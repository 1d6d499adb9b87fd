"""Loading a recipe from its name or file, its preset and its overrides."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ConfigDict

from plumeforge.cluster.settings import Settings
from plumeforge.cluster.storage import check_format_version
from plumeforge.errors import InputError
from plumeforge.pipelines.recipes.documents import (
    find_yaml_file,
    merge_mappings,
    parse_overrides,
    read_yaml,
)
from plumeforge.pipelines.recipes.reference import format_commented_yaml
from plumeforge.pipelines.recipes.schema import RECIPE_FORMAT, Recipe
from plumeforge.pipelines.recipes.training import DetectorSettings
from plumeforge.pipelines.recipes.validation import validate_settings

RECIPE_DIRECTORY = Path(__file__).parent
DEFAULT_PRESET = "small"


class _RecipeHeader(Settings):
    """The keys that control how a recipe is assembled. They are read before the other keys are validated."""

    model_config = ConfigDict(extra="ignore")

    format: int = RECIPE_FORMAT
    extends: str | None = None
    preset: str = DEFAULT_PRESET
    presets: dict[str, dict[str, Any]] = {}
    history_defaults: dict[str, Any] = {}
    """Values that replace the schema's defaults if the recipe's detector uses history."""


def _read_recipe_file(path: Path, descendants: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Return the file's values merged over those of the recipes that it extends."""
    if path.resolve() in descendants:
        raise InputError(f"{path}: extends itself")
    document = {"name": path.stem} | read_yaml(path)
    header = validate_settings(_RecipeHeader, document, path)
    check_format_version(header.format, RECIPE_FORMAT, path)
    document.pop("extends", None)
    if not header.extends:
        return document
    base_path = path.parent / header.extends
    if not base_path.is_file():
        try:
            base_path = find_yaml_file(header.extends, RECIPE_DIRECTORY)
        except InputError as error:
            raise InputError(f"{path}: extends: {error}") from error
    return merge_mappings(_read_recipe_file(base_path, (*descendants, path.resolve())), document)


def load_recipe(recipe: str | Path, overrides: Iterable[str] = (), changes: Mapping[str, Any] | None = None) -> Recipe:
    """Load and validate a shipped recipe by name, or a YAML file by path.

    Later sources take precedence: the file, its preset, the nested mapping `changes`, then `key.path=value` overrides.
    """
    document = _read_recipe_file(find_yaml_file(recipe, RECIPE_DIRECTORY))
    requested = merge_mappings(changes or {}, parse_overrides(overrides))
    header = validate_settings(_RecipeHeader, merge_mappings(document, requested), recipe)
    presets: dict[str, dict[str, Any]] = {DEFAULT_PRESET: {}} | header.presets
    if header.preset not in presets:
        raise InputError(f"{recipe}: no preset {header.preset!r}; it has {', '.join(presets)}")

    values = merge_mappings(merge_mappings(document, presets[header.preset]), requested)
    for key in ("preset", "presets", "history_defaults"):
        values.pop(key, None)
    settings = validate_settings(Recipe, values, recipe)
    if settings.detector.can_use_history(settings.generators):
        settings = validate_settings(Recipe, merge_mappings(header.history_defaults, values), recipe)
    for name, differences in settings.compare.items():
        validate_settings(DetectorSettings, settings.detector.model_dump() | differences, f"{recipe}: compare.{name}")
    return settings


def format_recipe_yaml(recipe: Recipe) -> str:
    """Format a complete recipe as YAML with absolute paths, so that it runs the same from any working directory."""
    data = recipe.data.model_copy(update={"root": str(Path(recipe.data.root).expanduser().resolve())})
    fds = recipe.fds.model_copy(update={"cases": [str(Path(case).resolve()) for case in recipe.fds.cases]})
    return format_commented_yaml(recipe.model_copy(update={"data": data, "fds": fds}))
