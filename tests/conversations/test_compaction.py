"""Compaction, and that every provider accepts a history whatever has happened to it."""

import asyncio
import itertools
import random

import pytest

from conversations.compaction import compact, is_nearly_full
from conversations.history import history_append, history_load
from conversations.messages import ToolCall, Turn, Usage
from conversations.models import Conversation, Message, Price
from conversations.providers import ContextOverflow, ProviderError, model_resolve
from harness_site.db import db
from tests.conversations.test_wires import WIRES, ask, user
from tests.support.model_server import Hold, fail, say

pytestmark = [pytest.mark.anyio, pytest.mark.django_db(transaction=True)]

_ids = (f"call_{number}" for number in itertools.count())


def step(*outputs, usage=None):
    calls = tuple(ToolCall(next(_ids), "read", "{}") for _ in outputs)
    results = (Turn(role="tool", call_id=call.id, content=text) for call, text in zip(calls, outputs, strict=True))
    return [Turn(role="assistant", tool_calls=calls, usage=usage), *results]


def steps(count, size=400):
    return [turn for number in range(count) for turn in step(f"output {number} " + "x" * size)]


async def store(*turns, conversation="c", run="run_1"):
    await db(Conversation.objects.get_or_create, id=conversation)
    await db(history_append, conversation, run, turns)


async def test_a_summary_replaces_the_start_and_keeps_the_tasks_wording(served):
    script = served.script(prompt="Rename foo to bar, and nothing else.", summary=say("Read some files."))
    await db(Price.objects.create, model="gpt-6.2-sol", context_window=4000)
    await store(user(script.prompt), *steps(20), user("Leave the tests."), *steps(10), *step("last", usage=Usage(3900)))
    assert is_nearly_full(await db(history_load, "c"), 4000)
    for _ in range(2):
        summary = await compact("c", model_resolve())
        history = await db(history_load, "c")
        assert history[0] == summary
        assert (history[1].role, history[-1].content) == ("assistant", "last")
        assert summary.content.count(f"{script.prompt}\n\nLeave the tests.") == 1
        assert not is_nearly_full(history, 4000)
    assert "Read some files." in script.summary_requests[1].text
    assert summary.cost_usd == pytest.approx(script.cost / 2)
    assert await db(Message.objects.count) == 66


async def test_a_short_conversation_is_left_alone(served):
    await store(user("Hello."), Turn(role="assistant", content="Hi."))
    assert await compact("c", model_resolve()) is None
    assert await compact("missing", model_resolve(), summary="Nothing.") is None


async def test_a_given_summary_and_position_need_no_model_and_keep_a_call_with_its_result(served):
    script, pair = served.script(), step("a", "b")
    await store(user(script.prompt), *steps(1), *pair)
    summary = await compact("c", model_resolve(), keep_from_step=5, summary="In my words.")
    assert await db(history_load, "c") == [summary, *pair]
    assert ("In my words." in summary.content, summary.cost_usd, script.summary_requests) == (True, 0, [])


async def test_what_a_run_appends_during_a_compaction_is_kept(served):
    hold, (asking, result) = Hold(), step("late")
    script = served.script(summary=say("So far.", hold=hold))
    await store(user(script.prompt), *steps(4), asking)
    compacting = asyncio.create_task(compact("c", model_resolve(), keep_from_step=99))
    assert await asyncio.to_thread(hold.reached.wait, 20)
    await store(result)
    hold.release()
    summary = await compacting
    assert await db(history_load, "c") == [summary, asking, result]


async def test_a_summary_is_not_stored_in_a_new_conversation_with_the_same_id(served):
    hold = Hold()
    script = served.script(summary=say("The first tenant's secrets.", hold=hold))
    await store(user(script.prompt), *steps(4))
    compacting = asyncio.create_task(compact("c", model_resolve()))
    assert await asyncio.to_thread(hold.reached.wait, 20)
    await db(Conversation.objects.filter(id="c").delete)
    await db(Conversation.objects.create, id="c", tenant="other")
    await store(user("Mine."))
    hold.release()
    await compacting
    assert [turn.content for turn in await db(history_load, "c")] == ["Mine."]


@pytest.mark.parametrize("summary", [None, say(""), fail(400), say("long " * 9000)], ids=["", "empty", "error", "long"])
@pytest.mark.parametrize(("count", "size"), [(40, 400), (1, 200_000)])
async def test_a_history_far_past_the_real_window_is_shortened_to_fit(served, summary, count, size):
    script = served.script(say("Done."), context_window=2000, summary=summary)
    await store(user(script.prompt), *steps(count, size), *step("last"))
    with pytest.raises(ContextOverflow):
        await ask("", *await db(history_load, "c"))
    stored = await compact("c", model_resolve(), force=True)
    assert (await ask("", *await db(history_load, "c"))).turn.content == "Done."
    assert stored.is_error == (summary is not None and not summary.text.startswith("long"))
    assert script.prompt in script.requests[0].text


async def test_a_prompt_that_has_not_been_read_is_never_shortened(served):
    await store(user("word " * 100_000))
    assert await compact("c", model_resolve("small-model"), force=True) is None


async def test_a_failed_summary_leaves_a_history_that_fits_unchanged(served):
    await store(user(served.script(summary=fail(401)).prompt), *steps(5))
    with pytest.raises(ProviderError):
        await compact("c", model_resolve())
    assert len(await db(history_load, "c")) == 11


async def test_every_provider_accepts_the_history_after_any_cancels_steers_crashes_and_compactions(
    served,
):
    chance = random.Random(7)
    for conversation in map(str, range(6)):
        await store(user("Start."), conversation=conversation)
        pending = []
        for _ in range(25):
            action = chance.choice(["reply", "result", "result", "result", "steer", "crash", "compact", "request"])
            if action == "reply":
                reply, *pending = step(*chance.choices(["", " ", "output"], k=chance.randrange(4)))
                chance.shuffle(pending)
                await store(reply, conversation=conversation)
            elif action == "result" and pending:
                await store(pending.pop(), conversation=conversation)
            elif action == "steer":
                await store(user(chance.choice(["", "Do this too."])), conversation=conversation)
            elif action == "crash":
                pending = []
            elif action == "compact":
                keep = chance.choice([None, chance.randrange(20)])
                await compact(conversation, model_resolve(), keep_from_step=keep, force=chance.random() < 0.3)
            history = await db(history_load, conversation)
            asked = {call.id for turn in history for call in turn.tool_calls}
            assert {turn.call_id for turn in history if turn.role == "tool"} <= asked
            for name in WIRES if action == "request" else ():
                assert (await ask(name, *history)).turn.content == "Done."


@pytest.mark.parametrize(("call_size", "is_kept"), [(10, True), (20_000, False)])
async def test_results_that_are_still_unread_are_kept_unless_their_call_fills_the_window(served, call_size, is_kept):
    reply = Turn(role="assistant", tool_calls=(ToolCall("w", "write", "x" * call_size),))
    await store(user(served.script().prompt), *steps(3), reply, Turn(role="tool", call_id="w", content="x" * 50_000))
    await compact("c", model_resolve(), force=True, room=4000)
    assert len(await db(history_load, "c")) == (3 if is_kept else 1)
