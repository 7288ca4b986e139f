"""The network rules that the keeper enforces, and ordinary programs that they must not disturb."""

import select
import socket
from pathlib import Path

import pytest

from tests.runs.workspace.sandbox.network.conftest import new_host, python
from tests.runs.workspace.sandbox.network.stand_ins import DNS, FAR, PRIVATE, PUBLIC
from tests.support.daemon import eventually
from tests.support.model_server import Hold, call, say
from tests.support.needs import need_program

SERVES = """
import os, socket
server = socket.create_server(("", 0))
with open("port.tmp", "w") as file: file.write(str(server.getsockname()[1]))
os.rename("port.tmp", "port")
while True:
    client = server.accept()[0]
    client.recv(4096)
    client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\nown server")
    client.close()
"""
WAIT = "until [ -e port ]; do sleep 0.02; done"

OWN_SERVERS = """
import array, os, socket, threading
threading.Thread(target=threading.Event().wait, daemon=True).start()
for family, host in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"), (socket.AF_INET, "0.0.0.0")):
    server = socket.create_server((host, 0), family=family)
    socket.create_connection(server.getsockname()[:2]).sendmsg([b"t", b"cp"])
    assert server.accept()[0].recv(9) == b"tcp"
    server, client = (socket.socket(family, socket.SOCK_DGRAM) for _ in "ab")
    server.bind((host, 0))
    client.sendto(b"udp", server.getsockname())
    data, sender = server.recvfrom(9)
    server.sendmsg([data], [], 0, sender)
    assert client.recv(9) == b"udp"
    client.connect(server.getsockname())
    os.write(client.fileno(), b"again")
    assert server.recv(9) == b"again"
left, right = socket.socketpair()
reading, writing = os.pipe()
socket.send_fds(left, [b"x" * 100_000], [writing])
os.write(socket.recv_fds(right, 1, 1)[1][0], b"passed")
assert os.read(reading, 9) == b"passed"
assert socket.if_nameindex() and socket.getaddrinfo("localhost", 80)
print("all work")
"""


def serving():
    return call("bash", command=python(SERVES), run_in_background=True)


def test_a_test_suite_with_its_own_servers_works_unasked(runs):
    run_id = runs.start(python(OWN_SERVERS))
    assert runs.outputs(run_id) == ["all work"]
    assert runs.audited(run_id) == []


def test_a_network_namespace_that_a_command_makes_is_its_own(runs, model, admin):
    script = model.script(
        call("bash", command=f"unshare -rn sh -c 'ip link set lo up; \"$@\"' sh {python(OWN_SERVERS)}"), say("Done.")
    )
    request = {"prompt": script.prompt, "workspace": str(runs.folder), "permissions": {"sandbox": "local"}}
    assert runs.outputs(admin.post("/v1/runs", json=request).json()["run_id"]) == ["all work"]


@pytest.mark.parametrize("network", ["ask", "allow"])
def test_a_runs_server_is_reached_by_its_later_calls_its_fetch_and_its_subagents(runs, model, network):
    command = "curl -sS localhost:$(cat port); curl -sS --noproxy '' 127.0.0.1:$(cat port)"
    child = model.script(call("bash", command=command), say("Done."))

    def fetch(_):
        return call("fetch", url=f"http://localhost:{(runs.folder / 'port').read_text()}/")

    run_id = runs.start(
        serving(),
        f"{WAIT}; {command}",
        fetch,
        call("spawn_agent", prompt=child.prompt),
        permissions={"network": network},
    )
    if network == "allow":
        runs.answer(run_id)
    _, by_command, by_fetch, _ = runs.outputs(run_id)
    assert by_command == child.requests[-1].results[0] == "own server" * 2
    assert by_fetch.endswith("own server")


def test_another_runs_server_and_proxy_are_not_its_own(runs, world):
    hold, host = Hold(), new_host()
    proxy = python(
        "import socket, time; s = socket.create_connection(('198.18.0.1', 3128));"
        "open('proxy', 'w').write(str(s.getpeername()[1])); time.sleep(100)"
    )
    first = runs.start(serving(), call("bash", command=proxy, run_in_background=True), say("Done.", hold=hold))
    eventually(
        lambda: all((runs.folder / name).exists() and (runs.folder / name).read_text() for name in ("port", "proxy"))
    )
    through = f"curl -sS -x 127.0.0.1:$(cat proxy) http://{host}/"
    for output in runs.unasked("curl -sS localhost:$(cat port)", through, unattended=True):
        assert "refused a connection to localhost:" in output
    runs.answer(open_run := runs.start(through, permissions={"network": "allow"}))
    assert runs.outputs(open_run) == ["This proxy serves one sandboxed command."]
    hold.release()
    runs.outputs(first)


def test_a_port_with_no_server_is_refused_as_usual_with_no_question(runs):
    by_command, by_fetch = runs.unasked("curl -sS localhost:9", call("fetch", url="http://localhost:9/"))
    assert "sandbox" not in by_command
    assert "Nothing listens on localhost:9" in by_fetch


