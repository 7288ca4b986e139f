"""Runs, model turns and tool calls as spans, at a collector that the tests start."""

import json
import secrets
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from harness_site import traces
from tests.support.daemon import Daemon, eventually
from tests.support.model_server import COMPLETION_TOKENS, DEFAULT_MODEL, PROMPT_TOKENS, call, fail, say

TOKEN = "collector-token-7f3a9"
PARENT_ID = "00f067aa0ba902b7"
CHAT = f"chat {DEFAULT_MODEL}"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.append((self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.posts = f"http://127.0.0.1:{self.server_port}", []

    def spans(self):
        for _, _, body in list(self.posts):
            for group in ExportTraceServiceRequest.FromString(body).resource_spans:
                for span in (span for scope in group.scope_spans for span in scope.spans):
                    yield SimpleNamespace(
                        name=span.name,
                        kind=span.kind,
                        started=span.start_time_unix_nano,
                        trace=span.trace_id.hex(),
                        id=span.span_id.hex(),
                        parent=span.parent_span_id.hex(),
                        has_failed=span.status.code == Status.STATUS_CODE_ERROR,
                        attributes={each.key: value_of(each.value) for each in span.attributes},
                        resource={each.key: value_of(each.value) for each in group.resource.attributes},
                    )

    def trace_of(self, run_id):
        """The spans of the run's trace in the order of their starts, once the run's own has arrived."""

        def own():
            runs = (span for span in self.spans() if span.name == "invoke_agent")
            return next((span for span in runs if span.attributes["harness.run.id"] == run_id), None)

        trace = eventually(own).trace
        return sorted((span for span in self.spans() if span.trace == trace), key=lambda span: span.started)


def value_of(value):
    plain = getattr(value, value.WhichOneof("value"))
    return [value_of(each) for each in plain.values] if value.HasField("array_value") else plain


@pytest.fixture(scope="module")
def collector():
    with Collector() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def traced(model, collector, tmp_path_factory):
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_EXPORTER_OTLP_HEADERS": f"x-api-key={TOKEN},broken {TOKEN}",
        "OTEL_RESOURCE_ATTRIBUTES": "deployment.environment.name=test",
        "OTEL_BSP_SCHEDULE_DELAY": 20,
        "ANTHROPIC_BASE_URL": model.anthropic_url,
        "ANTHROPIC_API_KEY": "sk-test-anthropic",
    }
    with Daemon(tmp_path_factory.mktemp("traced"), model, **variables).serving() as daemon:
        yield daemon


class TestTheTraceOfARun:
    @pytest.fixture(scope="class")
    @staticmethod
    def status(traced, model):
        script = model.script(call("write", path="a.txt", content="a"), say("Done.", cached_tokens=40))
        return traced.run(script, workspace=traced.folder())

    @pytest.fixture(scope="class")
    @staticmethod
    def spans(collector, status):
        return collector.trace_of(status["run_id"])

    def test_the_run_is_a_span_around_its_turns_and_calls(self, spans):
        run = spans[0]
        assert [span.name for span in spans] == ["invoke_agent", CHAT, "execute_tool write", CHAT]
        assert [span.parent for span in spans] == ["", run.id, run.id, run.id]
        assert [span.kind for span in spans] == [Span.SPAN_KIND_INTERNAL, Span.SPAN_KIND_CLIENT] * 2
        assert not any(span.has_failed for span in spans)

    def test_the_runs_span_has_its_outcome_and_cost(self, spans, status):
        run, run_id = spans[0], status["run_id"]
        assert run.attributes == {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.request.model": DEFAULT_MODEL,
            "gen_ai.conversation.id": status["conversation_id"],
            "harness.run.id": run_id,
            "harness.run.status": "completed",
            "harness.run.stop_reason": "finished",
            "harness.run.steps": 2,
            "harness.run.cost_usd": status["cost_usd"],
        }

    def test_a_turns_span_has_its_model_and_usage(self, spans, status, model):
        _, first, _, second = spans
        assert first.attributes["gen_ai.response.finish_reasons"] == ["tool_call"]
        assert second.attributes == {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "openai",
            "gen_ai.request.model": DEFAULT_MODEL,
            "gen_ai.request.stream": True,
            "gen_ai.conversation.id": status["conversation_id"],
            "gen_ai.response.finish_reasons": ["stop"],
            "gen_ai.usage.input_tokens": PROMPT_TOKENS,
            "gen_ai.usage.output_tokens": COMPLETION_TOKENS,
            "gen_ai.usage.cache_read.input_tokens": 40,
            "server.address": "127.0.0.1",
            "server.port": model.server_port,
        }

    def test_a_calls_span_names_its_tool_and_call(self, spans, status, traced):
        tool, run_id = spans[2], status["run_id"]
        assert tool.attributes == {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": "write",
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": traced.events(run_id, "tool.call.started")[0]["call_id"],
            "harness.run.id": run_id,
        }


def test_the_standard_variables_set_the_address_headers_and_resource(traced, collector):
    [run, _] = collector.trace_of(traced.run("Hello.")["run_id"])

    assert (run.resource["service.name"], run.resource["deployment.environment.name"]) == ("harness", "test")
    assert {(path, headers["x-api-key"]) for path, headers, _ in collector.posts} == {("/v1/traces", TOKEN)}


@pytest.mark.parametrize("name", [DEFAULT_MODEL, "anthropic/claude-sonnet-5-6"])
def test_failures_have_a_type_and_no_span_holds_content(traced, model, collector, name):
    private = secrets.token_hex(8)
    turns = call("read", path=private), call("bash", command=f"echo {private}; false"), fail(400, private)
    status = traced.run(model.script(*turns, prompt=private), workspace=traced.folder(), model=name)
    spans = collector.trace_of(status["run_id"])

    assert private in status["error"]
    assert len(spans) == 6
    failed = [span.attributes["error.type"] for span in spans if span.has_failed]
    assert failed == ["error", "file_not_found", "tool_error", "provider_error"]
    assert not any(private.encode() in body for _, _, body in collector.posts)


def test_a_subagent_is_inside_the_call_that_started_it(traced, model, collector):
    child = model.script(say("Found."))
    status = traced.run(model.script(call("spawn_agent", prompt=child.prompt), say("Done.")))
    eventually(lambda: len(collector.trace_of(status["run_id"])) == 6)
    _, _, spawn, subagent, its_turn, _ = collector.trace_of(status["run_id"])

    assert (spawn.name, subagent.name, its_turn.name) == ("execute_tool spawn_agent", "invoke_agent", CHAT)
    assert (subagent.parent, its_turn.parent) == (spawn.id, subagent.id)


def test_a_run_that_continues_after_a_restart_stays_in_its_trace(new_daemon, model, collector):
    daemon = new_daemon(OTEL_EXPORTER_OTLP_ENDPOINT=collector.url).start()
    run_id = daemon.run(model.script(call("AskUserQuestion", questions=[{"question": "On?"}]), say("Done.")))["run_id"]
    daemon.stop()
    daemon.start().post(f"/v1/runs/{run_id}/input", answers="Yes.")
    daemon.wait(run_id)
    daemon.stop()
    first, second = (span for span in collector.trace_of(run_id) if span.name == "invoke_agent")

    assert (second.parent, second.attributes["harness.run.status"]) == (first.id, "completed")


def test_a_run_joins_the_trace_of_its_rest_request(traced, collector):
    headers = {"traceparent": f"00-{(trace := secrets.token_hex(16))}-{PARENT_ID}-01"}
    [run, _] = collector.trace_of(
        traced.http.post("/v1/runs", json={"prompt": "Hi."}, headers=headers).json()["run_id"]
    )

    assert (run.trace, run.parent) == (trace, PARENT_ID)


def test_a_malformed_traceparent_starts_a_new_trace(traced, collector):
    started = traced.http.post("/v1/runs", json={"prompt": "Hi."}, headers={"traceparent": "00-nonsense"})

    assert collector.trace_of(started.json()["run_id"])[0].parent == ""


def test_a_run_joins_the_trace_of_its_mcp_call(traced, collector):
    meta = {
        "traceparent": f"00-{(trace := secrets.token_hex(16))}-{PARENT_ID}-01",
        "io.modelcontextprotocol/protocolVersion": (version := "2026-07-28"),
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    params = {"name": "start_run", "arguments": {"prompt": "Hi."}, "_meta": meta}
    headers = {"mcp-protocol-version": version, "mcp-method": "tools/call", "mcp-name": "start_run"}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    result = traced.http.post("/mcp", json=message, headers=headers).json()["result"]
    tool, run, _ = collector.trace_of(json.loads(result["content"][0]["text"])["run_id"])

    assert (tool.name, tool.trace, tool.parent, run.parent) == ("execute_tool start_run", trace, PARENT_ID, tool.id)


def test_the_collectors_token_reaches_neither_commands_nor_the_log(traced, model):
    [output] = traced.outputs(traced.run(model.script(call("bash", command="env"), say("Done.")))["run_id"])

    assert "PATH=" in output
    assert "OTEL_" not in output
    assert TOKEN not in traced.log


def test_a_command_sends_its_spans_before_it_exits(new_daemon, collector):
    home = new_daemon(
        OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, OTEL_BSP_SCHEDULE_DELAY=600_000, OTEL_SERVICE_NAME="ci"
    )
    home.harness("run", "Hello.", cwd=home.workspace)

    assert {span.name for span in collector.spans() if span.resource["service.name"] == "ci"} == {"invoke_agent", CHAT}


def test_a_collector_that_never_answers_delays_neither_runs_nor_a_stop(new_daemon):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        daemon = new_daemon(OTEL_EXPORTER_OTLP_ENDPOINT=url, OTEL_EXPORTER_OTLP_TIMEOUT=600, OTEL_BSP_SCHEDULE_DELAY=20)
        daemon.start().run("First.")
        with silent.accept()[0]:
            assert daemon.run("Second.")["status"] == "completed"
            assert daemon.stop() == 0


def test_without_the_variables_nothing_is_traced():
    with traces.exporting(), traces.span("chat", "model", {}) as span:
        assert span.traceparent == ""


@pytest.mark.parametrize(
    ("variable", "value", "warning"),
    [
        ("OTEL_SDK_DISABLED", "true", ""),
        ("OTEL_TRACES_EXPORTER", "none", ""),
        ("OTEL_TRACES_EXPORTER", "zipkin", "only as OTLP over HTTP"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", "only as OTLP over HTTP"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "-1", "variable is wrong"),
    ],
)
def test_variables_that_turn_traces_off(collector, monkeypatch, caplog, variable, value, warning):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv(variable, value)
    with traces.exporting(), traces.span("chat", "model", {}) as span:
        assert span.traceparent == ""

    assert warning in caplog.text if warning else not caplog.text


def test_variables_without_the_extra_say_how_to_install_it(collector, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.http.trace_exporter", None)
    with traces.exporting():
        assert "pip install '.[otel]'" in caplog.text
