"""Launch an entry as a desktop host does, from `/` with almost no environment, and use it once. Slow to import."""

import asyncio
import tempfile
from typing import TextIO

from mcp.client.session import ClientSession
from mcp.client.stdio import StdioServerParameters, stdio_client

from harness_site.daemon_start import START_SECONDS
from harness_site.errors import Unavailable
from mcp_gateway.apps.app import Failure
from mcp_gateway.apps.failures import failure_of
from mcp_gateway.apps.link import CLIENT
from mcp_gateway.hosts.entry import Entry

ANSWER_SECONDS = START_SECONDS + 5
DESKTOP_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"


async def entry_probe(entry: Entry, *, call: bool) -> int:
    """How many tools it offers. With `call`, one of them must also get an answer from the daemon."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                return await _use(entry, log, call=call)
        except TimeoutError:
            raise Unavailable(f"{entry.command} did not answer within {ANSWER_SECONDS} s.") from None
        except (OSError, ValueError) as error:
            raise Unavailable(f"{entry.command} cannot be launched: {getattr(error, 'strerror', error)}.") from None
        except ExceptionGroup as errors:
            if (failure := failure_of(errors)).code == "call_failed":
                raise Unavailable(failure.reason, code=failure.code) from None
            log.seek(0)
            last_line = log.read().strip().rpartition("\n")[2]
            raise Unavailable(f"{entry.command} did not answer in MCP: {failure.reason}. {last_line}".strip()) from None


async def _use(entry: Entry, log: TextIO, *, call: bool) -> int:
    received: list[object] = []

    async def record(message: object) -> None:
        received.append(message)

    env = {"PATH": DESKTOP_PATH} | entry.env  # The SDK adds HOME, USER and a few more, as hosts do.
    async with (
        stdio_client(StdioServerParameters(command=entry.command, args=entry.args, env=env, cwd="/"), log) as streams,
        ClientSession(*streams, client_info=CLIENT, message_handler=record) as session,
    ):
        await session.initialize()
        tools = [tool.name for tool in (await session.list_tools()).tools]
        if any(isinstance(message, Exception) for message in received):
            raise Failure("invalid_response", "it printed other text on stdout")
        # The bridge lists its tools even when it cannot reach the daemon.
        name = next((name for name in ("list_runs", "wh_discover") if name in tools), None)
        if call and name and (result := await session.call_tool(name, {"limit": 1})).is_error:
            raise Failure("call_failed", result.structured_content["error"]["message"])
    return len(tools)
