"""Errors and unusual replies, in the forms that providers send them, and what is done about each."""

import json

import pytest

from conversations.messages import Turn, Usage
from conversations.providers import ContextOverflow, ProviderError, Request, ToolSpec, model_resolve
from tests.conversations.test_wires import PNG, TOOLS, answered, ask, every_wire, user
from tests.support.model_server import call, calls, chunk, fail, raw, say

pytestmark = pytest.mark.anyio

PER_MINUTE = "Request too large for gpt-5 in organization org-1 on tokens per min (TPM): Limit 30000, Requested 41234."
BLAME = ToolSpec("blame", "Who wrote it.", {"type": "object"}, is_found=True)


def routed(status, inner):
    """OpenRouter's wrapping of a provider's error."""
    metadata = {"provider_name": "Some", "raw": inner if isinstance(inner, str) else json.dumps(inner)}
    return fail(status, error={"code": status, "message": "Provider returned error", "metadata": metadata})


def failed(code, message):
    return raw({"type": "response.failed", "response": {"error": {"code": code, "message": message}}})


@pytest.mark.parametrize(
    ("name", "answer", "limit"),
    [
        ("gpt-5", fail(429, PER_MINUTE, code="rate_limit_exceeded"), 30000),
        ("openai-responses/gpt-5", failed("rate_limit_exceeded", PER_MINUTE), 30000),
        ("groq/any", fail(413, PER_MINUTE), 30000),
        ("openrouter/a/b", routed(400, {"error": {"message": "prompt is too long: 210000 tokens > 200000"}}), 200000),
        ("openrouter/a/b", routed(502, {"error": {"code": "context_length_exceeded", "message": "No."}}), None),
        ("any", fail(400, "This model's maximum context length is 8192 tokens. You requested 9000 tokens."), 8192),
        ("any", fail(400, "request (5012 tokens) exceeds the available context size (4096 tokens)"), 4096),
        ("any", fail(400, "The input token count (1200000) exceeds the maximum of tokens allowed (1048576)."), 1048576),
        ("any", fail(400, "input length and `max_tokens` exceed context limit: 190000 + 32000 > 200000"), 200000),
    ],
)
async def test_a_request_that_is_too_large_is_an_overflow_at_once(served, name, answer, limit):
    script = served.script(answer)
    with pytest.raises(ContextOverflow) as overflow:
        await ask(name, user(script.prompt))
    assert (overflow.value.token_limit, len(script.requests)) == (limit, 1)


async def test_a_rate_limit_behind_a_router_is_retried(served):
    script = served.script(routed(429, "Too many tokens upstream."), say("Whole."))
    assert (await ask("openrouter/a/b", user(script.prompt))).turn.content == "Whole."


async def test_an_error_behind_a_router_keeps_its_reason(served):
    script = served.script(routed(400, {"error": {"message": "Bad schema"}}))
    with pytest.raises(ProviderError, match="Provider returned error: Bad schema"):
        await ask("openrouter/a/b", user(script.prompt))


@pytest.mark.parametrize(
    ("name", "answer", "reason"),
    [
        ("openai-responses/gpt-5", failed("bio_policy", "Not this."), "Not this"),
        ("openai-responses/gpt-5", failed("misalignment_policy_violation", "Stopped."), "Stopped"),
        ("gpt-5", raw({"error": {"code": "cyber_policy", "message": "A risk."}}), "A risk"),
        ("gpt-5", raw({"error": {"message": "This content was flagged for possible risk."}}), "flagged"),
        ("openrouter/a/b", fail(403, "a/b requires moderation. Your input was flagged for a reason."), "flagged"),
        ("gemini/any", raw(chunk("content_filter: RECITATION")), "RECITATION"),
        (
            "claude-sonnet-5-6",
            raw({"type": "message_delta", "delta": {"stop_reason": "refusal", "stop_details": {"explanation": "Why"}}}),
            "Why",
        ),
    ],
)
async def test_a_refusal_by_policy_is_not_tried_again(served, name, answer, reason):
    script = served.script(answer)
    with pytest.raises(ProviderError, match=f"{reason}.*Reword the task"):
        await ask(name, Turn(role="user", content=script.prompt, images=(PNG,)))
    assert len(script.requests) == 1


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (fail(400, error={"code": "tool_use_failed", "message": "No path", "failed_generation": "read()"}), "No path"),
        (raw({"error": {"code": "tool_use_failed", "message": "No path", "failed_generation": ""}}), "No path"),
        (fail(500, "error parsing tool call: raw='{', err=unexpected end of JSON input"), "unexpected end"),
        (raw(chunk("function_call_filter: MALFORMED_FUNCTION_CALL"), "[DONE]"), "MALFORMED"),
    ],
)
async def test_a_call_that_the_provider_cannot_read_is_a_reply_that_says_why(served, answer, reason):
    reply = await ask("groq/any", user(served.script(answer).prompt))
    assert reason in reply.bad_call
    assert reply.turn.estimate.prompt_tokens > 0


async def test_usage_in_groqs_own_field_is_counted(served):
    last = chunk("stop") | {"x_groq": {"id": "req_1", "usage": {"prompt_tokens": 343, "completion_tokens": 180}}}
    reply = await ask("groq/any", user(served.script(raw(chunk(content="Hi."), last)).prompt))
    assert reply.turn.usage == Usage(343, 180)


