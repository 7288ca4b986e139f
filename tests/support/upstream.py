"""An MCP server that misbehaves on request: over stdio as a script, or through `upstream_http`.

It uses only the standard library, so that it starts at once.
"""

import json
import os
import queue
import sys
import threading
import time

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
ECHO = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "times": {"type": "integer"}, "extra": {"type": "object"}},
    "required": ["text"],
}
TOOLS = ["echo", "whoami", "picture", "fail", "sleep", "count_and_die", "garbage", "flood", "grow"]
BLOCKING = ["sleep", "ask", "hold", "release", "await_held", "await_asked", "roots", "work"]
MALFORMED = [
    None,
    {"description": "It has no name."},
    {"name": "bare", "description": 5},
    {"name": "untyped", "inputSchema": {"properties": {"a": {"type": "integer"}}}, "outputSchema": "none"},
]


class HangUp(Exception):
    """End the connection without an answer."""


class InputRequired(Exception):
    """How a 2026-07-28 server asks its client."""


class Upstream:
    def __init__(self, tools=TOOLS, mode="", counter=None):
        self.tools, self.mode, self.counter = list(tools), mode, counter
        self.busy = self.most_busy = 0
        self.notify = lambda message: None
        self.replies, self.subscription, self.kept_roots = {}, None, None
        self.holding, self.released = threading.Semaphore(0), threading.Event()
        self.has_asked = threading.Event()

    def describe(self, name):
        hints = {"echo": {"readOnlyHint": True}, "grow": {"destructiveHint": False}}.get(name, {})
        schema = ECHO if name == "echo" else {"type": "object"}
        return {"name": name, "description": f"The tool {name}.", "inputSchema": schema, "annotations": hints}

    def answer(self, message):
        """The response's bytes, or None."""
        method, params = message.get("method"), message.get("params", {})
        if not method:
            return self.replies[message["id"]].put(message.get("result") or {"error": message["error"]["message"]})
        if "id" not in message or self.mode == "silent":
            return None
        if method == "subscriptions/listen":
            self.subscription = {"io.modelcontextprotocol/subscriptionId": message["id"]}
            return self.send_notification("subscriptions/acknowledged", notifications=params["notifications"])
        if method == "server/discover" and self.mode == "stateless":
            result = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {"listChanged": True}}}
        elif method == "initialize" and self.mode != "stateless":
            info = {"name": "upstream", "version": "1"}
            result = {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {"listChanged": True}},
                "serverInfo": info,
            }
        elif method == "tools/list" and self.mode != "unlisted":
            start = 0 if self.mode == "same_cursor" else int(params.get("cursor", 0))
            end = start + 2 if self.mode in ("paged", "same_cursor") else len(self.tools)
            more = {"nextCursor": str(end)} if end < len(self.tools) else {}
            result = {"tools": [self.describe(name) for name in self.tools[start:end]], **more}
            result["tools"] += MALFORMED if self.mode == "malformed" else []
        elif method == "tools/call" and params["name"] == "garbage":
            return b'{"jsonrpc": "2.0", "id": %d, "result": {"content": [' % message["id"]
        elif method == "tools/call":
            try:
                result = self.call(params["name"], params.get("arguments", {}), params)
            except InputRequired as needed:
                result = {"resultType": "input_required", "inputRequests": {"it": needed.args[0]}, "requestState": "s"}
        else:
            error = {"code": -32601, "message": "No such method"}
            return json.dumps({"jsonrpc": "2.0", "id": message["id"], "error": error}).encode()
        if self.mode == "stateless":
            result = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"} | result
        if params.get("arguments", {}).get("id_last"):  # As the TypeScript SDK writes it.
            return json.dumps({"result": result, "jsonrpc": "2.0", "id": message["id"]}).encode()
        return json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}).encode()

    def send_notification(self, about, **params):
        meta = {"_meta": self.subscription} if self.subscription and about != "progress" else {}
        self.notify({"jsonrpc": "2.0", "method": f"notifications/{about}", "params": params | meta})

    def request(self, during, method, params):
        """The client's reply."""
        if self.mode == "stateless":
            if during.get("requestState") != "s":
                raise InputRequired({"method": method, "params": params})
            return during["inputResponses"]["it"]
        replies = self.replies[id := os.urandom(4).hex()] = queue.Queue()
        self.notify({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
        self.has_asked.set()
        if (reply := replies.get()) is None:
            self.send_notification("cancelled", requestId=id)
        return reply or {"error": "The question was withdrawn."}

    def call(self, name, arguments, params):
        def text(words):
            return {"content": [{"type": "text", "text": words}]}

        if name == "echo":
            return text(json.dumps(arguments)) | {"structuredContent": arguments}
        if name == "whoami":
            return text(json.dumps({"pid": os.getpid(), "env": dict(os.environ), "cwd": os.getcwd()}))
        if name == "picture":
            image = {"type": "image", "mimeType": "image/png", "data": arguments.get("data", PNG)}
            return {"content": [{"type": "text", "text": "A dot."}, image]}
        if name == "say":
            return json.loads(arguments["json"])
        if name == "fail":
            return text("The disk is full.") | {"isError": True}
        if name in ("ask", "hold") and arguments.get("held", name == "hold"):
            self.holding.release()
            self.released.wait()
        if name == "ask":
            return text(json.dumps(self.request(params, "elicitation/create", arguments["form"])))
        if name == "roots":
            if self.mode == "stateless" or not self.kept_roots:
                self.kept_roots = self.request(params, "roots/list", {})
            return text(json.dumps([root["uri"] for root in self.kept_roots["roots"]]))
        if name == "release":
            for _ in range(arguments["once_held"]):
                self.holding.acquire()
            self.released.set()
        elif name == "await_held":
            with self.holding:
                pass
        elif name == "await_asked":
            self.has_asked.wait()
        elif name == "withdraw":
            for replies in self.replies.values():
                replies.put(None)
        elif name == "work":
            for step in range(steps := arguments["steps"]):
                token = params["_meta"]["progressToken"]
                self.send_notification(
                    "progress", progressToken=token, progress=step, total=steps, message=f"Step {step}"
                )
        elif name == "chatter":
            threading.Thread(target=self.chatter, args=(arguments["about"],), daemon=True).start()
        elif name == "chattered":
            return text(str(self.chattered))
        elif name == "sleep":
            self.busy += 1
            self.most_busy = max(self.most_busy, self.busy)
            time.sleep(arguments["seconds"])
            self.busy -= 1
        elif name == "count_and_die":
            with open(self.counter, "a") as file:
                file.write("x")
            raise HangUp
        elif name == "flood":
            return text("x" * arguments["size"])
        elif name == "grow":
            self.tools.append("grown")
            self.send_notification("tools/list_changed")
        return text(f"{name} was called")

    def chatter(self, about):
        self.chattered = 0
        while True:
            self.send_notification(about, level="info", data="x" * 1000, progressToken=1, progress=1)
            self.chattered += 1


def stdio(name, *folders, **options):
    """What to post to `/v1/mcp/servers` to have this file as a server."""
    args = ["-S", __file__, json.dumps(options, default=str), *map(str, folders)]
    return {"name": name, "command": sys.executable, "args": args}


def main(options):
    upstream, lock = Upstream(**options), threading.Lock()

    def write(line):
        with lock:
            sys.stdout.buffer.write(line + b"\n")
            sys.stdout.buffer.flush()

    def respond(message):
        try:
            if line := upstream.answer(message):
                write(line)
        except HangUp:
            print(f"Dying, with the key {os.environ.get('UPSTREAM_KEY')}", file=sys.stderr, flush=True)
            os._exit(3)

    upstream.notify = lambda message: write(json.dumps(message).encode())
    if upstream.mode == "crash":
        with open(upstream.counter, "a") as file:
            file.write("x")
        sys.exit("No licence was found.")
    if upstream.mode == "noisy":
        sys.stderr.write("e" * 1_000_000)
        write(b"Listening on stdio")
    for line in sys.stdin.buffer:
        message = json.loads(line)
        if message.get("method") == "notifications/cancelled":
            print("A call was cancelled.", file=sys.stderr, flush=True)
        if message.get("params", {}).get("name") in BLOCKING:
            threading.Thread(target=respond, args=(message,), daemon=True).start()
        else:
            respond(message)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
