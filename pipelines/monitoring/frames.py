"""A frame on its way from a source to the model. It is read and decoded only when its turn comes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from plumeforge.pipelines.monitoring.store import Change

MAX_FRAME_BYTES = 100_000_000


class FrameContent(NamedTuple):
    image: bytes | np.ndarray
    """An image file's bytes, or (H, W, 3) RGB pixels."""
    cursor_changes: Sequence[Change] = ()
    """Committed with the frame's events, so that a restart neither repeats the frame nor skips it."""


class FrameOwner(Protocol):
    """The part of a source that the thread which judges frames calls."""

    name: str

    def read_frame(self, frame: CameraFrame) -> FrameContent | None:
        """Return the content of `frame`, or None if it is gone or already judged. May raise OSError."""

    def retry_frame(self, frame: CameraFrame) -> bool:
        """Return True if the unreadable `frame` may be incomplete, and will be submitted again."""

    def release_frame(self, frame: CameraFrame) -> None:
        """Forget `frame`, whose outcome is committed."""


@dataclass(slots=True, eq=False)
class CameraFrame:
    source: FrameOwner
    camera: str
    time_s: float
    name: str
    """The `frame` of its events."""
    view_hint: str | None = None
    content: FrameContent | None = None
    """None for a file."""
    relative_path: str = ""
    is_new: bool = True
    """False for a file that was there at the start, which is no sign that its camera works now."""
    queued_at_s: float = field(default_factory=time.monotonic)

    @property
    def is_file(self) -> bool:
        return self.content is None
