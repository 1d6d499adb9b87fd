"""Commands that run recipes, and those that prepare for a run or show one.

Library modules are imported inside the commands, so that `--help` and the other commands need neither torch nor Ray.
"""

from pathlib import Path
from typing import Annotated

import typer

import plumeforge
from plumeforge.cli.app import (
    CacheOption,
    JsonOption,
    LabelFormat,
    OutputDirectoryOption,
    OverridesArgument,
    print_report,
    register_command,
)
from plumeforge.errors import ProcessingError

MAX_PORT = 65535

RecipeArgument = Annotated[
    str,
    typer.Argument(
        metavar="RECIPE",
        description="cameras, demo, service, lookouts, adaptation, classifier, fog, inpainting, or a YAML file.",
    ),
]


@register_command("demo", "--out runs/demo", "--out runs/demo detector.steps=400")
def run_demo(out: OutputDirectoryOption, overrides: OverridesArgument = None, cache: CacheOption = None) -> None:
    """Run a small study on rendered landscapes, and check its alarms. It needs no data."""
    plumeforge.run("demo", out, overrides or (), cache=cache)


@register_command(
    "run",
    "cameras --out runs/mine data.backgrounds=frames",
    "lookouts --out runs/lookouts data.root=data seeds=3 --dry-run",
)
def run_recipe(
    recipe: RecipeArgument,
    out: OutputDirectoryOption,
    overrides: OverridesArgument = None,
    cache: CacheOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", description="List the stages and which are cached.")] = False,
) -> None:
    """Run or resume a recipe, from input frames to model and report."""
    results = plumeforge.run(recipe, out, overrides or (), cache=cache, dry_run=dry_run)
    if dry_run:
        print("\n".join(results["stages"]))


@register_command("sweep", "detector --out runs/sweep data.root=data", "search.yaml --out runs/sweep")
def run_sweep(
    sweep: Annotated[
        str, typer.Argument(metavar="SWEEP", description="detector, smoke, service, coral, or a YAML file.")
    ],
    out: OutputDirectoryOption,
    overrides: OverridesArgument = None,
    cache: CacheOption = None,
) -> None:
    """Search a recipe's settings with Ray Tune."""
    plumeforge.sweep(sweep, out, overrides or (), cache=cache)


@register_command(
    "generate",
    "frames --out synthetic --count 1000",
    "frames --out synthetic --count 1000 --format coco synthesis.smoke_share=0.5",
    "frames --out clips --count 50 --clip-length 15",
)
def generate_dataset(
    backgrounds: Annotated[str, typer.Argument(metavar="BACKGROUNDS", description="Directory of clear frames.")],
    out: OutputDirectoryOption,
    count: Annotated[int, typer.Option(ge=1, metavar="N", description="Number of images, smoke and clear together.")],
    overrides: OverridesArgument = None,
    seed: Annotated[int, typer.Option(metavar="N", description="Random seed.")] = 0,
    format: Annotated[LabelFormat, typer.Option(description="Label format.")] = "yolo",
    clip_length: Annotated[
        int,
        typer.Option(metavar="N", description="Write --count clips of N consecutive frames, in which a fire grows."),
    ] = 1,
    cache: CacheOption = None,
) -> None:
    """Generate a labelled smoke dataset from clear frames."""
    plumeforge.generate(
        backgrounds,
        out,
        count,
        seed=seed,
        format=format,
        clip_length=clip_length,
        overrides=overrides or (),
        cache=cache,
    )


@register_command("plumes", "cameras --out library", "lookouts --out library solver.fires=200")
def write_plume_library(
    recipe: RecipeArgument, out: OutputDirectoryOption, overrides: OverridesArgument = None, cache: CacheOption = None
) -> None:
    """Render a recipe's plumes as a library, for `render.library`."""
    plumeforge.write_plume_library(recipe, out, overrides or (), cache=cache)


@register_command("cache", "runs/mine/cache", "s3://bucket/plumeforge --prune 30")
def show_cache(
    cache: Annotated[str, typer.Argument(metavar="PATH", description="Stage cache: a directory or s3:// URI.")],
    min_age_days: Annotated[
        float | None,
        typer.Option("--prune", ge=0, metavar="DAYS", description="Delete the entries that are this old or older."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List a cache's entries with their sizes and ages, or prune it."""
    from plumeforge.cluster.cache.maintenance import list_cache_entries, prune_cache
    from plumeforge.cluster.storage import StoragePath

    path = StoragePath.parse(cache)
    entries = list_cache_entries(path) if min_age_days is None else prune_cache(path, min_age_days)
    rows = [entry | {"age_days": round(entry["age_days"], 1)} for entry in entries]
    megabytes = round(sum(entry["megabytes"] for entry in entries), 1)
    print_report({"entries" if min_age_days is None else "deleted": rows, "megabytes": megabytes}, as_json)


@register_command("recipe", "cameras > mine.yaml", "adaptation preset=paper")
def print_recipe(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    markdown: Annotated[bool, typer.Option("--markdown", description="Print tables with types and limits.")] = False,
) -> None:
    """Print a complete recipe as YAML, with every key described."""
    from plumeforge.pipelines.recipes.loading import load_recipe
    from plumeforge.pipelines.recipes.reference import format_commented_yaml, format_key_reference

    settings = load_recipe(recipe, overrides or ())
    print(format_key_reference(settings) if markdown else format_commented_yaml(settings), end="")


@register_command("ui", "runs/demo", "runs/lookouts runs/sweep --port 5001")
def serve_mlflow_ui(
    run_directories: Annotated[
        list[str], typer.Argument(metavar="DIR", description="Output directory of a run or sweep.")
    ],
    port: Annotated[int, typer.Option("--port", ge=1, le=MAX_PORT, metavar="PORT", description="TCP port.")] = 5000,
) -> None:
    """Serve MLflow's UI for one or more runs, on the loopback interface."""
    from plumeforge.cluster.tracking.ui import serve_ui
    from plumeforge.pipelines.outputs import read_marker

    for directory in run_directories:
        read_marker(Path(directory))  # Rejects a run of a later format before its database is modified.
    serve_ui(run_directories, port)


@register_command("doctor", "", "--cache s3://bucket/plumeforge")
def check_installation(
    cache: Annotated[
        str | None,
        typer.Option(metavar="PATH", description="Directory or s3:// URI to test. Default: the current one."),
    ] = None,
) -> None:
    """Check Blender, FDS, GPUs, pretrained weights and storage."""
    from plumeforge.pipelines.commands.doctor import run_checks

    states = set()
    for state, subject, detail in run_checks(cache):
        print(f"{state:<8} {subject}: {detail}", flush=True)
        states.add(state)
    if "broken" in states:
        raise typer.Exit(ProcessingError.exit_status)


@register_command("fetch", "cameras", "inpainting preset=paper")
def fetch_dependencies(recipe: RecipeArgument, overrides: OverridesArgument = None) -> None:
    """Download Blender and a recipe's weights, for use offline."""
    from plumeforge.pipelines.commands.fetch import fetch_recipe_dependencies

    for name, path in fetch_recipe_dependencies(recipe, overrides or ()):
        print(f"{name}: {path}", flush=True)
