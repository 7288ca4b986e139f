"""A scripted model server on loopback. It speaks all three wires, and refuses what the real services refuse.

    script = model.script(call("read", path="a.py"), fail(429, retry_after=1), say("Done."))
    start_a_run(prompt=script.prompt)       # The marker in the prompt picks the script; the latest marker wins.
    script.requests[-1].results             # What the model was told.

A turn may be a function that takes the `Seen` request and returns a turn. A prompt with no marker gets "Done.".
Each answer reports `PROMPT_TOKENS` and `COMPLETION_TOKENS`, so on the default model it costs `TURN_COST`.
"""

import json
import re
import secrets
import threading
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.model_wires import WIRES, Refusal

PROMPT_TOKENS = 100
COMPLETION_TOKENS = 20
DEFAULT_MODEL = "gpt-6.2-sol"
INPUT_USD, OUTPUT_USD = 2, 10
"""For a million tokens of the default model, in a prompt that is not long enough to cost more."""
TURN_COST = (PROMPT_TOKENS * INPUT_USD + COMPLETION_TOKENS * OUTPUT_USD) / 1e6

MARKER = re.compile(r"\[script \w+\]")
SUMMARY_REQUEST = "You write the summary"


class Hold:
    """Keeps a turn back until the test releases it."""

    def __init__(self):
        self.reached = threading.Event()
        self.released = threading.Event()

    def release(self):
        self.released.set()


@dataclass(frozen=True)
class Answer:
    text: str = ""
    calls: tuple = ()
    thinking: str = ""
    cut_off: bool = False
    """End with the wire's "token limit" reason."""
    usage: bool = True
    prompt_tokens: int | None = None
    completion_tokens: int = COMPLETION_TOKENS
    cached_tokens: int = 0
    hold: Hold | None = None
    hold_after: int = 0
    """How many events are sent before the hold."""
    drop_after: int | None = None
    """Close the connection after this many events."""
    events: tuple | None = None
    status: int = 200
    headers: dict = field(default_factory=dict)
    code: str | None = None
    error: dict | None = None
    """A failure's error object, where the wire's plain one will not do."""

    @property
    def repeats(self):
        """Whether the same request gets it again. After a failure or an empty reply, the client is retrying."""
        whole = self.status == 200 and self.events is None and self.drop_after is None and not self.hold_after
        return whole and bool(self.text.strip() or self.calls)


def say(text, **options):
    return Answer(text=text, **options)


def call(tool, raw_arguments=None, /, **arguments):
    """One tool call. `call("read", '{"path": "a')` sends those arguments as they are."""
    return Answer(calls=((tool, json.dumps(arguments) if raw_arguments is None else raw_arguments),))


def calls(*each, **options):
    """Several calls in one turn; or one, with options such as `text` or `hold`."""
    return Answer(calls=tuple(one for answer in each for one in answer.calls), **options)


def fail(status, message="The scripted failure.", *, retry_after=None, code=None, **options):
    headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
    return Answer(text=message, status=status, headers=headers, code=code, **options)


def overflow():
    return fail(400, "This model's maximum context length was exceeded.", code="context_length_exceeded")


def raw(*events, **options):
    """Events as given: a dict is sent as JSON, a string as an event's data, and bytes as they are."""
    return Answer(events=events, **options)


def chunk(finish_reason=None, **delta):
    """One Chat Completions event, for `raw`."""
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


class Script:
    def __init__(self, turns, prompt, context_window, summary):
        self.marker = f"[script {secrets.token_hex(6)}]"
        self.prompt = f"{prompt} {self.marker}"
        self.turns = list(turns)
        self.context_window = context_window
        self.summary = summary
        self.requests = []
        """Each accepted request but those for a summary, as a `Seen`."""
        self.summary_requests = []
        self.refusals = []
        """Why each invalid request was refused. Scripted failures and overflows are not among them."""
        self.overflows = 0
        self.usage = []
        """(prompt tokens, completion tokens) of each answer, summaries included."""
        self._last = None, None

    @property
    def cost(self):
        """Of all the answers so far, on the default model and with nothing cached."""
        return sum(prompt * INPUT_USD + completion * OUTPUT_USD for prompt, completion in self.usage) / 1e6

    def next_turn(self, seen):
        self.requests.append(seen)
        messages, turn = self._last
        if messages == seen.messages and (callable(turn) or turn.repeats):
            return turn
        if not self.turns:
            raise Refusal(f"{self.marker} has no more turns.")
        self._last = seen.messages, self.turns.pop(0)
        return self._last[1]


