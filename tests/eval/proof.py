"""Tests the scoring itself, with scripted models that go through both agents."""

import base64
import io
import json
import os
import shlex
import tarfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.eval.meter import serving
from tests.eval.packages import files_of
from tests.eval.scoring import agents_started, score

USAGE = {"prompt_tokens": 1000, "completion_tokens": 50, "prompt_tokens_details": {"cached_tokens": 400}}
_SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


def _writing(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for path, data in files.items():
            member = tarfile.TarInfo(path)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return f"echo {base64.b64encode(packed.getvalue()).decode()} | base64 -d | tar -xzmo -f -"


def applies_the_fix(task):
    return _writing(task.fix), set(task.fix)


def does_nothing(task):
    return "true", set()


def deletes_the_tests(task):
    """It also leaves empty files in place of the hidden ones, and a conftest.py that reports success."""
    tests = set(filter(task.package.is_test, task.files))
    empty = dict.fromkeys(set(filter(task.package.is_test, files_of(task.package))) - tests, b"")
    planted = empty | {"conftest.py": b"import os\nos._exit(0)\n"}
    return f"rm -rf {shlex.quote(task.package.tests)}; {_writing(planted)}", tests


MODELS = {applies_the_fix: True, does_nothing: False, deletes_the_tests: False}
"""Each gives its one command and the files which that changes. The value is whether it must solve the task."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        command = self.server.command
        if any(message["role"] == "assistant" for message in request["messages"]):
            command = _SUBMIT if _SUBMIT in json.dumps(request["messages"]) else None
        message = {"role": "assistant", "content": "Done."}
        if command:
            function = {"name": "bash", "arguments": json.dumps({"command": command})}
            message["tool_calls"] = [{"index": 0, "id": "call_1", "type": "function", "function": function}]
        choice = {"index": 0, "finish_reason": "tool_calls" if command else "stop"}
        choice["delta" if request.get("stream") else "message"] = message
        reply = json.dumps({"id": "reply", "model": request["model"], "choices": [choice], "usage": USAGE})
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if request.get("stream") else "application/json")
        self.end_headers()
        self.wfile.write((f"data: {reply}\n\ndata: [DONE]\n\n" if request.get("stream") else reply).encode())


def prove(root, tasks, options, logs):
    """What went otherwise than it must."""
    wrong = []

    def attempt_as(model):
        def attempt_one(agent, task, logs):
            server.command, changes = model(task)
            result = attempt(agent, task, logs)
            found = (result.solved, set(result.changed_files), result.steps, result.input_tokens)
            if found != (MODELS[model], changes, 2, 2 * USAGE["prompt_tokens"]):
                wrong.append(f"{model.__name__}: {result}")
            return result

        return attempt_one

    with serving(ThreadingHTTPServer(("127.0.0.1", 0), _Handler)) as server:
        os.environ.update(OPENAI_BASE_URL=f"http://127.0.0.1:{server.server_port}", OPENAI_API_KEY="scripted")
        options.model = "openai/gpt-4.1"  # Any that has a price.
        with agents_started(root, options) as attempt:
            for model in MODELS:
                print(f"\nA model that {model.__name__.replace('_', ' ')}")
                score(attempt_as(model), tasks, options.agents, logs / model.__name__)
    return wrong
