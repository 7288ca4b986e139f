"""A sign-in from the admin, against the official SDK's authorization server."""

import socket
import subprocess
import sys

import httpx2
import pytest

from tests.support import sdk_oauth_server


@pytest.fixture
def guarded_url():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        command = [sys.executable, "-P", sdk_oauth_server.__file__, str(listening.fileno())]
        with subprocess.Popen(command, pass_fds=[listening.fileno()]) as process:
            url = f"http://127.0.0.1:{listening.getsockname()[1]}/mcp"
            try:
                assert httpx2.post(url, timeout=90, trust_env=False, verify=False).status_code == 401
                yield url
            finally:
                process.kill()


def test_a_tool_answers_only_after_the_owner_has_signed_in(site, owner, guarded_url):
    def greet():
        arguments = {"name": "wh_call", "arguments": {"tool": "guarded.greet", "args": {"name": "you"}}}
        return str(site.post("/mcp/gateway", jsonrpc="2.0", id=1, method="tools/call", params=arguments))

    fields = {"tier": "safe", "enabled": "on", "timeout_seconds": 60, "tenant": "default"}
    path = owner.submit("mcp_gateway/server/add/", name="guarded", address=guarded_url, **fields)
    assert "needs sign-in" in owner.text(path)
    assert "server sign-in guarded" in greet()
    assert "Signed in to guarded." in owner.post(path.replace("status", "sign_in")).text
    assert "Hello, you." in greet()
    owner.submit(path.replace("status", "delete"), post="yes")
