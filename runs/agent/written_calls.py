"""A tool call that a model wrote as text, or that its provider could not read. Nothing runs, so the model is told."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from conversations.messages import Turn

MAX_CORRECTIONS = 3
MAX_OBJECTS = 50
OPENING = "[Your tool call was not run"
AS_TEXT = "it was written as text"

# The marks of the open models' templates, which a server passes on when it has no parser for them.
_MARKED = re.compile(
    r"""(?:<tool_call>\s*|<function=|<[\w:|\uff5c]*invoke name="|\[TOOL_CALLS\]\s*|to=functions\."""
    r"""|tool_call_begin\|>\s*functions\.|tool\u2581call\u2581begin\uff5c>|<\|tool_call>call:|<\|python_tag\|>)([\w-]+)"""
)
_NAMED = re.compile(
    r"""\{\s*["'](?:name|tool|tool_name)["']\s*:\s*["'](?:functions\.)?([\w.-]+)["']\s*,\s*"""
    r"""["'](?:arguments|parameters|args|input)["']\s*:"""
)
_OBJECT = re.compile(r'\{\s*"(?:arguments|parameters|type|id|function)"')
_AROUND = re.compile(r"```\w*|</?\w+>|[\s\[\],]")
_decode = json.JSONDecoder(strict=False).raw_decode


def correction(reason: str) -> str:
    return (
        f"{OPENING}: {reason}. Make the call through the tool-calling interface, with valid JSON arguments. "
        "If you meant no call, give your answer again in words.]"
    )


def corrections_running(history: Sequence[Turn]) -> int:
    """How many of the latest replies in a row were corrected."""
    count = 0
    for turn in reversed(history):
        if turn.role in ("user", "tool"):
            break
        count += turn.role == "note" and turn.content.startswith(OPENING)
    return count


def is_written_call(text: str, tools: Collection[str], *, was_corrected: bool) -> bool:
    """An answer may quote a call. So once the model has been told, it counts only at the start of the text."""
    for position, name in _calls(text):
        is_first = not _AROUND.sub("", text[:position])
        if (name in tools and not was_corrected) or (is_first and (name in tools or _is_alone(text, position))):
            return True
    return False


def _calls(text: str) -> Iterator[tuple[int, str]]:
    for pattern in (_MARKED, _NAMED):
        yield from ((found.start(), found[1]) for found in pattern.finditer(text))
    for found, _ in zip(_OBJECT.finditer(text), range(MAX_OBJECTS), strict=False):
        if isinstance(value := _object_at(text, found.start())[0], dict):
            call = value["function"] if isinstance(value.get("function"), dict) else value
            if call.keys() & {"arguments", "parameters", "input"}:
                yield found.start(), str(call.get("name"))


def _object_at(text: str, position: int) -> tuple[Any, int]:
    try:
        return _decode(text, position)
    except (ValueError, RecursionError):
        return None, position


def _is_alone(text: str, position: int) -> bool:
    """A reply that is only a call is one, even to a tool that does not exist."""
    value, end = _object_at(text, position)
    return isinstance(value, dict) and value.keys() == {"name", "arguments"} and not _AROUND.sub("", text[end:])
