"""A page of messages as a chat, with each call beside its result, and what a run is streaming now."""

import base64
import re
from dataclasses import dataclass, field
from typing import Any

import msgspec
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.utils.html import format_html
from django.utils.safestring import SafeString

from conversations.messages import ToolCall
from conversations.models import Message
from harness_site.errors import HarnessError
from harness_site.text import json_decode, shorten
from harness_site.ui.markup import duration, quantity, usd
from runs.admin.patches import arguments_html
from runs.models import Event, Run

PAGE_MESSAGES = 120
# Longer messages and arguments are cut and linked, so that a page's size does not depend on what a run read or wrote.
SHOWN_CHARACTERS = 6000
SHOWN_REPLY_CHARACTERS = 30_000
MAX_DELTAS = 3000
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
GIST_ARGUMENTS = ("command", "pattern", "path", "url", "query", "prompt", "name")


@dataclass
class CallEntry:
    call: ToolCall
    result: Message | None = None
    streamed: str = ""

    def __post_init__(self) -> None:
        try:
            self.arguments = json_decode(self.call.arguments)
        except HarnessError:
            self.arguments = self.call.arguments

    @property
    def gist(self) -> str:
        match self.arguments:
            case {"questions": [{"question": str(question)}, *_]}:
                return shorten(question, 160)
            case {"todos": list(todos)}:
                return f"{len(todos)} items"
            case {"patch": str(patch)}:
                return ", ".join(re.findall(r"^(?:\*\*\* \w+ File: |\+\+\+ (?:b/)?)(.+)", patch, re.MULTILINE)[:5])
            case dict(named):
                values = [named[name] for name in GIST_ARGUMENTS if name in named] or list(named.values())
                return shorten(str(values[0]), 160) if values else ""
        return ""

    @property
    def is_long(self) -> bool:
        return len(self.call.arguments) > SHOWN_CHARACTERS

    @property
    def arguments_html(self) -> SafeString:
        if self.is_long:
            return format_html('<pre class="code output">{}</pre>', shorten(self.call.arguments, SHOWN_CHARACTERS))
        return arguments_html(self.call.name, self.arguments)

    @property
    def output(self) -> str:
        return shorten(self.result.content, SHOWN_CHARACTERS) if self.result else self.streamed[-SHOWN_CHARACTERS:]


@dataclass
class Entry:
    message: Message
    calls: list[CallEntry] = field(default_factory=list)

    @property
    def text(self) -> str:
        return shorten(self.message.content, SHOWN_REPLY_CHARACTERS)

    @property
    def usage(self) -> str:
        turn = self.message.details
        facts = [f"Step {turn.step}"] if turn.step else []
        if turn.usage:
            facts.append(f"{quantity(turn.usage.prompt_tokens)} in, {quantity(turn.usage.completion_tokens)} out")
        if turn.cost_usd is not None:
            facts.append(usd(turn.cost_usd))
        return " · ".join([*facts, duration(turn.duration_ms)] if turn.duration_ms else facts)


@dataclass
class Transcript:
    entries: list[Entry]
    earlier: int | None
    """The `before` of the previous page."""
    later: int | None
    """The `start` of the next page."""
    draft: str = ""
    thinking: str = ""

    @property
    def last_text(self) -> str:
        return self.entries[-1].message.content if self.entries else ""

    @property
    def tail(self) -> int:
        """The id of the message at which a refresh starts. An entry changes only when one of its calls ends."""
        for entry in self.entries:
            if not all(call.result for call in entry.calls):
                return entry.message.id
        return self.entries[-1].message.id if self.entries else 0


def position(request: HttpRequest, name: str) -> int | None:
    value = request.GET.get(name, "")
    return int(value) if re.fullmatch("[0-9]{1,18}", value) else None


def transcript_page(request: HttpRequest, messages: QuerySet[Message]) -> Transcript:
    """The latest messages, or those `before` or from the `start` that the request names. Pages end between steps."""
    start, before = position(request, "start"), position(request, "before")
    if start is None:
        older = messages.filter(id__lt=before) if before else messages
        latest = list(older.order_by("-id")[: PAGE_MESSAGES + 1])
        rows, has_earlier, later = latest[:PAGE_MESSAGES][::-1], len(latest) > PAGE_MESSAGES, before
    else:
        rows = list(messages.filter(id__gte=start).order_by("id")[: PAGE_MESSAGES + 1])
        has_earlier, later = messages.filter(id__lt=start).exists(), None
        if len(rows) > PAGE_MESSAGES:
            cut = max((index for index, row in enumerate(rows) if row.role != "tool"), default=0) or PAGE_MESSAGES
            rows, later = rows[:cut], rows[cut].id
    entries = _entries(rows)
    shown = [entry.message for entry in entries] or rows
    return Transcript(entries, shown[0].id if has_earlier and shown else None, later)


def _entries(rows: list[Message]) -> list[Entry]:
    results = {row.details.call_id: row for row in rows if row.role == "tool"}
    return [
        Entry(row, [CallEntry(call, results.get(call.id)) for call in row.details.tool_calls])
        for row in rows
        if row.role not in ("tool", "note")
    ]


def transcript_add_streamed(transcript: Transcript, run: Run) -> None:
    """Add what the current step has streamed, and is not yet a message."""
    events = Event.objects.filter(run=run).order_by("-seq")
    step_start = events.filter(type="run.step.started").values("seq")[:1]
    kinds = ("assistant.message.delta", "assistant.thinking.delta", "tool.output.delta")
    rows = events.filter(seq__gt=step_start, type__in=kinds).values_list("type", "data")[:MAX_DELTAS]
    deltas: list[tuple[str, Any]] = [(kind, msgspec.json.decode(data)["payload"]) for kind, data in rows][::-1]
    attempt = max((payload.get("attempt", 0) for _, payload in deltas), default=0)

    def joined(kind: str, **wanted: object) -> str:
        return "".join(each["content"] for type, each in deltas if type == kind and wanted.items() <= each.items())

    last = transcript.entries[-1] if transcript.entries else None
    # The messages were read after the run, and may already hold the reply.
    step = max(run.steps, last.message.details.step if last else 0) + 1
    transcript.draft = joined("assistant.message.delta", step=step, attempt=attempt)
    transcript.thinking = joined("assistant.thinking.delta", step=step, attempt=attempt)[-600:]
    for call in last.calls if last else ():
        call.streamed = joined("tool.output.delta", call_id=call.call.id)


def message_whole(request: HttpRequest, messages: QuerySet[Message]) -> HttpResponse:
    """The message that the request names by `id`, with its calls, as plain text; or one `image` of it."""
    message = get_object_or_404(messages, id=position(request, "id"))
    for number, image in enumerate(message.details.images):
        if number == position(request, "image") and image.media_type in IMAGE_TYPES:
            return HttpResponse(base64.b64decode(image.data), content_type=image.media_type)
    parts = [message.content, *(f"{call.name} {call.arguments}" for call in message.details.tool_calls)]
    return HttpResponse("\n\n".join(filter(None, parts)), content_type="text/plain; charset=utf-8")
