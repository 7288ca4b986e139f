"""What restarts or pauses the timeout of a call to a server. The tests move the event loop's clock."""

import asyncio

import pytest

from harness_site.auth.caller import HOME_CALLER
from mcp_gateway.apps.pending import PendingCall
from runs.toolkit.tool import Call, Session

TIMEOUT_SECONDS = 300


async def let_pass(seconds):
    loop = asyncio.get_running_loop()
    now = loop.time
    loop.time = lambda: now() + seconds
    await asyncio.sleep(0.001)  # The timers that are now due run first.


def during_a_call(work):
    async def call():
        pending = PendingCall(Call(HOME_CALLER, Session()), "up", "work", TIMEOUT_SECONDS)
        async with pending.timed():
            return await work(pending)

    return asyncio.run(call())


@pytest.fixture
def slow_person(monkeypatch):
    async def answer(*_):
        await let_pass(2 * TIMEOUT_SECONDS)
        return {"action": "accept"}

    monkeypatch.setattr("mcp_gateway.apps.pending.person_ask", answer)


def test_progress_restarts_the_timeout():
    async def work(pending):
        for step in range(3):
            await let_pass(TIMEOUT_SECONDS / 2)
            pending.progressed(step, 3, "")
        return "done"

    assert during_a_call(work) == "done"


def test_the_timeout_is_paused_while_a_person_is_asked(slow_person):
    assert during_a_call(lambda pending: pending.ask({})) == {"action": "accept"}


def test_the_timeout_applies_again_after_the_answer(slow_person):
    async def work(pending):
        await pending.ask({})
        await let_pass(TIMEOUT_SECONDS + 1)

    with pytest.raises(TimeoutError):
        during_a_call(work)
