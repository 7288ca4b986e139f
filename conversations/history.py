"""What a model is sent: stored as it happens, loaded from the latest summary on, repaired before each request."""

import re
from collections.abc import Sequence

import msgspec
from django.db import connection
from django.utils import timezone
from msgspec.structs import replace

from conversations.messages import ToolCall, Turn
from conversations.models import Message
from harness_site.db import insert_rows
from harness_site.text import clean, json_text

NO_OUTPUT = "(no output)"
NO_RESULT = "This call was interrupted, and whether it took effect is unknown. Check before you repeat it."

_COLUMNS = ("conversation_id", "run_id", "role", "content", "details", "created_at")
_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_decode_object = msgspec.json.Decoder(dict).decode


def history_append(conversation_id: str, run_id: str, turns: Sequence[Turn]) -> None:
    """ORM code, inside the caller's transaction."""
    now = connection.ops.adapt_datetimefield_value(timezone.now())
    rows = [
        (conversation_id, run_id, turn.role, clean(turn.content), json_text(replace(turn, content="")), now)
        for turn in turns
    ]
    insert_rows(Message, _COLUMNS, rows)


def history_window(conversation_id: str) -> tuple[Turn | None, list[Turn]]:
    """The latest summary, and every message past those that it covers, summaries included. ORM code."""
    rows = (
        Message.objects.filter(conversation_id=conversation_id).order_by("id").values_list("id", "content", "details")
    )
    summary_id, summary = 0, None
    if latest := rows.filter(role="summary").last():
        summary_id, summary = latest[0], replace(latest[2], content=latest[1])
    # Usage reported before the summary describes a history that is no longer sent.
    return summary, [
        replace(details, content=content, usage=details.usage if message_id > summary_id else None)
        for message_id, content, details in rows[summary.covers if summary else 0 :]
    ]


def history_load(conversation_id: str) -> list[Turn]:
    """The latest summary, then what it keeps and what followed. ORM code."""
    return with_summary(*history_window(conversation_id))


def with_summary(summary: Turn | None, turns: Sequence[Turn]) -> list[Turn]:
    return ([summary] if summary else []) + [turn for turn in turns if turn.role != "summary"]


def history_repair(turns: Sequence[Turn]) -> list[Turn]:
    """A history that every provider accepts, even if a cancel, steer, crash or model left this one malformed."""
    results = {turn.call_id: turn for turn in reversed(turns) if turn.role == "tool"}
    repaired = []
    for turn in turns:
        if turn.role == "tool":
            continue
        if _is_blank(turn.content):
            if not turn.tool_calls and not turn.images:
                continue
            turn = replace(turn, content="") if turn.content else turn
        if not all(map(_is_valid, turn.tool_calls)):
            turn = replace(turn, tool_calls=tuple(map(_repaired, turn.tool_calls)))
        repaired.append(turn)
        for call in turn.tool_calls:
            result = results.get(call.id) or Turn(role="tool", call_id=call.id, content=NO_RESULT, is_error=True)
            repaired.append(replace(result, content=NO_OUTPUT) if _is_blank(result.content) else result)
    if repaired and repaired[0].role == "assistant":
        repaired.insert(0, Turn(role="user", content="(no message)"))
    return repaired


def _is_blank(text: str) -> bool:
    return not text or text.isspace()


def _is_object(arguments: str) -> bool:
    try:
        _decode_object(arguments)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _is_valid(call: ToolCall) -> bool:
    return bool(_TOOL_NAME.fullmatch(call.name)) and _is_object(call.arguments)


def _repaired(call: ToolCall) -> ToolCall:
    name = "_".join(_TOOL_NAME.findall(call.name))[:64] or "unnamed"
    return ToolCall(call.id, name, call.arguments if _is_object(call.arguments) else "{}")
