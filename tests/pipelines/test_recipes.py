"""Loading, validating and documenting recipes."""

import pytest
import yaml
from pydantic import BaseModel

from plumeforge import InputError
from plumeforge.pipelines.recipes.loading import RECIPE_DIRECTORY, format_recipe_yaml, load_recipe
from plumeforge.pipelines.recipes.reference import format_commented_yaml, format_key_reference
from plumeforge.pipelines.recipes.schema import Recipe
from tests.support import ROOT

SHIPPED_RECIPES = [(path.stem, "small") for path in sorted(RECIPE_DIRECTORY.glob("*.yaml"))]
SHIPPED_RECIPES += [("adaptation", "paper"), ("inpainting", "paper"), ("inpainting", "tables")]
ALIAS_LEVELS = [f"level{index + 1}: &level{index + 1} [{f'*level{index}, ' * 10}]" for index in range(12)]
EXPONENTIAL_ALIASES = "\n".join(["level0: &level0 []", *ALIAS_LEVELS])


def list_fields(model=Recipe, prefix=""):
    for name, field in model.model_fields.items():
        yield prefix + name, field
        if isinstance(field.default, BaseModel):
            yield from list_fields(type(field.default), f"{prefix}{name}.")


def load_text(directory, text):
    path = directory / "mine.yaml"
    path.write_text(text)
    return load_recipe(path)


def test_every_key_has_a_description():
    assert [key for key, field in list_fields() if not field.description] == []


def test_key_reference_is_up_to_date():
    reference = (ROOT / "docs/recipe-keys.md").read_text()
    assert reference == format_key_reference(load_recipe("cameras")), "regenerate it with the command at its top"
    assert [key for key, _ in list_fields() if f"`{key}`" not in reference] == []
    assert "| `seeds` | integer from 1 to 1,000 | `1` | Training runs per arm" in reference


@pytest.mark.parametrize(("name", "preset"), SHIPPED_RECIPES)
def test_printed_recipe_loads_back_unchanged(tmp_path, name, preset):
    overrides = ["data.val=no", "data.test=1e3", "data.train=été: #1\n\n2", "data.path_pattern={camera}/%Y/%H%M"]
    recipe = load_recipe(name, [f"preset={preset}", "synthesis.exclude.007=[[0,0,0.5,1]]", *overrides])
    text = format_commented_yaml(recipe)
    assert load_text(tmp_path, text) == recipe
    assert yaml.safe_load(text) == recipe.model_dump(mode="json")
    assert "  # Cycles samples per pixel.\n  samples: " in text


def test_stored_recipe_has_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = yaml.safe_load(format_recipe_yaml(load_recipe("cameras", ["data.root=frames", "fds.cases=[cases]"])))
    assert stored["data"]["root"] == str(tmp_path / "frames")
    assert stored["fds"]["cases"] == [str(tmp_path / "cases")]


def test_overrides_take_precedence_over_changes_preset_file_and_base(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "extends: demo\n"
        "preset: large\n"
        "solver: {times: 2, refine: 2, particles: 2, inversion_share: 0.2}\n"
        "presets: {large: {solver: {refine: 3, particles: 3, inversion_share: 0.3}}}\n"
    )
    changes = {"solver": {"particles": 4, "inversion_share": 0.4}}
    solver = load_recipe(tmp_path / "mine.yaml", ["solver.inversion_share=0.5"], changes).solver
    assert (solver.fires, solver.times, solver.refine, solver.particles, solver.inversion_share) == (6, 2, 3, 4, 0.5)


def test_scalars_are_converted_to_the_type_of_their_key(tmp_path):
    recipe = load_text(
        tmp_path,
        "seed: 010\n"
        "data: {train: 2024_07, val: no, test: 2024-07-01, masks: 2024, rendered: yes, smoke_classes: [0, 01]}\n"
        "solver: {particles: 10_000}\n"
        "detector: {learning_rate: 1e-3, steps: !!int 7}\n",
    )
    data = recipe.data
    assert (data.train, data.val, data.test, data.masks) == ("2024_07", "no", "2024-07-01", "2024")
    assert data.rendered is True
    assert data.smoke_classes == ["0", "01"]
    assert (recipe.seed, recipe.solver.particles) == (10, 10_000)
    assert (recipe.detector.learning_rate, recipe.detector.steps) == (0.001, 7)


def test_anchors_and_merge_keys_are_supported(tmp_path):
    recipe = load_text(tmp_path, "detector: &short {steps: 5, batch: 2}\nclassifier: {<<: *short, batch: 4}")
    assert (recipe.classifier.steps, recipe.classifier.batch) == (5, 4)


