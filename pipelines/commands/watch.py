"""`watch`: many cameras, one model, and an event for each alarm or change of a camera's state."""

import logging
import math
import tempfile
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from plumeforge.errors import InputError, ProcessingError
from plumeforge.pipelines.datasets.options import ReadOptions
from plumeforge.pipelines.monitoring.cameras_file import CamerasFile
from plumeforge.pipelines.monitoring.config import (
    WEBHOOK_SCHEMES,
    WatchConfig,
    parse_ignore_arguments,
    parse_source_arguments,
)
from plumeforge.pipelines.monitoring.destinations import DeliveryError, create_destinations
from plumeforge.pipelines.monitoring.events import WatchEvent, create_test_event
from plumeforge.pipelines.monitoring.review import RetentionLimit
from plumeforge.pipelines.monitoring.service import WatchService, load_config
from plumeforge.pipelines.monitoring.urls import parse_url
from plumeforge.pipelines.monitoring.web.server import open_listener, serve_review_page
from plumeforge.pipelines.outputs import OutputDirectory
from plumeforge.pipelines.serving.alarm_pipeline import AlarmPipeline
from plumeforge.pipelines.serving.alarm_tracker import AlarmRule
from plumeforge.pipelines.serving.predictor import load_model

logger = logging.getLogger(__name__)


def watch(
    model: str | Path,
    sources: Sequence[str | Path] | str | Path = (),
    out: str | Path = "alarms",
    *,
    cameras: str | Path | None = None,
    confirm: Sequence[int] | None = None,
    ignore: Iterable[str] = (),
    webhook: str | None = None,
    notify: Iterable[str] = (),
    listen: str | int | None = None,
    every_s: float | None = None,
    dead_after_s: float | None = None,
    keep_days: float = RetentionLimit.days,
    keep_gb: float = RetentionLimit.gigabytes,
    time_zone: str | None = None,
    path_pattern: str | None = None,
    once: bool = False,
) -> Generator[WatchEvent]:
    """Monitor cameras, and yield each event once it is in `out/events.jsonl`.

    The work runs in threads, from the first `next` until every source has ended or the generator is closed. The
    parameters are the command's flags: `cameras` is the cameras file, `confirm` is (N, M) and defaults to the model's
    rule, `notify` holds Apprise URLs, and `listen` is the `[HOST:]PORT` of the review page.
    """
    limits = {"--every": every_s, "--dead-after": dead_after_s, "--keep-days": keep_days, "--keep-gb": keep_gb}
    for flag, value in limits.items():
        if value is not None and not value > 0:
            raise InputError(f"{flag} must be above 0; got {value}")
    if every_s is not None and math.isinf(every_s):
        raise InputError("--every must be finite")
    rule = AlarmRule(*confirm) if confirm else None
    read_options = ReadOptions(time_zone=time_zone, path_pattern=path_pattern)
    arguments = _create_destination_config(webhook, notify)
    arguments.sources = parse_source_arguments(_to_strings(sources), every_s, read_options)
    arguments.ignore_regions = parse_ignore_arguments(_to_strings(ignore))
    cameras_file = CamerasFile(cameras, every_s, read_options) if cameras else None
    config = load_config(arguments, cameras_file)
    destinations = create_destinations(config)
    output_directory = OutputDirectory(out, "watch")

    with ExitStack() as stack:
        listener = None if listen is None else stack.enter_context(open_listener(str(listen)))
        pipeline = AlarmPipeline(load_model(model), rule)
        retention = RetentionLimit(keep_days, keep_gb)
        output_path = output_directory.create_marker()
        service = WatchService(pipeline, output_path, arguments, cameras_file, retention, dead_after_s, once)
        stack.callback(service.close)
        service.start(config, destinations)
        if listener is not None:
            stack.enter_context(serve_review_page(service, listener))
        yield from service.iterate_events()


def send_test_alarm(
    *, cameras: str | Path | None = None, webhook: str | None = None, notify: Iterable[str] = ()
) -> None:
    """Send a `test` event with a picture to every destination. Raise ProcessingError if any does not take it."""
    config = _create_destination_config(webhook, notify)
    if cameras:
        config = config.merge_with(CamerasFile(cameras).load_config())
    destinations = create_destinations(config)
    if not destinations:
        raise InputError("no destination; give --webhook, --notify, or a --cameras file that has one")
    failures = []
    with tempfile.TemporaryDirectory() as directory:
        event = create_test_event(Path(directory))
        for destination in destinations:
            try:
                destination.send_event(event)
            except DeliveryError as error:
                failures.append(f"{destination.label}: {error}")
            else:
                logger.info("%s: delivered", destination.label)
    if failures:
        raise ProcessingError("; ".join(failures))


def _create_destination_config(webhook: str | None, notify: Iterable[str]) -> WatchConfig:
    webhooks = [parse_url(webhook, WEBHOOK_SCHEMES, "--webhook")] if webhook else []
    return WatchConfig(webhooks=webhooks, notify_urls=_to_strings(notify))


def _to_strings(items: Iterable[str | Path] | str | Path) -> list[str]:
    """Return `items` as a list of strings. A single string or path is one item."""
    return [str(items)] if isinstance(items, str | Path) else list(map(str, items))
