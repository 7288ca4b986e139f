"""Clients that use Harness without pause while faults are injected, and then check each acknowledged request."""

import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx2
import pytest

from tests.runs.worker.test_resume import assert_log_is_whole
from tests.support.daemon import eventually
from tests.support.gateway import step
from tests.support.model_server import TURN_COST, call, say
from tests.support.web_server import web_server

SETTINGS = {"HARNESS_LEASE_SECONDS": 2, "HARNESS_ALLOWED_PRIVATE_HOSTS": "127.0.0.1"}
AT_ONCE = 6
ENDED = ("completed", "failed", "cancelled")
UNKNOWN = "outcome is unknown"


class Unanswered(Exception):
    """The request may or may not have had its effect."""


class Team:
    def __init__(self, servers, model, hook_url, seed):
        self.servers, self.model, self.hook_url, self.chance = servers, model, hook_url, random.Random(seed)
        self.folder = servers[0].folder()
        headers = {"Authorization": f"Bearer {servers[0].key('admin')}"}
        self.http = httpx2.Client(headers=headers, timeout=60, trust_env=False, verify=False)
        self.names = (f"n{number}" for number in itertools.count())
        self.runs, self.jobs, self.open = {}, {}, set()
        self.steers, self.answers, self.approvals, self.cancels = [], {}, set(), set()
        self.is_leaving = threading.Event()
        steps = [step("harness.bash", command=f"echo ${{name}}-{number} >> effects; sleep 0.05") for number in (0, 1)]
        servers[0].post("/v1/recipes", name="twice", steps=steps)

    def ask(self, method, path, key="", **body):
        """The answer, or None for a conflict."""
        url, headers = self.chance.choice(self.servers).url + path, {"Idempotency-Key": key} if key else {}
        try:
            response = self.http.request(method, url, json=body if method == "POST" else None, headers=headers)
        except httpx2.TransportError:
            raise Unanswered from None
        if response.status_code == 503:
            raise Unanswered
        assert response.is_success or response.status_code == 409, (path, response.text)
        return response.json() if response.is_success else None

    def ask_until_answered(self, *request, **options):
        while True:
            with suppress(Unanswered):
                return self.ask(*request, **options)
            time.sleep(0.05)

    def script(self, name):
        """What the model says depends only on what it is sent, so a repeated request gets the same answer."""
        turns = [
            call("bash", command=f"echo {name}-0 >> effects; sleep 0.05"),
            call("AskUserQuestion", questions=[{"question": "On?"}]),
            call("write", path="effects", content=f"{name}-2\n", append=True),
            call("spawn_agent", prompt="Help."),
            call("bash", command=f"sleep 0.05; echo {name}-4 >> effects"),
            say("All is done."),
        ]
        return self.model.script(*[lambda seen: turns[min(len(seen.results), 5)]] * 200)

    def begin(self):
        name, folder = next(self.names), str(self.folder)
        if self.chance.random() < 0.3:
            started = self.ask_until_answered(
                "POST", "/v1/recipes/twice/run", name, params={"name": name}, workspace=folder
            )["id"]
            self.jobs[started] = name
        else:
            options = {"prompt": self.script(name).prompt, "workspace": folder, "webhook_url": self.hook_url}
            options["permissions"] = {"approval": self.chance.choice(["none", "destructive"])}
            started = self.ask_until_answered("POST", "/v1/runs", name, **options)["run_id"]
            self.runs[started] = name
        self.open.add(started)

    def poll(self, work_id):
        path = f"/v1/jobs/{work_id}" if work_id in self.jobs else f"/v1/runs/{work_id}"
        status, luck = self.ask("GET", path)["status"], self.chance.random()
        if status in ENDED:
            self.open.remove(work_id)
        elif status == "waiting_for_user":
            if self.ask("POST", f"{path}/input", answers=(answer := f"Answer {next(self.names)}.")):
                assert self.answers.setdefault(work_id, answer) == answer
        elif work_id in self.runs and luck < 0.01:
            self.cancels.add(work_id)
            self.ask_until_answered("POST", f"{path}/cancel")
        elif work_id in self.runs and luck < 0.1:
            steer = f"Steer {next(self.names)}."
            if self.ask("POST", f"{path}/steer", prompt=steer):
                self.steers.append((work_id, steer))

    def approve(self):
        for approval in self.ask("GET", "/v1/approvals?status=pending")["approvals"]:
            assert approval["id"] not in self.approvals
            if self.ask("POST", f"/v1/approvals/{approval['id']}/approve"):
                self.approvals.add(approval["id"])

    def work(self):
        deadline = None
        while self.open or not deadline:
            if self.is_leaving.is_set():
                deadline = deadline or time.monotonic() + 90
                assert time.monotonic() < deadline, f"{self.open} never ended"
            elif len(self.open) < AT_ONCE:
                self.begin()
            with suppress(Unanswered):
                if self.open:
                    self.poll(self.chance.choice(sorted(self.open)))
                self.approve()
            time.sleep(0.02)

    def check(self, site):
        server, effects = self.servers[0], Counter((self.folder / "effects").read_text().split())
        assert set(effects.values()) == {1}
        for run_id in self.runs:
            self.check_run(server, run_id, effects)
        for job_id, name in self.jobs.items():
            job = self.ask_until_answered("GET", f"/v1/jobs/{job_id}")
            if job["status"] == "completed":
                assert effects[f"{name}-0"] == effects[f"{name}-1"] == 1
            else:
                assert job["error"]["code"] == "outcome_unknown", job
        assert server.sql("SELECT COUNT(*) FROM recipes_job") == [(len(self.jobs),)]
        started = "SELECT COUNT(*) FROM runs_run WHERE parent_id IS NULL AND workspace = %s"
        assert server.sql(started, str(self.folder)) == [(len(self.runs),)]
        assert not server.sql("SELECT parent_id FROM runs_run GROUP BY 1 HAVING COUNT(parent_id) > 1")
        assert not server.sql("SELECT id FROM runs_approval WHERE status = 'pending'")
        eventually(lambda: not server.sql("SELECT id FROM runs_run WHERE ended_at IS NULL"))
        cut_short = {
            run_id for (run_id,) in server.sql("SELECT run_id FROM runs_notice WHERE text LIKE %s", "%was interrupted%")
        }
        runs = server.sql("SELECT id, steps, own_usd FROM runs_run")
        for run_id, steps, usd in runs:  # A reply that a kill or a cancel cut short adds an estimate.
            assert usd == pytest.approx(steps * TURN_COST) or (run_id in cut_short and usd > steps * TURN_COST)
        [(spent,)] = server.sql("SELECT SUM(cost_usd) FROM runs_dailyspend")
        assert spent == pytest.approx(sum(usd for _, _, usd in runs))
        # A webhook may come twice, with the same id.
        eventually(lambda: len({headers["webhook-id"] for _, _, headers, _ in site.requests}) == len(self.runs))

    def check_run(self, server, run_id, effects):
        events = server.events(run_id)
        assert_log_is_whole(events)
        if events[-1]["type"] == "run.cancelled" and run_id in self.cancels:
            return

        def payloads(type, field):
            return [event["payload"][field] for event in events if event["type"] == type]

        assert payloads("run.completed", "output") == ["All is done."], events[-1]
        outputs, steers = payloads("tool.call.completed", "output"), payloads("steering.received", "message")
        assert len(outputs) == 5
        for number in (0, 2, 4):
            assert effects[f"{self.runs[run_id]}-{number}"] or UNKNOWN in outputs[number], outputs
        assert self.answers.get(run_id, "Answer") in outputs[1]
        assert "finished in 1 steps" in outputs[3]
        assert len(set(steers)) == len(steers)
        assert {steer for steered, steer in self.steers if steered == run_id} <= set(steers)
        assert payloads("tool.approval_required", "approval_id") == payloads("tool.approval_granted", "approval_id")

    def __str__(self):
        done = {name: len(getattr(self, name)) for name in ("runs", "jobs", "steers", "answers", "approvals")}
        return ", ".join(f"{count} {name}" for name, count in done.items())


@contextmanager
def busy_team(servers, model, seed=1):
    """Inject faults in the block. At its end the team finishes its work, and checks all of it."""
    with web_server() as site, ThreadPoolExecutor(1) as thread:
        site.pages["/hook"] = (200, {}, b"")
        team = Team(servers, model, f"{site.url}/hook", seed)
        with team.http:
            working = thread.submit(team.work)
            try:
                eventually(lambda: working.done() or (team.folder / "effects").exists())
                yield team
            except BaseException:
                team.ask_until_answered = team.ask = None  # Ends its thread, though the servers may be gone.
                raise
            finally:
                team.is_leaving.set()
            working.result()
            team.check(site)
