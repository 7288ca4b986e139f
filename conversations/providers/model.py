"""A model, and how one request to it becomes one reply: send, and try again where that can help."""

import asyncio
import logging
import random
from itertools import count
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from conversations.messages import Turn, Usage
from conversations.providers.base import (
    ContextOverflow,
    OnDelta,
    OnEstimate,
    OnLost,
    ProviderError,
    Reply,
    Request,
    RequestRefused,
    Wire,
)
from conversations.providers.draft import Draft
from conversations.providers.endpoints import Endpoint
from conversations.providers.failures import Failure
from conversations.providers.quirks import Quirks, quirks_of
from conversations.providers.transport import Client, client_for
from conversations.tokens import BYTES_PER_TOKEN
from harness_site import home, traces
from harness_site.config import config
from harness_site.errors import HarnessError
from harness_site.text import clean, gist

logger = logging.getLogger(__name__)

FIRST_DELAY_SECONDS = 0.25
LONGEST_DELAY_SECONDS = 15
# Fewer than for a refusal, because the provider may charge for each.
MAX_BROKEN_REPLIES = 4

ESTIMATE_EVERY_CHARACTERS = 2000
# Where OpenTelemetry's name for a provider differs from ours.
_TRACED_PROVIDERS = {"openai-responses": "openai", "gemini": "gcp.gemini", "xai": "x_ai"}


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
        return quirks_of(self.id)

    async def complete(
        self, request: Request, on_delta: OnDelta, on_lost: OnLost | None = None, on_estimate: OnEstimate | None = None
    ) -> Reply:
        address = urlsplit(self.endpoint.url)
        attributes: traces.Attributes = {
            "gen_ai.provider.name": _TRACED_PROVIDERS.get(self.provider, self.provider),
            "gen_ai.request.model": self.remote_name,
            "gen_ai.request.stream": True,
            "gen_ai.request.reasoning.level": request.reasoning_effort,
            "gen_ai.conversation.id": request.cache_key,
            "server.address": address.hostname,
            "server.port": address.port or {"http": 80, "https": 443}.get(address.scheme),
        }
        with traces.span("chat", self.remote_name, attributes, is_client=True) as span:
            reply = await self._reply(request, on_delta, on_lost, on_estimate or (lambda _: None))
            span.set(_reply_attributes(reply))
            return reply

    async def _reply(
        self, request: Request, on_delta: OnDelta, on_lost: OnLost | None, on_estimate: OnEstimate
    ) -> Reply:
        client = await client_for(self.endpoint)
        draft, retries, attempts = Draft(self.id, self.endpoint, self.quirks, request), _Retries(), count(1)
        earlier = ""
        while True:
            wire = draft.wire(self.quirks, on_delta, next(attempts))
            try:
                await self._exchange(client, wire, draft.request, on_estimate)
            except Failure as failure:
                if failure.is_bad_call:
                    turn = Turn(role="assistant", content=failure.generation or wire.turn().content)
                    return Reply(self._measured(turn, wire, draft), False, bad_call=self._reason(failure))
                on_estimate(None)
                is_charged = failure.kind == "broken" or wire.ended or wire.characters > 0
                if is_charged and on_lost:
                    await on_lost(self._measured(Turn(role="assistant"), wire, draft))
                if failure.is_overflow and not (failure.status == 413 and any(t.images for t in draft.request.turns)):
                    fix = "Shorten the prompt, compact the conversation, or use a model with a larger window."
                    raise ContextOverflow(f"{self._describe(failure)} {fix}", failure.token_limit) from None
                if draft.drop_likely_causes(failure):
                    earlier = earlier or f" It had refused the original request: {self._reason(failure)}."
                    continue
                if (delay := retries.delay(failure, client, is_charged)) is None:
                    error = RequestRefused if failure.status in (200, 400, 422) else ProviderError
                    raise error(f"{self._describe(failure)}{earlier} {self._fix(failure)}") from None
                logger.warning("%s Trying again in %.1f s.", self._describe(failure), delay)
                await asyncio.sleep(delay)
            else:
                draft.accepted()
                turn = self._measured(wire.turn(), wire, draft)
                return Reply(turn, wire.cut_off, effort=draft.request.reasoning_effort)

    async def _exchange(self, client: Client, wire: Wire, request: Request, on_estimate: OnEstimate) -> None:
        estimate_at = 0

        def feed(data: bytes) -> bool:
            nonlocal estimate_at
            is_last = wire.feed(data)
            if wire.characters >= estimate_at:
                estimate_at = wire.characters + ESTIMATE_EVERY_CHARACTERS
                on_estimate(_estimate(wire, request, wire.characters))
            return is_last

        body = msgspec.json.encode(wire.body(self.remote_name, request) | self.quirks.extra_body)
        try:
            await client.stream(wire.path, body, feed)
        except (HarnessError, msgspec.ValidationError) as error:
            raise Failure("broken", f"it sent an event that cannot be read ({error})") from None
        except Failure as failure:
            # If the reply has ended, a connection that is then dropped or left open is not a failure.
            if not wire.ended or failure.kind != "broken":
                raise
        if wire.failure:
            raise wire.failure
        if not wire.ended:
            raise Failure("broken", "the stream closed before the reply's end")

    def _measured(self, turn: Turn, wire: Wire, draft: Draft) -> Turn:
        turn = replace(turn, model=self.id, prefix=draft.prefix)
        if wire.ended and wire.usage:
            return replace(turn, usage=wire.usage)
        return replace(turn, estimate=_estimate(wire, draft.request, max(wire.characters, len(turn.content))))

    def _reason(self, failure: Failure) -> str:
        message = failure.message
        for secret in (self.endpoint.key, urlsplit(self.endpoint.url).password):
            # A placeholder such as "x" is not a secret, and hiding it would garble the message.
            if secret and len(secret) > 4:
                message = message.replace(secret, "[key]")
        return gist(clean(message), 1000).rstrip(".") or "no reason given"

    def _describe(self, failure: Failure) -> str:
        what = {
            "refused": f"answered {failure.status}",
            "unreachable": "cannot be reached",
            "broken": "did not finish its reply",
        }[failure.kind]
        place = urlsplit(self.endpoint.url).netloc.rpartition("@")[2]
        return f"The model {self.name} at {place} {what}: {self._reason(failure)}."

    def _fix(self, failure: Failure) -> str:
        if failure.is_policy_refusal:
            return "Reword the task, or continue the run with another model."
        if failure.is_out_of_credit:
            return "Add credit to the account, then continue the run."
        if failure.status in (401, 403):
            return f"Check {self.endpoint.key_variable}. {home.how_to_set()}"
        if failure.kind == "unreachable":
            return f"Check that it is running, {self.endpoint.url_variable}, and any proxy, then continue the run."
        if failure.is_temporary:
            return "Continue the run once it is back."
        if failure.status == 404 and "model" not in failure.message.lower() and self.endpoint.has_custom_url:
            return f"Check the path in {self.endpoint.url_variable}: it ends as {self.endpoint.default_url} does."
        return f"Check the model's name (HARNESS_MODEL), the run's settings and {self.endpoint.url_variable}."


