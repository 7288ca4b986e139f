"""Webhooks' deliveries."""

from typing import Any
from urllib.parse import urlsplit

import msgspec
from django.contrib import admin
from django.http import HttpRequest, HttpResponse

from harness_site.text import shorten
from harness_site.ui import markup
from harness_site.ui.base import RecordAdmin
from harness_site.ui.columns import moment_column, pill_column
from runs.admin.links import asker_link
from runs.models import Delivery, Run


def _shown(request: HttpRequest, url: str) -> str:
    """Without the login and the query, where services put keys. Some use the path, so only a superuser sees it."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path if request.user.is_superuser else '/…'}"


@admin.register(Delivery)
class DeliveryAdmin(RecordAdmin):
    about = "A run that has a webhook_url posts to it when it ends."
    list_display = ("delivery", "run_id", "state", "attempts", "created")
    state = pill_column("status")
    created = moment_column("created_at", "created")
    list_defer = ("body",)
    list_filter = ("status",)

    def list_prepare(self, request: HttpRequest, deliveries: Any) -> None:
        requests = dict(Run.objects.filter(id__in=[each.run_id for each in deliveries]).values_list("id", "request"))
        for delivery in deliveries:
            delivery.url = _shown(request, requests[delivery.run_id].webhook_url)

    def delivery(self, delivery: Any) -> str:
        return markup.two_lines(delivery.url, shorten(delivery.error, 200) or delivery.id)

    def show(self, request: HttpRequest, delivery: Delivery) -> HttpResponse:
        url, asker = _shown(request, delivery.run.request.webhook_url), asker_link(request, delivery.run_id)
        body = msgspec.json.format(delivery.body)
        return self.page(request, delivery, "runs/delivery.html", asker=asker, url=url, body=body)
