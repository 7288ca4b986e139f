"""The two routes of a run that wait, and so are served on the event loop."""

import re
from contextlib import aclosing
from typing import Annotated
from urllib.parse import parse_qsl

from msgspec import Meta

from harness_site.auth.caller import Caller
from harness_site.config import config
from harness_site.db import db
from harness_site.errors import Invalid, MethodNotAllowed
from harness_site.schemas import parser_for
from harness_site.serving.consumers import PING, RequestConsumer
from harness_site.text import one_line
from runs.notify.events import events_follow
from runs.services.runs import run_check
from runs.services.status import run_status, run_wait
from runs.shapes import MAX_WAIT_SECONDS, Natural
from runs.toolkit.tool import Args


class StatusQuery(Args):
    wait_seconds: Annotated[float, Meta(ge=0, le=MAX_WAIT_SECONDS)] | None = None
    seen: Annotated[str, Meta(description="Wait past this approval's id, or this question's call_id.")] = ""
    output_offset: Natural = 0


class RunConsumer(RequestConsumer):
    async def handle(self, body: bytes) -> None:
        caller = await self.authenticate()
        if self.scope["method"] != "GET":
            raise MethodNotAllowed("This route takes GET.")
        await self.get(caller, self.scope["url_route"]["kwargs"]["run_id"])

    async def get(self, caller: Caller, run_id: str) -> None:
        raise NotImplementedError


class StatusConsumer(RunConsumer):
    async def get(self, caller: Caller, run_id: str) -> None:
        query = parser_for(StatusQuery)(dict(parse_qsl(self.scope["query_string"].decode("latin-1"))))
        if query.wait_seconds is None:
            await self.send_json(await run_status(caller=caller, run_id=run_id, output_offset=query.output_offset))
        else:
            with self.counted_as_stream():
                status = await run_wait(
                    caller=caller,
                    run_id=run_id,
                    seconds=query.wait_seconds,
                    seen=query.seen,
                    output_offset=query.output_offset,
                )
            await self.send_json(status)


class EventsConsumer(RunConsumer):
    async def get(self, caller: Caller, run_id: str) -> None:
        await db(run_check, caller=caller, run_id=run_id)
        last = self.headers.get(b"last-event-id", b"").decode("latin-1").strip()
        if last and not re.fullmatch(rf"({re.escape(run_id)}:)?[0-9]{{1,9}}", last):
            raise Invalid(f"Last-Event-ID must be the id of one of this run's events, like {run_id}:0.")
        start = int(last.rpartition(":")[2]) + 1 if last else 0
        with self.counted_as_stream():
            await self.start_events()
            await self._send_log(run_id, start)
            await self.send_body(b"")

    async def _send_log(self, run_id: str, start: int) -> None:
        async with aclosing(events_follow(run_id, start, quiet_seconds=config.sse_keepalive_seconds)) as batches:
            async for batch in batches:
                frames = (f"id: {run_id}:{e.seq}\nevent: {e.type}\ndata: {e.data}\n\n" for e in batch)
                await self.send_events(one_line("".join(frames).encode()) or PING)
