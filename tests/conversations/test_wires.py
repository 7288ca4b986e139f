"""What is true of every wire, against a server that refuses what the real services refuse."""

import base64

import msgspec
import pytest

from conversations.messages import Image, ToolCall, Turn, Usage
from conversations.providers import ContextOverflow, ProviderError, Request, ToolSpec, model_resolve
from tests.support.model_server import call, calls, raw, say

pytestmark = pytest.mark.anyio

WIRES = ["gpt-4.1-mini", "openai-responses/gpt-5", "claude-sonnet-5-6"]
REASONERS = ["deepseek/deepseek-v4-pro", "gemini/gemini-3-pro", "claude-haiku-4-5", *WIRES[1:]]
TOOLS = [ToolSpec("read", "Read a file.", {"type": "object", "properties": {"path": {"type": "string"}}})]
PNG = Image("image/png", base64.b64encode(b"\x89PNG and so on").decode())

every_wire = pytest.mark.parametrize("name", WIRES)


def user(text):
    return Turn(role="user", content=text)


async def ask(name, *turns, deltas=None, tools=TOOLS, **options):
    deltas = [] if deltas is None else deltas
    return await model_resolve(name).complete(
        Request("Be brief.", turns, tools, **options), lambda *d: deltas.append(d)
    )


def answered(reply, **result):
    """The reply as storage gives it back, and a result for each of its calls."""
    turn = msgspec.json.decode(msgspec.json.encode(reply.turn), type=Turn)
    return [turn, *(Turn(role="tool", call_id=each.id, **{"content": "ok"} | result) for each in turn.tool_calls)]


@every_wire
async def test_a_reply_streams_its_thinking_and_then_its_text(served, name):
    script, deltas = served.script(calls(call("read", path="a"), text="Reading it.", thinking="Hm.")), []
    await ask(name, user(script.prompt), deltas=deltas)
    assert deltas == [("thinking", "Hm.", 1), ("text", "Reading", 1), ("text", " it.", 1)]


@every_wire
async def test_a_reply_reports_its_calls_and_usage(served, name):
    both = calls(call("read", path="a"), call("read", path="b"), text="Reading both.", thinking="Hm.", cached_tokens=60)
    script = served.script(both)
    reply = await ask(name, user(script.prompt), deltas=[])
    assert [(c.name, c.arguments) for c in reply.turn.tool_calls] == [
        ("read", '{"path": "a"}'),
        ("read", '{"path": "b"}'),
    ]
    assert (reply.turn.content, reply.turn.usage, reply.cut_off) == ("Reading both.", Usage(100, 20, 60), False)
    assert (script.requests[0].system, script.requests[0].tools) == ("Be brief.", ["read"])


@every_wire
async def test_call_ids_that_the_provider_reuses_still_pair(served, name):
    script = served.script(call("read", path="a"), call("read", path="b"), say("Done.", usage=False))
    turns = [user(script.prompt)]
    for content in ("first", "second"):
        turns += answered(await ask(name, *turns), content=content)
    assert (await ask(name, *turns)).turn.usage is None
    assert script.requests[-1].results == ["first", "second"]


@every_wire
async def test_arguments_cut_at_the_token_limit_are_reported_and_never_replayed(served, name):
    script = served.script(calls(call("read", '{"path": "a'), cut_off=True), say("Done."))
    reply = await ask(name, user(script.prompt))
    assert (reply.cut_off, reply.turn.tool_calls[0].arguments) == (True, '{"path": "a')
    await ask(name, user(script.prompt), *answered(reply))
    assert "read({})" in script.requests[-1].text


@every_wire
async def test_a_dropped_stream_is_requested_again_as_a_new_attempt(served, name):
    script, deltas = served.script(say("one two three four five", drop_after=4), raw(), say("Whole.")), []
    assert (await ask(name, user(script.prompt), deltas=deltas)).turn.content == "Whole."
    assert (deltas[0], deltas[-1]) == (("text", "one", 1), ("text", "Whole.", 3))


@every_wire
async def test_streams_that_keep_breaking_fail_after_a_few_attempts(served, name):
    script = served.script(raw("{not json"), raw("[1]"), *[say("a b c", drop_after=2)] * 9)
    with pytest.raises(ProviderError, match="did not finish its reply"):
        await ask(name, user(script.prompt))
    assert len(script.requests) == 4


@every_wire
async def test_unstorable_characters_from_a_model_are_cleaned(served, name):
    script = served.script(calls(call("read", path="\ud800\0"), text="a\0b\ud800 \u2028"), say("Done."))
    reply = await ask(name, user(script.prompt))
    assert reply.turn.content == "a\ufffdb\ufffd \u2028"
    assert reply.turn.tool_calls[0].arguments == '{"path":"\ufffd\ufffd"}'
    await ask(name, user(script.prompt), *answered(reply))


