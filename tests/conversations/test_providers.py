"""Choosing a model, handling its failures, and the differences between compatible servers."""

import asyncio
import gzip
import json
import socket
import ssl
import time

import pytest

from conversations.messages import Turn, Usage
from conversations.providers import ProviderError, model_resolve, transport
from harness_site import outbound
from harness_site.config import config
from harness_site.errors import Invalid, Unavailable
from tests.conversations.test_wires import answered, ask, user
from tests.support.daemon import eventually
from tests.support.model_server import Hold, ModelServer, chunk, fail, raw, say
from tests.support.trees import sh
from tests.support.web_server import web_server

pytestmark = pytest.mark.anyio

URL = {"OPENAI_BASE_URL": "http://127.0.0.1:9/v1"}


@pytest.mark.parametrize(
    ("environment", "name", "expected"),
    [
        ({"OPENAI_API_KEY": "k"}, "", ("openai/gpt-6.2-sol", "responses")),
        ({"ANTHROPIC_API_KEY": "k"}, "", ("anthropic/claude-sonnet-5-6", "messages")),
        (URL, "", ("openai/gpt-6.2-sol", "chat")),
        (URL, "Qwen/Qwen3-8B", ("openai/Qwen/Qwen3-8B", "chat")),
        (URL, "anthropic/claude-opus-5", ("openai/anthropic/claude-opus-5", "chat")),
        (URL | {"ANTHROPIC_API_KEY": "k"}, "claude-opus-5", ("anthropic/claude-opus-5", "messages")),
        ({"GROQ_API_KEY": "k"}, "groq/openai/gpt-oss-120b", ("groq/openai/gpt-oss-120b", "chat")),
        ({}, "ollama/qwen3:8b", ("ollama/qwen3:8b", "chat")),
    ],
)
def test_a_name_finds_its_endpoint_and_wire(monkeypatch, environment, name, expected):
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    model = model_resolve(name)
    assert (model.id, model.endpoint.wire.__name__.removesuffix("Wire").lower()) == expected
    assert model_resolve(model.name) == model


@pytest.mark.parametrize(
    ("environment", "name", "error", "fix"),
    [
        ({}, "", Unavailable, "OPENAI_API_KEY"),
        ({"OPENAI_API_KEY": "k"}, "xai/grok-4", Unavailable, "XAI_API_KEY"),
        ({"OPENAI_API_KEY": "k"}, "claude-opus-5", Unavailable, "ANTHROPIC_API_KEY"),
        ({"OPENAI_API_KEY": "sk-\u201ckey"}, "", Unavailable, "character"),
        ({"OPENAI_BASE_URL": "localhost:8000"}, "", Unavailable, "must be a URL"),
        ({"OPENAI_BASE_URL": "http://[::1/v1"}, "", Unavailable, "must be a URL"),
        ({"OPENAI_API_KEY": "k"}, "nobody/model", Invalid, "ollama"),
        ({}, "ollama/", Invalid, "ollama/name"),
        ({}, "two words", Invalid, "provider/name"),
    ],
)
def test_a_model_that_cannot_be_used_says_why(monkeypatch, environment, name, error, fix):
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(error, match=fix):
        model_resolve(name)


async def test_a_busy_provider_is_tried_again_after_the_wait_it_asks_for(served):
    in_stream = raw({"error": {"message": "Overloaded", "type": "overloaded_error"}})
    script = served.script(
        fail(429, "Too many tokens.", retry_after=0.2), fail(500), fail(529), in_stream, say("Done.")
    )
    started = time.monotonic()
    assert (await ask("", user(script.prompt))).turn.content == "Done."
    assert time.monotonic() - started >= 0.2


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (fail(401, "Incorrect key: sk-secret-value"), r"401: Incorrect key: \[key\]\. Check OPENAI_API_KEY"),
        (fail(404, "No such model."), "No such model. Check the model's name"),
        (fail(404, "404 page not found"), "Check the path in OPENAI_BASE_URL"),
        (fail(429, code="insufficient_quota"), "Add credit"),
        (fail(429, retry_after=86400), "answered 429"),
        (raw(chunk("content_filter")), "content filter"),
    ],
)
async def test_a_permanent_failure_ends_at_once_with_the_fix_and_no_key(served, monkeypatch, failure, message):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-value")
    script = served.script(failure)
    with pytest.raises(ProviderError, match=message):
        await ask("", user(script.prompt))
    assert [request.headers["Authorization"] for request in script.requests] == ["Bearer sk-secret-value"]


