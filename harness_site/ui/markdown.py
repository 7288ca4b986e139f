"""A message's Markdown as HTML, in bounded time. What would take longer is shown as it was written."""

import functools
import time
from contextlib import suppress
from typing import Any

from django.utils.html import format_html
from django.utils.safestring import SafeString

MAX_CHARACTERS = 40_000
# Prose of that length takes less time. But short table rows are padded, so a few kilobytes can make a million cells.
MAX_CPU_SECONDS = 0.1


def markdown(text: str) -> SafeString:
    if len(text) <= MAX_CHARACTERS:
        with suppress(TimeoutError):
            return SafeString(_parser().render(text, {"deadline": time.thread_time() + MAX_CPU_SECONDS}))
    return format_html('<pre class="code">{}</pre>', text)


@functools.cache
def _parser() -> Any:
    from markdown_it import MarkdownIt

    # This preset escapes HTML and refuses script URLs. An image becomes a link, so reading a page fetches nothing.
    # Links by reference are off too, since each use repeats the URL and a short text can become megabytes.
    parser = MarkdownIt("js-default", {"breaks": True, "maxNesting": 20}).disable(["image", "reference"])
    parser.add_render_rule("link_open", _link_open)
    # With `alt`, it is also tried at each line of a paragraph, a list, a quotation or a table.
    parser.block.ruler.before("table", "deadline", _deadline_check, {"alt": ["paragraph", "list", "blockquote"]})
    parser.inline.ruler.before("text", "deadline", _deadline_check)
    return parser


def _deadline_check(state: Any, *_: object) -> bool:
    """A rule that never matches."""
    if time.thread_time() > state.env["deadline"]:
        raise TimeoutError
    return False


def _link_open(renderer: Any, tokens: Any, index: int, *args: Any) -> Any:
    tokens[index].attrs.update(rel="noopener noreferrer", target="_blank")
    return renderer.renderToken(tokens, index, *args)
