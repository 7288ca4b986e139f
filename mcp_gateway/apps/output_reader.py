"""Split a server's output into lines, with limits on the memory and CPU that it can use. Slow to import."""

import re
import time
from collections.abc import Callable

from mcp_types import PARSE_ERROR

from harness_site.config import config
from harness_site.text import json_text

UNREADABLE = "io.webharness/unreadable"
"""The `data` of an error that Harness puts in place of a response."""
EDGE_BYTES = 200

# Rate limits. Output adds time at these rates, and reading pauses while that time exceeds the elapsed time.
BURST_SECONDS = 1
SECONDS_PER_BYTE = 1 / 50_000_000
SECONDS_PER_LOG_LINE = 1 / 100_000
SECONDS_PER_LINE = 1 / 10_000
SECONDS_PER_REQUEST = 1 / 1000

_VERSION = rb'\s*"jsonrpc"\s*:\s*"2\.0"\s*'
_ID = rb'\s*"id"\s*:\s*"?(\d{1,15})"?\s*'
_RESPONSE_START = re.compile(rb'(data: ?)?\s*\{(?:%b,|%b,)*\s*"(?:result|error)"' % (_VERSION, _ID))
_RESPONSE_END = re.compile(rb"%b(?:,%b)?\}\s*\Z" % (_ID, _VERSION))
_LOG = re.compile(rb'(?:data: ?)?\{(?:%b,)?\s*"method"\s*:\s*"notifications/message"' % _VERSION)
_OBJECT = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")


def too_long() -> str:
    return f"it is over {config.max_body_bytes} bytes (HARNESS_MAX_BODY_BYTES)"


def error_for(line: bytes, reason: str) -> bytes | None:
    """An error response in place of a response that cannot be read. SDKs write its id either first or last."""
    if not (start := _RESPONSE_START.match(line)):
        return None
    if not (id := start[2] or ((end := _RESPONSE_END.search(line[-EDGE_BYTES:])) and end[1])):
        return None
    error = {"code": PARSE_ERROR, "message": reason, "data": UNREADABLE}
    return (start[1] or b"") + json_text({"jsonrpc": "2.0", "id": int(id), "error": error}).encode()


class OutputReader:
    """Reads a child's stdout, or an event stream."""

    def __init__(self, log: Callable[[bytes], None], *, is_events: bool = False) -> None:
        self._log, self._is_events = log, is_events
        self._line = bytearray()
        self._is_cut = False
        self._busy_until = 0.0

    def lines(self, data: bytes) -> list[bytes]:
        """The lines that `data` completes. Log messages go to the log, without being parsed."""
        first, *lines = data.split(b"\n")
        self._extend(first)
        if lines:
            last = lines.pop()
            lines.insert(0, self._finish())
            self._extend(last)
        kept, logged, requests = [], [], 0
        for line in lines:
            if _LOG.match(line) or not (self._is_events or _OBJECT.match(line)):
                logged.append(line)
            else:
                kept.append(line)
                requests += not _RESPONSE_START.match(line) and b'"method"' in line
        if logged:
            self._log(b"\n".join(logged) + b"\n")
        self.count(len(data), len(logged) * SECONDS_PER_LOG_LINE + len(kept) * SECONDS_PER_LINE)
        self._busy_until += requests * SECONDS_PER_REQUEST
        return kept

    def count(self, size: int, seconds: float = 0) -> None:
        since = max(self._busy_until, time.monotonic() - BURST_SECONDS)
        self._busy_until = since + size * SECONDS_PER_BYTE + seconds

    @property
    def pause_seconds(self) -> float:
        return max(self._busy_until - time.monotonic(), 0)

    def _extend(self, data: bytes) -> None:
        self._line += data
        self._is_cut |= len(self._line) > config.max_body_bytes
        if self._is_cut:
            del self._line[EDGE_BYTES:-EDGE_BYTES]

    def _finish(self) -> bytes:
        line, was_cut = bytes(self._line), self._is_cut
        self._line, self._is_cut = bytearray(), False
        return (error_for(line, too_long()) or b"") if was_cut else line