@pytest.fixture
def closed_port(monkeypatch):
    """The model's address. It refuses connections until this socket is closed and a server takes the port."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{reserved.getsockname()[1]}/v1")
        yield reserved


async def test_a_server_that_stays_down_fails_the_request_with_the_fix(served, closed_port, monkeypatch):
    monkeypatch.setattr(config, "model_retry_seconds", 0.03)
    with pytest.raises(ProviderError, match=r"cannot be reached.*OPENAI_BASE_URL"):
        await ask("", user("Hello."))


async def test_a_server_that_comes_back_in_time_answers_the_request(served, closed_port, monkeypatch):
    has_failed, port = asyncio.Event(), closed_port.getsockname()[1]
    monkeypatch.setattr("conversations.providers.model.logger.warning", lambda *_: has_failed.set())
    waiting = asyncio.create_task(ask("", user("Hello.")))
    await has_failed.wait()
    closed_port.close()
    with ModelServer(port):
        assert (await waiting).turn.content == "Done."


async def test_a_stream_that_stalls_is_requested_again(served, monkeypatch):
    monkeypatch.setattr(config, "model_idle_seconds", 0.3)
    monkeypatch.setenv("OPENAI_API_KEY", "so that the client is a new one")
    script = served.script(say("Half a reply", hold=Hold(), hold_after=2), *[say("Whole.")] * 3)
    assert (await ask("", user(script.prompt))).turn.content == "Whole."


async def test_a_stream_left_open_after_its_end_is_not_waited_for(served, monkeypatch):
    monkeypatch.setattr(transport, "DRAIN_SECONDS", 0.01)
    script = served.script(raw(chunk(content="Whole."), "[DONE]", hold=Hold(), hold_after=2))
    assert (await ask("", user(script.prompt))).turn.content == "Whole."


async def test_turns_share_one_connection(served):
    await ask("", user("Hello."))
    before = served.connections
    await ask("", user("Hello."))
    assert served.connections == before


async def test_loopback_goes_direct_and_a_remote_provider_through_the_proxy(served, monkeypatch):
    with ModelServer() as proxy:
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        for name in ("HTTP_PROXY", "http_proxy"):
            monkeypatch.setenv(name, proxy.anthropic_url)
        monkeypatch.setenv("OPENAI_API_KEY", "so that the client is another new one")
        await ask("", user("Hello."))
        assert proxy.connections == 0
        monkeypatch.setenv("OPENAI_BASE_URL", "http://models.invalid/v1")
        with pytest.raises(ProviderError, match="answered 404"):
            await ask("", user("Hello."))
        assert proxy.connections == 1


async def test_one_providers_credentials_never_reach_another(served, monkeypatch):
    custom = "X-Team: secret\nAuthorization: secret"
    for name, value in {"API_KEY": "secret", "ORG_ID": "secret", "CUSTOM_HEADERS": custom}.items():
        monkeypatch.setenv(f"OPENAI_{name}", value)
    script = served.script(say("Done."))
    await ask("lmstudio/qwen", user(script.prompt))
    assert "secret" not in str(script.requests[0].headers)


async def test_openais_variables_become_headers(served, monkeypatch):
    for name, value in {"ORG_ID": "org", "PROJECT_ID": "project", "CUSTOM_HEADERS": "X-Team: a: b"}.items():
        monkeypatch.setenv(f"OPENAI_{name}", value)
    monkeypatch.setenv("OPENAI_API_KEY", "so that the client reads them")
    await ask("", user((script := served.script(say("Done."))).prompt))
    headers = script.requests[0].headers
    assert (headers["OpenAI-Organization"], headers["OpenAI-Project"], headers["X-Team"]) == ("org", "project", "a: b")


async def test_a_login_in_the_address_is_sent(served, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", served.url.replace("//", "//me:p%40ss@"))
    await ask("", user((script := served.script(say("Done."))).prompt))
    assert script.requests[0].headers.get_all("Authorization") == ["Basic bWU6cEBzcw=="]


async def test_a_proxy_gets_its_own_login_and_no_key_and_errors_show_neither(monkeypatch):
    monkeypatch.setattr(config, "model_retry_seconds", 0.001)
    monkeypatch.setenv("OPENAI_BASE_URL", "https://models.invalid/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    with web_server() as proxy:
        monkeypatch.setenv("https_proxy", f"http://me:secret@{proxy.address}")
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(ProviderError, match="cannot be reached: 404") as raised:
            await ask("", user("Hello."))
    method, target, headers, _ = proxy.requests[0]
    assert (method, target, headers["Proxy-Authorization"]) == ("CONNECT", "models.invalid:443", "Basic bWU6c2VjcmV0")
    assert "secret" not in f"{headers} {raised.value}"


@pytest.mark.parametrize("password", ["secret#1", "1/secret", "secret[1", "secret\u2100"])
async def test_an_error_does_not_show_a_proxy_url_that_cannot_be_read(monkeypatch, password):
    monkeypatch.setattr(config, "model_retry_seconds", 0.001)
    monkeypatch.setenv("OPENAI_BASE_URL", "https://models.invalid/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-1")
    monkeypatch.setenv("no_proxy", "")
    with web_server() as proxy:
        monkeypatch.setenv("https_proxy", f"http://me:{password}@{proxy.address}")
        with pytest.raises(ProviderError, match="proxy") as raised:
            await ask("", user("Hello."))
    assert "secret" not in str(raised.value)


HI = f"data: {json.dumps(chunk('stop', content='Hi.'))}\n\n".encode()


async def test_a_compressed_reply_is_read(monkeypatch):
    headers = {"content-type": "text/event-stream", "content-encoding": "gzip"}
    with web_server() as site:
        site.pages["/chat/completions"] = (200, headers, gzip.compress(HI))
        monkeypatch.setenv("OPENAI_BASE_URL", site.url)
        assert (await ask("", user("Hello."))).turn.content == "Hi."


async def test_a_certificate_must_be_trusted(monkeypatch, tmp_path):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a -keyout key.pem -out cert.pem"
    sh(tmp_path, f"openssl {request} -addext subjectAltName=IP:127.0.0.1")
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    monkeypatch.setattr(outbound, "tls_context", outbound.tls_context.__wrapped__)
    monkeypatch.setattr(config, "model_retry_seconds", 0.001)
    with web_server(tls) as site:
        site.pages["/chat/completions"] = (200, {"content-type": "text/event-stream"}, HI)
        monkeypatch.setenv("OPENAI_BASE_URL", f"https://{site.address}")
        with pytest.raises(ProviderError, match="certificate verify failed"):
            await ask("", user("Hello."))
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        monkeypatch.setenv("OPENAI_API_KEY", "so that the client reads that")
        assert (await ask("", user("Hello."))).turn.content == "Hi."


async def test_a_redirect_is_not_followed(served, monkeypatch):
    with web_server() as site:
        site.pages["/chat/completions"] = (307, {"location": f"{served.url}/chat/completions"}, b"")
        monkeypatch.setenv("OPENAI_BASE_URL", site.url)
        with pytest.raises(ProviderError, match="answered 307"):
            await ask("", user("Hello."))


async def test_a_whole_reply_is_kept_when_the_connection_then_breaks(served, monkeypatch):
    async def late(response, feed):
        await asyncio.to_thread(eventually, response.content.exception)
        await read_events(response, feed)

    read_events = transport._read_events
    monkeypatch.setattr(transport, "_read_events", late)
    script = served.script(raw(chunk("stop", content="Whole."), "[DONE]", drop_after=2))
    assert (await ask("", user(script.prompt))).turn.content == "Whole."


async def test_a_request_of_several_megabytes_arrives_whole(served):
    script = served.script(say("Done."), prompt="word " * 1_000_000)
    await ask("", user(script.prompt))
    assert script.requests[0].prompts == [script.prompt]


def piece(arguments, name=None, **identity):
    return chunk(tool_calls=[identity | {"function": {"name": name, "arguments": arguments}}])


@pytest.mark.parametrize(
    "pieces",
    [
        [piece('{"n":1}', "f", id="a", index=0), piece('{"n":', "f", id="b", index=0), piece("2}", index=0)],
        [piece('{"n":', "f", id="a"), piece("1}"), piece('{"n":2}', "f", id="b")],
        [piece("", "f", id="a", index=0), piece('{"n":2}', "f", id="b", index=1), piece('{"n":1}', index=0)],
        [piece('{"n":1}', "f", id="a", index=0), piece('{"n":2}', "f", id="a", index=1)],
        [piece('{"n":1}', "f", id="", index=0), piece('{"n":2}', "f", id="", index=0)],
        [piece('{"n":', "f", id="a", index=0), piece("1}", "f", id="a", index=0), piece({"n": 2}, "f", id="b")],
    ],
    ids=["all index 0", "no index", "interleaved", "one id", "no ids", "name repeated, arguments as an object"],
)
async def test_parallel_calls_are_kept_separate_however_they_are_numbered(served, pieces):
    reply = await ask("", user(served.script(raw(*pieces, chunk("stop"))).prompt))
    assert [(call.name, call.arguments) for call in reply.turn.tool_calls] == [("f", '{"n":1}'), ("f", '{"n":2}')]


async def test_events_are_read_however_the_bytes_are_divided(served):
    event = json.dumps(chunk("stop", content="é\u2028😀"), ensure_ascii=False)
    stream = f": ping\r\n\r\ndata:{event}\r\n\r\ndata: [DONE]".encode()
    script = served.script(raw(*(stream[index : index + 1] for index in range(len(stream)))))
    assert (await ask("", user(script.prompt))).turn.content == "é\u2028😀"


async def test_a_tools_name_that_arrives_in_pieces_is_joined(served):
    script = served.script(raw(piece(None, "git_", id="a"), piece("{}", "status"), chunk("stop")))
    assert [call.name for call in (await ask("", user(script.prompt))).turn.tool_calls] == ["git_status"]


async def test_a_server_that_never_streams_is_understood(served, monkeypatch):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in ("ls", "git_status")]
    choice = {"message": {"role": "assistant", "content": "Looking.", "tool_calls": calls}, "finish_reason": "stop"}
    body = json.dumps({"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 5}}, indent=1)
    with web_server() as site:
        site.pages["/chat/completions"] = (200, {"content-type": "application/json"}, body.encode())
        monkeypatch.setenv("OPENAI_BASE_URL", site.url)
        turn = (await ask("", user("Hello."))).turn
    assert (turn.content, turn.usage) == ("Looking.", Usage(10, 5))
    assert [call.name for call in turn.tool_calls] == ["ls", "git_status"]


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"prompt_tokens": 10.0, "completion_tokens": 5.0}, Usage(10, 5)),
        ({"total_tokens": 45}, Usage(10, 35)),
        ({"cost": 0.25}, Usage(10, 5, billed_usd=0.25)),
    ],
    ids=["counts as floats", "reasoning only in the total", "a router's own cost"],
)
async def test_usage_is_read_in_each_form_that_servers_send(served, more, expected):
    usage = {"prompt_tokens": 10, "completion_tokens": 5} | more
    script = served.script(raw(chunk("stop", content="Hi."), {"usage": usage}))
    assert (await ask("openrouter/any", user(script.prompt))).turn.usage == expected


@pytest.fixture
def fake_model(monkeypatch):
    monkeypatch.setattr(config, "provider", "fake")


async def test_without_a_script_the_fake_model_repeats_the_prompt(fake_model):
    assert "Hello." in (await ask("", user("Hello."))).turn.content


async def test_the_history_selects_the_fake_models_next_turn(fake_model, monkeypatch, tmp_path):
    turns = [
        {"tool_calls": [{"id": "1", "name": "read", "arguments": {"path": "a"}}]},
        {"content": "Ok.", "cost_usd": 2},
    ]
    (tmp_path / "turns.json").write_text(json.dumps(turns, indent=1), encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setattr(config, "fake_turns", str(tmp_path / "turns.json"))
    first = await ask("any-name", user("Go."))
    assert first.turn.tool_calls[0].arguments == '{"path":"a"}'
    for history in (answered(first), [Turn(role="summary", content="Read it.", covered_replies=1)]):
        turn = (await ask("", *history)).turn
        assert (turn.content, turn.usage.billed_usd) == ("Ok.", 2)


async def test_an_error_in_the_fake_models_script_is_named(fake_model, monkeypatch):
    monkeypatch.setattr(config, "fake_turns", '[{"content": 1}]')
    with pytest.raises(ProviderError, match=r"HARNESS_FAKE_TURNS.*\[0\]\.content"):
        await ask("", user("Go."))
