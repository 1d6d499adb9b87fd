"""Commands that read and convert datasets."""

from typing import Annotated

import typer

import plumeforge
from plumeforge.cli.app import (
    JsonOption,
    LabelFormat,
    OutputDirectoryOption,
    SmokeClassesOption,
    print_report,
    register_command,
)
from plumeforge.cli.models import PathPatternOption, TimeZoneOption

DatasetArgument = Annotated[str, typer.Argument(metavar="DATASET", description="Directory of images and labels.")]


@register_command(
    "inspect",
    "frames",
    "labelled --smoke-class plume --sheet overview.png",
    "archive --time-zone Europe/Madrid --path-pattern '{camera}/%Y/%m/%d/%H%M'",
)
def inspect_dataset(
    dataset: DatasetArgument,
    smoke_classes: SmokeClassesOption = None,
    as_json: JsonOption = False,
    sheet: Annotated[
        str | None, typer.Option(metavar="FILE.png", description="Write a contact sheet to this new file.")
    ] = None,
    suspects_sheet: Annotated[
        str | None,
        typer.Option(metavar="FILE.png", description="Draw the clear frames that may hold smoke to this new file."),
    ] = None,
    time_zone: TimeZoneOption = None,
    path_pattern: PathPatternOption = None,
) -> None:
    """Report what is read from a dataset, and its problems."""
    report = plumeforge.inspect(
        dataset,
        smoke_classes=smoke_classes or (),
        sheet=sheet,
        suspects_sheet=suspects_sheet,
        time_zone=time_zone,
        path_pattern=path_pattern,
    )
    print_report(report, as_json)


@register_command("convert", "labelled --out labelled-coco --format coco")
def convert_dataset(
    dataset: DatasetArgument,
    out: OutputDirectoryOption,
    format: Annotated[LabelFormat, typer.Option(description="Label format to write.")],
    smoke_classes: SmokeClassesOption = None,
    time_zone: TimeZoneOption = None,
    path_pattern: PathPatternOption = None,
) -> None:
    """Write a dataset in another label format."""
    print(plumeforge.convert(dataset, out, format, smoke_classes or (), time_zone=time_zone, path_pattern=path_pattern))


@register_command("benchmark", "--out data", "--out data --source wildfire-smoke-detection-camera")
def build_benchmark(
    out: OutputDirectoryOption,
    source: Annotated[
        str | None, typer.Option(metavar="PATH", description="A clone of the source repository. Default: GitHub's.")
    ] = None,
) -> None:
    """Download and build the public lookouts and tiles sets."""
    plumeforge.build_benchmark(out, source=source)
