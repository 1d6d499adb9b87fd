import shutil
import socket

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from plumeforge import read_dataset, watch
from plumeforge.pipelines.monitoring.archive import FrameArchive
from plumeforge.pipelines.monitoring.web.access import TOKEN_VARIABLE
from tests.pipelines.monitoring.harness import (
    START_TIME_S,
    TIMEOUT_S,
    WebhookReceiver,
    create_jpeg,
    get_frame_name,
    write_frames,
)
from tests.support import find_free_port, wait_until

TOKEN = "0123456789abcdef"
MARKUP_NAME = "<img src=x onerror=alert(1)>"


@pytest.fixture
def start_page(start_watch, exit_stack):
    """Return a function that starts `watch` with its page, waits for an alarm, and adds `client` and `alarm`."""

    def start_with_page(*sources, **options):
        port = find_free_port()
        running = start_watch(*sources, listen=port, **options)
        running.client = exit_stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=TIMEOUT_S))
        running.alarm = running.wait_for_event("alarm")
        running.review_path = f"/api/alarms/{running.alarm['id']}/review"
        return running

    return start_with_page


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    sync_api = pytest.importorskip("playwright.sync_api")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


def test_false_alarm_becomes_a_dataset_of_raw_frames_until_it_is_a_fire(start_page, tmp_path):
    running = start_page(write_frames(tmp_path / "north peak", range(3)))
    assert running.client.post(running.review_path, json={"verdict": "false"}).status_code == 204
    frames = read_dataset(tmp_path / "out/false-alarms").frames
    assert [(frame.camera, frame.time) for frame in frames] == [("north peak", START_TIME_S + 60 * i) for i in range(3)]
    assert (tmp_path / "out/false-alarms/north peak" / get_frame_name(2)).read_bytes() == create_jpeg(2)
    running.client.post(running.review_path, json={"verdict": "fire"})
    assert not list((tmp_path / "out/false-alarms").rglob("*.jpg"))


def test_ignored_region_survives_a_restart(start_page, model, tmp_path):
    running = start_page(write_frames(tmp_path / "north", range(3)))
    running.client.post(running.review_path, json={"verdict": "false", "is_ignored": True})
    running.stop()
    write_frames(tmp_path / "north", range(200, 205))
    assert list(watch(model, tmp_path / "north", tmp_path / "out", once=True)) == []


def test_retention_deletes_the_oldest_clips_and_keeps_pictures(model, tmp_path):
    frames = write_frames(tmp_path / "north", [0, 1, 2, 200, 201, 202])
    seven_frames_gb = 7 * len(create_jpeg(0)) / 1e9
    first, second = watch(model, frames, tmp_path / "out", keep_gb=seven_frames_gb, once=True)
    assert [path.name for path in (tmp_path / "out/clips").iterdir()] == [second["id"]]
    list(watch(model, frames, tmp_path / "out", keep_days=1e-9, once=True))
    assert list((tmp_path / "out/clips").iterdir()) == []
    assert sorted(map(str, (tmp_path / "out").glob("*.jpg"))) == [first["picture"], second["picture"]]


def test_archive_keeps_fifteen_minutes_at_any_frame_rate(tmp_path):
    archive = FrameArchive(tmp_path)
    for time_s in range(0, 2000, 5):
        clip = archive.add_frame("north", 1, time_s, b"jpeg")
    assert 840 <= clip[-1].time_s - clip[0].time_s <= 900
    assert len(list(tmp_path.rglob("*.jpg"))) == len(clip) <= 26
    assert FrameArchive(tmp_path).list_frames("north") == clip


