"""Tell a model when its change has broken a file's syntax.

The parsers run in a child process. They are C code that is given a model's text, and they hold the GIL.
"""

import asyncio
import atexit
import itertools
import json
import logging
import os
import selectors
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from harness_site.config import MIB
from harness_site.text import printable, shorten
from runs.workspace import textfile
from runs.workspace.patch.apply import Change
from runs.workspace.paths import Root
from runs.workspace.syntax import parsers

logger = logging.getLogger(__name__)

MAX_BYTES = MIB
MAX_SECONDS = 10
MAX_NOTES = 10
_INHERITED = ("HOME", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH")


class _Child:
    """Started on first use, and again after it has failed. It ends when its input does."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, name: str, old: str, new: str) -> parsers.Problem | None:
        try:
            answer = json.loads(self._exchange(json.dumps([name, old, new]).encode()))
        except (OSError, ValueError):
            logger.warning("The syntax of a %s file could not be checked.", Path(name).suffix)
            self.stop()
            return None
        return parsers.Problem(*answer) if answer else None

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(OSError), process:
                process.kill()

    def _exchange(self, request: bytes) -> bytes:
        if self._process and self._process.poll() is not None:
            self.stop()
        self._process = process = self._process or subprocess.Popen(
            [sys.executable, "-P", parsers.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={name: value for name, value in os.environ.items() if name in _INHERITED},
            start_new_session=True,
        )
        assert process.stdin
        assert process.stdout
        process.stdin.write(request + b"\n")
        process.stdin.flush()
        with selectors.DefaultSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ)
            return process.stdout.readline() if selector.select(MAX_SECONDS) else b""


_child = _Child()
atexit.register(_child.stop)
# The child takes one file at a time. With a dedicated thread, waiting calls do not occupy shared threads.
_thread = ThreadPoolExecutor(1, thread_name_prefix="syntax")


async def syntax_notes(root: Root, changes: Iterable[Change]) -> str:
    """Lines for the tool's result, or nothing."""
    notes = filter(None, (_note(path, root.show(path), old, new) for path, old, new in changes))
    return await asyncio.get_running_loop().run_in_executor(_thread, "".join, itertools.islice(notes, MAX_NOTES))


def _note(path: Path, name: str, old: bytes, new: bytes) -> str:
    if path.suffix.lower() not in parsers.CHECKS or max(len(old), len(new)) > MAX_BYTES or textfile.is_binary(new):
        return ""
    if not (problem := _child.ask(str(path), textfile.as_saved(old), text := textfile.as_saved(new))):
        return ""
    line = "".join(text.split("\n")[problem.line - 1 : problem.line]).strip()
    quoted = f": {shorten(printable(line), 160)}" if line else "."
    return f"\n[{name} now has a syntax error at line {problem.line} ({shorten(problem.message, 200)}){quoted}]"
