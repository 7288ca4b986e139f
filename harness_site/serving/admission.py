"""Who may send how much. Asked while a body is still arriving, so that a stranger cannot make us hold a large one."""

from collections.abc import Mapping

from django.conf import settings
from django.contrib import auth
from django.contrib.sessions.backends.db import SessionStore
from django.http import parse_cookie

from harness_site.auth.keys import callers
from harness_site.config import config
from harness_site.db import db
from harness_site.errors import TooLarge

ANONYMOUS_BYTES = min(64 * 1024, config.max_body_bytes)
"""What is read of a request before its sender must be known."""


def body_too_large() -> TooLarge:
    return TooLarge(f"A request's body may be {config.max_body_bytes} bytes (HARNESS_MAX_BODY_BYTES).")


async def sender_check(headers: Mapping[bytes, bytes]) -> None:
    """Raise `Unauthorized` unless these carry a key, or a session of the admin."""
    session = parse_cookie(headers.get(b"cookie", b"").decode("latin-1")).get(settings.SESSION_COOKIE_NAME)
    if not (session and await db(SessionStore(session).get, auth.SESSION_KEY)):
        await callers.aget(headers.get(b"authorization", b"").decode("latin-1"))
