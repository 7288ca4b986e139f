"""Pages that keep themselves up to date.

A page is rendered whole, and names some topics of the bus. A stream says when one was published, and nothing more; the
browser then asks for the page's content again and swaps the parts that differ. So everything is rendered, escaped and
permitted in one place, the page's own view.
"""

import asyncio
from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qs, urlencode

from django.conf import settings
from django.contrib import auth
from django.contrib.sessions.backends.db import SessionStore
from django.core import signing
from django.http import HttpRequest, HttpResponse, parse_cookie
from django.template.response import TemplateResponse

from harness_site.config import config
from harness_site.db import bus, db
from harness_site.errors import Forbidden
from harness_site.serving.consumers import RequestConsumer

CHANGED = b"data: changed\n\n"
# A script cannot see SSE comments, and must be able to distinguish an idle stream from a broken one.
ALIVE = b"data: alive\n\n"
SALT = "harness.live"


def is_scripted(request: HttpRequest) -> bool:
    """Whether `admin.js` sent this, from a page that is already open."""
    return "X-Harness-Script" in request.headers


def live_page(
    request: HttpRequest, template: str, context: dict[str, Any], topics: Sequence[str], pause_seconds: float = 0.25
) -> HttpResponse:
    """Render a template that extends `layout`. It is refreshed at most once in `pause_seconds`."""
    ticket = signing.Signer(salt=SALT).sign_object([request.user.pk, topics, pause_seconds])
    live = {
        "layout": "harness/content.html" if is_scripted(request) else "harness/page.html",
        "live_url": f"/admin/live?{urlencode({'ticket': ticket})}" if topics else "",
        "quiet_seconds": config.sse_keepalive_seconds + pause_seconds,
    }
    return TemplateResponse(request, template, context | live)


def _staff_id(cookies: str) -> object:
    request = HttpRequest()
    request.session = SessionStore(parse_cookie(cookies).get(settings.SESSION_COOKIE_NAME))
    user = auth.get_user(request)
    return user.pk if user.is_staff else None


class LiveConsumer(RequestConsumer):
    """The ticket proves that a view let this user see the page. Each refresh is checked by that view again."""

    async def handle(self, body: bytes) -> None:
        ticket = parse_qs(self.scope["query_string"].decode("latin-1")).get("ticket", [""])[0]
        try:
            user_id, topics, pause_seconds = signing.Signer(salt=SALT).unsign_object(ticket)
        except signing.BadSignature:
            raise Forbidden("This stream is for the admin's pages. Load the page again.") from None
        if await db(_staff_id, self.headers.get(b"cookie", b"").decode("latin-1")) != user_id:
            raise Forbidden("Sign in to the admin again.")
        with self.counted_as_stream(), bus.listen(*topics) as listener:
            # Something may have changed between the page and this request.
            await self.start_events(first=CHANGED)
            while True:
                await asyncio.sleep(pause_seconds)
                woken = await listener.wait(config.sse_keepalive_seconds)
                await self.send_body(CHANGED if woken else ALIVE, more_body=True)
