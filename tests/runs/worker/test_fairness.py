"""One caller's work does not hold up another's."""

import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from runs.worker.slots import next_caller
from tests.support.daemon import Daemon, eventually
from tests.support.gateway import step
from tests.support.model_server import Hold, call, say

SLOTS = 4
LIMIT = 70
OTHER_SLOTS = 64
"""For jobs and deliveries."""


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    settings = {"HARNESS_MAX_CONCURRENT_RUNS": SLOTS, "HARNESS_MAX_QUEUED_RUNS": LIMIT}
    daemon = Daemon(tmp_path_factory.mktemp("fair"), model, HARNESS_ALLOWED_PRIVATE_HOSTS="127.0.0.1", **settings)
    with daemon.serving():
        yield daemon


@pytest.fixture(scope="module")
def other(server):
    """A second caller, beside the home's token."""
    return server.client(server.key("admin"))


def start(client, script, **request):
    response = client.post("/v1/runs", json={"prompt": getattr(script, "prompt", script), **request})
    assert response.is_success, response.text
    return response.json()["run_id"]


def statuses(server, run_ids):
    return Counter(status for id, status in server.sql("SELECT id, status FROM runs_run") if id in run_ids)


def cancel(server, run_ids):
    for run_id in reversed(run_ids):
        server.post(f"/v1/runs/{run_id}/cancel")
    eventually(lambda: statuses(server, run_ids) == {"cancelled": len(run_ids)})


@pytest.mark.parametrize(
    ("busy", "waiting", "chosen"),
    [
        ({}, "ab", "a"),
        ({"a": 2, "b": 1}, "ab", "b"),
        ({"a": 3}, "a", "a"),
        ({"a": 4}, "a", None),
        ({"a": 4, "b": 1}, "ab", "b"),
        ({"a": 4, "b": 2}, "ab", None),
        ({"a": 1, "b": 1, "c": 1, "d": 1}, "ae", "e"),
    ],
)
def test_the_caller_with_the_fewest_slots_goes_next_up_to_an_equal_share(busy, waiting, chosen):
    assert next_caller(4, Counter(busy), list(waiting)) == chosen


def test_long_runs_that_fill_the_slots_and_the_queue_delay_only_their_own_caller(server, other, model):
    hold = Hold()
    flood = [start(server.http, model.script(say("Held.", hold=hold))) for _ in range(SLOTS)]
    eventually(lambda: statuses(server, flood) == {"running": SLOTS})
    flood += [start(server.http, model.script(say("Held.", hold=hold))) for _ in range(LIMIT)]
    refused = server.http.post("/v1/runs", json={"prompt": "One too many."})
    assert (refused.status_code, f"You have {LIMIT} queued runs" in refused.text) == (429, True)

    assert server.wait(start(other, "Hello."))["output"] == "Done."
    others = [start(other, model.script(say("Held.", hold=hold))) for _ in range(SLOTS)]
    eventually(lambda: statuses(server, others) == {"running": SLOTS // 2, "queued": SLOTS // 2})
    assert statuses(server, flood) == {"running": SLOTS, "queued": LIMIT}
    cancel(server, flood + others)


def test_runs_that_wait_for_a_person_hold_no_slot(server, model):
    asking = call("AskUserQuestion", questions=[{"question": "On?"}])
    waiting = [server.run(model.script(asking))["run_id"] for _ in range(SLOTS + 1)]

    assert server.run("Hello.")["output"] == "Done."
    assert statuses(server, waiting) == {"waiting_for_user": SLOTS + 1}
    cancel(server, waiting)


@pytest.fixture
def slow_site():
    """Answers nothing under /slow until the test has ended."""
    paths, is_over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            if self.path == "/slow":
                is_over.wait()
            self.send_response(200)
            self.end_headers()

        do_POST = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 2 * OTHER_SLOTS

    with Server(("127.0.0.1", 0), Handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}", paths
        is_over.set()
        site.shutdown()


def test_slow_jobs_that_fill_the_slots_and_the_queue_delay_only_their_own_caller(server, other, slow_site):
    url, paths = slow_site
    server.post("/v1/recipes", name="slow", steps=[step("harness.fetch", url=f"{url}/slow")])
    server.post("/v1/recipes", name="quick", steps=[step("harness.list_runs")])
    answers = [server.http.post("/v1/recipes/slow/run") for _ in range(LIMIT + 1)]
    assert [answer.status_code for answer in answers[-2:]] == [202, 429]
    pending = "SELECT id FROM runs_approval WHERE status = 'pending'"
    eventually(lambda: len(server.sql(pending)) == LIMIT)
    for (approval_id,) in server.sql(pending):
        other.post(f"/v1/approvals/{approval_id}/approve").raise_for_status()
    eventually(lambda: len(paths) >= OTHER_SLOTS)

    job_id = other.post("/v1/recipes/quick/run").json()["id"]
    eventually(lambda: other.get(f"/v1/jobs/{job_id}").json()["status"] == "completed")
    assert server.sql("SELECT COUNT(*) FROM recipes_job WHERE status = 'pending'") == [(LIMIT,)]


def test_slow_webhooks_that_fill_the_slots_delay_only_their_own_caller(server, other, slow_site):
    url, paths = slow_site
    for _ in range(OTHER_SLOTS + 2):
        start(server.http, "Hello.", webhook_url=f"{url}/slow")
    eventually(lambda: len(paths) == OTHER_SLOTS)
    start(other, "Hello.", webhook_url=f"{url}/quick")

    eventually(lambda: "/quick" in paths)
    assert paths.count("/slow") == OTHER_SLOTS