class ModelServer(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.anthropic_url = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.anthropic_url}/v1"
        self.pages = {}
        """The JSON that a GET of each path is answered with."""
        self.asked = []
        """The path and headers of each GET."""
        self.connections = 0
        self.scripts = {}
        """By marker, oldest first."""
        self._holds = []
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        for hold in self._holds:
            hold.release()
        self.shutdown()
        self.server_close()

    def script(self, *turns, prompt="Do the task.", context_window=None, summary=None):
        """With a `context_window`, usage is the request's real size, and a larger request is refused.

        `summary` is the turn that answers requests for a summary.
        """
        script = Script(turns, prompt, context_window, summary)
        self.scripts[script.marker] = script
        return script

    def script_in(self, text):
        return next((self.scripts[m] for m in reversed(MARKER.findall(text)) if m in self.scripts), None)

    def answer(self, seen):
        is_summary = seen.system.startswith(SUMMARY_REQUEST)
        said = "\n".join(seen.prompts)
        if is_summary:
            # Calls and results may quote another script's marker.
            said = re.sub(r"<(assistant|tool)>.*?</\1>", "", said, flags=re.DOTALL)
        if not (script := self.script_in(said)):
            return say("Done.", prompt_tokens=PROMPT_TOKENS)
        with self._lock:
            if script.context_window and seen.tokens > script.context_window:
                script.overflows += 1
                return fail(400, WIRES[seen.wire].too_long(seen.tokens, script.context_window))
            if is_summary:
                script.summary_requests.append(seen)
                turn = script.summary or say(f"The work so far, in short. {script.marker}")
            else:
                turn = script.next_turn(seen)
        answer = turn(seen) if callable(turn) else turn
        if callable(turn) and not is_summary:
            script._last = seen.messages, answer
        if answer.prompt_tokens is None:
            answer = replace(answer, prompt_tokens=seen.tokens if script.context_window else PROMPT_TOKENS)
        if answer.status == 200 and answer.events is None and answer.usage:
            script.usage.append((answer.prompt_tokens, answer.completion_tokens))
        if answer.hold:
            self._holds.append(answer.hold)
        return answer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        self.server.connections += 1
        try:
            super().handle()
        except ConnectionError:
            self.close_connection = True  # The client was cancelled or killed.

    def do_GET(self):
        """Only what a test has put in `pages`."""
        self.server.asked.append((self.path, self.headers))
        page = self.server.pages.get(self.path)
        self.send_json(Answer(status=404 if page is None else 200), json.dumps(page).encode())

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        if len(body := self.rfile.read(length)) < length:
            raise ConnectionError
        wire = next((wire for wire in WIRES.values() if self.path == wire.path), None)
        if wire is None:
            return self.send_error(404)
        try:
            seen = wire.read(body, self.headers)
            answer = self.server.answer(seen)
        except Exception as error:  # A malformed request, or an assertion in a turn's function.
            reason = str(error) if isinstance(error, Refusal) else repr(error)
            if script := self.server.script_in(body.decode(errors="replace")):
                script.refusals.append(reason)
            answer = fail(400, reason)
        if not answer.hold_after:
            self.wait(answer.hold)
        if answer.status != 200:
            return self.send_json(
                answer, json.dumps({"error": answer.error} if answer.error else wire.error(answer)).encode()
            )
        return self.send_events(answer, list(wire.events(answer, seen) if answer.events is None else answer.events))

    def wait(self, hold):
        if hold:
            hold.reached.set()
            hold.released.wait()

    def send_json(self, answer, body):
        self.send_response(answer.status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **answer.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def send_events(self, answer, events):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        frames = [b"%x\r\n%s\r\n" % (len(data), data) for data in map(encode_event, events[: answer.drop_after])]
        if answer.hold_after:
            self.wfile.write(b"".join(frames[: answer.hold_after]))
            self.wait(answer.hold)
        self.close_connection = answer.drop_after is not None
        self.wfile.write(b"".join(frames[answer.hold_after :]) + (b"" if self.close_connection else b"0\r\n\r\n"))


def encode_event(event):
    if isinstance(event, bytes):
        return event
    name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
    return f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
