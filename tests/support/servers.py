"""Real PostgreSQL and Redis servers of the tests' own, on loopback.

`python -m tests.support.servers COMMAND...` runs a command with them, which puts the whole suite in scale-out mode.
"""

import functools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

POSTGRES_URL = os.environ.get("TEST_POSTGRES_URL")
REDIS_URL = os.environ.get("TEST_REDIS_URL")
IS_SCALED_OUT = bool(POSTGRES_URL)
EMBEDDED = {"DATABASE_URL": None, "REDIS_URL": None}
"""For a `Daemon` that uses SQLite in either pass."""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


class Server:
    """Started and stopped by `with`. In between, `stop` and `start` restart it on the same port."""

    user = None

    def __enter__(self):
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="harness-server-")), free_port()
        self.prepare()
        return self.start()

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def prepare(self):
        pass

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(self.command(), cwd=self.folder, user=self.user, stdout=log, stderr=log)
        deadline = time.monotonic() + 60
        while not self.is_ready():
            assert self.process.poll() is None, (self.folder / "log").read_text()
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return self

    def stop(self):
        self.process.send_signal(self.stop_signal)
        self.process.wait(30)


class Redis(Server):
    stop_signal = signal.SIGKILL

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}"

    def command(self):
        return ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]


class Postgres(Server):
    stop_signal = signal.SIGQUIT  # As in a crash: the next start recovers from the log.
    user = "postgres" if os.getuid() == 0 else None  # It refuses to run as root.

    @property
    def url(self):
        return f"postgres://postgres@127.0.0.1:{self.port}"

    def program(self, name):
        return shutil.which(name) or max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=name)

    def prepare(self):
        if self.user:
            shutil.chown(self.folder, self.user)
        options = ["--auth=trust", "--username=postgres", "--encoding=UTF8", "--locale=C.UTF-8", "--no-sync"]
        command = [self.program("initdb"), *options, "data"]
        subprocess.run(command, cwd=self.folder, user=self.user, check=True, stdout=subprocess.DEVNULL)

    def command(self):
        settings = ["--fsync=off", "--max_connections=500", "--unix_socket_directories="]
        return [self.program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), *settings]

    def is_ready(self):
        return subprocess.run([self.program("pg_isready"), "-qd", f"{self.url}/postgres"]).returncode == 0


def sql(url, statement, parameters=None):
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else []


def database_create(server_url, template="template0"):
    """The new database's URL."""
    name = f"harness_{secrets.token_hex(6)}"
    sql(f"{server_url}/postgres", f"CREATE DATABASE {name} TEMPLATE {template}")
    return f"{server_url}/{name}"


@functools.cache
def _migrated(server_url, redis_url):
    url = database_create(server_url)
    with tempfile.TemporaryDirectory() as home:
        env = os.environ | {"HARNESS_HOME": home, "DATABASE_URL": url, "REDIS_URL": redis_url}
        subprocess.run([sys.executable, "-m", "harness_site", "migrate", "-v0"], env=env, check=True)
    return url.rpartition("/")[2]


def scale_out(server_url=POSTGRES_URL, redis_url=REDIS_URL, *, is_empty=False):
    """The settings of a new cluster. Its database is a copy, which is quicker than migrating."""
    template = "template0" if is_empty else _migrated(server_url, redis_url)
    return {"DATABASE_URL": database_create(server_url, template), "REDIS_URL": redis_url}


@contextmanager
def both():
    with Postgres() as postgres, Redis() as redis:
        yield postgres, redis


if __name__ == "__main__":
    with both() as (postgres, redis):
        urls = {"TEST_POSTGRES_URL": postgres.url, "TEST_REDIS_URL": redis.url}
        sys.exit(subprocess.run(sys.argv[1:], env=os.environ | urls).returncode)
