"""Prices. Conversations are shown with their runs, in `runs.admin`."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest

from conversations.models import Price
from conversations.own_prices import price_set
from harness_site.db import lock_name, transaction
from harness_site.ui.base import HarnessAdmin


@admin.register(Price)
class PriceAdmin(HarnessAdmin):
    list_display = ("model", "input_usd", "output_usd", "cache_read_usd", "cache_write_usd", "context_window")
    search_fields = ("model",)
    ordering = ("model",)
    about = "Harness knows the published prices. Add one for a model that it lacks, in dollars for a million tokens."

    @transaction()
    def store(self, request: HttpRequest, form: Any) -> Price:
        lock_name("prices")
        Price.objects.filter(id=form.instance.id).update(model=form.cleaned_data["model"])  # It may be renamed.
        return price_set(**form.cleaned_data)
