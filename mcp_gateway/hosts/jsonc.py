"""JSON with comments and trailing commas."""

import json
import re
from typing import Any

STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"'
COMMENT = re.compile(rf"{STRING}|(//[^\r\n]*|/\*.*?\*/)", re.DOTALL)
TRAILING_COMMA = re.compile(rf"{STRING}|(,)(?=\s*[\]}}])")


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    """Spaces for what the pattern finds outside strings, so that all else keeps its offset and its line."""
    return pattern.sub(lambda found: re.sub(r"[^\r\n]", " ", found[0]) if found[1] else found[0], text)


def loads(text: str) -> Any:
    """A text with nothing in it but comments is an empty object, as it is to the hosts."""
    plain = _blanked(TRAILING_COMMA, _blanked(COMMENT, text))
    return json.loads(plain) if plain.strip() else {}
