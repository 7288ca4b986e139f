"""Webhooks' deliveries."""

from django.contrib import admin
from django.http import HttpRequest, HttpResponse

from harness_site.text import shorten
from harness_site.ui import markup
from harness_site.ui.base import RecordAdmin
from harness_site.ui.columns import moment_column, pill_column
from runs.admin.consent import asker_link
from runs.models import Delivery


@admin.register(Delivery)
class DeliveryAdmin(RecordAdmin):
    about = "A run that has a webhook_url announces its end there."
    list_display = ("delivery", "state", "attempts", "created")
    state = pill_column("status")
    created = moment_column("created_at", "created")
    list_defer = ("body",)
    list_filter = ("status",)

    def delivery(self, delivery: Delivery) -> str:
        return markup.two_lines(delivery.run_id, shorten(delivery.error, 200) or delivery.id)

    def show(self, request: HttpRequest, delivery: Delivery) -> HttpResponse:
        return self.page(request, delivery, "runs/delivery.html", asker=asker_link(delivery.run_id))
