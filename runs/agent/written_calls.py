"""A tool call that a model wrote as text, or that its provider could not read. Nothing runs, so the model is told."""

import json
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from conversations.messages import Turn
from harness_site.text import Json

MAX_CORRECTIONS = 3
MAX_MATCHES = 50
OPENING = "[Your tool call was not run"

# The group of each pattern is the tool's name. Most are markers from open models' chat templates, which a server passes
# through when it has no parser for them.
_FORMS = [
    re.compile(form)
    for form in (
        r"""\{\s*["']name["']\s*:\s*["'](?:\w+\.)?([\w-]+)["']\s*,\s*["'](?:arguments|parameters|args|input)\b""",
        r"""\{\s*"(?:tool|tool_name|action)"\s*:\s*"([\w-]+)"\s*,""",
        r"(?:<tool_call>\s*|<function=|\[TOOL_CALLS\]\s*|<\|python_tag\|>|<\|tool_call>call:)([\w-]+)",
        r"""<[\w:|\uff5c]{0,20}invoke name="([\w-]+)""",
        r"(?:to=|tool_call_begin\|>\s*)functions\.([\w-]+)",
        r"tool\u2581call\u2581begin\uff5c>(?:function<\S{1,12}>)?([\w-]+)",
        r"\A\s*(?:```\w*\s+)?\[?(?:print\(default_api\.)?([\w-]+)\((?:\w+=|\{)",
    )
]
_NAME_LAST = re.compile(r'\{\s*"(?:arguments|parameters|type|id)"')
_WRAPPING = re.compile(r"(?:```\w*|</?\w+>|\W)*+")
_decode = json.JSONDecoder(strict=False).raw_decode


def correction(reason: str) -> str:
    return (
        f"{OPENING}: {reason}. Make the call through the tool-calling interface, with valid JSON arguments. "
        "If you meant no call, give your whole answer again without quoting one.]"
    )


def corrections_in_a_row(history: Sequence[Turn]) -> int:
    """How many of the latest replies in a row were corrected."""
    count = 0
    for turn in reversed(history):
        if turn.role in ("user", "tool"):
            break
        count += turn.role == "note" and turn.content.startswith(OPENING)
    return count


def is_written_call(text: str, tools: Container[str], *, has_called: bool) -> bool:
    """A model that has made real calls may quote one in its answer, with text before and after it."""
    for start, name in _calls(text):
        value, end = _json_at(text, start)
        is_first = bool(_WRAPPING.fullmatch(text, 0, start))
        is_last = bool(_WRAPPING.fullmatch(text, end)) if value else not text.endswith("`", 0, start)
        if name in tools and (is_first or is_last or not has_called):
            return True
        # A reply that contains only a call counts as a call, even if the tool does not exist.
        if is_first and is_last and value.keys() == {"name", "arguments"}:
            return True
    return False


def _calls(text: str) -> Iterator[tuple[int, str]]:
    for form in _FORMS:
        yield from ((found.start(), found[1]) for found in islice(form.finditer(text), MAX_MATCHES))
    for found in islice(_NAME_LAST.finditer(text), MAX_MATCHES):
        value = _json_at(text, found.start())[0]
        if value.keys() & {"arguments", "parameters", "input"}:
            yield found.start(), str(value.get("name"))


def _json_at(text: str, start: int) -> tuple[Json, int]:
    """The object that begins there, or an empty one, and where it ends."""
    with suppress(ValueError, RecursionError):
        if text.startswith("{", start):
            return _decode(text, start)
    return {}, start
