"""Limits on what each sender may have in progress, so that one sender cannot block the others."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from django.conf import settings
from django.contrib import auth
from django.contrib.sessions.backends.db import SessionStore
from django.http import parse_cookie

from harness_site.auth.keys import callers
from harness_site.config import config
from harness_site.db import db
from harness_site.errors import Busy, TooLarge

ANONYMOUS_BYTES = min(64 * 1024, config.max_body_bytes)
"""How much of a body is read before its sender must have a key or a session."""


class Limit:
    """An amount that all senders share. One sender may use four fifths of what the others leave."""

    def __init__(self, total: int, what: str) -> None:
        self.total, self.used, self._what = total, 0, what
        self._by_sender: dict[str, int] = {}

    @contextmanager
    def held_by(self, sender: str, amount: int = 1) -> Iterator[None]:
        """Raises `Busy` instead of waiting."""
        held = self._by_sender.get(sender, 0)
        if held >= 4 * (self.total - self.used):
            raise Busy(f"Too many {self._what}. Try again when some have ended.")
        self._by_sender[sender] = held + amount
        self.used += amount
        try:
            yield
        finally:
            self.used -= amount
            if left := self._by_sender.pop(sender, 0) - amount:
                self._by_sender[sender] = left


streams = Limit(config.max_open_streams, "streams are open (HARNESS_MAX_OPEN_STREAMS)")
upload_bytes = Limit(40 * config.max_body_bytes, "large requests are in progress")


def body_too_large() -> TooLarge:
    return TooLarge(f"A request's body may be {config.max_body_bytes} bytes (HARNESS_MAX_BODY_BYTES).")


def session_cookie(headers: Mapping[bytes, bytes]) -> str:
    return parse_cookie(headers.get(b"cookie", b"").decode("latin-1")).get(settings.SESSION_COOKIE_NAME, "")


async def uploader(headers: Mapping[bytes, bytes]) -> str:
    """The name of the admin's user or of the key. Raises `Unauthorized` if there is neither."""
    if (session := session_cookie(headers)) and (user_id := await db(SessionStore(session).get, auth.SESSION_KEY)):
        return f"#{user_id}"
    return (await callers.aget(headers.get(b"authorization", b"").decode("latin-1"))).key
