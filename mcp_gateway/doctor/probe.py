"""Launch an entry as a desktop host does, from `/` with almost no environment, and use it once."""

import asyncio
import os
import signal
import tempfile
from contextlib import suppress
from typing import Any

import msgspec

from harness_site.config import config
from harness_site.daemon_start import START_SECONDS
from harness_site.errors import Unavailable
from mcp_gateway.hosts.entry import Entry

ANSWER_SECONDS = START_SECONDS + 5
EXIT_SECONDS = 5
DESKTOP_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "doctor", "version": "1"}}


class _Response(msgspec.Struct):
    id: Any = None
    result: dict[str, Any] | None = None
    error: dict[str, Any] = {}


async def entry_probe(entry: Entry, *, call: bool = True) -> int:
    """How many tools it offers. With `call`, one of them must also get an answer from the daemon."""
    given = {name: os.environ[name] for name in ("HOME", "USER", "LOGNAME") if name in os.environ}
    with tempfile.TemporaryFile() as log:
        try:
            process = await asyncio.create_subprocess_exec(
                entry.command,
                *entry.args,
                cwd="/",
                env=given | {"PATH": DESKTOP_PATH} | entry.env,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                limit=config.max_body_bytes,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise Unavailable(f"{entry.command} cannot be launched: {getattr(error, 'strerror', error)}.") from None
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                return await _use(process, call=call)
        except TimeoutError:
            raise Unavailable(f"{entry.command} did not answer within {ANSWER_SECONDS} s.") from None
        except (ValueError, KeyError, msgspec.DecodeError):
            log.seek(0)
            last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise Unavailable(f"{entry.command} did not answer in MCP. {last_line}".strip()) from None
        finally:
            await _end(process)


async def _use(process: asyncio.subprocess.Process, *, call: bool) -> int:
    def send(**message: Any) -> None:
        assert process.stdin
        process.stdin.write(msgspec.json.encode({"jsonrpc": "2.0", **message}) + b"\n")

    async def ask(method: str, **params: Any) -> dict[str, Any]:
        assert process.stdout
        send(id=method, method=method, params=params)
        while (response := msgspec.json.decode(await process.stdout.readline(), type=_Response)).id != method:
            pass
        if response.result is None:
            raise Unavailable(f"It refused {method}: {response.error['message']}")
        return response.result

    await ask("initialize", **HELLO)
    send(method="notifications/initialized")
    tools = [tool["name"] for tool in (await ask("tools/list"))["tools"]]
    # The bridge lists its tools even when it cannot reach the daemon.
    if call and (name := next((name for name in ("list_runs", "wh_discover") if name in tools), None)):
        result = await ask("tools/call", name=name, arguments={"limit": 1})
        if result.get("isError"):
            error = msgspec.json.decode(result["content"][0]["text"])["error"]
            raise Unavailable(error["message"], code="call_failed")
    return len(tools)


async def _end(process: asyncio.subprocess.Process) -> None:
    assert process.stdin
    process.stdin.close()
    with suppress(TimeoutError):
        await asyncio.wait_for(process.communicate(), EXIT_SECONDS)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    await process.wait()