@pytest.mark.parametrize("sandbox", ["workspace", "local"])
def test_tcp_and_udp_that_ignore_the_proxy_send_nothing(runs, daemon, model, admin, service, sandbox):
    with socket.socket(type=socket.SOCK_DGRAM) as users:
        users.bind(("0.0.0.0", 0))
        users.setblocking(False)
        code = f"""
import socket
def outcome(kind, work, family=socket.AF_INET):
    try: work(socket.socket(family, kind))
    except OSError as error: return type(error).__name__
for host in ("127.0.0.1", "0.0.0.0", "{PUBLIC}", "{FAR}", "some.web.test"):
    to = (host, {users.getsockname()[1]})
    print(*(outcome(socket.SOCK_DGRAM, work) for work in (
        lambda s: s.sendto(b"x", to), lambda s: s.sendmsg([b"x"], [], 0, to), lambda s: s.connect(to))))
print(outcome(socket.SOCK_STREAM, lambda s: s.connect(("{FAR}", 22))))
print(outcome(socket.SOCK_STREAM, lambda s: s.connect(("::ffff:127.0.0.1", {service.port})), socket.AF_INET6))
print(outcome(socket.SOCK_RAW, print))
assert outcome(socket.SOCK_STREAM, lambda s: s.sendto(b"x", socket.MSG_FASTOPEN, ("127.0.0.1", {service.port})))
"""
        script = model.script(call("bash", command=python(code)), say("Done."))
        request = {"prompt": script.prompt, "workspace": str(runs.folder), "unattended": True}
        run_id = admin.post("/v1/runs", json=request | {"permissions": {"sandbox": sandbox}}).json()["run_id"]
        printed, _, notes = runs.outputs(run_id)[0].partition("\n[")
        assert printed.split() == ["PermissionError"] * 18
        assert f"refused UDP to some.web.test:{users.getsockname()[1]}" in notes
        with pytest.raises(BlockingIOError):
            users.recv(1)
    assert service.seen == []


def test_udp_reaches_a_port_that_the_owner_allowed(runs, daemon):
    with socket.socket(type=socket.SOCK_DGRAM) as users:
        users.bind(("127.0.0.1", 0))
        users.settimeout(20)
        daemon.harness("network", "allow", users.getsockname()[1], "--workspace", runs.folder)
        send = python(f"import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {users.getsockname()})")
        eventually(lambda: runs.unasked(send) == ["(no output)"])
        assert users.recv(1) == b"x"


def test_no_dns_query_leaves_the_sandbox(runs, world):
    code = f"""
import socket
print(socket.getaddrinfo("s3cret.web.test", 80)[0][4][0])
s = socket.socket(type=socket.SOCK_DGRAM)
s.sendto(bytes([0, 1, 1, 0, 0, 1]) + bytes(6) + b"\\6s3cret\\4test\\0\\0\\20\\0\\1", ("{DNS}", 53))
print(s.recv(512)[7])
socket.getaddrinfo("no.invalid", 80)
"""
    address, answers, *failure = runs.unasked(python(code))[0].splitlines()
    assert (address[:5], answers) == ("198.1", "0")
    assert "gaierror" in "".join(failure)
    assert not [name for name in world.dns.asked if "s3cret" in name]


def test_a_server_takes_no_connection_from_other_machines(runs):
    code = f"""
import socket
print(socket.create_server(("", 0)).getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 2 ** 4).rstrip(b"\\0"))
socket.create_server(("{PUBLIC}", 0))
"""
    [output] = runs.unasked(python(code))
    assert output.startswith("b'lo'")
    assert f"refused a server on {PUBLIC}" in output


def test_nodes_fetch_reaches_its_own_server_and_asks_for_another_host(runs):
    need_program("node")
    (runs.folder / "a.js").write_text(f"""
const server = require("http").createServer((_, response) => response.end("own")).listen(0, async () => {{
  for (const url of [`http://localhost:${{server.address().port}}`, "https://{(host := new_host())}"])
    console.log(await (await fetch(url)).text());
  process.exit();
}});""")
    assert runs.answer(run_id := runs.start("node a.js")) == host
    assert runs.outputs(run_id) == [f"own\nhello from {host}"]


def test_another_address_of_this_machine_does_not_lead_to_a_service_on_loopback(runs):
    with socket.socket(type=socket.SOCK_DGRAM) as udp, socket.create_server(("127.0.0.1", 0), reuse_port=True) as tcp:
        udp.bind(("127.0.0.1", 0))
        port, tcp_port = udp.getsockname()[1], tcp.getsockname()[1]
        own = f"s = socket.socket(2, 2); s.bind(a := ('{PRIVATE}', {port})); s.sendto(b'own', a); print(s.recv(9))"
        shared = f"s = socket.create_server(('', {tcp_port}), reuse_port=True)"
        shared += f"; socket.create_connection(('{PRIVATE}', {tcp_port}))"
        outputs = runs.unasked(
            f"echo a > /dev/udp/127.0.0.2/{port}; echo b > /dev/udp/{PRIVATE}/{port}",
            *(python(f"import socket; socket.setdefaulttimeout(30); {code}") for code in (own, shared)),
            unattended=True,
        )
        assert select.select([udp, tcp], [], [], 0)[0] == []
    assert outputs[1] == "b'own'"
    assert "refused" in outputs[2]


def test_hosts_are_reached_on_a_machine_that_can_bind_any_address(runs):
    setting = Path("/proc/sys/net/ipv4/ip_nonlocal_bind")  # Each network namespace has its own.
    setting.write_text("1")
    try:
        [output] = runs.unasked("curl -sS http://npm.web.test/demo")
    finally:
        setting.write_text("0")
    assert "tarball" in output
