"""Form fields that several admins use."""

import json
from collections.abc import Iterable
from typing import Any

from django import forms
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join
from unfold import widgets

from harness_site.errors import HarnessError
from harness_site.text import clean, json_decode
from harness_site.ui.markup import pretty


def posted_exactly(request: HttpRequest, name: str) -> str:
    """Text as it was typed. A browser sends each line end as CRLF."""
    return clean(request.POST.get(name, "")).replace("\r\n", "\n")


def posted(request: HttpRequest, name: str) -> str:
    return posted_exactly(request, name).strip()


def line_field(*, required: bool = False, example: str = "", **options: Any) -> forms.CharField:
    widget = widgets.UnfoldAdminTextInputWidget({"placeholder": example})
    return forms.CharField(required=required, widget=widget, **options)


def switch_field(**options: Any) -> forms.BooleanField:
    return forms.BooleanField(required=False, widget=widgets.UnfoldBooleanSwitchWidget, **options)


class TextField(forms.CharField):
    def __init__(self, *, rows: int, attrs: dict[str, str] | None = None, **options: Any) -> None:
        super().__init__(widget=widgets.UnfoldAdminTextareaWidget({"rows": rows, **(attrs or {})}), **options)

    def to_python(self, value: Any) -> Any:
        # A browser sends each line end as CRLF.
        return (super().to_python(value) or "").replace("\r\n", "\n")


class JsonField(TextField):
    """JSON in an editor. Left empty, it is `empty`."""

    def __init__(self, *, empty: Any, example: str = "", **options: Any) -> None:
        super().__init__(attrs={"class": "source", "spellcheck": "false", "placeholder": example}, **options)
        self.empty = empty

    def prepare_value(self, value: Any) -> str:
        return pretty(value) if value else ""

    def to_python(self, value: Any) -> Any:
        text = super().to_python(value)
        try:
            return json_decode(text) if text else self.empty
        except HarnessError as error:
            raise forms.ValidationError(_by_line(text) or error.message) from None


def _by_line(text: str) -> str:
    """Where the JSON is wrong. The faster parser gives only a byte's offset."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        return f"That is not valid JSON. {error.msg}, at line {error.lineno}, column {error.colno}."
    except (RecursionError, ValueError):
        pass
    return ""


class Suggesting(widgets.UnfoldAdminTextInputWidget):  # type: ignore[misc]
    """Free text, with a list to pick from."""

    suggestions: Iterable[str] = ()

    def render(self, name: str, value: Any, attrs: Any = None, renderer: Any = None) -> str:
        field = super().render(name, value, {**(attrs or {}), "list": f"{name}-list", "autocomplete": "off"}, renderer)
        options = format_html_join("", '<option value="{}">', [(each,) for each in self.suggestions])
        return format_html('{}<datalist id="{}-list">{}</datalist>', field, name, options)
