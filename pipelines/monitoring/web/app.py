"""The routes of the review page, /metrics and /healthz."""

import time
from collections.abc import Callable
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from plumeforge.errors import InputError
from plumeforge.pipelines.imaging.codecs import UnreadableImageError
from plumeforge.pipelines.monitoring.events import create_test_event
from plumeforge.pipelines.monitoring.health import FROZEN_CAUSE, CameraStatus
from plumeforge.pipelines.monitoring.metrics import create_registry
from plumeforge.pipelines.monitoring.review import AlarmRecord, Verdict
from plumeforge.pipelines.monitoring.service import WatchService
from plumeforge.pipelines.monitoring.web.access import AccessMiddleware
from plumeforge.pipelines.monitoring.web.previews import compute_zoom_box, render_thumbnail, render_zoom_strip

STATIC_FILES = {"/": "index.html", "/page.css": "page.css", "/page.js": "page.js"}
DEFAULT_ALARM_COUNT = 24
MAX_BODY_BYTES = 1000
CACHE_HEADERS = {"Cache-Control": "private, max-age=3600"}


class ReviewRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    verdict: Verdict | None
    is_ignored: bool = False


class ReviewRoutes:
    """Starlette runs the synchronous methods in its thread pool."""

    def __init__(self, service: WatchService) -> None:
        self._service = service
        self._registry = create_registry(service)

    def get_state(self, request: Request) -> Response:
        """Return all that the page shows. `?count=` limits the alarms, and `?unreviewed` leaves out reviewed ones."""
        service = self._service
        count_text = request.query_params.get("count", "")
        count = int(count_text) if count_text.isdecimal() else DEFAULT_ALARM_COUNT
        alarms = sorted(service.alarm_book.list_alarms(), key=lambda alarm: -alarm.time_s)
        unreviewed_alarms = [alarm for alarm in alarms if alarm.verdict is None]
        listed_alarms = unreviewed_alarms if "unreviewed" in request.query_params else alarms
        ignored_alarms = [alarm for alarm in alarms if alarm.is_ignored]
        destinations = service.outbox.list_statuses()
        warnings = service.list_faults()
        warnings += [
            f"Delivery to {status.label} is failing ({status.error}). Events waiting: {status.pending_count}"
            for status in destinations
            if status.error
        ]
        if service.is_overloaded:
            warnings.append("Overloaded: frames arrive faster than the model judges them, and the newest go first")
        state = {
            "now_s": time.time(),
            "warnings": warnings,
            "has_destinations": bool(destinations),
            "backlog_count": service.scheduler.count_frames()[1],
            "unreviewed_count": len(unreviewed_alarms),
            "has_more_alarms": len(listed_alarms) > count,
            "alarms": [
                alarm.model_dump() | {"zoom_box": compute_zoom_box(alarm.frame_box)} for alarm in listed_alarms[:count]
            ],
            "cameras": [self._describe_camera(status, ignored_alarms) for status in service.health.list_statuses()],
        }
        return JSONResponse(state)

    def get_camera_frame(self, request: Request) -> Response:
        """Return the latest frame of `?camera=`, as a thumbnail unless `?full` is given."""
        camera = request.query_params.get("camera", "")
        is_known = any(status.name == camera for status in self._service.health.list_statuses())
        frames = self._service.archive.list_frames(camera) if is_known else []
        if not frames:
            raise HTTPException(404)
        path = frames[-1].path
        return _respond_with_jpeg(path.read_bytes if "full" in request.query_params else lambda: render_thumbnail(path))

    def get_alarm_picture(self, request: Request) -> Response:
        picture_name = self._find_alarm(request).picture_name
        if picture_name is None:
            raise HTTPException(404)
        return _respond_with_jpeg((self._service.output_directory / picture_name).read_bytes)

    def get_alarm_strip(self, request: Request) -> Response:
        alarm = self._find_alarm(request)
        paths = [self._service.alarm_book.get_clip_path(alarm.id, time_s) for time_s in alarm.clip_times_s]
        if not paths:
            raise HTTPException(404)
        return _respond_with_jpeg(lambda: render_zoom_strip(paths, alarm.frame_box))

    async def post_review(self, request: Request) -> Response:
        alarm = self._find_alarm(request)
        try:
            review = ReviewRequest.model_validate_json(await _read_json_body(request))
            review_alarm = self._service.alarm_book.review_alarm
            await run_in_threadpool(review_alarm, alarm, review.verdict, is_ignored=review.is_ignored)
        except ValidationError as error:
            raise HTTPException(400, "expected verdict (fire, false or null) and is_ignored") from error
        except InputError as error:
            raise HTTPException(400, str(error)) from error
        except OSError as error:
            raise HTTPException(507, f"the verdict is stored, but its frames are not: {error.strerror}") from error
        return Response(status_code=204)

    async def post_test_alarm(self, request: Request) -> Response:
        await _read_json_body(request)
        event = await run_in_threadpool(create_test_event, self._service.output_directory)
        await run_in_threadpool(self._service.journal.publish_events, [event])
        return Response(status_code=204)

    def get_metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    def get_health(self, request: Request) -> Response:
        """Return only the verdict, since this route needs no token."""
        return PlainTextResponse("failing\n", 503) if self._service.list_faults() else PlainTextResponse("ok\n")

    def _find_alarm(self, request: Request) -> AlarmRecord:
        alarm = self._service.alarm_book.get_alarm(request.path_params["alarm_id"])
        if alarm is None:
            raise HTTPException(404)
        return alarm

    def _describe_camera(self, status: CameraStatus, ignored_alarms: list[AlarmRecord]) -> dict[str, object]:
        frames = self._service.archive.list_frames(status.name)
        configured_regions = self._service.processor.ignore_regions
        threshold = self._service.pipeline.get_threshold(status.name)
        if status.dead_since_s is not None:
            state = "dead"
        elif status.frame_time_s is None:
            state = "waiting"
        elif status.is_dark:
            state = "dark"
        else:
            state = "smoke" if status.score > threshold else "watching"
        return {
            "name": status.name,
            "state": state,
            "cause": status.cause if state == "dead" or status.cause != FROZEN_CAUSE else None,
            "frame_time_s": frames[-1].time_s if frames else None,
            "score": status.score,
            "threshold": threshold,
            "configured_regions": [region.box for region in configured_regions if region.camera in (None, status.name)],
            "ignored_alarms": [
                {
                    "id": alarm.id,
                    "box": alarm.view_box,
                    "is_in_view": bool(frames) and frames[-1].view_id == alarm.view_id,
                }
                for alarm in ignored_alarms
                if alarm.camera == status.name
            ],
        }


