import os
import secrets
import shlex
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.runs.workspace.sandbox.network import stand_ins
from tests.runs.workspace.sandbox.network.stand_ins import DNS, PRIVATE, PUBLIC
from tests.support.daemon import Daemon
from tests.support.model_server import call, say

IS_ISOLATED = "TESTS_ARE_ISOLATED" in os.environ
PYTHON = os.path.realpath(sys.executable)
DIRECT = "curl -sS --noproxy '*'"
"""A program that ignores the proxy variables."""


def pytest_ignore_collect(collection_path):
    return collection_path.name == "test_in_namespace.py" if IS_ISOLATED else _needs_isolation(collection_path) or None


def _needs_isolation(path):
    return path.name.startswith("test_") and path.name != "test_in_namespace.py"


def python(code):
    return shlex.join([PYTHON, "-S", "-c", code])


def new_host(domain="web"):
    return f"h{secrets.token_hex(4)}.{domain}.test"


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    assert IS_ISOLATED, "Run test_in_namespace.py, which starts these tests in a namespace."
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    folder = tmp_path_factory.mktemp("world")
    for address in (PUBLIC, PRIVATE):
        subprocess.run(["ip", "address", "add", f"{address}/32", "dev", "lo"], check=True)
    hosts = f"127.0.0.1 localhost\n::1 localhost\n{PUBLIC} pinned.web.test\n"
    for name, text in {
        "resolv.conf": f"nameserver {DNS}\nsearch cluster.test\noptions ndots:5\n",
        "hosts": hosts,
    }.items():
        (folder / name).write_text(text)
        subprocess.run(["mount", "--bind", folder / name, f"/etc/{name}"], check=True)
    certificate, key = stand_ins.certificate(folder)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with ExitStack() as stack:
        dns, web = stack.enter_context(stand_ins.dns_server()), stack.enter_context(stand_ins.site("0.0.0.0", 80))
        stack.enter_context(stand_ins.site("0.0.0.0", 443, tls=tls, like=web))
        proxy = stack.enter_context(stand_ins.upstream_proxy())
        stand_ins.add_python_index(web, "python.corp.test", "wheels.corp.test")
        stand_ins.add_npm_registry(web, "npm.web.test", "tarballs.web.test")
        # Asking the package tools takes seconds, so only the shared daemon has any: pip and npm.
        for place, names in {"bin": "cargo uv conda go yarn pnpm", "more": "pip npm"}.items():
            (folder / place).mkdir()
            for name in names.split():
                (folder / place / name).symlink_to("/bin/true")
        path = f"{folder}/bin:{os.environ['PATH']}"
        trust = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS")
        variables = dict.fromkeys(name for name in os.environ if name.upper().startswith(("PIP_", "COREPACK_", "NPM_")))
        variables |= dict.fromkeys(name for name in os.environ if name.upper().endswith("_PROXY"))
        variables |= dict.fromkeys(trust, certificate) | {"PATH": f"{folder}/more:{path}"}
        yield SimpleNamespace(dns=dns, web=web, proxy=proxy, variables=variables, path_with_tools=path)


def _with_indexes(daemon):
    (daemon.user_home / ".config/pip").mkdir(parents=True)
    (daemon.user_home / ".config/pip/pip.conf").write_text("[global]\nindex-url = https://python.corp.test/simple\n")
    (daemon.user_home / ".npmrc").write_text("registry=http://npm.web.test/\n")
    return daemon


@pytest.fixture(scope="session")
def daemon(world, model, tmp_path_factory):
    variables = world.variables | {"PATH": world.path_with_tools}
    with _with_indexes(Daemon(tmp_path_factory.mktemp("daemon"), model, **variables)).serving() as shared:
        yield shared


@pytest.fixture(scope="session")
def approver(daemon):
    return daemon.client(daemon.key("approve", "runs:read"))


@pytest.fixture
def service(world):
    """One of the user's, on loopback."""
    with stand_ins.site("127.0.0.1", 0) as server:
        server.port = server.server_address[1]
        yield server


class Runs:
    def __init__(self, daemon, model, approver=None):
        self.daemon, self.model, self.approver = daemon, model, approver
        self.folder = daemon.folder()

    def start(self, *turns, **request):
        """A string is a command."""
        turns = [call("bash", command=turn) if isinstance(turn, str) else turn for turn in turns]
        return self.daemon.start_run(self.model.script(*turns, say("Done.")), **{"workspace": self.folder} | request)

    def outputs(self, run_id):
        """Of a run that ends with no further question."""
        status = self.daemon.wait(run_id)
        assert status["status"] == "completed", status
        return self.daemon.outputs(run_id)

    def unasked(self, *turns, **request):
        return self.outputs(self.start(*turns, **request))

    def question(self, run_id):
        status = self.daemon.wait(run_id)
        assert status["status"] == "waiting_for_approval", self.daemon.outputs(run_id)
        return status["approval"]

    def answer(self, run_id, verb="approve", **body):
        """The host that was asked about."""
        approval = self.question(run_id)
        response = self.approver.post(f"/v1/approvals/{approval['id']}/{verb}", json=body)
        assert response.is_success, response.text
        return approval["arguments"].get("host")

    def audited(self, run_id):
        sql = (
            "SELECT decision, detail FROM runs_auditentry WHERE asked_by = %s AND tool = 'harness.network' ORDER BY id"
        )
        return [(decision, detail.partition(": ")[0]) for decision, detail in self.daemon.sql(sql, run_id)]


@pytest.fixture
def runs(daemon, model, approver):
    return Runs(daemon, model, approver)
