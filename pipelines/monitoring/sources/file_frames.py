"""Giving each file of a directory source its camera, view hint and time."""

import logging
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.file_names import escape_undecodable
from plumeforge.pipelines.datasets.origins import FrameOrigin, OriginResolver
from plumeforge.pipelines.monitoring.config import SourceConfig
from plumeforge.pipelines.monitoring.frames import CameraFrame, FrameOwner
from plumeforge.pipelines.monitoring.sources.scanner import FileVersion

logger = logging.getLogger(__name__)

# A time this far ahead is a camera's clock fault. Taken as it is, it would make every later frame a late one.
MAX_FUTURE_S = 30 * 86_400.0
# Files that were modified closer together than this were copied, so their names order them better than their mtimes.
MIN_CAPTURE_INTERVAL_S = 1.0
NATURAL_KEY_DIGITS = 20


class FileFrameFactory:
    """Not thread-safe."""

    def __init__(self, source: FrameOwner, config: SourceConfig, root: Path) -> None:
        self.table_error: InputError | None = None
        """What is wrong with a `frames.csv`, while frames are resolved without it."""
        self._source = source
        self._config = config
        self._root = root
        self._resolver = OriginResolver(root, config.read_options)
        self._path_resolver = OriginResolver(root, config.read_options, use_tables=False)

    def create_frames(self, versions: Sequence[FileVersion], *, is_new: bool) -> list[CameraFrame]:
        """Return the frames of `versions` in time order. A file without a time of its own has its mtime."""
        versions = sorted(versions, key=lambda version: get_natural_key(version.relative_path))
        frames = []
        untimed_frames = defaultdict(list)
        for version, origin in zip(versions, self._resolve_origins(versions), strict=True):
            time_s = origin.time if origin.time is not None and origin.time < time.time() + MAX_FUTURE_S else None
            frame = CameraFrame(
                source=self._source,
                camera=self._config.name if self._config.is_named else origin.camera or self._config.name,
                time_s=version.signature.mtime_ns / 1e9 if time_s is None else time_s,
                name=escape_undecodable(version.relative_path),
                view_hint=origin.view,
                relative_path=version.relative_path,
                is_new=is_new,
            )
            frames.append(frame)
            if time_s is None:
                untimed_frames[frame.camera, frame.view_hint].append(frame)
        for view_frames in untimed_frames.values():
            _order_copied_frames(view_frames)
        return sorted(frames, key=lambda frame: frame.time_s)

    def _resolve_origins(self, versions: Sequence[FileVersion]) -> list[FrameOrigin]:
        paths = [self._root / version.relative_path for version in versions]
        try:
            origins = self._resolver.resolve_all(paths)
        except InputError as error:
            if str(error) != str(self.table_error):
                logger.warning("%s. Until it is valid, cameras and times come from the paths alone.", error)
            self.table_error = error
            return self._path_resolver.resolve_all(paths)
        self.table_error = None
        return origins


def _order_copied_frames(frames: Sequence[CameraFrame]) -> None:
    """Make the times of `frames`, which are in name order, ascend if their mtimes are those of a copy."""
    times_s = [frame.time_s for frame in frames]
    if max(times_s) - min(times_s) < MIN_CAPTURE_INTERVAL_S * (len(frames) - 1):
        for frame, time_s in zip(frames, accumulate(times_s, max), strict=True):
            frame.time_s = time_s


def get_natural_key(name: str) -> str:
    """Return a sort key under which frame 9 comes before frame 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(NATURAL_KEY_DIGITS), name)
