"""`fetch`: a web page as text that a model can read, a page at a time."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Annotated
from urllib.parse import urljoin

from msgspec import Meta

from harness_site import outbound
from harness_site.errors import Invalid
from harness_site.text import clean
from runs.toolkit import images, registry, truncate
from runs.toolkit.tool import Args, Call, Result, Tier
from runs.workspace import textfile
from runs.workspace.sandbox.network.reach import router_for

MAX_TAGS = 60_000
"""Converting takes seconds beyond this."""

_HTML = ("text/html", "application/xhtml+xml")
_ACCEPT = "text/markdown, text/html;q=0.9, */*;q=0.8"
_NOT_CONTENT = ("script", "style", "noscript", "template", "svg", "iframe", "nav")
# Several conversions at once would take all of the shared threads, and slow the event loop several times over.
_converting = ThreadPoolExecutor(1, thread_name_prefix="fetch")


class FetchArgs(Args):
    url: str
    offset: Annotated[int, Meta(ge=0)] = 0


class _LastLongText:
    """The last text that did not fit, so that its pages agree with each other and cost one request."""

    url = heading = text = ""


@registry.tool(
    tier=Tier.DANGEROUS,
    tags=("web", "http"),
    workspace=True,
    read_only=True,
    description="GET a URL. HTML comes back as Markdown, in parts.",
)
async def fetch(call: Call, args: FetchArgs) -> Result:
    router = router_for(call, args.url)
    last, failed = call.session.state(_LastLongText), False
    if args.offset and last.url == args.url:
        heading, text = last.heading, last.text
    else:
        reply = await outbound.request("GET", args.url, headers={"accept": _ACCEPT}, router=router)
        heading, failed = clean(f"HTTP {reply.status} {reply.url[:500]}"), reply.status >= 400
        if images.is_image(reply.body):
            description, block = await asyncio.to_thread(images.image_block, reply.body)
            return Result(f"{heading}\n{description}.", blocks=(block,), failed=failed)
        if reply.media_type in _HTML and (rest := reply.body.split(b"<", MAX_TAGS)[MAX_TAGS:]):
            reply = replace(reply, body=reply.body[: -len(rest[0]) - 1], cut=True)
        text = await asyncio.get_running_loop().run_in_executor(_converting, _readable, reply)
        if reply.cut:
            text += f"\n[Only the first {len(reply.body):,} bytes were read. A shell command can download it all.]"
    if args.offset > len(text):
        raise Invalid(f"The text has {len(text):,} characters, so offset {args.offset} is past its end.")
    page = truncate.head(text[args.offset : args.offset + truncate.MAX_BYTES + 1]).text
    if (end := args.offset + len(page)) < len(text):
        last.url, last.heading, last.text = args.url, heading, text
        page += f"\n[{len(text) - end:,} more characters. Continue with offset={end}.]"
    return Result(f"{heading}\n\n{page}", failed=failed)


def _readable(reply: outbound.Reply) -> str:
    if textfile.is_binary(reply.body) or reply.media_type == "application/pdf":
        raise Invalid(f"That is not text but {reply.media_type or 'binary'}. Download it with a shell command.")
    if reply.media_type not in _HTML:
        return reply.text
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    # If given bytes, the parser uses the page's own <meta charset>.
    declared = "charset" in reply.headers["content-type"].lower()
    page = BeautifulSoup(reply.text if declared else reply.body, "html.parser")
    for element in page.find_all(_NOT_CONTENT):
        element.extract()
    for link in page.find_all("a", href=True):
        with suppress(ValueError):
            link["href"] = urljoin(reply.url, str(link["href"]))
    for image in page.find_all("img", src=re.compile("^data:")):
        image["src"] = ""
    converter = MarkdownConverter(heading_style="atx", escape_underscores=False, escape_asterisks=False)
    try:
        return clean(converter.convert_soup(page)).strip()
    except RecursionError:  # Tags that are never closed nest without end.
        return clean(page.get_text("\n", strip=True))
