"""Stopping the relay, with a stand-in for Redis whose first send waits until it is cancelled."""

import asyncio
from contextlib import nullcontext, suppress

import pytest

from harness_site.db import redis_relay

pytestmark = pytest.mark.anyio


class Layer:
    def __init__(self, *, drops_cancellation):
        self.sent, self.is_sending, self._drops_cancellation = [], asyncio.Event(), drops_cancellation

    async def new_channel(self):
        return "channel"

    async def group_add(self, group, channel):
        await asyncio.Event().wait()

    async def group_send(self, group, message):
        if not self.is_sending.is_set():
            self.is_sending.set()
            with suppress(asyncio.CancelledError) if self._drops_cancellation else nullcontext():
                await asyncio.Event().wait()
        self.sent += message["topics"]


@pytest.mark.parametrize("drops_cancellation", [False, True])
async def test_a_relay_that_is_stopped_during_a_send_ends_and_delivers_it(monkeypatch, drops_cancellation):
    layer = Layer(drops_cancellation=drops_cancellation)
    monkeypatch.setattr(redis_relay, "_connected", lambda: nullcontext(layer))
    monkeypatch.setattr(redis_relay, "SILENCE_SECONDS", 600)
    relay = redis_relay.RedisRelay("here", wake=print, recheck=print)
    relay._outbox.add("topic")
    watching = asyncio.create_task(relay.watch())
    await layer.is_sending.wait()
    watching.cancel()
    await asyncio.wait([watching], timeout=30)

    assert watching.cancelled()
    assert "topic" in layer.sent
