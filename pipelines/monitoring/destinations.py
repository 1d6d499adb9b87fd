"""Where events are delivered: a webhook, or a notification service through Apprise."""

import asyncio
import hashlib
import json
import logging
import re
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from pathlib import Path

import httpx

from plumeforge.errors import InputError
from plumeforge.pipelines.monitoring import http_client
from plumeforge.pipelines.monitoring.config import WatchConfig
from plumeforge.pipelines.monitoring.events import WatchEvent
from plumeforge.pipelines.monitoring.urls import SecretUrl

# 302 and 303 ask for a GET, which would drop the event. They usually lead to a login page.
WEBHOOK_REDIRECT_STATUSES = (301, 307, 308)
NOTIFY_TIMEOUT_S = 60
NOTIFICATION_TITLES = {
    "alarm": "Smoke on {camera}",
    "dead": "{camera} is down",
    "alive": "{camera} is back",
    "overload": "Plumeforge is overloaded",
    "recovered": "Plumeforge has caught up",
    "error": "Plumeforge needs attention",
    "test": "Plumeforge test alarm",
}
# A time below this is an offset in a video.
MIN_UNIX_TIME_S = 100_000_000


class DeliveryError(Exception):
    """A failed delivery. `is_rejection` means that the destination is up, and refused this event."""

    def __init__(self, cause: str, *, is_rejection: bool = False, retry_after_s: float = 0.0) -> None:
        super().__init__(cause)
        self.is_rejection = is_rejection
        self.retry_after_s = retry_after_s


class Destination(ABC):
    def __init__(self, kind: str, url: str, label: str) -> None:
        self.kind = kind
        self.key = f"{kind}:{hashlib.sha256(url.encode()).hexdigest()[:16]}"
        self.label = label
        """A name for messages, which holds no secret."""

    def accepts_event(self, event: WatchEvent) -> bool:
        return True

    @abstractmethod
    def send_event(self, event: WatchEvent) -> None:
        """Deliver `event`, or raise DeliveryError."""


class Webhook(Destination):
    def __init__(self, url: SecretUrl) -> None:
        super().__init__("webhook", url.format_with_credentials(), f"webhook {url.host}")
        self._url = url

    def send_event(self, event: WatchEvent) -> None:
        try:
            response = asyncio.run(self._post_event(event))
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            cause, _ = http_client.describe_request_error(error)
            raise DeliveryError(self._url.redact_secrets(cause)) from error
        if response.is_success:
            return
        is_busy = response.status_code in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
        raise DeliveryError(
            http_client.describe_status(response.status_code),
            is_rejection=not (is_busy or response.is_server_error),
            retry_after_s=parse_retry_after(response.headers.get("Retry-After", "")),
        )

    async def _post_event(self, event: WatchEvent) -> httpx.Response:
        headers = {"Content-Type": "application/json", "Idempotency-Key": event["id"]}
        auth = None if self._url.username is None else httpx.BasicAuth(self._url.username, self._url.password)
        async with (
            http_client.create_client(http_client.create_ssl_context()) as client,
            asyncio.timeout(http_client.REQUEST_TIMEOUT_S),
        ):
            response = await http_client.send_with_redirects(
                client,
                self._url.format_without_credentials(),
                lambda url: client.build_request("POST", url, content=json.dumps(event), headers=headers),
                auth,
                WEBHOOK_REDIRECT_STATUSES,
            )
            await response.aclose()
            return response


class Notifier(Destination):
    """One Apprise URL. It receives the events that a person has to act on."""

    def __init__(self, url: str, number: int) -> None:
        import apprise  # Its plugins take a second and 40 MB to load.

        # Its log records quote URLs, tokens included.
        logging.getLogger("apprise").propagate = False
        self._apprise = apprise.Apprise()
        if not self._apprise.add(url):
            raise InputError(f"notify URL {number} is not a valid Apprise URL, such as ntfys://ntfy.sh/TOPIC")
        super().__init__("notify", url, f"{self._apprise[0].service_name} (notify URL {number})")

    def accepts_event(self, event: WatchEvent) -> bool:
        return event["event"] in NOTIFICATION_TITLES

    def send_event(self, event: WatchEvent) -> None:
        picture = event.get("picture")
        can_attach = picture and Path(picture).is_file() and self._apprise[0].attachment_support
        result = self._apprise.notify(
            title=NOTIFICATION_TITLES[event["event"]].format(camera=event["camera"]),
            body=format_notification_body(event),
            body_format="text",
            notify_type="success" if event["event"] in ("alive", "recovered") else "warning",
            attach=Path(str(picture)).as_uri() if can_attach else None,
            timeout=NOTIFY_TIMEOUT_S,
        )
        if not result:
            # Of Apprise's log, only the HTTP status is certain to hold no secret.
            status = re.search(r"error=(\d{3})\b", " ".join(entry.message for entry in result.logs()))
            raise DeliveryError(http_client.describe_status(int(status[1])) if status else "not sent or not accepted")


def format_notification_body(event: WatchEvent) -> str:
    """Return the text of a notification, with the event's time in the local time zone."""
    if event["time"] < MIN_UNIX_TIME_S:
        lines = [f"At {event['time']:.0f} s"]
    else:
        lines = [datetime.fromtimestamp(event["time"]).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")]
    if "score" in event:
        lines.append(f"Score {event['score']:.2f}")
    if "cause" in event:
        lines.append(event["cause"])
    return "\n".join([*lines, f"Event {event['id']}"])


def parse_retry_after(header: str) -> float:
    """Return the seconds that a Retry-After `header` asks for, or 0 if it is absent or invalid."""
    with suppress(ValueError):
        return float(header) if header.isdecimal() else parsedate_to_datetime(header).timestamp() - time.time()
    return 0.0


def create_destinations(config: WatchConfig) -> list[Destination]:
    """Return the webhooks and notifiers of `config`. Raise InputError for an invalid Apprise URL."""
    notifiers = [Notifier(url, number) for number, url in enumerate(config.notify_urls, start=1)]
    return [*map(Webhook, config.webhooks), *notifiers]
