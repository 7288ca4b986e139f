"""A model, and how one request to it becomes one reply: repair, send, and try again where that can help."""

import asyncio
import functools
import logging
import random
import re
from collections.abc import Sequence
from itertools import count
from urllib.parse import urlsplit

import msgspec
from cachetools import LRUCache
from msgspec.structs import replace

from conversations.history import history_repair
from conversations.messages import Turn
from conversations.providers.base import (
    ContextOverflow,
    Failure,
    OnDelta,
    ProviderError,
    Reply,
    Request,
    RequestRefused,
)
from conversations.providers.endpoints import Endpoint
from conversations.providers.quirks import Quirks, quirks_of
from conversations.providers.transport import Client, client_for
from harness_site import home
from harness_site.config import config
from harness_site.errors import HarnessError
from harness_site.text import clean, gist

logger = logging.getLogger(__name__)

FIRST_DELAY_SECONDS = 0.25
LONGEST_DELAY_SECONDS = 15
# Fewer than for a refusal, because the provider may charge for each.
MAX_BROKEN_REPLIES = 4
IMAGE_NOTE = "\n[An image is left out here: this model does not accept it.]"

_OVERFLOW = re.compile(
    r"context[ _](length|window|size|limit)|(prompt|input) is too long|maximum prompt length|input token count"
    r"|reduce the length|too many tokens|request_too_large|maximum model length",
    re.IGNORECASE,
)
_ABOUT_IMAGES = re.compile(r"image|multimodal|vision", re.IGNORECASE)
_ABOUT_REASONING = re.compile(r"signature|thinking|reasoning|encrypted", re.IGNORECASE)

# Turns that a model took only without their images or reasoning, so that later requests do not fail on them first.
_refused: LRUCache[int, bool] = LRUCache(10_000)
_quirks_of = functools.lru_cache(256)(quirks_of)


class Model(msgspec.Struct, frozen=True):
    name: str
    """As the user wrote it."""
    endpoint: Endpoint
    remote_name: str
    """As the endpoint knows it."""

    @property
    def provider(self) -> str:
        return self.endpoint.name

    @property
    def id(self) -> str:
        return f"{self.provider}/{self.remote_name}"

    @property
    def quirks(self) -> Quirks:
        return _quirks_of(self.id)

    async def complete(self, request: Request, on_delta: OnDelta) -> Reply:
        client = await client_for(self.endpoint, self.endpoint.wire.sdk)
        turns = [turn if self._takes(turn) else _plain(turn) for turn in history_repair(request.turns)]
        patience = _Patience()
        stripped: list[int] = []
        attempts = count(1)
        while True:
            try:
                reply = await self._attempt(client, replace(request, turns=turns), on_delta, next(attempts))
            except Failure as failure:
                if _is_overflow(failure) and not (failure.status == 413 and any(turn.images for turn in turns)):
                    fix = "Shorten the prompt, compact the conversation, or use a model with a larger window."
                    raise ContextOverflow(f"{self._describe(failure)} {fix}") from None
                if suspects := _suspects(failure, turns, first_time=not stripped):
                    for index in suspects:
                        stripped.append(self._fingerprint(turns[index]))
                        turns[index] = _plain(turns[index])
                elif (delay := patience.delay(failure, client)) is not None:
                    logger.warning("%s Trying again in %.1f s.", self._describe(failure), delay)
                    await asyncio.sleep(delay)
                else:
                    error = RequestRefused if failure.status in (200, 400, 422) else ProviderError
                    raise error(f"{self._describe(failure)} {self._fix(failure)}") from None
            else:
                _refused.update(dict.fromkeys(stripped, True))
                return reply

    async def _attempt(self, client: Client, request: Request, on_delta: OnDelta, attempt: int) -> Reply:
        wire = self.endpoint.wire(self.quirks, lambda kind, text: on_delta(kind, text, attempt))
        body = msgspec.json.encode(wire.body(self.remote_name, request) | self.quirks.extra_body)
        try:
            await client.stream(wire.path, body, wire.feed)
        except (HarnessError, msgspec.ValidationError) as error:
            raise Failure("broken", f"it sent an event that cannot be read ({error})") from None
        except Failure as failure:
            # A connection that is dropped or left open after the reply has ended has lost nothing.
            if not wire.ended or failure.kind != "broken":
                raise
        if not wire.ended:
            raise Failure("broken", "the stream closed before the reply's end")
        return Reply(replace(wire.turn(), model=self.id, usage=wire.usage), wire.cut_off)

    def _takes(self, turn: Turn) -> bool:
        """Whether the turn can go as it is. Reasoning goes back only to the model that wrote it."""
        if not turn.images and not turn.replay:
            return True
        is_suited = turn.model == self.id if turn.replay else self.quirks.images
        return is_suited and self._fingerprint(turn) not in _refused

    def _fingerprint(self, turn: Turn) -> int:
        return hash((self.id, turn.images or (turn.content, turn.tool_calls)))

    def _describe(self, failure: Failure) -> str:
        message, url = failure.message, urlsplit(self.endpoint.url)
        for secret in (self.endpoint.key, url.password):
            # A placeholder such as "x" is no secret, and hiding it would garble the message.
            if secret and len(secret) > 4:
                message = message.replace(secret, "[key]")
        message = gist(clean(message), 1000).rstrip(".") or "no reason given"
        what = {
            "refused": f"answered {failure.status}",
            "unreachable": "cannot be reached",
            "broken": "did not finish its reply",
        }[failure.kind]
        return f"The model {self.name} at {url.netloc.rpartition('@')[2]} {what}: {message}."

    def _fix(self, failure: Failure) -> str:
        if failure.status in (401, 403):
            return f"Check {self.endpoint.key_variable}. {home.how_to_set()}"
        if failure.status == 402 or "insufficient_quota" in failure.code:
            return "Add credit to the account, then continue the run."
        if "content_filter" in failure.code:
            return "Reword the task, or continue the run with another model."
        if failure.kind == "unreachable":
            return f"Check that it is running, {self.endpoint.url_variable}, and any proxy, then continue the run."
        if _is_passing(failure):
            return "Continue the run once it is back."
        if failure.status == 404 and "model" not in failure.message.lower() and self.endpoint.is_moved:
            return f"Check the path in {self.endpoint.url_variable}: it ends as {self.endpoint.default_url} does."
        return f"Check the model's name (HARNESS_MODEL), the run's settings and {self.endpoint.url_variable}."


