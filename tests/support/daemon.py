"""A real daemon in a home of its own, driven over HTTP and by its commands."""

import copy
import functools
import json
import os
import secrets
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import httpx2

from tests.support import servers

BIN = Path(sys.executable).parent
SECONDS = 30
MODEL_KEY = "sk-test-provider-secret"


def eventually(check, seconds=SECONDS):
    """The first truthy answer, for what offers no event to wait on."""
    deadline = time.monotonic() + seconds
    while not (answer := check()):
        assert time.monotonic() < deadline, f"{check} did not come true within {seconds} s"
        time.sleep(0.02)
    return answer


def read_events(response):
    """The data of each event on an open SSE response."""
    for line in response.iter_lines():
        if line.startswith("data: "):
            yield json.loads(line[6:])


@functools.cache
def _migrated_database():
    with tempfile.TemporaryDirectory() as home:
        subprocess.run([BIN / "harness", "migrate", "-v0"], env=os.environ | {"HARNESS_HOME": home}, check=True)
        with closing(sqlite3.connect(Path(home, "db.sqlite3"))) as database:
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return Path(home, "db.sqlite3").read_bytes()


class Daemon:
    def __init__(self, root, model=None, **variables):
        """Variables that are None are left out of its environment."""
        self.root = Path(root)
        self.user_home = self.root / "user"
        self.home = self.user_home / ".harnessd"
        self.webharness_home = self.user_home / ".webharness"
        self.workspace = self.root / "workspace"
        self.log_file = self.root / "daemon.log"
        self.user_home.mkdir(parents=True, exist_ok=True)
        self.workspace.mkdir(exist_ok=True)
        env = os.environ | {
            "HOME": self.user_home,
            "HARNESS_HOME": self.home,
            "WEBHARNESS_HOME": self.webharness_home,
            "HARNESS_WORKSPACE": self.workspace,
            "HARNESS_ADDR": "127.0.0.1:0",
            "OPENAI_BASE_URL": model and model.url,
            "OPENAI_API_KEY": model and MODEL_KEY,
        }
        if servers.IS_SCALED_OUT and "DATABASE_URL" not in variables:
            env |= servers.scale_out()
        self.env = {name: str(value) for name, value in (env | variables).items() if value is not None}
        self.process = self.http = None
        self._clients, self._twins = [], []

    def twin(self, **variables):
        """Another process of the same home and database, to start as a server or a worker."""
        twin = copy.copy(self)
        twin.env = self.env | {"HARNESS_ADDR": "127.0.0.1:0"} | {name: str(value) for name, value in variables.items()}
        twin.log_file = self.root / f"twin-{secrets.token_hex(3)}.log"
        twin.process, twin.http, twin._clients, twin._twins = None, None, [], []
        self._twins.append(twin)
        return twin

    def script(self, name):
        return BIN / name

    def launch(self, command, greeting, cwd=None):
        """Start its process, and wait until that has printed the greeting."""
        with self.log_file.open("ab") as log:
            start = log.tell()
            self.process = subprocess.Popen(
                command, env=self.env, cwd=cwd or self.root, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        eventually(lambda: self.process.poll() is not None or greeting in self.log_file.read_bytes()[start:], 60)
        assert self.process.poll() is None, self.log
        return self

    def work(self):
        return self.launch([BIN / "harness", "worker"], b"is working")

    def start(self, server=None, *options):
        """Also after `stop` or `kill`, on the same port."""
        if not (self.home.exists() or {"DATABASE_URL", "PYTHONPATH"} & self.env.keys()):
            self.home.mkdir(mode=0o700)
            (self.home / "db.sqlite3").write_bytes(_migrated_database())  # Migrating is a third of a first start.
        server = server or os.environ.get("TEST_SERVER", "daphne")
        self.launch([BIN / "harnessd", "--server", server, *options], b"is serving at")
        self.url = self.log.rpartition("is serving at ")[2].split()[0]
        self.env["HARNESS_ADDR"] = self.url
        self.token = (self.home / "token").read_text().strip()
        self.http = self.client(self.token)
        return self

    @contextmanager
    def serving(self, server=None):
        """For a fixture that many tests share. It must end cleanly, with no traceback in its log."""
        try:
            yield self.start(server)
        finally:
            exit_code = self.stop()
        assert exit_code == 0
        assert "Traceback" not in self.log, self.log.partition("Traceback")[2][:5000]

    def stop(self, how=signal.SIGTERM):
        """Its exit code."""
        if self.process and self.process.poll() is None:
            self.process.send_signal(how)
            try:
                self.process.wait(15)
            finally:
                self.process.kill()
        while self._clients:
            self._clients.pop().close()
        return self.process and self.process.wait()

    def stop_all(self):
        """With its twins."""
        for each in (*self._twins, self):
            each.stop()

    def sql(self, statement, *parameters):
        """Rows straight from its database, of either kind. Write parameters as %s."""
        if url := self.env.get("DATABASE_URL"):
            return servers.sql(url, statement, parameters or None)
        with self.sqlite() as database:
            return database.execute(statement.replace("%s", "?"), parameters).fetchall()

    def sqlite(self):
        return closing(sqlite3.connect(self.home / "db.sqlite3", timeout=SECONDS, isolation_level=None))

    def stored(self):
        """All that its database holds, as bytes."""
        if not self.env.get("DATABASE_URL"):
            return b"".join(file.read_bytes() for file in self.home.glob("db.sqlite3*"))
        tables = self.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        return repr([self.sql(f"SELECT * FROM {table}") for (table,) in tables]).encode()

    def kill(self):
        self.stop(signal.SIGKILL)

    @property
    def log(self):
        return self.log_file.read_text()

    def client(self, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._clients.append(
            httpx2.Client(base_url=self.url, headers=headers, timeout=SECONDS, trust_env=False, verify=False)
        )
        return self._clients[-1]

    def harness(self, *arguments, check=True, **options):
        """Run a command against this home."""
        options = {"env": self.env, "cwd": self.root, "input": "", **options}
        done = subprocess.run(
            [BIN / "harness", *map(str, arguments)], capture_output=True, text=True, timeout=60, **options
        )
        assert not check or done.returncode == 0, done.stderr
        return done

    def key(self, *scopes, tenant="default"):
        """A new key. Each takes a process start, so prefer the `approver`, `admin` and `outsider` fixtures."""
        options = [f"--scope={scope}" for scope in scopes]
        return self.harness("key", "create", secrets.token_hex(6), "--tenant", tenant, *options).stdout.strip()

    def folder(self):
        """A new folder in the workspace."""
        folder = self.workspace / secrets.token_hex(6)
        folder.mkdir()
        return folder

    def get(self, path, **query):
        response = self.http.get(path, params=query)
        assert response.is_success, response.text
        return response.json()

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.is_success, response.text
        return response.json()

    def start_run(self, script, **request):
        """The run's id. Takes a script of the model server's, or a prompt."""
        if "workspace" in request:
            request["workspace"] = str(request["workspace"])
        return self.post("/v1/runs", prompt=getattr(script, "prompt", script), **request)["run_id"]

    def wait(self, run_id):
        """The run's status, once it has ended or needs a person."""
        status = self.get(f"/v1/runs/{run_id}/status", wait_seconds=SECONDS - 2)
        assert not status["timed_out"], (status, self.log[-3000:])
        return status

    def run(self, script, **request):
        return self.wait(self.start_run(script, **request))

    def events(self, run_id, type=None):
        """All of a run's events, to its end; or the payloads of one type."""
        with self.http.stream("GET", f"/v1/runs/{run_id}/events") as response:
            events = list(read_events(response))
        return [event["payload"] for event in events if event["type"] == type] if type else events

    def wait_for_event(self, run_id, type):
        with self.http.stream("GET", f"/v1/runs/{run_id}/events") as response:
            for event in read_events(response):
                if event["type"] == type:
                    return event["payload"]
        raise AssertionError(f"{run_id} ended with no {type}")

    def outputs(self, run_id):
        """What the model was told of each call."""
        return [payload["output"] for payload in self.events(run_id, "tool.call.completed")]