async def _read_json_body(request: Request) -> bytes:
    """Return the body. A form on another site cannot send this content type."""
    if request.headers.get("Content-Type", "").partition(";")[0] != "application/json":
        raise HTTPException(415, "expected Content-Type: application/json")
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413)
    return body


def _respond_with_jpeg(render: Callable[[], bytes]) -> Response:
    try:
        return Response(render(), media_type="image/jpeg", headers=CACHE_HEADERS)
    except (OSError, UnreadableImageError) as error:  # Retention may have deleted the file meanwhile.
        raise HTTPException(404) from error


def _get_static_file(request: Request) -> Response:
    return FileResponse(Path(__file__).with_name(STATIC_FILES[request.scope["path"]]))


def create_app(service: WatchService, token: str | None) -> Starlette:
    """Return the application. With a `token`, every route but /healthz requires it."""
    routes = ReviewRoutes(service)
    return Starlette(
        routes=[
            *(Route(path, _get_static_file) for path in STATIC_FILES),
            Route("/api/state", routes.get_state),
            Route("/api/frame", routes.get_camera_frame),
            Route("/api/alarms/{alarm_id}/picture", routes.get_alarm_picture),
            Route("/api/alarms/{alarm_id}/strip", routes.get_alarm_strip),
            Route("/api/alarms/{alarm_id}/review", routes.post_review, methods=["POST"]),
            Route("/api/test-alarm", routes.post_test_alarm, methods=["POST"]),
            Route("/metrics", routes.get_metrics),
            Route("/healthz", routes.get_health),
        ],
        middleware=[Middleware(AccessMiddleware, token=token)],
    )
