"""A proxy between an agent and the model. It holds the key, and counts and limits both agents in the same way."""

import json
import secrets
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2

from conversations.messages import Usage

SPENT = "the limit of steps or cost was reached"
_NOT_PASSED_ON = {"host", "content-length", "connection", "accept-encoding", "authorization", "x-api-key"}


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def usage_of(reply):
    """What a reply reports, streamed or not, in Chat Completions, Responses or Messages. None if it reports nothing."""
    events = [line[5:] for line in reply.splitlines() if line.startswith(b"data:")] or [reply]
    counts = {}
    for event in events:
        with suppress(ValueError):
            data = json.loads(event)
            for holder in (data, data.get("message"), data.get("response")):
                if isinstance(holder, dict):
                    counts |= {name: value for name, value in (holder.get("usage") or {}).items() if value}
    details = counts.get("prompt_tokens_details") or counts.get("input_tokens_details") or {}
    # Only Messages leaves the cached tokens out of the input.
    read, written = counts.get("cache_read_input_tokens", 0), counts.get("cache_creation_input_tokens", 0)
    if not (prompt := counts.get("prompt_tokens") or counts.get("input_tokens", 0) + read + written):
        return None
    output = counts.get("completion_tokens") or counts.get("output_tokens", 0)
    return Usage(
        prompt_tokens=prompt,
        completion_tokens=max(output, counts.get("total_tokens", 0) - prompt),  # Some count reasoning only there.
        cache_read_tokens=read or details.get("cached_tokens") or counts.get("prompt_cache_hit_tokens", 0),
        cache_write_tokens=written or details.get("cache_write_tokens") or 0,
    )


class Meter(ThreadingHTTPServer):
    def __init__(self, endpoint, pricing, *, max_steps, max_cost_usd):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.key = secrets.token_hex(16)
        """What the agents send in place of the real one."""
        self.endpoint, self.pricing = endpoint, pricing
        self.max_steps, self.max_cost_usd = max_steps, max_cost_usd
        self.steps = []
        """The usage of each reply since `take`."""
        self.counting = threading.Lock()
        self.client = httpx2.Client(timeout=1800, trust_env=not endpoint.is_nearby)

    def server_close(self):
        super().server_close()
        self.client.close()

    def take(self):
        with self.counting:
            steps, self.steps = self.steps, []
        return steps

    def is_spent(self):
        with self.counting:
            cost = sum(self.pricing.counted(usage) for usage in self.steps if usage)
            return len(self.steps) >= self.max_steps or cost >= self.max_cost_usd


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        meter = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        key_header = "x-api-key" if "x-api-key" in self.headers else "authorization"
        if meter.key not in self.headers.get(key_header, ""):
            self.refuse("That is not the evaluation's key.")
        elif meter.is_spent():
            self.refuse(SPENT)
        else:
            headers = {name: value for name, value in self.headers.items() if name.lower() not in _NOT_PASSED_ON}
            if meter.endpoint.key:
                headers[key_header] = self.headers[key_header].replace(meter.key, meter.endpoint.key)
            # If either side breaks off, the connection closes, as it would between the agent and the provider.
            with (
                suppress(httpx2.TransportError, ConnectionError),
                meter.client.stream("POST", meter.endpoint.url + self.path, content=body, headers=headers) as response,
            ):
                self.pass_on(response)

    def pass_on(self, response):
        self.send_response(response.status_code)
        for name in ("Content-Type", "Retry-After"):
            if name in response.headers:
                self.send_header(name, response.headers[name])
        self.end_headers()
        reply = b""
        with self.server.counting:  # An agent may act on a reply before its last byte.
            try:
                for data in response.iter_bytes():
                    reply += data
                    self.wfile.write(data)
            finally:
                if response.is_success:
                    self.server.steps.append(usage_of(reply))

    def refuse(self, message):
        self.send_response(401)  # Neither agent tries again after this.
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"error": {"type": "authentication_error", "message": message}}).encode())
