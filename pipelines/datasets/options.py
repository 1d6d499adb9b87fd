"""The settings that control how a directory of frames is read."""

from dataclasses import dataclass
from datetime import UTC, tzinfo
from zoneinfo import ZoneInfo

from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.path_pattern import PathPattern


@dataclass(frozen=True)
class ReadOptions:
    """Reading settings. An invalid `time_zone` or `path_pattern` raises InputError at construction."""

    smoke_classes: tuple[str, ...] = ()
    """Additional class names that mean smoke."""
    time_zone: str | None = None
    """The IANA zone of times that state no UTC offset. None is UTC."""
    path_pattern: str | None = None
    """The layout of image paths, such as `{camera}/%Y/%m/%d/%H%M`. None infers it."""

    def __post_init__(self) -> None:
        self.load_time_zone()
        self.compile_path_pattern()

    def load_time_zone(self) -> tzinfo:
        if not self.time_zone:
            return UTC
        try:
            return ZoneInfo(self.time_zone)
        except (KeyError, ValueError, OSError) as error:
            raise InputError(
                f"time_zone={self.time_zone!r} is unknown; use an IANA name such as America/Los_Angeles"
            ) from error

    def compile_path_pattern(self) -> PathPattern | None:
        return PathPattern(self.path_pattern) if self.path_pattern else None
