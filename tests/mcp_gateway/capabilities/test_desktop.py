import base64
import io
import sys
from contextlib import closing

import pytest
from PIL import Image

from tests.mcp_gateway.capabilities.conftest import Gateway
from tests.support.daemon import eventually
from tests.support.model_server import call, say
from tests.support.needs import need, need_program

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="would use the real desktop")


@pytest.fixture
def red_window(display):
    from Xlib.display import Display

    need(display, "Xvfb")
    with closing(Display(display)) as connection:
        screen = connection.screen()
        window = screen.root.create_window(10, 20, 100, 50, 0, screen.root_depth, background_pixel=0xFF0000)
        window.change_property(
            connection.get_atom("_NET_WM_NAME"), connection.get_atom("UTF8_STRING"), 8, "Café".encode()
        )
        window.set_wm_class("notes", "Notes")
        window.map()
        connection.sync()
        yield


def test_a_screenshot_is_an_image_of_the_screen(gateway, red_window):
    assert gateway.value("canary.perception.screenshot") == {"width": 320, "height": 200, "mimeType": "image/png"}

    [_, block] = gateway.raw("wh_do", {"intent": "take a screenshot"})["content"]
    with Image.open(io.BytesIO(base64.b64decode(block["data"]))) as image:
        assert (image.getpixel((15, 25)), image.getpixel((5, 5))) == ((255, 0, 0), (0, 0, 0))


def test_observing_lists_the_open_windows(gateway, red_window):
    window = {"title": "Café", "app": "Notes", "x": 10, "y": 20, "width": 100, "height": 50, "focused": False}

    assert gateway.value("canary.perception.observe") == {"screen": {"width": 320, "height": 200}, "windows": [window]}


def test_the_clipboard_starts_empty_and_keeps_any_text(gateway, display):
    need(display, "Xvfb")
    need_program("xclip")
    assert gateway.value("canary.clipboard.read") == ""

    for text in ("-o $(x) Đ\n", "second"):
        gateway.value("canary.clipboard.write", text=text)
        assert gateway.value("canary.clipboard.read") == text


def test_a_notification_reaches_the_desktops_notifier(gateway, display):
    need(display, "Xvfb")
    gateway.value("canary.notify.send", title="--help", body="Built")

    assert "--\n--help\nBuilt\n" in (gateway.daemon.root / "notified").read_text()


def test_a_runs_approval_question_and_end_are_announced(gateway, display, model):
    need(display, "Xvfb")
    daemon, turns = gateway.daemon, [call("AskUserQuestion", questions=[{"question": "Tea?"}]), say("Poured.")]
    run_id = daemon.run(model.script(*turns), permissions={"approval": "all"})["run_id"]
    daemon.harness("approve", run_id, "--always")
    daemon.wait(run_id)
    daemon.post(f"/v1/runs/{run_id}/input", answers="Yes.")

    words = (
        "would call AskUserQuestion",
        "has a question\nTea?",
        "run completed\nNot checked, 0 files changed",
        "Poured.",
    )
    eventually(lambda: all(each in (daemon.root / "notified").read_text() for each in words))
    assert "harness.AskUserQuestion" in repr(daemon.sql("SELECT tool FROM runs_grant WHERE only_for = ''"))


def test_without_a_display_each_says_so(daemon, approver):
    gateway = Gateway(daemon, daemon.client(daemon.key("tools:call")), approver)

    for name in ("clipboard.read", "perception.observe", "perception.screenshot"):
        assert "no display" in gateway.error(f"canary.{name}")["message"]
    assert "no desktop" in gateway.error("canary.notify.send", title="Hello")["message"]
