"""Harness's own parsers, each as a function of any text. Each may refuse it, and must do nothing else wrong."""

import asyncio
from contextlib import suppress

from conversations.search import highlight, matching_ids
from harness_site.auth.caller import HOME_CALLER
from harness_site.db import db
from harness_site.errors import HarnessError
from harness_site.text import json_decode
from mcp_gateway.server import rpc, surfaces
from mcp_gateway.server.connection import Channel, Client, Connection, member
from mcp_gateway.server.local import LocalServer
from mcp_gateway.server.session import HostSession
from recipes import variables
from runs.toolkit.names import tool_resolve
from runs.workspace.patch.apply import patched
from runs.workspace.patch.parse import parse

# None of these starts a program or opens a connection, and nothing executes the runs that they queue.
HARMLESS = frozenset(f"harness.{name}" for name in (*surfaces.RUNS.tools, "wh_call", "wh_cortex"))
CALLER = HOME_CALLER.replace(allowed_tools=HARMLESS, unattended=True)
VALUES = {"a": {"b": [1, '{"c": "$a"}']}, "text": "it's $5", "none": None}


async def json_rpc(text):
    try:
        message = rpc.decode(text.encode())
    except rpc.RpcError:
        return
    messages = message if isinstance(message, list) else [message]
    if any(member(each, "method") == "subscriptions/listen" for each in messages):
        return  # It is meant to go on.
    connection = Connection(HostSession(), Client(version="2025-03-26"))
    try:
        async with asyncio.timeout(10):
            response = await LocalServer(surfaces.ALL).handle(message, Channel(connection, CALLER, None))
    finally:
        await connection.close()
    assert b'"code":"internal_error"' not in rpc.encode(response)


async def patch(text):
    with suppress(HarnessError):
        for file in parse(text):
            patched("one\ntwo\r\nthree\ntwo", file.hunks, "a")


async def recipe_variables(text):
    assert variables.substitute(variables.escape(text), {}) == text
    variables.used(text)
    with suppress(HarnessError):
        variables.substitute(text, VALUES, partly=True)
        variables.substitute([text, json_decode(text)], VALUES)
    with suppress(HarnessError):
        variables.substitute(text, VALUES)


async def tool_name(text):
    app, _, name = text.rpartition("\n")
    with suppress(HarnessError):
        assert name.endswith((await tool_resolve(CALLER, name, app=app)).name)


async def search_query(text):
    with suppress(HarnessError):
        await db(matching_ids, query=text, limit=5, tenant="default")
        assert "".join(piece for piece, _ in highlight(f"a {text} b", text)) == f"a {text} b"


def _request(method, params):
    return f'{{"jsonrpc":"2.0","id":1,"method":"{method}","params":{params}}}'


def _call(tool, arguments):
    return _request("tools/call", f'{{"name":"{tool}","arguments":{arguments}}}')


_META = (
    '"_meta":{"io.modelcontextprotocol/protocolVersion":"2026-07-28","io.modelcontextprotocol/clientCapabilities":{}}'
)

SEEDS = {
    json_rpc: [
        _request("initialize", '{"protocolVersion":"2025-11-25","capabilities":{},"clientInfo":{"name":"a"}}'),
        _request("tools/list", f'{{"cursor":"1",{_META}}}'),
        _request("resources/read", '{"uri":"harness://runs/a/diff"}'),
        _request("resources/subscribe", '{"uri":"harness://conversations/a"}'),
        _request("prompts/get", '{"name":"a","arguments":{"b":"c"}}'),
        _request("completion/complete", '{"ref":{"type":"ref/prompt","name":"a"},"argument":{"name":"a","value":""}}'),
        _request("tasks/get", '{"taskId":"a"}'),
        _call("start_run", '{"prompt":"a","max_steps":1,"workspace":"./a","permissions":{"approval":"all"}}'),
        _call("list_runs", '{"limit":"5","cursor":"a"}'),
        _call("get_conversation", '{"conversation_id":"a","cursor":"1"}'),
        _call(
            "wh_call", '{"steps":[{"tool":"harness.list_runs","args":{"limit":"$n"},"resultKey":"a"}],"params":{"n":1}}'
        ),
        _call(
            "wh_cortex", '{"op":"recipe.add","args":{"recipe":{"name":"a","triggers":["b"],"steps":[{"tool":"c"}]}}}'
        ),
        '[{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":1}},{"jsonrpc":"2.0","result":{}}]',
    ],
    patch: [
        "--- a/a\n+++ b/a\n@@ -1,2 +1,2 @@\n one\n-two\n+2\n\\ No newline at end of file\n",
        'diff --git "a/\\303\\251" "b/c"\nrename from "\\303\\251"\nrename to c\nnew file mode 100755\n',
        "*** Begin Patch\n*** Update File: a\n*** Move to: b\n@@ one\n-three\n+3\n*** End of File\n*** End Patch\n",
        "*** Begin Patch\n*** Add File: a\n+one\n*** Delete File: b\n*** End Patch\n",
        "*** Begin Patch\n*** Add File: a\n\\ A hunk with no lines, at the very end",
    ],
    recipe_variables: ["$a.b.1.c", "${text|shell} $$ ${a.b.0}", '{"x": ["$none", "${a}"]}'],
    tool_name: ["canary.vault.read", "io.webharness.canary.sql.query", "harness\nbash", "vault.list"],
    search_query: ['one "two three"', "a* NEAR(b c) OR -d:e", "naïve 日本語"],
}
