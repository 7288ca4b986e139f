"""Hold a server's messages against MCP's official schema for their era."""

import functools
import json
import subprocess
from pathlib import Path

import jsonschema
import pytest

from tests.support.node import node, node_modules

HANDSHAKE, STATELESS = ERAS = ("2025-11-25", "2026-07-28")
RESULTS = {
    "initialize": "InitializeResult",
    "server/discover": "DiscoverResult",
    "tools/list": "ListToolsResult",
    "tools/call": "CallToolResult",
    "prompts/list": "ListPromptsResult",
    "prompts/get": "GetPromptResult",
    "resources/list": "ListResourcesResult",
    "resources/templates/list": "ListResourceTemplatesResult",
    "resources/read": "ReadResourceResult",
    "completion/complete": "CompleteResult",
    "tasks/get": "GetTaskResult",
    "tasks/cancel": "CancelTaskResult",
    "tasks/result": "CallToolResult",
}


@functools.cache
def schemas():
    """By version. Empty on a laptop without npm, where the tests that need Node say that they were skipped."""
    try:
        node_modules()
        return json.loads(subprocess.check_output([node(), Path(__file__).with_suffix(".js")]))
    except pytest.skip.Exception:
        return {}


@functools.cache
def _validator(era, name):
    definitions = schemas()[era]["$defs"]
    # Tasks are an extension of the stateless era, so its schema has no types for them.
    name = "Result" if era == STATELESS and "Task" in name else name
    return jsonschema.Draft202012Validator({"$defs": definitions, "$ref": f"#/$defs/{name}"})


def check(message, era, method=None):
    """`method` is that of the request which the message answers."""
    if not schemas():
        return
    era = STATELESS if era == STATELESS or method == "server/discover" else HANDSHAKE
    _validator(era, "JSONRPCMessage").validate(message)
    if (result := message.get("result")) is not None:
        if "task" in result or result.get("resultType") == "task":
            name = "CreateTaskResult"
        elif result.get("resultType") == "input_required":
            name = "InputRequiredResult"
        else:
            name = RESULTS.get(method, "Result")
        _validator(era, name).validate(result)
    elif "method" in message and "id" in message:
        assert era != STATELESS, "A stateless server sends no requests."
        _validator(era, "ServerRequest").validate(message)
    elif "method" in message and not message["method"].startswith("run/"):
        _validator(era, "ServerNotification").validate(message)
