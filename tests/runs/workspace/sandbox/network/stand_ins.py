"""The hosts of a namespace that has only loopback: a DNS server, web sites, package indexes and a proxy."""

import base64
import io
import json
import socket
import socketserver
import struct
import subprocess
import tarfile
import threading
import zipfile
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

PUBLIC, PRIVATE, DNS = "93.184.215.14", "10.0.0.5", "127.0.0.53"
"""The first two are given to the namespace's loopback device."""
FAR = "93.184.215.99"
"""No device has it."""
PROXY_LOGIN = "me:pr0xy-secret"


class _Dns(socketserver.BaseRequestHandler):
    """Names under corp.test are private, those under inner.test are known only to the proxy, and others are public."""

    def handle(self):
        query, server = self.request
        end = query.index(0, 12)
        labels, at = [], 12
        while at < end:
            labels.append(query[at + 1 : at + 1 + query[at]].decode())
            at += 1 + query[at]
        self.server.asked.append(name := ".".join(labels))
        exists, record = name.endswith(".test") and not name.endswith((".inner.test", ".cluster.test")), b""
        if exists and query[end + 2] == 1:
            address = socket.inet_aton(PRIVATE if name.endswith(".corp.test") else PUBLIC)
            record = struct.pack("!HHHIH", 0xC00C, 1, 1, 60, 4) + address
        head = struct.pack("!5H", 0x8180 if exists else 0x8183, 1, bool(record), 0, 0)
        server.sendto(query[:2] + head + query[12 : end + 5] + record, self.client_address)


class _Site(BaseHTTPRequestHandler):
    """Answers from `pages`, by host and path. Any other page says who was asked."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        host = self.headers["host"]
        self.server.seen.append(SimpleNamespace(method=self.command, host=host, path=self.path, body=body))
        status = 404 if host in self.server.indexes else 200
        self.reply(*self.server.pages.get(host + self.path, (status, {}, f"hello from {host}".encode())))

    def reply(self, status, headers, content):
        self.send_response(status)
        for name, value in {"content-length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_DELETE = answer  # noqa: N815

    def log_message(self, *_):
        pass


class _Proxy(_Site):
    def parse_request(self):
        if not super().parse_request():
            return False
        self.server.seen.append(f"{self.command} {self.path}")
        if self.headers["proxy-authorization"] != f"Basic {base64.b64encode(PROXY_LOGIN.encode()).decode()}":
            self.reply(407, {}, b"")
            return False
        return True

    def do_GET(self):
        self.reply(200, {}, f"by proxy: {self.path}".encode())

    def do_CONNECT(self):
        def copy(source, target):
            with suppress(OSError):
                while data := source.recv(65536):
                    target.sendall(data)
                target.shutdown(socket.SHUT_WR)

        with socket.create_connection((PUBLIC, int(self.path.rpartition(":")[2]))) as server:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=copy, args=(self.connection, server), daemon=True).start()
            copy(server, self.connection)


class _HttpServer(ThreadingHTTPServer):
    def server_bind(self):  # Without the lookup of its own name.
        socketserver.TCPServer.server_bind(self)

    def handle_error(self, *_):
        """A client may hang up early."""


@contextmanager
def _serving(server, **state):
    vars(server).update(state)
    thread = threading.Thread(target=server.serve_forever, args=(0.05,))
    thread.start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def dns_server():
    return _serving(socketserver.UDPServer((DNS, 53), _Dns), asked=[])


def site(address, port, *, tls=None, like=None):
    """`like` is a site whose pages and log it shares."""
    server = _HttpServer((address, port), _Site)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    state = {name: getattr(like, name) for name in ("pages", "seen", "indexes")} if like else {}
    return _serving(server, **{"pages": {}, "seen": [], "indexes": set()} | state)


def upstream_proxy():
    return _serving(_HttpServer((PRIVATE, 3128), _Proxy), seen=[])


def certificate(folder):
    """One file with the key, for every name that the tests reach over TLS."""
    names = ",".join(f"DNS:*.{domain}.test" for domain in ("web", "corp", "inner"))
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test -keyout key -out site.pem"
    command = ["openssl", "req", *options.split(), "-addext", f"subjectAltName={names}"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder / "site.pem", folder / "key"


def add_python_index(web, host, files_host):
    """It has the package `demo`, and sends downloads to another host."""
    name, wheel = "demo-1.0-py3-none-any.whl", io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("demo.py", "")
        archive.writestr("demo-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n")
        archive.writestr("demo-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("demo-1.0.dist-info/RECORD", "")
    html = {"content-type": "text/html"}
    web.indexes.add(host)
    web.pages[f"{host}/simple/"] = (200, html, b'<!DOCTYPE html><a href="demo/">demo</a>')
    web.pages[f"{host}/simple/demo/"] = (
        200,
        html,
        f'<!DOCTYPE html><a href="https://{files_host}/{name}">{name}</a>'.encode(),
    )
    web.pages[f"{files_host}/{name}"] = (200, {}, wheel.getvalue())


def add_npm_registry(web, host, files_host):
    """It has the package `demo`, and redirects each download to another host."""
    packed, manifest = io.BytesIO(), json.dumps({"name": "demo", "version": "1.0.0"}).encode()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        entry = tarfile.TarInfo("package/package.json")
        entry.size = len(manifest)
        archive.addfile(entry, io.BytesIO(manifest))
    web.indexes.add(host)
    for name in ("demo", "npm"):
        version = {"name": name, "version": "1.0.0", "dist": {"tarball": f"http://{host}/{name}.tgz"}}
        about = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
        web.pages[f"{host}/{name}"] = (200, {"content-type": "application/json"}, json.dumps(about).encode())
        web.pages[f"{host}/{name}.tgz"] = (302, {"location": f"http://{files_host}/{name}.tgz"}, b"")
        web.pages[f"{files_host}/{name}.tgz"] = (200, {}, packed.getvalue())
