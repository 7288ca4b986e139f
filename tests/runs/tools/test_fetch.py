import re

import pytest

from harness_site.errors import Forbidden, Invalid
from tests.support.file_tools import tools_in

pytestmark = pytest.mark.anyio

HTML = {"content-type": "text/html"}


@pytest.fixture
def use(tmp_path):
    return tools_in(tmp_path)


async def test_a_page_reads_as_markdown_with_links_that_can_be_followed(website, use):
    page = '<meta charset="latin-1"><script>x()</script><nav>Menu</nav><h1>Café</h1>'
    page += '<p><a href="b">a_b</a></p><pre>f(\n  1)'
    website.pages["/docs/a"] = (200, HTML, page.encode("latin-1"))
    result = await use("fetch", url=f"{website.url}/docs/a")
    assert (
        result.text == f"HTTP 200 {website.url}/docs/a\n\n# Café\n\n[a_b]({website.url}/docs/b)\n\n```\nf(\n  1)\n```"
    )


async def test_a_page_of_unclosed_tags_is_still_read(website, use):
    website.pages["/"] = (200, HTML, b"<div>" * 2000 + b"deep")
    assert (await use("fetch", url=website.url)).text.endswith("deep")


async def test_a_page_with_too_many_tags_says_where_it_was_cut(website, use, monkeypatch):
    monkeypatch.setattr("runs.tools.fetch.MAX_TAGS", 3)
    website.pages["/"] = (200, HTML, b"<p>one</p><p>two</p>")
    assert "one\n[Only the first 10 bytes" in (await use("fetch", url=website.url)).text


async def test_a_long_text_comes_in_pages_from_one_request(website, use):
    website.pages["/"] = (200, {}, (text := "".join(f"é {number}\n" for number in range(5000))).encode())
    seen, offset = "", 0
    while offset != "":
        page, _, note = (await use("fetch", url=website.url, offset=offset)).text.partition("\n\n")[2].partition("\n[")
        seen, offset = seen + page, note and int(re.search(r"offset=(\d+)", note)[1])
    assert (seen, len(website.requests)) == (text, 1)


async def test_an_error_status_fails_with_its_page(website, use):
    result = await use("fetch", url=f"{website.url}/gone")

    assert (result.failed, result.text) == (True, f"HTTP 404 {website.url}/gone\n\nNo such page")


async def test_binary_content_is_refused(website, use):
    website.pages["/"] = (200, {"content-type": "application/zip"}, b"PK\0\0")

    with pytest.raises(Invalid, match="application/zip"):
        await use("fetch", url=website.url)


async def test_nothing_is_sent_when_the_network_is_denied(website, tmp_path):
    with pytest.raises(Forbidden, match="network is off"):
        await tools_in(tmp_path, network="deny")("fetch", url=website.url)
    assert website.requests == []
