"""The commands that monitor cameras."""

import json
from contextlib import closing
from typing import Annotated

import typer

import plumeforge
from plumeforge.cli.app import register_command
from plumeforge.cli.models import PathPatternOption, TimeZoneOption

CamerasOption = Annotated[
    str | None,
    typer.Option(metavar="FILE", description="YAML file of cameras and destinations; reloaded when it changes."),
]
WebhookOption = Annotated[str | None, typer.Option(metavar="URL", description="POST every event there as JSON.")]
NotifyOption = Annotated[
    list[str] | None,
    typer.Option(metavar="URL", description="Apprise URL (ntfy, Telegram, Slack, e-mail...) for alarms. Repeatable."),
]


@register_command(
    "watch",
    "runs/mine/model uploads --once",
    "runs/mine/model north=rtsp://camera.example/stream --notify ntfys://ntfy.example/smoke --listen 8080",
    "runs/mine/model --cameras cameras.yaml --listen 8080",
)
def watch_sources(
    model: Annotated[str, typer.Argument(metavar="MODEL", description="A run's model directory, or an export.")],
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="SOURCE", description="[CAMERA=] a directory, video, http(s):// or rtsp(s):// URL."),
    ] = None,
    out: Annotated[str, typer.Option(metavar="DIR", description="Directory for events, images and state.")] = "alarms",
    cameras: CamerasOption = None,
    confirm: Annotated[
        tuple[int, int] | None,
        typer.Option(metavar="N M", description="Alarm on smoke in N of the last M frames. Default: the model's rule."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="[CAMERA=]X0,Y0,X1,Y1", description="Region to ignore, in fractions of the frame."),
    ] = None,
    webhook: WebhookOption = None,
    notify: NotifyOption = None,
    listen: Annotated[
        str | None,
        typer.Option(metavar="[HOST:]PORT", description="Serve the review page, /metrics and /healthz."),
    ] = None,
    every_s: Annotated[
        float | None,
        typer.Option("--every", metavar="SECONDS", description="Frame interval. Default: 60 for a URL, 1 for a video."),
    ] = None,
    dead_after_s: Annotated[
        float | None,
        typer.Option(
            "--dead-after",
            metavar="SECONDS",
            description="Time without a frame until a camera is dead. Default: 300, or three of its intervals.",
        ),
    ] = None,
    keep_days: Annotated[float, typer.Option(metavar="DAYS", description="Age limit of alarms' clips.")] = 30.0,
    keep_gb: Annotated[float, typer.Option(metavar="GB", description="Size limit of all clips together.")] = 10.0,
    time_zone: TimeZoneOption = None,
    path_pattern: PathPatternOption = None,
    once: Annotated[bool, typer.Option("--once", description="Stop after the frames that exist now.")] = False,
) -> None:
    """Monitor cameras and raise alarms."""
    events = plumeforge.watch(
        model,
        sources or (),
        out,
        cameras=cameras,
        confirm=confirm,
        ignore=ignore or (),
        webhook=webhook,
        notify=notify or (),
        listen=listen,
        every_s=every_s,
        dead_after_s=dead_after_s,
        keep_days=keep_days,
        keep_gb=keep_gb,
        time_zone=time_zone,
        path_pattern=path_pattern,
        once=once,
    )
    with closing(events):
        for event in events:
            try:
                print(json.dumps(event), flush=True)
            except BrokenPipeError:
                raise
            except OSError:  # Standard output is a file on a full disk. The event is still delivered.
                continue


@register_command("test-alarm", "--cameras cameras.yaml", "--notify ntfys://ntfy.example/smoke")
def send_test_alarm(cameras: CamerasOption = None, webhook: WebhookOption = None, notify: NotifyOption = None) -> None:
    """Send a test alarm, with a picture, to the destinations that `watch` would use."""
    plumeforge.send_test_alarm(cameras=cameras, webhook=webhook, notify=notify or ())
