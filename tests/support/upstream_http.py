"""The misbehaving MCP server on a loopback port, which can be its own OAuth authorization server too."""

import base64
import hashlib
import json
import secrets
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

from tests.support.upstream import HangUp, Upstream


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"content-type": "application/json", "content-length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def route(self):
        site, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        site.requests.append((self.command, url.path, dict(self.headers)))
        if url.path == "/mcp":
            return self.mcp(site, body)
        return self.oauth(site, url.path, dict(parse_qsl(url.query)), body) if site.oauth else self.reply(404)

    do_GET = do_POST = do_DELETE = route  # noqa: N815

    def mcp(self, site, body):
        if (site.token or site.oauth) and self.headers.get("authorization") != f"Bearer {site.token}":
            challenge = f'Bearer resource_metadata="{site.origin}/resource"' if site.oauth else "Bearer"
            return self.reply(401, WWW_Authenticate=challenge)
        if self.command != "POST":
            return self.reply(405)
        if site.status:
            return self.reply(site.status, b"Out of order")
        message = json.loads(body)
        if message["method"] != "initialize" and self.headers.get("mcp-session-id") != site.session:
            return self.reply(404)
        try:
            answer = site.upstream.answer(message)
        except HangUp:
            return None
        if answer and site.upstream.mode == "events":
            self.send_response(200)
            self.send_header("content-type", "text/event-stream")
            self.send_header("mcp-session-id", site.session)
            self.end_headers()
            return self.wfile.write(b"data: %b\r\n\r\n" % answer)
        return self.reply(200, answer, mcp_session_id=site.session) if answer else self.reply(202)

    def oauth(self, site, path, query, body):
        if path == "/resource":
            return self.reply(200, {"resource": site.url, "authorization_servers": [site.origin]})
        if path == "/.well-known/oauth-authorization-server":
            places = {
                "authorization": "authorize",
                "token": "token",
                "registration": "register",
                "revocation": "revoke",
            }
            metadata = {f"{kind}_endpoint": f"{site.origin}/{place}" for kind, place in places.items()}
            metadata |= {"response_types_supported": ["code"], "code_challenge_methods_supported": ["S256"]}
            return self.reply(
                200, metadata | {"issuer": site.origin, "token_endpoint_auth_methods_supported": ["none"]}
            )
        if path == "/register":
            return self.reply(201, json.loads(body) | {"client_id": "client"})
        if path == "/authorize":
            site.challenge = query["code_challenge"]
            back = f"{query['redirect_uri']}?{urlencode({'code': 'code', 'state': query['state']})}"
            return self.reply(302, location=back)
        form = dict(parse_qsl(body.decode()))
        if path == "/revoke":
            site.token = site.refresh_token = None
            return self.reply(200)
        if path != "/token":
            return self.reply(404)
        proof = base64.urlsafe_b64encode(hashlib.sha256(form.get("code_verifier", "").encode()).digest())
        if proof.decode().rstrip("=") != site.challenge and form.get("refresh_token", "") != site.refresh_token:
            return self.reply(400, {"error": "invalid_grant"})
        site.token, site.refresh_token = secrets.token_hex(12), secrets.token_hex(12)
        tokens = {"access_token": site.token, "refresh_token": site.refresh_token}
        return self.reply(200, tokens | {"token_type": "Bearer", "expires_in": 3600})


@contextmanager
def upstream_http(port=0, token=None, oauth=False, **options):
    """Set `status` to have every message refused with it. `requests` holds each method, path and headers."""
    with ThreadingHTTPServer(("127.0.0.1", port), _Handler) as site:
        site.upstream, site.token, site.oauth, site.session = Upstream(**options), token, oauth, secrets.token_hex(4)
        site.requests, site.status, site.challenge, site.refresh_token = [], None, None, None
        site.port, site.origin = site.server_port, f"http://127.0.0.1:{site.server_port}"
        site.url = f"{site.origin}/mcp"
        site.handle_error = lambda *_: None  # A client may hang up early.
        thread = threading.Thread(target=site.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield site
        finally:
            site.shutdown()
            thread.join()
