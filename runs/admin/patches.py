"""A call's arguments, as a reviewer reads them."""

import difflib
import json
from collections.abc import Iterable
from html import escape
from typing import Any

from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString, mark_safe

from harness_site.text import printable
from harness_site.ui.markup import pretty

TONES = {"+": "good", "-": "bad", "@": "busy", "*": "busy"}
# Comparing takes quadratic time at worst.
MAX_COMPARED_LINES = 300


def _line(line: str) -> str:
    sign, text = (line[0], line[1:]) if line.startswith(("+", "-", " ")) else (" ", line)
    return f'<div class="{TONES.get(line[:1], "")}"><b>{sign}</b>{escape(printable(text))}</div>'


def _block(lines: Iterable[str]) -> SafeString:
    return mark_safe(f'<div class="diff">{"".join(lines)}</div>')


def _replacement(old: str, new: str) -> list[str]:
    before, after = old.split("\n"), new.split("\n")
    if len(before) + len(after) > MAX_COMPARED_LINES or old == new:
        return [f"-{line}" for line in before] + [f"+{line}" for line in after]
    return list(difflib.unified_diff(before, after, n=MAX_COMPARED_LINES))[3:]


def arguments_html(tool: str, arguments: Any) -> SafeString:
    """Every argument, whole, with control and direction characters shown as escapes."""
    if not isinstance(arguments, dict):
        return _code(pretty(arguments))
    rest, body = dict(arguments), mark_safe("")
    match tool.removeprefix("harness."), arguments:
        case "bash", {"command": str()}:
            body = _code(rest.pop("command"))
        case "edit", {"old_text": str(), "new_text": str()}:
            body = _block(map(_line, _replacement(rest.pop("old_text"), rest.pop("new_text"))))
        case "write", {"content": str()}:
            body = _block(_line(f"+{line}") for line in rest.pop("content").removesuffix("\n").split("\n"))
        case "apply_patch", {"patch": str()}:
            body = _block(map(_line, rest.pop("patch").split("\n")))
    return format_html_join("", "{}", [(_argument(name, value),) for name, value in rest.items()]) + body


def _argument(name: str, value: Any) -> SafeString:
    name, text = printable(name), value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) > 100:
        text = pretty(value)
    if "\n" in text:
        return format_html('<div class="argument">{}</div>{}', name, _code(text))
    return format_html('<div class="argument">{} <code>{}</code></div>', name, printable(text) or '""')


def _code(text: str) -> SafeString:
    return format_html('<pre class="code">\n{}</pre>', printable(text))