@every_wire
async def test_a_malformed_history_is_accepted(served, name):
    script = served.script(say("Done."))
    asked = (ToolCall("a", "read", "{}"), ToolCall("b", "functions.read", "[]"), ToolCall("c", "", ""))
    await ask(
        name,
        Turn(role="tool", call_id="orphan", content="lost"),
        user(script.prompt),
        Turn(role="assistant", content=" \n"),
        Turn(role="assistant", content="\n", tool_calls=asked),
        Turn(role="tool", call_id="b", content=""),
        user("A steer."),
        Turn(role="tool", call_id="a", content="late"),
    )
    late, empty, open_call = script.requests[0].results
    assert (late, empty) == ("late", "(no output)")
    assert "interrupted" in open_call


@every_wire
async def test_a_history_past_the_window_is_an_overflow(served, name):
    with pytest.raises(ContextOverflow):
        await ask(name, user(served.script(context_window=100).prompt + " word" * 200))


@every_wire
async def test_a_tool_schema_with_a_root_union_is_made_acceptable(served, name):
    script = served.script(say("Done."))
    await ask(name, user(script.prompt), tools=[ToolSpec("either", "", {"anyOf": [{"required": ["a"]}]})])
    assert script.requests[0].tools == ["either"]


@every_wire
async def test_an_argument_with_punctuation_in_its_name_is_offered_in_a_way_that_is_accepted(served, name):
    script, text = served.script(say("Done.")), {"type": "string"}
    schema = {"properties": {"to": text, "ids[]": text, "$filter": text}, "required": ["to", "ids[]"]}
    await ask(name, user(script.prompt), tools=[ToolSpec("list", "", schema)])
    assert all(key in str(script.requests[0].body["tools"]) for key in ("ids[]", "$filter"))


@every_wire
async def test_a_refused_image_becomes_a_note_and_fails_no_later_turn(served, name):
    script = served.script(call("read"), calls(call("read"), call("read")), say("One."), say("Two."))
    turns = [user(script.prompt)]
    turns += answered(await ask(name, *turns), images=(PNG,))
    reply, first, second = answered(await ask(name, *turns))
    turns += [reply, msgspec.structs.replace(first, images=(Image("image/png", "AAAA"),)), second]
    turns += [(await ask(name, *turns)).turn, user("Go on.")]
    assert script.refusals.pop() == "Could not process the image"
    await ask(name, *turns)
    assert script.requests[-1].images == 1
    assert "An image is left out" in script.requests[-1].results[1]


async def test_a_model_without_vision_is_sent_no_image(served):
    script = served.script(say("Done."))
    await ask("deepseek/deepseek-v4-pro", Turn(role="user", content=script.prompt, images=(PNG,)))
    assert script.requests[0].images == 0


@pytest.mark.parametrize("name", REASONERS)
async def test_reasoning_goes_back_to_its_own_model_and_to_no_other(served, name):
    thinking = "" if "gemini" in name else "Private thought."
    others = [other for other in [*REASONERS, WIRES[0]] if other != name]
    script = served.script(calls(call("read"), text="Looking.", thinking=thinking), *[say("")] * 6)
    turns = [user(script.prompt)]
    turns += answered(await ask(name, *turns, reasoning_effort="high"))
    secret = thinking or turns[1].replay["chat"]["calls"][0]["extra_content"]["google"]["thought_signature"]
    for each in [name, *others]:
        await ask(each, *turns, reasoning_effort="high")
        assert (secret in str(script.requests[-1].body)) == (each == name)


@pytest.mark.parametrize("name", WIRES[1:])
async def test_reasoning_that_is_no_longer_accepted_is_dropped(served, name):
    script = served.script(calls(call("read"), thinking="Thought."), say("Done."))
    reply, result = answered(await ask(name, user(script.prompt)))
    stale = msgspec.json.decode(msgspec.json.encode(reply).replace(b"Thought.", b"Altered."), type=Turn)
    for _ in range(2):
        assert (await ask(name, user(script.prompt), stale, result)).turn.content == "Done."
    script.refusals.pop()


async def test_claude_is_asked_to_cache_a_prefix_that_stays_the_same(served):
    script = served.script(call("read"), say("Done."))
    turns = [user(script.prompt)]
    await ask(WIRES[2], *turns, *answered(await ask(WIRES[2], *turns)))
    first, second = (request.body for request in script.requests)
    assert (first["system"], first["tools"], first["messages"]) == (
        second["system"],
        second["tools"],
        second["messages"][:1],
    )
    marked = [second["system"][-1], second["messages"][0]["content"][-1], second["messages"][2]["content"][-1]]
    assert all("cache_control" in block for block in marked)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt-5", {"reasoning_effort": "low"}),
        ("openai-responses/gpt-5", {"reasoning": {"effort": "low"}, "store": False}),
        ("claude-opus-4-6", {"output_config": {"effort": "low"}}),
        ("claude-haiku-4-5-20251001", {"thinking": {"type": "enabled", "budget_tokens": 2048}}),
    ],
)
async def test_reasoning_effort_is_sent_in_each_models_own_format(served, name, expected):
    script = served.script(say("Done."))
    await ask(name, user(script.prompt), reasoning_effort="low", cache_key="k" * 128)
    assert script.requests[0].body.items() >= expected.items()
