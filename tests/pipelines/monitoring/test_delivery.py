import base64
import json
import time
from email.utils import formatdate

import pytest

from plumeforge import InputError, ProcessingError, send_test_alarm, watch
from plumeforge.pipelines.monitoring import outbox
from plumeforge.pipelines.monitoring.destinations import parse_retry_after
from plumeforge.pipelines.monitoring.events import create_event
from tests.pipelines.monitoring.harness import TIMEOUT_S, WebhookReceiver, write_frames
from tests.support import wait_until


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(outbox, "FIRST_BACKOFF_S", 0.02)
    monkeypatch.setattr(outbox, "MAX_BACKOFF_S", 0.1)


def publish_events(running, *kinds):
    running.service.journal.publish_events([create_event(kind, "peak", index) for index, kind in enumerate(kinds)])


def test_alarm_outlasts_an_outage_and_goes_before_older_events(start_watch, start_server, tmp_path):
    receiver = WebhookReceiver(503)

    def recover_at_the_alarms_third_attempt(request):
        attempts.append(json.loads(request.body)["event"])
        if attempts.count("alarm") == 3:
            receiver.status = 204
        receiver(request)

    attempts = []
    running = start_watch(
        write_frames(tmp_path / "in", []), webhook=start_server(recover_at_the_alarms_third_attempt).url
    )
    publish_events(running, *["dark"] * 5)
    write_frames(tmp_path / "in", range(3))
    wait_until(lambda: len(receiver.events) == 6, TIMEOUT_S)
    assert attempts[attempts.index("alarm") :] == ["alarm"] * 3 + ["dark"] * 5
    assert [event["time"] for event in receiver.events[1:]] == list(range(5))


def test_undelivered_alarm_goes_to_the_corrected_url_after_a_restart(start_watch, start_server, model, tmp_path):
    running = start_watch(write_frames(tmp_path / "in", range(3)), webhook=start_server(WebhookReceiver(404)).url)
    alarm = running.wait_for_event("alarm")
    running.stop()
    receiver = WebhookReceiver()
    url = start_server(receiver).url
    for _ in range(2):
        assert list(watch(model, tmp_path / "in", tmp_path / "out", webhook=url, once=True)) == []
    assert receiver.events == [alarm]


@pytest.mark.parametrize("status", [400, 500])
def test_event_that_always_fails_blocks_no_other(start_watch, start_server, tmp_path, status):
    receiver = WebhookReceiver()
    server = start_server(lambda request: request.send_reply(status) if b"alarm" in request.body else receiver(request))
    running = start_watch(write_frames(tmp_path / "in", []), webhook=server.url)
    publish_events(running, "alarm", "dead")
    wait_until(lambda: receiver.events, TIMEOUT_S)
    wait_until(lambda: running.service.outbox.list_statuses()[0].pending_count == 1, TIMEOUT_S)


def test_retry_after_is_honoured_and_the_id_is_repeated(start_watch, start_server, tmp_path):
    attempts = []

    def handle_request(request):
        attempts.append((time.monotonic(), request.headers["Idempotency-Key"]))
        request.send_reply(429 if len(attempts) == 1 else 200, Retry_After="1")

    running = start_watch(write_frames(tmp_path / "in", range(3)), webhook=start_server(handle_request).url)
    wait_until(lambda: len(attempts) == 2, TIMEOUT_S)
    assert attempts[1][0] - attempts[0][0] >= 1
    assert attempts[0][1] == attempts[1][1] == running.wait_for_event("alarm")["id"]


def test_retry_after_may_be_a_date():
    assert parse_retry_after(formatdate(time.time() + 120, usegmt=True)) == pytest.approx(120, abs=5)
    assert parse_retry_after("soon") == parse_retry_after("") == 0


def test_301_is_followed_with_the_event_and_302_is_no_delivery(start_server):
    receiver = WebhookReceiver()

    def handle_request(request):
        return (
            receiver(request)
            if request.path == "/hook"
            else request.send_reply(int(request.path[1:]), Location="/hook")
        )

    url = start_server(handle_request).url
    send_test_alarm(webhook=f"{url}/301")
    with pytest.raises(ProcessingError, match="HTTP 302 Found"):
        send_test_alarm(webhook=f"{url}/302")
    assert [event["event"] for event in receiver.events] == ["test"]


def test_apprise_receives_the_alarm_with_its_picture_despite_a_failing_webhook(start_watch, start_server, tmp_path):
    phone = WebhookReceiver(500)
    notify = f"json://{start_server(phone).host}/"
    webhook = start_server(WebhookReceiver(503)).url
    running = start_watch(write_frames(tmp_path / "north #1", range(3)), notify=[notify], webhook=webhook)
    publish_events(running, "dark", "moved")
    wait_until(lambda: running.service.outbox.list_statuses()[1].error == "HTTP 500 Internal Server Error", TIMEOUT_S)
    phone.status = 200
    (notification,) = wait_until(lambda: phone.events, TIMEOUT_S)
    alarm = running.wait_for_event("alarm")
    assert notification["title"] == "Smoke on north #1"
    assert alarm["id"] in notification["message"]
    with open(alarm["picture"], "rb") as picture:
        assert base64.b64decode(notification["attachments"][0]["base64"]) == picture.read()


def test_test_alarm_reaches_ntfy_with_a_picture(start_server):
    bodies = []
    server = start_server(lambda request: (bodies.append(request.body), request.send_reply(200, b"{}")))
    send_test_alarm(notify=[f"ntfy://{server.host}/smoke?mode=private"])
    assert bodies[0].startswith(b"\xff\xd8")


def test_invalid_notify_url_is_rejected_without_being_shown(capfd):
    with pytest.raises(InputError, match="notify URL 1 is not a valid Apprise URL") as raised:
        send_test_alarm(notify=["telegramm://hunter2hunter2/chat"])
    assert "hunter2" not in str(raised.value) + capfd.readouterr().err
