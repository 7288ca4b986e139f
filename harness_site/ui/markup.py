"""Values as HTML. Whatever a model, a tool or a user wrote stays text."""

from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
from django.contrib.admin.utils import quote, unquote
from django.db import models
from django.urls import reverse
from django.utils.html import escape, format_html
from django.utils.safestring import SafeString, mark_safe

from harness_site.text import json_text

TONES = {
    "good": ("completed", "approved", "granted", "delivered", "live", "added", "applied", "safe", "on"),
    "busy": ("running", "caution"),
    "wait": ("waiting_for_user", "waiting_for_approval", "pending", "consent_pending", "sensitive", "needs_sign_in"),
    "bad": ("failed", "denied", "refused", "dangerous", "deleted", "down"),
}
LABELS = {
    "waiting_for_user": "has a question",
    "waiting_for_approval": "needs approval",
    "consent_pending": "needs approval",
    "needs_sign_in": "needs sign-in",
}


def pretty(value: Any) -> str:
    """A string as it is, and anything else as indented JSON."""
    return value if isinstance(value, str) else msgspec.json.format(json_text(value))


def pill(state: str, label: str = "") -> SafeString:
    tone = next((tone for tone, states in TONES.items() if state in states), "plain")
    return format_html('<span class="pill {}">{}</span>', tone, label or LABELS.get(state) or state.replace("_", " "))


def app_pill(status: str) -> SafeString:
    """A running app is green, unlike a running run."""
    return pill("on", status) if status == "running" else pill(status)


def folder_name(folder: str | Path) -> str:
    return f"~/{Path(folder).relative_to(Path.home())}" if Path(folder).is_relative_to(Path.home()) else str(folder)


def path(value: str) -> SafeString:
    """A long path wraps after a slash."""
    return mark_safe(escape(value).replace("/", "/<wbr>"))


def web_link(address: str) -> str:
    """The address comes from another program, so only http and https become links."""
    if not address.startswith(("https://", "http://")):
        return address
    return format_html('<a class="link" href="{0}" rel="noopener noreferrer">{0}</a>', address)


def moment(value: datetime | None) -> str:
    """`admin.js` shows the time relative to now, and a future time also in the reader's time zone."""
    if not value:
        return "-"
    return format_html('<time datetime="{}">{}</time>', value.isoformat(), value.strftime("%Y-%m-%d %H:%M UTC"))


def usd(value: float | None) -> str:
    if value is None:
        return "-"
    if value >= 0.1 or not value:
        return f"${value:,.2f}"
    return f"${value:.4f}" if value >= 0.0001 else "<$0.0001"


def quantity(value: int) -> str:
    if value >= 999_950:
        return f"{value / 1e6:.1f}M"
    return f"{value / 1e3:.1f}k" if value >= 1000 else str(value)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def duration(milliseconds: float) -> str:
    minutes, seconds = divmod(round(milliseconds / 1000), 60)
    if minutes:
        return f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min {seconds} s"
    return f"{milliseconds / 1000:.1f} s" if milliseconds >= 1000 else f"{milliseconds:.0f} ms"


def url_of(model: models.Model | type[models.Model], view: str = "change", pk: object = None) -> str:
    """The address of one of an object's admin views. An id is escaped only if Django would misread it."""
    name = str(model.pk if pk is None else pk)
    opts = model._meta
    is_plain = unquote(name) == name
    return reverse(f"admin:{opts.app_label}_{opts.model_name}_{view}", args=[name if is_plain else quote(name)])


def two_lines(first: object, second: object) -> SafeString:
    """A list's cell: a name, and a detail under it."""
    return format_html('<span class="cell"><span>{}</span><small>{}</small></span>', first, second)


def icon(name: str) -> SafeString:
    return format_html('<span class="material-symbols-outlined" aria-hidden="true">{}</span>', name)
