"""A stdio MCP server with an echo tool, that costs next to nothing."""

import json
import sys

SCHEMA = {"type": "object", "properties": {"message": {"type": "string"}}, "required": ["message"]}
ABOUT = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": {"name": "echo", "version": "1"}}
RESULTS = {
    "initialize": lambda params: ABOUT,
    "tools/list": lambda params: {"tools": [{"name": "echo", "description": "Echo.", "inputSchema": SCHEMA}]},
    "tools/call": lambda params: {"content": [{"type": "text", "text": params["arguments"]["message"]}]},
}

for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = RESULTS.get(request["method"])
        answer = {"result": result(request.get("params"))} if result else {"error": {"code": -32601, "message": "No."}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
