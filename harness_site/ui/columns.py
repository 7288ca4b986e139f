"""Columns that many lists have."""

from typing import Any

from django.contrib import admin

from harness_site.ui import markup


def pill_column(field: str) -> Any:
    return admin.display(description=field)(lambda self, row: markup.pill(getattr(row, field)))


def moment_column(field: str, title: str) -> Any:
    return admin.display(description=title)(lambda self, row: markup.moment(getattr(row, field)))
