"""Text and JSON from outside, made safe to store, stream and send. Done once, where it enters."""

import re
import secrets
import time
from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec

from harness_site.config import config
from harness_site.errors import HarnessError, Invalid, TooLarge

Json = dict[str, Any]
"""A JSON object."""

# UTF-8 cannot encode a lone surrogate, and PostgreSQL cannot store a NUL.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_MAYBE_UNSTORABLE_ESCAPE = re.compile(rb"\\u(?:0000|d[89a-f])", re.IGNORECASE)
_ESCAPE = re.compile(rb"\\(?:\\|ud[89ab]..\\ud[c-f]..|(u0000|ud[89a-f][0-9a-f]{2}))", re.IGNORECASE)


def clean(text: str) -> str:
    return text if text.isascii() and "\0" not in text else _UNSTORABLE.sub("\ufffd", text)


def printable(text: str) -> str:
    """Escape control and direction characters, so that a model's text cannot control a terminal."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def shorten(text: str, characters: int) -> str:
    return text if len(text) <= characters else text[: characters - 1] + "…"


def json_clean(raw: bytes) -> bytes:
    """JSON with no escape that stands for an unstorable character."""
    if not _MAYBE_UNSTORABLE_ESCAPE.search(raw):
        return raw
    return _ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], raw)


def gist(text: str, characters: int) -> str:
    """The start of a text of any size, as one short line."""
    return shorten(" ".join(text[: 10 * characters].split()), characters)


def excerpt(text: str, start: int, characters: int) -> str:
    """A part of a text, with a mark on each side where more follows."""
    end = start + characters
    return ("…" if start > 0 else "") + text[start:end] + ("…" if end < len(text) else "")


def json_decode(data: bytes | str) -> Any:
    """Parse JSON from outside. Its strings come back clean, and its depth is within the limit."""
    raw = (clean(data).encode() if isinstance(data, str) else data).removeprefix(b"\xef\xbb\xbf")
    try:
        value = msgspec.json.decode(json_clean(raw))
        too_deep = raw.count(b"{") + raw.count(b"[") > config.max_json_depth and _too_deep(value)
    except RecursionError:
        too_deep = True
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Invalid(f"That is not valid JSON: {error}.", code="invalid_json") from None
    if too_deep:
        raise TooLarge(f"JSON may nest {config.max_json_depth} levels deep (HARNESS_MAX_JSON_DEPTH).")
    return value


def _too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(config.max_json_depth):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return False
    return True


def json_text(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def one_line(json: bytes) -> bytes:
    """Escape the characters that JSON allows unescaped but some readers treat as line ends."""
    if not json.isascii():
        for separator in "\x85\u2028\u2029":
            json = json.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return json


def short_id(whole: str) -> str:
    """An id starts with its time, so its end is the part that differs."""
    return whole[-8:]


def new_id(prefix: str, at: datetime | None = None) -> str:
    """Ids sort by age, so a list pages by id and inserts land at the end of the index."""
    microseconds = round(at.timestamp() * 1e6) if at else time.time_ns() // 1000
    return f"{prefix}_{microseconds:013x}{secrets.token_hex(5)}"


def first_argument(arguments: str) -> str:
    """A call's first text argument, as one line. It is usually the best summary of the call."""
    with suppress(HarnessError, AttributeError):
        arguments = next((value for value in json_decode(arguments).values() if isinstance(value, str)), "")
    return gist(arguments, 160)
