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
from django.core.cache.backends.filebased import FileBasedCache

from harness_site import home, outbound
from harness_site.auth.caller import Caller
from harness_site.config import config
from harness_site.db import db
from harness_site.errors import Forbidden, HarnessError, Unavailable
from harness_site.outbound import Route
from runs.models import Workspace
from runs.policy.hosts import Destination
from runs.toolkit.tool import Call
from runs.worker.supervisor import failure_log
from runs.workspace.sandbox.environment import command_environment
from runs.workspace.sandbox.network.package_tools import (
    TOOLS,
    PackageTool,
    answer_key,
    indexes_of,
    trusted_variables,
)
from runs.workspace.workspaces import workspace_default, workspace_extras

KEEP_SECONDS = 3600
STORE_SECONDS = 24 * 3600
PRELOAD_AFTER_SECONDS = 10
"""Counted from a session's first command, so that a short run does not start the tools."""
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
    """The tools named in the command `hint` are asked first, so `pip install` need not wait for all the others."""
    variables, writable = await _variables_and_folders(caller)
    named = [tool for tool in TOOLS if tool.is_named_in(hint)]

    async def has(tool: PackageTool) -> bool:
        if tool not in named and not await asyncio.to_thread(tool.is_used_in, caller.workspace or "/"):
            return False
        indexes = await _indexes(tool, variables, writable)
        if destination in indexes.values():
            return True
        # Only an index that is written as a private address may send downloads to one.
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


class Preloader:
    """Asks the tools in the background, so that a connection need not wait for them. Kept in `Session.state`."""

    def __init__(self) -> None:
        self._task: asyncio.Task[None] | None = None

    def start(self, call: Call) -> None:
        if not self._task:
            self._task = asyncio.create_task(self._load(call.caller))
            self._task.add_done_callback(failure_log)
            call.session.exits.callback(self._task.cancel)

    async def _load(self, caller: Caller) -> None:
        await asyncio.sleep(PRELOAD_AFTER_SECONDS)
        variables, writable = await _variables_and_folders(caller)
        for tool in TOOLS:
            if await asyncio.to_thread(tool.is_used_in, caller.workspace or "/"):
                await _indexes(tool, variables, writable)


async def _variables_and_folders(caller: Caller) -> tuple[dict[str, str], list[str]]:
    """The variables that the tools get, and `writable_folders`."""
    writable = await writable_folders(caller)
    given = command_environment(confined=False) | (await workspace_extras(caller)).variables
    return await asyncio.to_thread(trusted_variables, given, writable), writable


async def writable_folders(caller: Caller) -> list[str]:
    """Where the sandbox of this run, or of another, can write."""
    registered = await db(lambda: list(Workspace.objects.values_list("path", "write_paths")))
    folders = [caller.workspace, caller.origin, str(config.home), str(workspace_default())]
    folders += (line.strip() for row in registered for text in row for line in text.splitlines())
    return [os.path.realpath(os.path.expanduser(folder)) for folder in folders if folder]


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


async def _indexes(tool: PackageTool, variables: dict[str, str], writable: Sequence[str]) -> Found:
    key = await asyncio.to_thread(answer_key, tool, variables, writable)
    return await _once(key, partial(asyncio.to_thread, _stored_or_asked, key, tool, variables, writable))


def _stored_or_asked(key: str, tool: PackageTool, variables: dict[str, str], writable: Sequence[str]) -> Found:
    """The answer is stored in the home, for other processes and for after a restart."""
    stored = FileBasedCache(str(home.path("indexes")), {"TIMEOUT": STORE_SECONDS})
    if not (urls := stored.get(key, [])):
        for text in indexes_of(tool, variables, writable):
            with suppress(HarnessError):
                url = outbound.parse_url(text).copy_with(userinfo=b"")  # A command has no login for it either.
                urls.append(str(url).rstrip("/"))
        if urls:
            with suppress(OSError):
                stored.set(key, urls)
    found = {}
    for url_text in urls:
        with suppress(HarnessError):
            found[url_text] = Destination.of_url(url_text)
    return found


async def _download_hosts(kind: str, index: str) -> Found:
    """Begin one download as the tool would, and return each host that it is redirected through."""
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
    hosts = len(probe.visited) + 1
    with suppress(HarnessError):
        reply = await probe.get(download, max_bytes=1)
        if reply.status == 200 and reply.media_type != "text/html":  # Not a redirect to a page for signing in.
            hosts = len(probe.visited)
    return {str(each): each for each in probe.visited[:hosts]}


class _Probe:
    def __init__(self, index: Destination) -> None:
        self.visited: list[Destination] = []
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
        self.visited.append(destination)
        if proxy and not destination.is_private:
            return Route(proxy, [host])
        if not addresses:
            raise Unavailable(f"Cannot find the host {host}.")
        return Route(None, list(map(str, addresses)))
