"""The events that `watch` writes, yields and delivers."""

import hashlib
import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

import numpy as np

from plumeforge.pipelines.imaging.codecs import encode_jpeg
from plumeforge.pipelines.imaging.drawing import draw_boxes

EventKind = Literal[
    "alarm", "dead", "alive", "dark", "light", "moved", "unreadable", "overload", "recovered", "error", "test"
]
# The `camera` of an event about the whole process.
NO_CAMERA = ""
EVENT_ID_LENGTH = 16


class WatchEvent(TypedDict):
    event: EventKind
    camera: str
    time: float
    """Unix seconds, or seconds from the start of a video."""
    id: str
    frame: NotRequired[str]
    view: NotRequired[int]
    score: NotRequired[float]
    box: NotRequired[list[float]]
    picture: NotRequired[str | None]
    """None if the image could not be written."""
    cause: NotRequired[str]


def create_event(kind: EventKind, camera: str, time_s: float, **fields: Any) -> WatchEvent:
    """Return an event whose id is a hash of its content, so that a frame that is judged twice gives one id."""
    content = {"event": kind, "camera": camera, "time": time_s, **fields}
    event_id = hashlib.sha256(json.dumps(content).encode()).hexdigest()[:EVENT_ID_LENGTH]
    return cast(WatchEvent, content | {"id": event_id})


def create_test_event(directory: Path) -> WatchEvent:
    """Return a `test` event, with a picture that is written to `directory` if that is possible."""
    picture = draw_boxes(np.full((360, 640, 3), 128, np.uint8), detections=[[240, 120, 400, 240, 1.0]])
    path = directory / "test.jpg"
    event = create_event("test", NO_CAMERA, time.time(), cause="This is a test. No smoke was detected.")
    with suppress(OSError):
        path.write_bytes(encode_jpeg(picture))
        event["picture"] = str(path)
    return event
