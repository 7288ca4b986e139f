"""One shell: its output, and why it was stopped."""

import asyncio
import codecs
import re
import secrets
from collections.abc import Callable

from harness_site.config import MIB
from harness_site.text import clean
from runs.toolkit import truncate
from runs.workspace.sandbox.denials import Denials, looks_refused
from runs.workspace.sandbox.process import Process

KEPT_BYTES = 4 * MIB
_STREAM_SECONDS = 0.05

# Control sequences, strings such as titles and links, and the short escapes. See ECMA-48.
_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\a\x1b\n]*(?:\a|\x1b\\)|[ -/]*[0-~])")
_UNFINISHED_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*|[\]PX^_][^\a\x1b\n]*\x1b?|[ -/]*)\Z")
_MAX_ESCAPE_BYTES = 2048


class Stream:
    """Shows the start of a command's output as it comes, in a few pieces rather than one for each write."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self._show = show
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._room = truncate.MAX_BYTES
        self._pending = b""

    def add(self, data: bytes) -> None:
        if data := data[: self._room]:
            if not self._pending:
                asyncio.get_running_loop().call_later(_STREAM_SECONDS, self._flush)
            self._pending += data
            self._room -= len(data)

    def close(self) -> None:
        self._room = 0
        self._flush()

    def _flush(self) -> None:
        text, self._pending = self._decoder.decode(self._pending), b""
        if text:
            self._show(clean(text))


class Shell:
    process: Process
    watch: asyncio.Task[None]

    def __init__(self, command: str, stream: Stream, *, unsandboxed: bool) -> None:
        # Random, so that an id from before a restart names no other shell.
        self.id = f"sh_{secrets.token_hex(3)}"
        self.command = command
        self.unsandboxed = unsandboxed
        self.stream = stream
        self.output = bytearray()
        self.dropped_bytes = 0
        self.read_bytes = 0
        """How far the model has read."""
        self.stopped_because = ""
        self.advice = ""
        """What to do about a limit that stopped it."""
        self.denials = Denials()
        self._unfinished = b""

    @property
    def total_bytes(self) -> int:
        return self.dropped_bytes + len(self.output)

    def add(self, data: bytes) -> None:
        """Add output, without terminal escape codes."""
        data, self._unfinished = self._unfinished + data, b""
        if b"\x1b" in data:
            if found := _UNFINISHED_ESCAPE.search(data, max(len(data) - _MAX_ESCAPE_BYTES, 0)):
                data, self._unfinished = data[: found.start()], found[0]
            data = _ESCAPE.sub(b"", data)
        self.stream.add(data)
        self.output += data
        if (excess := len(self.output) - KEPT_BYTES) > 0:
            del self.output[:excess]
            self.dropped_bytes += excess
            self.process.pause_output(0.002)

    def passed_limit(self, reason: str, advice: str) -> None:
        self.stopped_because, self.advice = reason, advice

    async def notes(self, shown: str) -> list[str]:
        """What the sandbox has refused since the last call. `shown` is the output that goes with them."""
        process = self.process
        notes = process.take_notes()
        failed = bool(process.exit_code or self.stopped_because)
        if failed or looks_refused(shown):
            notes += await asyncio.to_thread(self.denials.explain, self.command, shown, failed=failed)
        return notes

    async def stop(self, reason: str) -> None:
        if not self.process.exited.is_set():
            self.stopped_because = self.stopped_because or reason
        await self.process.stop()
