"""Commands that apply, score, calibrate and export a trained model."""

from typing import Annotated, Literal

import typer

import plumeforge
from plumeforge.cli.app import JsonOption, OutputDirectoryOption, SmokeClassesOption, print_report, register_command

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", description="A run's model directory, or an export.")]
TimeZoneOption = Annotated[
    str | None, typer.Option(metavar="ZONE", description="IANA zone of times that have no UTC offset. Default: UTC.")
]
PathPatternOption = Annotated[
    str | None, typer.Option(metavar="PATTERN", description="Layout of the paths, such as {camera}/%Y/%m/%d/%H%M.")
]


@register_command(
    "predict",
    "runs/mine/model frames --out scores.jsonl",
    "runs/mine/model frames --out scores.jsonl --camera north-peak --draw detections",
)
def predict_images(
    model: ModelArgument,
    images: Annotated[str, typer.Argument(metavar="IMAGES", description="An image, or a directory of images.")],
    out: Annotated[str, typer.Option(metavar="FILE.jsonl", description="Output file.")],
    draw: Annotated[
        str | None, typer.Option(metavar="DIR", description="Also write the images that have smoke, with their boxes.")
    ] = None,
    camera: Annotated[
        str | None, typer.Option(metavar="NAME", description="Camera of all the images, which selects its threshold.")
    ] = None,
    ray: Annotated[
        bool | None, typer.Option("--ray/--no-ray", description="Use Ray workers. Default: for 20,000 images or more.")
    ] = None,
    time_zone: TimeZoneOption = None,
    path_pattern: PathPatternOption = None,
) -> None:
    """Detect smoke in images, and write one JSON line per image."""
    plumeforge.predict(
        model, images, out, draw=draw, camera=camera, ray=ray, time_zone=time_zone, path_pattern=path_pattern
    )


@register_command("evaluate", "runs/mine/model labelled", "runs/mine/model clear-frames --false-alarms negatives")
def evaluate_model(
    model: ModelArgument,
    dataset: Annotated[str, typer.Argument(metavar="DATASET", description="Directory of images and labels.")],
    smoke_classes: SmokeClassesOption = None,
    as_json: JsonOption = False,
    false_alarms: Annotated[
        str | None, typer.Option(metavar="DIR", description="Save the false alarms, to train on as data.negatives.")
    ] = None,
    time_zone: TimeZoneOption = None,
    path_pattern: PathPatternOption = None,
) -> None:
    """Score a model on a labelled dataset."""
    report = plumeforge.evaluate(
        model,
        dataset,
        smoke_classes=smoke_classes or (),
        false_alarms=false_alarms,
        time_zone=time_zone,
        path_pattern=path_pattern,
    )
    print_report(report, as_json)


@register_command(
    "calibrate",
    "runs/mine/model last-week --out calibrated",
    "edge last-week alarms/false-alarms --out calibrated --false-alarms-per-day 0.5",
)
def calibrate_model(
    model: ModelArgument,
    footage: Annotated[list[str], typer.Argument(metavar="FOOTAGE...", description="Directories of clear frames.")],
    out: OutputDirectoryOption,
    false_alarms_per_day: Annotated[
        float | None, typer.Option(metavar="N", description="Target per camera. Default: as in the model's recipe.")
    ] = None,
    max_frames: Annotated[
        int, typer.Option(ge=1, metavar="N", description="Most frames to score. Of more, clips are sampled.")
    ] = 5000,
    as_json: JsonOption = False,
    time_zone: TimeZoneOption = None,
    path_pattern: PathPatternOption = None,
) -> None:
    """Set a model's thresholds on new clear footage, without training."""
    report = plumeforge.calibrate(
        model,
        footage,
        out,
        false_alarms_per_day=false_alarms_per_day,
        max_frames=max_frames,
        time_zone=time_zone,
        path_pattern=path_pattern,
    )
    print_report(report, as_json)


@register_command(
    "export", "runs/mine/model --out edge --format onnx", "runs/mine/model --out edge --format openvino --int8 frames"
)
def export_model(
    model: ModelArgument,
    out: OutputDirectoryOption,
    format: Annotated[Literal["onnx", "openvino", "ncnn", "ultralytics"], typer.Option(description="Export format.")],
    int8: Annotated[
        str | None, typer.Option(metavar="FRAMES", description="Quantize, calibrating on this directory of frames.")
    ] = None,
) -> None:
    """Export a model, and check its outputs against the original's."""
    print(plumeforge.export(model, out, format, int8=int8))
