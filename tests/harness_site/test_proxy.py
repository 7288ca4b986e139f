"""The documented nginx configuration, with a real nginx and TLS, in front of two servers."""

import os
import re
import signal
import socket
import socketserver
import ssl
import struct
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx2

from tests.support import servers
from tests.support.daemon import eventually, read_events
from tests.support.model_server import Hold, say
from tests.support.needs import need, need_program, only_scaled_out

DOCUMENTED = Path(__file__).parents[2] / "docs/deploy/nginx.conf"
RESOLVER = "resolver 127.0.0.11 valid=2s ipv6=off;"


class DocumentedNginx(servers.Server):
    """With a certificate of its own, and with these parts of the configuration replaced."""

    stop_signal = signal.SIGTERM

    def __init__(self, replacements):
        self.replacements = replacements

    @property
    def url(self):
        return f"https://localhost:{self.port}"

    def prepare(self):
        certify = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout privkey.pem -out fullchain.pem"
        subprocess.run([need_program("openssl"), *certify.split()], cwd=self.folder, check=True, capture_output=True)
        text = DOCUMENTED.read_text()
        own = {"/etc/harness/tls": str(self.folder), "listen 443": f"listen 127.0.0.1:{self.port}"}
        for old, new in (own | self.replacements).items():
            assert old in text
            text = text.replace(old, new)
        (self.folder / "nginx.conf").write_text(text)

    def client(self):
        trust = ssl.create_default_context(cafile=self.folder / "fullchain.pem")
        return httpx2.Client(base_url=self.url, verify=trust, trust_env=False, follow_redirects=True, timeout=30)

    def command(self):
        # Started by root, some builds would change to a group that Debian lacks.
        settings = f"daemon off; pid {self.folder}/pid;" + " user root;" * (os.getuid() == 0)
        return [need_program("nginx"), "-e", "stderr", "-c", self.folder / "nginx.conf", "-g", settings]


class Nginx(DocumentedNginx):
    """Starts the daemon's servers and is given their addresses, which any version of nginx takes."""

    def __init__(self, daemon, servers=2):
        super().__init__({RESOLVER: "", "server web2:8080 resolve;": ""})
        self.daemon, self.servers = daemon, servers

    def prepare(self):
        self.daemon.env["HARNESS_PUBLIC_URL"] = self.url
        self.backends = [self.daemon.start(), *(self.daemon.twin().start() for _ in range(1, self.servers))]
        for number, backend in enumerate(self.backends, 1):
            self.replacements[f"server web{number}:8080 resolve;"] = f"server {backend.url.removeprefix('http://')};"
        super().prepare()


class DnsHandler(socketserver.BaseRequestHandler):
    """Answers every query with the server's `address`, to be kept for an hour."""

    def handle(self):
        query, channel = self.request
        header = query[:2] + struct.pack("!5H", 0x8180, 1, 1, 0, 0)
        record = struct.pack("!3HIH", 0xC00C, 1, 1, 3600, 4) + socket.inet_aton(self.server.address)
        channel.sendto(header + query[12:] + record, self.client_address)


class AddressHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.server.server_address[0].encode())


@contextmanager
def running(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()


def test_servers_that_get_a_new_address_are_found_without_a_restart_of_nginx():
    version = subprocess.run([need_program("nginx"), "-v"], capture_output=True, text=True).stderr
    need(tuple(map(int, re.findall(r"\d+", version)[:3])) >= (1, 27, 3), "nginx 1.27.3")
    port = servers.free_port()
    with running(socketserver.UDPServer(("127.0.0.1", 0), DnsHandler)) as dns:
        dns.address = "127.0.0.2"
        replacements = {"127.0.0.11": f"127.0.0.1:{dns.server_address[1]}", ":8080": f":{port}"}
        with DocumentedNginx(replacements) as proxy, proxy.client() as web:
            for dns.address in ("127.0.0.2", "127.0.0.3"):
                with running(HTTPServer((dns.address, port), AddressHandler)):
                    eventually(lambda: web.get("/").text == dns.address)


@only_scaled_out
def test_the_admin_and_streams_work_behind_tls(new_daemon, model):
    daemon = new_daemon()
    with Nginx(daemon) as proxy, proxy.client() as web:
        page = web.get(daemon.harness("login").stdout.strip())
        assert str(page.url) == f"{proxy.url}/admin/"
        assert all(cookie.secure for cookie in web.cookies.jar)
        add = "/admin/conversations/price/add/"
        web.get(add)
        form = {
            "model": "mine",
            "input_usd": 1,
            "output_usd": 2,
            "csrfmiddlewaretoken": web.cookies["harness_csrf"],
        }
        assert web.post(add, data=form, headers={"Origin": "https://other.example"}).status_code == 403
        assert web.post(add, data={"model": "mine"}, headers={"Origin": proxy.url}).status_code == 403
        assert web.post(add, data=form, headers={"Origin": proxy.url}).status_code == 200
        assert daemon.sql("SELECT model FROM conversations_price") == [("mine",)]

        web.headers["Authorization"] = f"Bearer {daemon.token}"
        script = model.script(say("one two", hold=(hold := Hold()), hold_after=2))
        run_id = web.post("/v1/runs", json={"prompt": script.prompt}).json()["run_id"]
        with web.stream("GET", f"/v1/runs/{run_id}/events") as stream:
            events = read_events(stream)
            # While the model is held, so nginx has not buffered it.
            assert any(event["type"] == "assistant.message.delta" for event in events)
            hold.release()
            assert list(events)[-1]["type"] == "run.completed"
