"""Diffs, and a call's arguments, as a reviewer reads them."""

import difflib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from html import escape
from typing import Any

from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString, mark_safe

from harness_site.text import printable
from harness_site.ui.markup import pretty
from runs.workspace.changes.patches import COMMENT

TONES = {"+": "good", "-": "bad", "@": "busy", "*": "busy"}
# Comparing takes quadratic time at worst.
MAX_COMPARED_LINES = 300

_HUNK = re.compile(r"@@ -(\d+)(?:,\d+)? \+(\d+)")
_FILE = re.compile(r'diff --git "?a/(.*?)"? "?b/\1"?')


def _line(line: str, numbers: str = "") -> str:
    sign, text = (line[0], line[1:]) if line.startswith(("+", "-", " ")) else (" ", line)
    attribute = f' data-lines="{numbers}"' if numbers else ""
    return f'<div class="{TONES.get(line[:1], "")}"{attribute}><b>{sign}</b>{escape(printable(text))}</div>'


def _block(lines: Iterable[str]) -> SafeString:
    return mark_safe(f'<div class="diff">{"".join(lines)}</div>')


@dataclass
class FileDiff:
    path: str
    lines: list[str] = field(default_factory=list)
    added: int = 0
    removed: int = 0

    @property
    def html(self) -> SafeString:
        return _block(self.lines)


def diff_files(patch: str) -> list[FileDiff]:
    """Git's patch, by file, with line numbers. A page of it may begin in the middle of a file."""
    files, old, new, in_header = [FileDiff("")], 0, 0, False
    for line in patch.removesuffix("\n").split("\n") if patch else ():
        file = files[-1]
        if line.startswith("diff --git "):
            files.append(FileDiff(named[1] if (named := _FILE.fullmatch(line)) else line))
            in_header = True
        elif hunk := _HUNK.match(line):
            old, new, in_header = int(hunk[1]), int(hunk[2]), False
            file.lines.append(_line(line, " "))
        elif in_header:
            if line.startswith(COMMENT):  # How a file reads whose patch is in binary form.
                file.lines.append(_line(line.removeprefix(COMMENT)))
                file.added += line.startswith(f"{COMMENT}+")
                file.removed += line.startswith(f"{COMMENT}-")
            elif line.startswith(("Binary ", "old mode", "new mode")):
                file.lines.append(_line(line))
        else:
            in_old, in_new = line.startswith((" ", "-")), line.startswith((" ", "+"))
            numbers = f"{old if in_old else '':>5} {new if in_new else '':>5}" if file.path else ""
            file.lines.append(_line(line.removesuffix("\r"), numbers))
            old, new = old + in_old, new + in_new
            file.added += in_new and not in_old
            file.removed += in_old and not in_new
    return [file for file in files if file.path or file.lines]


def _replacement(old: str, new: str) -> list[str]:
    before, after = old.split("\n"), new.split("\n")
    if len(before) + len(after) > MAX_COMPARED_LINES or old == new:
        return [f"-{line}" for line in before] + [f"+{line}" for line in after]
    return list(difflib.unified_diff(before, after, n=MAX_COMPARED_LINES))[3:]


def arguments_html(tool: str, arguments: Any) -> SafeString:
    """Every argument, whole, with characters that could hide a part of it spelled out."""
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
