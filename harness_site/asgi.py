"""Routes. Streams and MCP are consumers; all else is Django's. Serve this with `serve`, which also executes runs."""

import os
import re

import django

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "harness_site.settings")
django.setup()

from harness_site.serving.consumers import HealthConsumer, Message, Receive, RequestConsumer, Send  # noqa: E402
from harness_site.serving.web import DjangoConsumer  # noqa: E402
from harness_site.text import clean  # noqa: E402
from harness_site.ui.live import LiveConsumer  # noqa: E402
from mcp_gateway.server.consumer import McpConsumer  # noqa: E402
from runs.api.consumers import EventsConsumer, StatusConsumer  # noqa: E402

ROUTES: list[tuple[re.Pattern[str], type[RequestConsumer]]] = [
    (re.compile(r"/mcp(/gateway|/all)?/?"), McpConsumer),
    (re.compile(r"/v1/runs/(?P<run_id>[^/]+)/events"), EventsConsumer),
    (re.compile(r"/v1/runs/(?P<run_id>[^/]+)/status"), StatusConsumer),
    (re.compile(r"/admin/live"), LiveConsumer),
    (re.compile(r"/healthz"), HealthConsumer),
    (re.compile(r".*", re.DOTALL), DjangoConsumer),
]


async def application(scope: Message, receive: Receive, send: Send) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close"})
    elif scope["type"] == "http":
        # PostgreSQL refuses even to look for a NUL.
        scope["path"], scope["query_string"] = clean(scope["path"]), scope["query_string"].replace(b"%00", b"%EF%BF%BD")
        for pattern, consumer in ROUTES:
            if match := pattern.fullmatch(scope["path"]):
                scope["url_route"] = {"kwargs": match.groupdict()}
                return await consumer()(scope, receive, send)
    return None
