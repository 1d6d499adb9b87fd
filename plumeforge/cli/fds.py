"""Commands that write FDS input and read its output."""

from typing import Annotated, Literal

import typer

import plumeforge
from plumeforge.cli.app import OutputDirectoryOption, OverridesArgument, register_command


@register_command("decks", "--out cases", "--out cases fds.decks.cell_m=0.5 fds.decks.repeats=1")
def write_fds_decks(
    out: OutputDirectoryOption,
    overrides: OverridesArgument = None,
    recipe: Annotated[
        str, typer.Option("--recipe", metavar="RECIPE", description="Recipe whose fds.decks settings to use.")
    ] = "inpainting",
) -> None:
    """Write FDS input decks, and run them if fds is on the PATH."""
    # Imported here, so that --help does not need Ray.
    from plumeforge.pipelines.commands.decks import write_decks
    from plumeforge.pipelines.recipes.loading import load_recipe

    settings = load_recipe(recipe, overrides or ())
    write_decks(settings.fds.decks, settings.seed, settings.compute, out)


@register_command("masks", "cases/wind0p5_0 --out masks", "cases/wind0p5_0 --out masks --azimuth 30 --soft --keep 20")
def write_fds_masks(
    case: Annotated[str, typer.Argument(metavar="CASE", description="Directory of FDS output.")],
    out: OutputDirectoryOption,
    azimuth_deg: Annotated[
        float, typer.Option("--azimuth", metavar="DEGREES", description="Viewing azimuth; 0 looks along +y.")
    ] = 0.0,
    elevation_deg: Annotated[
        float, typer.Option("--elevation", metavar="DEGREES", description="Viewing elevation above the horizontal.")
    ] = 0.0,
    size_px: Annotated[
        int, typer.Option("--size", ge=1, metavar="PIXELS", description="Minimum length of a mask's longer side.")
    ] = 256,
    soft: Annotated[bool, typer.Option("--soft", description="Write opacity instead of 0 and 255.")] = False,
    fade: Annotated[bool, typer.Option("--fade", description="Fade the smoke near the domain's boundary.")] = False,
    keep: Annotated[int | None, typer.Option(ge=1, metavar="N", description="Keep the N most distinct shapes.")] = None,
    add: Annotated[str | None, typer.Option(metavar="DATASET", description="Add the masks of real images.")] = None,
    source: Annotated[Literal["auto", "smoke3d", "slice"], typer.Option(description="FDS output to read.")] = "auto",
) -> None:
    """Project an FDS case's smoke into masks."""
    mask_paths = plumeforge.masks(
        case,
        out,
        azimuth_deg=azimuth_deg,
        elevation_deg=elevation_deg,
        size_px=size_px,
        soft=soft,
        fade=fade,
        keep=keep,
        add=add,
        source=source,
    )
    print(f"{len(mask_paths)} masks in {mask_paths[0].parent}")
