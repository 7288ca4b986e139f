"""The gateway's tools as a host's model calls them, and a person who answers what they ask."""

import asyncio
import json
import secrets

from tests.support.daemon import eventually


def step(tool, result_key="", /, **args):
    return {"tool": tool, "args": args} | ({"resultKey": result_key} if result_key else {})


def unique(prefix="r"):
    return f"{prefix}{secrets.token_hex(5)}"


def canary_use(admin, tool, **args):
    """Call the canary with an admin's client, and say yes if it asks."""
    arguments = {"steps": [step(f"io.webharness.canary.{tool}", **args)], "sync": False}
    job_id = PlainGateway(None, admin).tool("wh_call", **arguments)["jobId"]
    while (job := admin.get(f"/v1/jobs/{job_id}").json())["status"] not in ("completed", "failed"):
        if job["status"] == "consent_pending":
            admin.post(f"/v1/approvals/{job_id}/approve")
    assert job["status"] == "completed", job
    return job["result"]


class PlainGateway:
    """Over plain POSTs. A subclass has `call(tool, **args)`, which settles what is done about consent."""

    def __init__(self, daemon, http):
        self.daemon, self.http = daemon, http

    def raw(self, tool, arguments, client=None):
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}
        return (client or self.http).post("/mcp/gateway", json=message).json()["result"]

    def tool(self, tool, client=None, /, **arguments):
        return json.loads(self.raw(tool, arguments, client)["content"][0]["text"])

    def value(self, tool, /, **args):
        answer = self.call(tool, **args)
        assert answer["ok"], answer
        return answer["value"]

    def error(self, tool, /, **args):
        answer = self.call(tool, **args)
        assert not answer["ok"], answer
        return answer["error"]


class Gateway:
    """Over one of our own test hosts, or the official client."""

    def __init__(self, host, approver):
        self.host, self.approver = host, approver
        self.last = None
        """The latest result, as MCP carried it."""

    async def tool(self, name, /, **arguments):
        if hasattr(self.host, "call_tool"):
            self.last = (await self.host.call_tool(name, arguments)).model_dump(by_alias=True, exclude_none=True)
        else:
            self.last = await self.host.result("tools/call", {"name": name, "arguments": arguments})
        answer = json.loads(self.last["content"][0]["text"])
        assert self.last.get("structuredContent", answer) == answer
        assert self.last["isError"] == ("error" in answer)
        return answer

    async def call(self, **arguments):
        return await self.tool("wh_call", **arguments)

    async def cortex(self, op, **args):
        answer = await self.tool("wh_cortex", op=op, args=args)
        assert answer["op"] == op
        return answer.get("data", answer)

    async def add(self, *steps, **fields):
        """A new recipe's name."""
        recipe = {"name": unique(), "steps": list(steps), **fields}
        assert (await self.cortex("recipe.add", recipe=recipe))["ok"]
        return recipe["name"]

    def pending(self):
        return self.approver.get("/v1/approvals", params={"status": "pending"}).json()["approvals"]

    async def asked(self):
        """The newest pending approval, once there is one."""
        return (await asyncio.to_thread(eventually, self.pending))[0]

    def answer(self, id, verb="approve", **body):
        response = self.approver.post(f"/v1/approvals/{id}/{verb}", json=body)
        assert response.is_success, response.text

    async def approving(self, work):
        """Await the work, and say yes to all that it asks."""
        task = asyncio.ensure_future(work)
        while not (await asyncio.wait([task], timeout=0.03))[0]:
            for approval in self.pending():
                self.answer(approval["id"])
        return task.result()
