"""`python -m tests.real_servers [NAME...]` installs the servers, and compares them in a namespace with only loopback.

Needs Linux, root, Node, Chromium and the package registries. `REAL_SERVERS` names where they are installed.
"""

import asyncio
import base64
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError
from mcp.types import ElicitResult, ListRootsResult, Root

from tests.real_servers.cases import SERVERS
from tests.support.daemon import Daemon
from tests.support.hosts import http_client
from tests.support.upstream import PNG
from tests.support.web_server import web_server

INSTALLED = Path(os.environ.get("REAL_SERVERS", Path(sys.prefix) / "real-servers"))
PATH = os.pathsep.join([str(Path(sys.prefix) / "node/bin"), os.environ["PATH"]])
PAGE = "<title>Shop</title><h1>Prices</h1><p>Tea: 3 €</p>".encode()


def program(name):
    is_npm = SERVERS[name].package.startswith("npm:")
    return INSTALLED / name / ("node_modules/.bin" if is_npm else "bin") / SERVERS[name].command[0]


def install(name):
    registry, _, packages = SERVERS[name].package.partition(":")
    place = INSTALLED / name
    if registry == "npm":
        command = ["npm", "install", "--silent", "--ignore-scripts", "--prefix", place]
    else:
        subprocess.run([sys.executable, "-m", "venv", place], check=True)
        command = [place / "bin/pip", "install", "--quiet"]
    subprocess.run([*command, *packages.split()], env=os.environ | {"PATH": PATH}, check=True)


def fill_workspace(folder):
    shutil.rmtree(folder)
    subprocess.run(["git", "init", "--quiet", "--initial-branch=main", folder], check=True)
    (folder / "long.txt").write_text("".join(f"Line {number}: café\n" for number in range(5000)))
    (folder / "dot.png").write_bytes(base64.b64decode(PNG))


async def answer(context, params):
    return ElicitResult(action="accept", content={"name": "Ada", "check": True, "integer": 7})


async def called(client, tool, arguments):
    """The result as JSON, and the progress that came before it."""
    progress = []

    async def hear(done, total, message):
        progress.append((done, total, message))

    try:
        result = await client.call_tool(tool, arguments, progress_callback=hear)
    except MCPError as error:
        return {"content": [{"type": "text", "text": error.message}], "isError": True}, progress
    return result.model_dump(by_alias=True, mode="json", exclude_none=True), progress


async def relayed(client, tool, arguments, folder):
    result, progress = await called(client, "wh_call", {"tool": tool, "args": arguments, "workspace": str(folder)})
    envelope = json.loads(result["content"][0]["text"])
    if "next" in envelope:  # It was too large for one answer.
        read = {"op": "job.wait", "args": {"id": envelope["jobId"], "maxBytes": 8_000_000}}
        job = json.loads((await client.call_tool("wh_cortex", read)).content[0].text)["data"]
        envelope = job | {"value": job.get("result")}
    return envelope, result["content"][1:], result["isError"], progress


def holds(value, text):
    """Whether a structured value, or its only field, is what the text spells."""
    candidates = [value, *value.values()] if isinstance(value, dict) and len(value) == 1 else [value]
    try:
        return text in candidates or json.loads(text) in candidates
    except ValueError:
        return False


def differences(direct, direct_progress, envelope, blocks, is_error, progress):
    text = "\n".join(block["text"] for block in direct["content"] if block["type"] == "text")
    if is_error != direct["isError"]:
        yield "isError"
    elif is_error:
        if text not in envelope["error"].get("body", ""):
            yield "the error's text"
    elif envelope["value"] != direct.get("structuredContent", text):
        yield "the value"
    elif text and not (envelope.get("text") == text or holds(envelope["value"], text)):
        yield "the text"
    if blocks != [block for block in direct["content"] if block["type"] != "text" or "annotations" in block]:
        yield "the blocks"
    if progress[: len(direct_progress)] != direct_progress:
        yield "the progress"


async def compare(name, daemon, site):
    """The number of calls that differ."""
    server, folder = SERVERS[name], daemon.folder()

    def filled(value):
        text = json.dumps(value).replace("{folder}", str(folder)).replace("{site}", site)
        return json.loads(text.replace("{chromium}", shutil.which("chromium") or ""))

    async def roots(context):
        return ListRootsResult(roots=[Root(uri=folder.as_uri(), name=folder.name)])

    command, calls = [str(program(name)), *filled(server.command[1:])], filled(server.calls)
    env = filled(dict(server.env)) | {"PATH": PATH, "HOME": str(daemon.user_home)}
    fill_workspace(folder)
    child = StdioServerParameters(command=command[0], args=command[1:], env=env, cwd=daemon.user_home)
    options = {"mode": "legacy", "elicitation_callback": answer}
    async with Client(child, list_roots_callback=roots, **options) as client:
        tools = [tool.name for tool in (await client.list_tools()).tools]
        await asyncio.sleep(0.5)  # Servers take up their roots in the background.
        results = [await called(client, *call) for call in calls]

    fill_workspace(folder)
    admin = daemon.client(daemon.key("admin"))
    spec = {"name": name, "command": command[0], "args": command[1:], "env": env, "tier": "safe"}
    listed = [tool["name"] for tool in admin.post("/v1/mcp/servers", json=spec, timeout=60).json()["tools"]]
    if wrong := int(listed != tools):
        print(f"{name}: the tools differ: {tools} and {listed}")
    async with (
        http_client(daemon.token) as http,
        Client(streamable_http_client(f"{daemon.url}/mcp/gateway", http_client=http), **options) as client,
    ):
        for (tool, arguments), result in zip(calls, results, strict=True):
            both = json.dumps([*result, *await relayed(client, f"{name}.{tool}", arguments, folder)])
            if found := list(differences(*json.loads(re.sub(server.varies, "", both)))):
                wrong += 1
                print(f"{name}.{tool} differs in {' and '.join(found)}: {both[:3000]}")
    admin.delete(f"/v1/mcp/servers/{name}").raise_for_status()
    errors = sum(result["isError"] for result, _ in results)
    print(
        f"{name}: {len(tools)} tools, {len(calls)} calls, of which {errors} fail directly and {wrong} differ",
        flush=True,
    )
    return wrong


def main(names):
    if "REAL_SERVERS_ISOLATED" not in os.environ:
        for name in names:
            if not program(name).exists():
                install(name)
        inner = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, "-m", "tests.real_servers", *names]
        return subprocess.run(["unshare", "--net", *inner], env=os.environ | {"REAL_SERVERS_ISOLATED": "1"}).returncode
    warnings.simplefilter("ignore")  # The SDK warns that roots are deprecated.
    direct = dict.fromkeys(name for name in os.environ if name.lower().endswith("_proxy"))
    with tempfile.TemporaryDirectory() as root, web_server() as site, Daemon(root, **direct).serving() as daemon:
        site.pages["/"] = (200, {"content-type": "text/html; charset=utf-8"}, PAGE)
        return int(any([asyncio.run(compare(name, daemon, site.url)) for name in names]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(SERVERS)))