def test_page_refuses_other_sites_and_host_names(start_page, tmp_path):
    running = start_page(write_frames(tmp_path / "north", range(3)))
    client = running.client
    for headers in ({"Origin": "http://other.example"}, {"Sec-Fetch-Site": "same-site"}, {"Host": "other.example"}):
        assert client.post(running.review_path, json={"verdict": "false"}, headers=headers).status_code == 403
        assert client.get("/api/state", headers=headers).status_code == 403
    assert client.post(running.review_path, content='{"verdict": "false"}').status_code == 415
    assert client.post(running.review_path, json={"verdict": "maybe"}).status_code == 400
    assert client.get("/api/frame", params={"camera": "unknown"}).status_code == 404
    assert client.get("/api/state").json()["alarms"][0]["verdict"] is None
    with socket.create_server(("127.0.0.2", client.base_url.port)):  # It would fail if the page had every address.
        pass


def test_token_is_required_everywhere_but_healthz(start_page, tmp_path, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    client = start_page(write_frames(tmp_path / "north", range(3))).client
    for path in ("/", "/api/state", "/metrics"):
        assert client.get(path).status_code == client.get(path, auth=("", "wrong")).status_code == 401
        assert client.get(path, auth=("anyone", TOKEN)).status_code == 200
        assert client.get(path, headers={"Authorization": f"Bearer {TOKEN}", "Host": "tower"}).status_code == 200
    assert client.get("/healthz").text == "ok\n"


def test_metrics_and_health_report_the_service(start_page, tmp_path):
    write_frames(tmp_path / "north", range(3))
    (tmp_path / "cameras.yaml").write_text("cameras: {north: north, south: missing}")
    running = start_page(cameras=tmp_path / "cameras.yaml")
    running.wait_for_event("dead")
    running.wait_for_frames(3)
    families = text_string_to_metric_families(running.client.get("/metrics").text)
    samples = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert samples["plumeforge_frames_judged_total", "north"] == 3
    assert samples["plumeforge_events_total", "alarm"] == 1
    assert (samples["plumeforge_camera_up", "north"], samples["plumeforge_camera_up", "south"]) == (1, 0)
    assert running.client.get("/healthz").status_code == 200
    (tmp_path / "cameras.yaml").write_text("[")
    running.wait_for_event("error")
    assert running.client.get("/healthz").status_code == 503


@pytest.mark.parametrize("width", [360, 1440], ids=["phone", "desktop"])
def test_operator_reviews_an_alarm_in_a_browser(browser, start_page, start_server, tmp_path, monkeypatch, width):
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    receiver = WebhookReceiver()
    running = start_page(write_frames(tmp_path / MARKUP_NAME, range(3)), webhook=start_server(receiver).url)
    credentials = {"username": "operator", "password": TOKEN}
    page = browser.new_page(viewport={"width": width, "height": 800}, http_credentials=credentials)
    errors = []
    page.on("pageerror", errors.append)
    page.goto(str(running.client.base_url))

    for label in ("2 min before", "Alarm"):
        page.locator(".loop-time", has_text=label).wait_for()
    page.get_by_role("button", name="Pause").click()
    red_at_centre = "canvas => canvas.getContext('2d').getImageData(canvas.width / 2, canvas.height / 2, 1, 1).data[0]"
    assert page.locator("canvas").evaluate(red_at_centre) > 180  # The plume.
    assert page.locator("h3").all_inner_texts() == [MARKUP_NAME, MARKUP_NAME]
    assert page.title() == "(1) Plumeforge"
    assert page.evaluate("document.documentElement.scrollWidth") == width

    page.get_by_role("button", name="Ignore region").click()
    page.locator(".regions span").wait_for()
    assert len(running.service.alarm_book.ignore_regions) == 1
    page.get_by_role("button", name="Restore region").click()
    page.locator(".alarm .badge", has_text="False alarm").wait_for()
    assert running.service.alarm_book.ignore_regions == []
    page.get_by_role("button", name="Fire").click()
    page.locator(".alarm .badge", has_text="Fire").wait_for()
    assert page.locator(".thumbnail img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 128

    page.get_by_role("button", name="Send a test alarm").click()
    wait_until(lambda: receiver.events[-1]["event"] == "test", TIMEOUT_S)
    running.stop()
    page.get_by_text("No connection to watch.").wait_for()
    assert errors == []
    page.close()
