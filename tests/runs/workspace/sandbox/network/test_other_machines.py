"""Behind the user's own proxy, and where the kernel gives a keeper less."""

import subprocess
import sys

from runs.workspace import sandbox
from tests.runs.workspace.sandbox.network.conftest import DIRECT, Runs, new_host, python
from tests.runs.workspace.sandbox.network.stand_ins import PROXY_LOGIN
from tests.runs.workspace.sandbox.network.test_guard import WAIT, serving
from tests.support.daemon import BIN
from tests.support.model_server import call, say


def test_the_users_proxy_carries_what_is_allowed_and_its_login_stays_outside(world, model, new_daemon):
    url = f"http://{PROXY_LOGIN}@proxy.corp.test:3128"
    daemon = new_daemon(**world.variables | {"HTTPS_PROXY": url, "HTTP_PROXY": url, "NO_PROXY": "127.0.0.1"})
    daemon.harness("network", "allow", host := new_host("inner"))
    runs = Runs(daemon.start(), model)
    *reached, plain, refused, environment = runs.unasked(
        f"curl -sS https://{host}/",
        f"{DIRECT} https://{host}/",
        f"curl -sS -x proxy.corp.test:3128 https://{host}/",
        call("fetch", url=f"https://{host}/"),
        f"curl -sS http://{host}/a?b",
        f"curl -sS -x proxy.corp.test:3128 https://{(other := new_host())}/",
        "env",
        unattended=True,
    )
    assert all(f"hello from {host}" in output for output in reached), reached
    assert plain == f"by proxy: http://{host}/a?b"
    assert f"refused a connection to {other}" in refused
    assert not [line for line in world.proxy.seen if other in line]
    assert "pr0xy-secret" not in environment


def test_without_a_listener_bash_asks_and_the_proxy_still_decides(world, model, new_daemon, service):
    daemon = new_daemon(**world.variables, HARNESS_SANDBOX_LISTENER="false").start()
    runs = Runs(daemon, model, daemon.client(daemon.key("approve")))
    run_id = runs.start(serving(), f"{WAIT}; curl -sS localhost:$(cat port)", f"curl -sS localhost:{service.port}")
    assert "ignores the proxy variables" in runs.question(run_id)["reason"]
    runs.answer(run_id, remember="run")
    assert runs.answer(run_id, "deny") == f"localhost:{service.port}"
    assert runs.outputs(run_id)[1] == "own server"
    assert service.seen == []


def test_where_descriptors_cannot_be_copied_tcp_is_still_guarded_and_udp_is_refused(world, model, new_daemon, service):
    """As under Docker's default profile."""
    as_in_docker = (
        "import errno, os, sys; sys.path.insert(0, sys.argv[1]); from keeper import seccomp;"
        "seccomp.install(seccomp.refuse('pidfd_getfd', error=errno.EPERM), listen=False, is_guard=False);"
        "os.execv(sys.argv[2], sys.argv[2:])"
    )
    daemon = new_daemon(**world.variables)
    daemon.harness("network", "allow", host := new_host())
    folder, runs = sandbox.__path__[0], Runs(daemon, model)
    own = python(
        "import socket; s = socket.socket(); s.bind(('', 0)); port = s.getsockname()[1]; s.close();"
        "s = socket.create_server(('', port)); socket.create_connection(('localhost', port)).close();"
        "print(s.accept()[0].recv(1)); socket.socket(type=socket.SOCK_DGRAM)"
    )
    commands = (own, f"curl -sS https://{host}/; {DIRECT} https://{host}/", f"curl -sS localhost:{service.port}")
    script = model.script(*(call("bash", command=command) for command in commands), say("Done."))
    command = [sys.executable, "-c", as_in_docker, folder, BIN / "harness", "run", script.prompt]
    subprocess.run(command, env=daemon.env, cwd=runs.folder, input=b"", check=True, capture_output=True)
    served, allowed, refused = script.requests[-1].results
    assert served.startswith("b''")
    assert "PermissionError" in served
    assert allowed == f"hello from {host}" * 2
    assert "refused a connection to localhost" in refused
