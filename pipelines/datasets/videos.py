"""Decoding video files into frames, by their presentation timestamps."""

from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np

from plumeforge.errors import InputError
from plumeforge.pipelines.datasets.file_names import escape_undecodable
from plumeforge.pipelines.imaging.codecs import MAX_PIXELS

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".asf", ".flv", ".3gp", ".ogv"),
    *(".ts", ".mts", ".m2ts", ".dav", ".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg"),
)
# FFmpeg selects a demuxer by content. Playlist formats are excluded, because they open other files and URLs.
DEMUXERS = "mov,avi,matroska,mpeg,mpegts,mpegvideo,m4v,asf,flv,ogg,dhav,h264,hevc,mjpeg,jpeg_pipe"
DEMUXERS_WITH_DURATION = ("mov", "avi", "matroska")
MAX_BACKWARD_STEP_S = 1.0
DEFAULT_FRAME_RATE = 25
TIME_TOLERANCE_S = 1e-3
MAX_MISSING_DURATION_S = 2.0


class UnreadableVideoError(InputError):
    def __init__(self, path: Path, cause: str):
        super().__init__(f"{escape_undecodable(str(path))}: {cause}")
        self.cause = cause


def read_video_frames(path: Path, step_s: float = 1.0) -> Iterator[tuple[float, np.ndarray]]:
    """Yield (seconds from the first frame, upright RGB pixels), one frame in every `step_s`.

    Raises UnreadableVideoError, after any frames that precede the damage, if the file cannot be decoded to its end.
    """
    next_time_s = 0.0
    for time_s, frame in _decode_file(path):
        if time_s + TIME_TOLERANCE_S >= next_time_s:
            # The steps are counted from the start, so that late frames do not accumulate a delay.
            next_time_s = ((time_s + TIME_TOLERANCE_S) // step_s + 1) * step_s if step_s else 0.0
            quarter_turn_count = round(frame.rotation / 90)
            yield time_s, np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), quarter_turn_count))


def _decode_file(path: Path) -> Iterator[tuple[float, av.VideoFrame]]:
    decoded_s = None
    try:
        with av.open(str(path), container_options={"format_whitelist": DEMUXERS}) as container:
            if not container.streams.video:
                raise UnreadableVideoError(path, "not a readable video: it has no video stream")
            stream = container.streams.video[0]
            declared_s = _get_declared_duration(container, stream)
            if stream.codec_context is None:
                raise UnreadableVideoError(path, "not a readable video: its codec is unknown")
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
            for start_s, end_s, frame in _decode_with_times(container, stream):
                decoded_s = end_s
                yield start_s, frame
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = "not a readable video" if decoded_s is None else f"damaged video after {decoded_s:.0f} s"
        raise UnreadableVideoError(path, f"{cause}: {getattr(error, 'strerror', error)}") from error
    if decoded_s is None:
        raise UnreadableVideoError(path, "not a readable video: it has no frames")
    if declared_s - decoded_s > MAX_MISSING_DURATION_S:
        raise UnreadableVideoError(path, f"truncated video: {decoded_s:.0f} s of {declared_s:.0f} s remain")


def _get_declared_duration(container: av.container.InputContainer, stream: av.VideoStream) -> float:
    """Return the seconds of video that the file's header declares, or 0 if FFmpeg could only estimate them."""
    if not container.format.name.startswith(DEMUXERS_WITH_DURATION):
        return 0.0
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    if len(container.streams) > 1:  # The container's duration may be that of its audio.
        return 0.0
    return ((container.duration or 0) - (container.start_time or 0)) / av.time_base


def _decode_with_times(
    container: av.container.InputContainer, stream: av.VideoStream
) -> Iterator[tuple[float, float, av.VideoFrame]]:
    """Yield each frame with its start and end in seconds from the first.

    A raw stream has no timestamps, and those of joined recordings restart. Such a frame follows the previous one.
    """
    frame_duration_s = 1 / float(stream.guessed_rate or DEFAULT_FRAME_RATE)
    time_s = -frame_duration_s
    previous_timestamp_s = None
    for frame in container.decode(stream):
        timestamp_s = None if frame.pts is None else frame.time
        if (
            timestamp_s is None
            or previous_timestamp_s is None
            or timestamp_s < previous_timestamp_s - MAX_BACKWARD_STEP_S
        ):
            time_s += frame_duration_s
        else:
            time_s += timestamp_s - previous_timestamp_s
        previous_timestamp_s = timestamp_s
        duration_s = float(frame.duration * frame.time_base) if frame.duration and frame.time_base else frame_duration_s
        yield round(time_s, 6), time_s + duration_s, frame
