"""The package indexes that the user's own tools use, and the hosts to which those send downloads."""

import asyncio
import contextvars
import html
import os
import re
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from urllib.parse import urljoin

from cachetools import TTLCache

from harness_site import outbound
from harness_site.auth.caller import Caller
from harness_site.config import config
from harness_site.db import db
from harness_site.errors import Forbidden, HarnessError, Unavailable
from harness_site.outbound import Route
from runs.models import Workspace
from runs.policy.hosts import Destination
from runs.workspace.sandbox.environment import command_environment
from runs.workspace.sandbox.network.package_tools import (
    TOOLS,
    PackageTool,
    can_be_written,
    indexes_of,
    trusted_variables,
)
from runs.workspace.workspaces import workspace_default, workspace_extras

KEEP_SECONDS = 3600
RETRY_SECONDS = 30
PROBE_SECONDS = 15
PROBE_BYTES = 64 * 1024

_FILE_LINK = r"""href=["']?([^"'\s>]+\.(?:whl|tar\.gz|zip))"""
# For each kind of index: a page that any public one has, and the link to a download on it. Or the download itself.
_SAMPLES = {
    "python": ("/pip/", _FILE_LINK),
    "npm": ("/npm", r'"tarball":\s*"([^"]+)'),
    "cargo": ("/config.json", r'"dl":\s*"([^"{]+)'),
    "go": ("/golang.org/x/text/@v/v0.3.0.zip", ""),
    "maven": ("/junit/junit/4.12/junit-4.12.jar", ""),
    "conda": ("/repodata.json", ""),
}

Found = dict[str, Destination]
"""By URL."""

_known: TTLCache[Hashable, asyncio.Task[Found]] = TTLCache(256, ttl=KEEP_SECONDS)


async def is_index(caller: Caller, destination: Destination, *, hint: str) -> bool:
    """The tools that `hint`, a command, names are asked first, which spares `pip install` the start of all others."""
    writable = await writable_folders(caller)
    given = command_environment(confined=False) | (await workspace_extras(caller)).variables
    variables = await asyncio.to_thread(trusted_variables, given, writable)
    named = [tool for tool in TOOLS if tool.is_named_in(hint)]

    async def has(tool: PackageTool) -> bool:
        if (
            tool.only_for
            and tool not in named
            and not await asyncio.to_thread(tool.is_used_in, caller.workspace or "/")
        ):
            return False
        key = (tool, frozenset(variables.items()), tuple(_state_of(file, writable) for file in tool.files))
        indexes = await _once(key, partial(_ask_tool, tool, variables, writable))
        if destination in indexes.values():
            return True
        # Only an index that is written as a private address is believed to send downloads to one.
        urls = (url for url, index in indexes.items() if index.is_private or not destination.is_private)
        probes = (_once((tool.kind, url), partial(_download_hosts, tool.kind, url)) for url in urls)
        return any(destination in found.values() for found in await asyncio.gather(*probes))

    for tools in (named, [tool for tool in TOOLS if tool not in named]):
        answers = [asyncio.create_task(has(tool)) for tool in tools]
        try:
            for answer in asyncio.as_completed(answers):
                if await answer:
                    return True
        finally:
            for unwanted in answers:
                unwanted.cancel()
    return False


async def writable_folders(caller: Caller) -> list[str]:
    """Where the sandbox of this run, or of another, can write."""
    registered = await db(lambda: list(Workspace.objects.values_list("path", "write_paths")))
    folders = [caller.workspace, caller.origin, str(config.home), str(workspace_default())]
    folders += (line.strip() for row in registered for text in row for line in text.splitlines())
    return [os.path.realpath(os.path.expanduser(folder)) for folder in folders if folder]


def _state_of(file: str, writable: Sequence[str]) -> Hashable:
    with suppress(OSError):
        return file, os.stat(file).st_mtime_ns, can_be_written(file, writable)
    return None


async def _once(key: Hashable, find: Callable[[], Awaitable[Found]]) -> Found:
    loop = asyncio.get_running_loop()

    async def remembered() -> Found:
        try:
            return await find()
        except Unavailable:
            loop.call_later(RETRY_SECONDS, _known.pop, key, None)
            return {}

    if not (task := _known.get(key)) or task.cancelled():
        task = _known[key] = loop.create_task(remembered(), context=contextvars.Context())
    return await asyncio.shield(task)


async def _ask_tool(tool: PackageTool, variables: dict[str, str], writable: Sequence[str]) -> Found:
    found = {}
    for text in await asyncio.to_thread(indexes_of, tool, variables, writable):
        with suppress(HarnessError):
            url = outbound.parse_url(text).copy_with(userinfo=b"")  # A command has no login for it either.
            found[str(url).rstrip("/")] = Destination.of_url(text)
    return found


async def _download_hosts(kind: str, index: str) -> Found:
    """Begin one download as the tool would, and note each host on the way."""
    probe, (path, link_pattern) = _Probe(Destination.of_url(index)), _SAMPLES[kind]
    download = index + path
    if link_pattern:
        link = await probe.link(download, link_pattern)
        if not link and kind == "python":  # An index of a company's own packages, or a page of links to files.
            link = await probe.link(f"{index}/", _FILE_LINK)
            if not link and (project := await probe.link(f"{index}/", r"""<a [^>]*href=["']?([^"'\s>]+)""")):
                link = await probe.link(project, _FILE_LINK)
        if not link:
            return {}
        download = f"{link.rstrip('/')}/cfg-if/1.0.0/download" if kind == "cargo" else link
    hosts = len(probe.passed) + 1
    with suppress(HarnessError):
        reply = await probe.get(download, max_bytes=1)
        if reply.status == 200 and reply.media_type != "text/html":  # Not a redirect to a page for signing in.
            hosts = len(probe.passed)
    return {str(each): each for each in probe.passed[:hosts]}


class _Probe:
    def __init__(self, index: Destination) -> None:
        self.passed: list[Destination] = []
        self._index = index
        self._is_private = False

    async def link(self, url: str, pattern: str) -> str:
        with suppress(Forbidden, ValueError):
            reply = await self.get(url, max_bytes=PROBE_BYTES)
            if reply.status == 429 or reply.status >= 500:
                raise Unavailable(f"{url} answered {reply.status}.")
            if reply.status == 200 and (found := re.search(pattern, reply.text)):
                return urljoin(reply.url, html.unescape(found[1]))
        return ""

    async def get(self, url: str, *, max_bytes: int) -> outbound.Reply:
        headers = {"accept": "text/html, application/json;q=0.9, */*;q=0.8"}
        return await outbound.request(
            "GET", url, headers=headers, timeout_seconds=PROBE_SECONDS, max_bytes=max_bytes, router=self._route
        )

    async def _route(self, scheme: str, host: str, port: int) -> Route:
        destination, proxy = Destination.of(host, port), outbound.proxy_for(scheme, host, port)
        addresses = []
        with suppress(Unavailable, TimeoutError):
            addresses = await asyncio.wait_for(outbound.resolve(host, port), outbound.CONNECT_SECONDS)
        is_private = not all(map(outbound.is_public, addresses))
        self._is_private |= is_private and destination == self._index
        if is_private and not self._is_private:
            raise Forbidden("Only an index on a private network may send downloads to a private address.")
        self.passed.append(destination)
        if proxy and not destination.is_private:
            return Route(proxy, [host])
        if not addresses:
            raise Unavailable(f"Cannot find the host {host}.")
        return Route(None, list(map(str, addresses)))
