"""Log lines that name the run or job they belong to, and hold no secret."""

import logging
import os
import re
from collections import deque
from contextvars import ContextVar
from io import TextIOWrapper
from logging.handlers import RotatingFileHandler
from pathlib import Path

from harness_site.config import config
from harness_site.text import printable

HIDDEN = "[hidden]"
SHORTEST_SECRET = 6

work_id: ContextVar[str] = ContextVar("work_id", default="")
"""The run, job or delivery that the current task works on."""

_SECRET_NAME = re.compile("(KEY|TOKEN|SECRET|PASSWORD)$")
# In each pattern, the group is kept and the rest of the match is hidden.
_PATTERNS = (
    re.compile(r"(\b(?:hk_|sk-))[\w-]{16,}"),
    re.compile(r"(?i)(\b(?:Bearer|Basic) )[\w.~+/=-]{12,}"),
    re.compile(r"(/admin/login/)[\w-]{16,}"),
    re.compile(r"(://)[^\s/]+(?=@)"),
    re.compile(r"([?&][\w.-]{1,64}=)[^\s&'\"]+"),
)
_concealed: deque[str] = deque(maxlen=1024)


def conceal(*secrets: str) -> None:
    """Hide these values too, in case an exception quotes one. No pattern could recognise a vault value."""
    _concealed.extend(each for each in secrets if SHORTEST_SECRET <= len(each) <= 8192 and each not in _concealed)


def redacted(text: str) -> str:
    given = (value for name, value in os.environ.items() if _SECRET_NAME.search(name) and len(value) >= SHORTEST_SECRET)
    for secret in sorted([*_concealed, *given], key=len, reverse=True):
        text = text.replace(secret, HIDDEN).replace(repr(secret)[1:-1], HIDDEN)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


class Formatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s%(work)s: %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        record.work = f" [{work}]" if (work := work_id.get()) else ""
        # Indented, so that text from outside cannot look like a log line of its own.
        return printable(redacted(super().format(record))).replace("\n", "\n  ")


class _LogFile(RotatingFileHandler):
    def _open(self) -> TextIOWrapper:
        descriptor = os.open(self.baseFilename, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(descriptor, 2)  # A crash writes there, and must not end up in a file that was rotated.
        return open(descriptor, "a", encoding="utf-8", errors="backslashreplace")


def log_to(file: Path) -> None:
    """Log to a file of bounded size, and one older one, instead of stderr."""
    handler = _LogFile(file, maxBytes=config.max_log_bytes, backupCount=1)
    handler.setFormatter(Formatter())
    logging.root.handlers = [handler]
