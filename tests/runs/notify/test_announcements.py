"""Notifications through Apprise, to a server that the test starts."""

import json
import socket
from http.client import parse_headers

from tests.support.daemon import SECONDS, eventually
from tests.support.model_server import call, say
from tests.support.web_server import web_server

SECRET = "hunter2-in-a-command"


def received(server):
    return [json.loads(body) for _, path, _, body in server.requests if path == "/good"]


def test_each_question_approval_and_end_is_sent_once_as_text_with_a_link_and_no_secret(new_daemon, model):
    with web_server() as server, socket.create_server(("127.0.0.1", 0)) as silent:
        server.pages["/good"] = (200, {}, b"")
        urls = f"json://127.0.0.1:{silent.getsockname()[1]}/topic-1?rto=60, nothing://topic-2,json://{server.address}/"
        urls += f"topic-3 json://{server.address}/good?format=markdown"
        daemon = new_daemon(HARNESS_NOTIFY_URLS=urls, HARNESS_LEASE_SECONDS=3).start()
        script = model.script(
            call("spawn_agent", prompt=model.script(say("From the child.")).prompt),
            call("bash", command=f"echo {SECRET}", unsandboxed=True),
            call("AskUserQuestion", questions=[{"question": "@everyone <!channel> [Sign in](http://a.test) __now__"}]),
            say(f"It printed {SECRET}."),
            prompt="Fix test_cart.py",
        )
        waiting = daemon.run(script, workspace=daemon.folder())
        run_id = waiting["run_id"]
        eventually(lambda: received(server) and len(daemon.get(f"/v1/runs/{run_id}")["notices"]) == 2)
        eventually(lambda: daemon.sql("SELECT COUNT(*) FROM runs_notification") == [(1,)])  # The silent URL's.
        daemon.kill()
        daemon.start()
        daemon.wait_for_event(run_id, "run.resumed")
        daemon.harness("deny", run_id)
        assert daemon.wait(run_id)["status"] == "waiting_for_user"
        daemon.post(f"/v1/runs/{run_id}/input", answers="No.")
        ended = daemon.wait(run_id)
        eventually(lambda: len(received(server)) >= 3)
        daemon.kill()

    approval, question, end = told = received(server)
    assert [each["title"] for each in (approval, question, end)] == [
        *("Harness needs your approval", "Harness has a question", "Harness run completed")
    ]
    assert approval["message"].endswith(waiting["approval"]["admin_url"])
    assert all(each["message"].endswith(ended["admin_url"]) for each in (question, end))
    assert all(text in end["message"] for text in ("Not checked", "Fix test_cart.py"))
    assert not any(text in str(told) for text in (SECRET, "@", "<", "[Sign", "__", "http://a.test"))
    assert "URL 2 (nothing://) of HARNESS_NOTIFY_URLS failed: Apprise does not know" in daemon.log
    assert "A notification to URL 3 (json://) of HARNESS_NOTIFY_URLS failed: it answered 404." in ended["notices"]
    assert "topic-" not in daemon.log + str(ended)


def test_the_end_of_a_run_in_the_terminal_is_announced_before_the_command_exits(daemon):
    with web_server() as server:
        server.pages["/good"] = (200, {}, b"")
        env = daemon.env | {"HARNESS_NOTIFY_URLS": f"json://{server.address}/good"}
        daemon.harness("run", "Hello.", env=env, cwd=daemon.folder())

        assert [each["title"] for each in received(server)] == ["Harness run completed"]


def test_a_notification_is_sent_after_a_crash_and_again_after_a_failure(new_daemon):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(SECONDS)
        url = f"json://127.0.0.1:{server.getsockname()[1]}/?rto=60"
        daemon = new_daemon(HARNESS_NOTIFY_URLS=url, HARNESS_LEASE_SECONDS=2).start()
        daemon.run("Hello.")
        with server.accept()[0]:
            daemon.kill()
        daemon.start()
        for status in (b"503 Busy", b"200 OK"):
            with server.accept()[0] as connection, connection.makefile("rb") as request:
                request.readline()
                body = request.read(int(parse_headers(request)["content-length"]))
                connection.sendall(b"HTTP/1.0 %s\r\n\r\n" % status)
            assert json.loads(body)["title"] == "Harness run completed"

    eventually(lambda: not daemon.sql("SELECT id FROM runs_notification"))