@pytest.mark.parametrize("magnitude", ["1000000000000", "-1000000000000", "nan", "inf"])
def test_every_numeric_key_rejects_an_absurd_value(magnitude):
    for key, field in list_fields():
        is_pair = isinstance(field.default, tuple)
        if is_pair or type(field.default) in (int, float) or key.startswith("compute."):
            value = f"[{magnitude},{magnitude}]" if is_pair else magnitude
            with pytest.raises(InputError, match=key):
                load_recipe("cameras", [f"{key}={value}"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("preset=[1]", "preset: expected a valid string; got [1]"),
        ("preset=huge", "no preset 'huge'; it has small"),
        ("seeds=1000000000", "seeds: expected less than or equal to 1000; got '1000000000'"),
        ("seeds", "an override is key.path=value"),
        ("detector=3", "detector: expected a mapping"),
        ("detector.stepz=3", "did you mean detector.steps?"),
        ("arms=mixed", "arms: expected a list"),
        ("arms=[mixed", "arms: not valid YAML"),
        ("arms=[&loop [*loop]]", "an alias contains itself"),
        ("format=2", "format: expected less than or equal to 1"),
        ("synthesis.size=[0.5,0.1]", "low <= high; got [0.5, 0.1]"),
        ("synthesis.exclude.all=[[0.5,0,0.1,1]]", "x0 < x1"),
        ("fds.decks.cell_m=100", "side_m=20 and cell_m=100 give 0 cells per side"),
        ("fds.decks.cell_m=0.001", "give 20000 cells per side"),
        ("fds.decks.burner_m=30", "must be less than side_m=20"),
        ("fds.decks.winds_m_s=[1,1]", "has a duplicate"),
        ("compute.gpus_per_worker=1.5", "whole number of GPUs"),
        ("data.time_zone=Mars/Olympus", "IANA time zone"),
        ("data.time_zone=America", "IANA time zone"),
        ("data.train=", "data.train: expected a path"),
        ("data.extra.test=photos", "expected a name other than val, test"),
        ("compare.large.steps=0", "compare.large: steps"),
        ("compare={../large: {steps: 1}}", "no slash"),
    ],
)
def test_invalid_override_is_rejected_in_one_line(override, message):
    with pytest.raises(InputError) as error:
        load_recipe("cameras", [override])
    assert message in str(error.value)
    assert "\n" not in str(error.value)


INVALID_FILES = {
    "empty": ("", "expected lines of `key: value`"),
    "duplicate key": ("seed: 1\nseed: 2", "line 2: seed is given twice"),
    "list as key": ("[a]: 1", "a key is a list or mapping"),
    "dotted key": ("detector.steps: 3", "nest `steps:` under `detector:`"),
    "key outside its section": ("steps: 3", "did you mean detector.steps?"),
    "boolean as number": ("seeds: true", "seeds: expected a number; got True"),
    "sexagesimal number": ("seeds: 1:30", "seeds: expected a valid integer"),
    "mismatched tag": ("seeds: !!int many", "not valid YAML"),
    "later format": ("format: 2\nnew_key: 1", "upgrade"),
    "presets as list": ("presets: [1]", "presets: expected a mapping"),
    "preset as number": ("presets: {small: 3}", "presets.small: expected a mapping"),
    "extends as list": ("extends: [demo]", "extends: expected a valid string"),
    "unknown base": ("extends: Demo", "extends: Demo: no such file"),
    "extends itself": ("extends: mine.yaml", "extends itself"),
    "recursive alias": ("detector: &loop {layout: *loop}", "an alias contains itself"),
    "exponential aliases": (EXPONENTIAL_ALIASES, "aliases expand to more than 1,000,000 characters"),
    "deep nesting": ("arms: " + "[" * 600 + "]" * 600, "nested more than 32 levels"),
    "oversized": ("#" * 1_000_001, "larger than the limit"),
}


@pytest.mark.parametrize(("text", "message"), INVALID_FILES.values(), ids=INVALID_FILES)
def test_invalid_file_is_rejected_in_one_line(tmp_path, text, message):
    with pytest.raises(InputError, match=r"mine\.yaml") as error:
        load_text(tmp_path, text)
    assert message in str(error.value)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("override", ["detector.history=false", "detector.model=yolo", "generators=[translated]"])
def test_cameras_keeps_the_single_frame_defaults_without_history(override):
    with_history = load_recipe("cameras", ["synthesis.count=7"])
    assert (with_history.synthesis.count, with_history.synthesis.contrast) == (7, 8)
    recipe = load_recipe("cameras", [override])
    assert recipe.synthesis == Recipe().synthesis and recipe.detector.input_px == Recipe().detector.input_px
