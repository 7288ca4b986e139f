"""Variables in a step's arguments. They are replaced in parsed values, once, so no value can rewrite a plan."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from harness_site.config import config
from harness_site.errors import HarnessError, Invalid, TooLarge
from harness_site.text import json_decode, json_text, shorten

NAME = re.compile(r"[^\W\d][\w-]{0,63}")
_PATH = rf"{NAME.pattern}(?:\.[\w-]+)*"
_WHOLE = re.compile(rf"\$({_PATH})")
_INSIDE = re.compile(rf"\$\{{({_PATH})(\|shell)?\}}|\$\$?")


def map_strings(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    if isinstance(value, dict):
        return {key: map_strings(item, change) for key, item in value.items()}
    return value


def strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings(item)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json_text(value)


def escape(value: Any) -> Any:
    """Arguments whose value is exactly `value`, whatever dollar signs it has."""
    return map_strings(value, lambda text: text.replace("$", "$$"))


def unescape(arguments: Any) -> Any:
    return map_strings(arguments, lambda text: text.replace("$$", "$"))


def _root(path: str) -> str:
    return path.partition(".")[0]


def used(arguments: Any) -> list[str]:
    """The names of the variables in them."""
    found: list[str] = []
    for text in strings(arguments):
        found += [whole[1]] if (whole := _WHOLE.fullmatch(text)) else [path for path, _ in _INSIDE.findall(text)]
    return list(dict.fromkeys(_root(path) for path in found if path))


def lookup(path: str, variables: Mapping[str, Any]) -> Any:
    """The value of `name.field.0`."""
    value: Any = variables
    for field in path.split("."):
        if isinstance(value, str):
            try:
                value = json_decode(value)
            except HarnessError:
                raise Invalid(
                    f"${path} has no value: text that is not JSON has no fields.", code="bad_variable"
                ) from None
        if isinstance(value, dict) and field in value:
            value = value[field]
        elif isinstance(value, list) and field.isdecimal() and len(field) < 10 and int(field) < len(value):
            value = value[int(field)]
        else:
            raise Invalid(f"${path} has no value: {field!r} is not there, among {_parts(value)}.", code="bad_variable")
    return value


def _parts(value: Any) -> str:
    if isinstance(value, list):
        return f"{len(value)} items"
    return f"the fields {shorten(', '.join(value), 300)}" if isinstance(value, dict) and value else "no fields"


def substitute(arguments: Any, variables: Mapping[str, Any], *, partly: bool = False) -> Any:
    """With `partly`, unknown variables are kept, and the result can be substituted again."""
    room = config.max_body_bytes
    kept = escape if partly else lambda value: value

    def fetch(path: str) -> Any:
        nonlocal room
        value = lookup(path, variables)
        # Without a limit, each step could multiply the size of the previous step's result.
        if (room := room - len(as_text(value))) < 0:
            raise TooLarge(f"A step's variables may hold {config.max_body_bytes} bytes (HARNESS_MAX_BODY_BYTES).")
        return value

    def interpolate(found: re.Match[str]) -> Any:
        if not found[1]:
            return kept("$")
        if partly and _root(found[1]) not in variables:
            return found[0]
        text = as_text(fetch(found[1]))
        return kept(shlex.quote(text) if found[2] else text)

    def replace(text: str) -> Any:
        if not (whole := _WHOLE.fullmatch(text)):
            return _INSIDE.sub(interpolate, text)
        return text if partly and _root(whole[1]) not in variables else kept(fetch(whole[1]))

    return map_strings(arguments, replace)
