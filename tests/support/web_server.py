"""A loopback web site for tests of outbound requests."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.requests.append((self.command, self.path, self.headers, body))
        status, headers, content = self.server.pages.get(self.path, (404, {}, b"No such page"))
        self.send_response(status)
        for name, value in {"content-length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_CONNECT = answer  # noqa: N815

    def log_message(self, *_):
        pass


@contextmanager
def web_server(tls=None):
    """Fill `pages` with `path: (status, headers, body)`; `requests` holds what came in."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.pages, server.requests = {}, []
        server.address = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.address}"
        server.handle_error = lambda *_: None  # A client may hang up early.
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