def _estimate(wire: Wire, request: Request, characters: int) -> Usage:
    begun = wire.usage or Usage(request.tokens)  # Anthropic reports the prompt's size as the reply begins.
    return replace(begun, completion_tokens=max(begun.completion_tokens, characters // BYTES_PER_TOKEN))


def _reply_attributes(reply: Reply) -> traces.Attributes:
    reason = (
        "error" if reply.bad_call else "length" if reply.cut_off else "tool_call" if reply.turn.tool_calls else "stop"
    )
    usage = reply.turn.usage or Usage()
    return {
        "gen_ai.response.finish_reasons": (reason,),
        "gen_ai.usage.input_tokens": usage.prompt_tokens or None,
        "gen_ai.usage.output_tokens": usage.completion_tokens or None,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens or None,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens or None,
    }


class _Retries:
    def __init__(self) -> None:
        self.waited = 0.0
        self.step = FIRST_DELAY_SECONDS
        self.broken = 0

    def delay(self, failure: Failure, client: Client, is_charged: bool) -> float | None:
        """How long to wait before the next attempt, or None to give up."""
        # An address that has never answered is more likely wrong than down.
        budget = config.model_retry_seconds / (1 if client.has_answered else 3)
        self.broken += is_charged
        if not failure.is_temporary or self.broken >= MAX_BROKEN_REPLIES or self.waited >= budget:
            return None
        if failure.retry_after > 2 * budget:
            return None
        delay = max(failure.retry_after, min(self.step * random.uniform(0.75, 1.25), budget - self.waited))
        self.step = min(2 * self.step, LONGEST_DELAY_SECONDS)
        self.waited += delay
        return delay
