"""A camera that streams over RTSP."""

import errno
import socket
import time
from urllib.parse import urlsplit

import av

from plumeforge.pipelines.imaging.codecs import encode_jpeg
from plumeforge.pipelines.monitoring import http_client
from plumeforge.pipelines.monitoring.sources.base import NetworkSource, SourceError

SOCKET_TIMEOUT_S = 10.0
# Longer than the keyframe interval of cameras' bandwidth-saving codecs.
FRAME_TIMEOUT_S = 30.0
JPEG_QUALITY = 95
DEFAULT_PORTS = {"rtsp": 554, "rtsps": 322}
PERMANENT_ERRORS = (av.error.HTTPUnauthorizedError, av.error.HTTPForbiddenError)
DEMUXER_OPTIONS = {
    "rtsp_transport": "tcp",  # A lost UDP packet smears the picture, and a smear looks like smoke.
    "tls_verify": "1",
    "allowed_media_types": "video",
    "analyzeduration": "100000",  # Microseconds. The session description already names the codec.
    "fpsprobesize": "0",
}


class RtspSource(NetworkSource):
    def fetch_frames(self) -> None:
        options = DEMUXER_OPTIONS | ({"ca_file": str(self.config.ca_file)} if self.config.ca_file else {})
        url = self.url.format_with_credentials()
        try:
            with av.open(url, container_options=options, timeout=SOCKET_TIMEOUT_S) as container:
                self._decode_frames(container)
        except av.error.ExitError as error:
            raise SourceError(f"no response within {SOCKET_TIMEOUT_S:g} s") from error
        except av.FFmpegError as error:
            if error.errno == errno.EIO:
                self._diagnose_connection()
            # The error's message holds the URL; `strerror` does not.
            is_permanent = isinstance(error, PERMANENT_ERRORS)
            raise SourceError(f"RTSP failed: {error.strerror}", is_permanent=is_permanent) from error

    def _diagnose_connection(self) -> None:
        """Raise SourceError for a DNS or TLS failure, both of which FFmpeg reports as a bare I/O error."""
        parts = urlsplit(self.url.format_without_credentials())
        address = (parts.hostname, parts.port or DEFAULT_PORTS[parts.scheme])
        try:
            with socket.create_connection(address, SOCKET_TIMEOUT_S) as connection:
                if parts.scheme == "rtsps":
                    context = http_client.create_ssl_context(self.config.ca_file)
                    context.wrap_socket(connection, server_hostname=parts.hostname).close()
        except OSError as error:
            cause, is_permanent = http_client.describe_request_error(error)
            raise SourceError(cause, is_permanent=is_permanent) from error

    def _decode_frames(self, container: av.container.InputContainer) -> None:
        """Decode from the first keyframe on. At a long interval that keyframe is all that is decoded."""
        if not container.streams.video:
            raise SourceError("the stream has no video", is_permanent=True)
        stream = container.streams.video[0]
        stream.cctx.thread_count = 1
        has_keyframe = False
        deadline_s = time.monotonic() + FRAME_TIMEOUT_S
        for packet in container.demux(stream):
            if time.monotonic() > deadline_s or self._stop_event.is_set():
                raise SourceError(f"no decodable frame within {FRAME_TIMEOUT_S:g} s")
            has_keyframe = has_keyframe or packet.is_keyframe
            if not has_keyframe:
                continue
            try:
                frames = stream.cctx.decode(packet)
            except av.error.InvalidDataError:
                has_keyframe = False
                continue
            for frame in frames:
                if frame.is_corrupt:
                    continue
                deadline_s = time.monotonic() + FRAME_TIMEOUT_S
                if self.is_frame_due:
                    self.submit_image(encode_jpeg(frame.to_ndarray(format="rgb24"), JPEG_QUALITY))
                if not self.keeps_stream_open:
                    return
        raise SourceError("the stream ended")
