"""Prices. Conversations are shown with their runs, in `runs.admin`."""

from django.contrib import admin

from conversations.models import Price
from harness_site.ui.base import HarnessAdmin


@admin.register(Price)
class PriceAdmin(HarnessAdmin):
    list_display = ("model", "input_usd", "output_usd", "cache_read_usd", "cache_write_usd", "context_window")
    search_fields = ("model",)
    ordering = ("model",)
    about = "Harness knows the published prices. Add one for a model that it lacks, in dollars for a million tokens."
