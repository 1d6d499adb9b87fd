"""A camera that serves snapshots or an MJPEG stream over HTTP."""

import asyncio
import re
import zlib
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing

import httpx

from plumeforge.pipelines.monitoring import http_client
from plumeforge.pipelines.monitoring.config import SourceConfig
from plumeforge.pipelines.monitoring.frames import MAX_FRAME_BYTES
from plumeforge.pipelines.monitoring.health import FROZEN_CAUSE
from plumeforge.pipelines.monitoring.sources.base import NetworkSource, SourceContext, SourceError

REDIRECT_STATUSES = (301, 302, 303, 307, 308)
PERMANENT_STATUSES = (401, 403, 404)
_PART_HEADERS = re.compile(rb"\s*+.*?\r?\n\r?\n", re.DOTALL)
_CONTENT_LENGTH = re.compile(rb"content-length:\s*(\d+)", re.IGNORECASE)


class CameraAuth(httpx.Auth):
    """Digest or Basic authentication, as the camera asks. A camera that asks for Digest never gets the password."""

    def __init__(self, username: str, password: str) -> None:
        self._basic = httpx.BasicAuth(username, password)
        self._digest = httpx.DigestAuth(username, password)
        self._uses_digest = False
        self._uses_basic = False

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response]:
        digest_flow = self._digest.auth_flow(request)
        request = next(digest_flow)
        response = yield next(self._basic.auth_flow(request)) if self._uses_basic else request
        try:
            request = digest_flow.send(response)
        except StopIteration:
            # Some cameras refuse a request without credentials by another status than 401.
            if response.is_error and not self._uses_digest and not self._uses_basic:
                response = yield next(self._basic.auth_flow(request))
                self._uses_basic = not response.is_error
        else:
            self._uses_digest = True
            self._uses_basic = False
            yield request


class HttpSource(NetworkSource):
    def __init__(self, config: SourceConfig, context: SourceContext) -> None:
        super().__init__(config, context)
        self._auth = None if self.url.username is None else CameraAuth(self.url.username, self.url.password)
        self._ssl_context = http_client.create_ssl_context(config.ca_file, config.fingerprint)
        self._last_checksum: int | None = None

    def fetch_frames(self) -> None:
        try:
            asyncio.run(self._request_frames())
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            cause, is_permanent = http_client.describe_request_error(error)
            raise SourceError(cause, is_permanent=is_permanent) from error

    async def _request_frames(self) -> None:
        async with (
            http_client.create_client(self._ssl_context) as client,
            asyncio.timeout(http_client.REQUEST_TIMEOUT_S) as timeout,
        ):
            response = await http_client.send_with_redirects(
                client,
                self.url.format_without_credentials(),
                lambda url: client.build_request("GET", url),
                self._auth,
                REDIRECT_STATUSES,
            )
            if not response.is_success:
                is_permanent = response.status_code in PERMANENT_STATUSES
                raise SourceError(http_client.describe_status(response.status_code), is_permanent=is_permanent)
            async with aclosing(response), aclosing(iterate_images(response)) as images:
                async for image_bytes in images:
                    if self.is_frame_due:
                        self._submit_if_changed(image_bytes)
                    if not self.keeps_stream_open:
                        return
                    timeout.reschedule(asyncio.get_running_loop().time() + http_client.REQUEST_TIMEOUT_S)

    def _submit_if_changed(self, image_bytes: bytes) -> None:
        checksum = zlib.crc32(image_bytes)
        if checksum == self._last_checksum:
            self.schedule_next_frame()
            self.context.health.record_failure(self.name, FROZEN_CAUSE, is_permanent=False)
        else:
            self._last_checksum = checksum
            self.submit_image(image_bytes)


async def iterate_images(response: httpx.Response) -> AsyncGenerator[bytes]:
    """Yield the body of `response`, or each part of a multipart one. Raise SourceError if it has no complete image."""
    content_type = response.headers.get("Content-Type", "")
    boundary = re.match(r'multipart/.*boundary="?-*([^";]+)', content_type, re.IGNORECASE)
    buffer = bytearray()
    part_count = 0
    async for chunk in response.aiter_bytes():
        buffer += chunk
        if len(buffer) > MAX_FRAME_BYTES:
            raise SourceError(f"the image is over the limit of {MAX_FRAME_BYTES // 10**6} MB")
        while boundary and (part := _pop_part(buffer, boundary[1].encode())) is not None:
            part_count += 1
            yield part
    if not boundary:
        yield bytes(buffer)
    elif not part_count:
        raise SourceError("the MJPEG stream ended before its first image")


def _pop_part(buffer: bytearray, boundary: bytes) -> bytes | None:
    """Remove the first complete part from `buffer` and return its body, or return None."""
    headers = _PART_HEADERS.match(buffer)
    if headers is None:
        return None
    start = headers.end()
    length = _CONTENT_LENGTH.search(headers[0])
    end = start + int(length[1]) if length else buffer.find(b"--" + boundary, start)
    if not start <= end <= len(buffer):
        return None
    body = bytes(buffer[start:end])
    del buffer[:end]
    return body