class _Patience:
    def __init__(self) -> None:
        self.waited = 0.0
        self.step = FIRST_DELAY_SECONDS
        self.broken = 0

    def delay(self, failure: Failure, client: Client) -> float | None:
        """How long to wait before the next attempt, or None to give up."""
        # An address that has never answered is more likely wrong than down.
        budget = config.model_retry_seconds / (1 if client.has_answered else 3)
        self.broken += failure.kind == "broken"
        if not _is_passing(failure) or self.broken >= MAX_BROKEN_REPLIES or self.waited >= budget:
            return None
        if failure.retry_after > 2 * budget:
            return None
        delay = max(failure.retry_after, min(self.step * random.uniform(0.75, 1.25), budget - self.waited))
        self.step = min(2 * self.step, LONGEST_DELAY_SECONDS)
        self.waited += delay
        return delay


def _is_passing(failure: Failure) -> bool:
    if failure.kind != "refused":
        return True
    return (failure.status in (408, 409, 429) or failure.status >= 500) and "insufficient_quota" not in failure.code


def _is_overflow(failure: Failure) -> bool:
    # Rate limits speak of too many tokens as well.
    return failure.status == 413 or (
        failure.status != 429 and bool(_OVERFLOW.search(f"{failure.code} {failure.message}"))
    )


def _suspects(failure: Failure, turns: Sequence[Turn], *, first_time: bool) -> list[int]:
    """The turns whose images or reasoning may be why the request was refused."""
    if failure.kind != "refused":
        return []
    is_bad_request = failure.status in (400, 413, 415, 422)
    with_reasoning = [index for index, turn in enumerate(turns) if turn.replay]
    if is_bad_request and with_reasoning and _ABOUT_REASONING.search(failure.message):
        return with_reasoning
    if is_bad_request or (failure.status in (404, 500) and _ABOUT_IMAGES.search(failure.message)):
        with_images = [index for index, turn in enumerate(turns) if turn.images]
        # The older ones were probably accepted before.
        return with_images[-1:] if first_time else with_images
    return []


def _plain(turn: Turn) -> Turn:
    return replace(turn, content=turn.content + IMAGE_NOTE if turn.images else turn.content, images=(), replay=None)