@pytest.mark.parametrize(
    ("name", "delta", "sent_back"),
    [
        ("ollama/qwen3", {"reasoning": "Hm."}, {"reasoning": "Hm."}),
        ("Qwen/Qwen3-8B", {"reasoning_content": "Hm."}, {"reasoning_content": "Hm."}),
        ("openrouter/a/b", {"reasoning": "Hm.", "reasoning_details": [{"id": 1}]}, {"reasoning_details": [{"id": 1}]}),
        ("groq/qwen3", {"reasoning": "Hm."}, {}),
    ],
)
async def test_reasoning_goes_back_in_the_field_that_it_came_in(served, name, delta, sent_back):
    script = served.script(raw(chunk(**delta), chunk("stop", content="Hi.")), say("Done."))
    await ask(name, user(script.prompt), *answered(await ask(name, user(script.prompt))), user("Go on."))
    assert script.requests[1].body["messages"][2] == {"role": "assistant", "content": "Hi.", **sent_back}


async def test_a_deepseek_model_that_takes_images_is_sent_them(served):
    script = served.script(say("Done."))
    await ask("deepseek/deepseek-flash", Turn(role="user", content=script.prompt, images=(PNG,)))
    assert script.requests[0].images == 1


@pytest.mark.parametrize(("name", "taken"), [("", "high"), ("gpt-4.1-mini", ""), ("openai-responses/gpt-4.1-mini", "")])
async def test_an_effort_works_with_the_default_model_and_with_one_that_does_not_reason(served, name, taken):
    assert (await ask(name, user("Hello."), reasoning_effort="high")).effort == taken


async def test_an_effort_that_is_refused_becomes_the_nearest_for_later_requests_too(served):
    script = served.script(fail(400, "This model does not support effort level 'xhigh'."), say("Done."))
    for _ in range(2):
        assert (await ask("claude-opus-4-6", user(script.prompt), reasoning_effort="xhigh")).effort == "high"
    assert [request.body["output_config"]["effort"] for request in script.requests] == ["xhigh", "high", "high"]


async def test_a_model_that_takes_tools_only_through_responses_is_asked_there(served):
    script = served.script(call("read"), say("Done."))
    await ask("gpt-6-astra", user(script.prompt), *answered(await ask("gpt-6-astra", user(script.prompt))))
    assert "/v1/responses" in script.refusals.pop()
    assert [request.wire for request in script.requests] == ["responses", "responses"]


@every_wire
async def test_each_interrupted_reply_is_reported_with_an_estimate(served, name):
    script, lost = served.script(say("word " * 400, drop_after=203), fail(503), say("Whole."), prompt="x" * 4000), []

    async def on_lost(turn):
        lost.append(turn)

    await model_resolve(name).complete(Request("", [user(script.prompt)], ()), lambda *_: None, on_lost)
    [turn] = lost
    assert turn.usage is None
    assert turn.estimate.completion_tokens == pytest.approx(250, abs=5)
    # Anthropic says how large the prompt was as its reply begins.
    assert turn.estimate.prompt_tokens == (100 if "claude" in name else pytest.approx(1000, abs=20))


@pytest.mark.parametrize("name", ["claude-sonnet-5-6", "openai-responses/gpt-6.2-sol"])
async def test_a_found_tool_is_added_in_the_history_and_the_start_stays_the_same(served, name):
    script = served.script(calls(call("read"), thinking="One."), calls(call("blame"), thinking="Two."), say("Done."))
    turns = [user(script.prompt)]
    turns += answered(await ask(name, *turns), found=("blame",))
    turns += answered(await ask(name, *turns, tools=[*TOOLS, BLAME]))
    await ask(name, *turns, tools=[*TOOLS, BLAME])
    first, _, last = script.requests
    assert [tool for tool in last.body["tools"] if not tool.get("defer_loading")] == first.body["tools"]
    assert last.tools == ["read", "blame"]
    assert all(thought in str(last.body) for thought in ("One.", "Two."))


async def test_a_found_tool_is_listed_with_the_others_where_a_gateway_refuses_its_reference(served):
    script = served.script(call("read"), fail(400, "Unknown block type."), say("Done."))
    turns = [user(script.prompt), *answered(await ask("claude-sonnet-5-6", user(script.prompt)), found=("blame",))]
    await ask("claude-sonnet-5-6", *turns, tools=[*TOOLS, BLAME])
    assert (script.requests[-1].tools, script.requests[-1].results) == (["read", "blame"], ["ok"])
    assert "defer_loading" not in str(script.requests[-1].body)


async def test_only_the_thinking_whose_prefix_has_changed_is_left_out(served):
    name, thoughts = "claude-sonnet-5-6", ["One.", "Two.", "Three.", "Four."]
    script = served.script(*(calls(call("read"), thinking=thought) for thought in thoughts), say("Done."), say("Ok."))
    turns = [user(script.prompt)]
    for _ in range(3):
        turns += answered(await ask(name, *turns))
    turns[2] = Turn(role="tool", call_id=turns[2].call_id, content="Masked.")
    turns += answered(await ask(name, *turns))
    await ask(name, *turns)
    await ask(name, *turns, tools=[])
    assert [request.thoughts for request in script.requests[2:]] == [["One.", "Two."], ["One."], ["One.", "Four."], []]
