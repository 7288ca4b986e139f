import json
import os

import pytest

from tests.support.daemon import Daemon
from tests.support.gateway import PlainGateway
from tests.support.web_server import web_server


class Gateway(PlainGateway):
    """A daemon's `wh_` tools, and its servers as the owner manages them."""

    def __init__(self, daemon):
        super().__init__(daemon, daemon.http)
        self.admin = daemon.client(daemon.key("admin"))

    def discover(self, client=None, **arguments):
        return self.tool("wh_discover", client, **arguments)

    def app(self, name):
        return next(app for app in self.discover(scope="apps")["apps"] if app["bundleId"] == name)

    def call(self, tool, client=None, /, **args):
        return self.tool("wh_call", client, tool=tool, args=args, consent="deny")

    def add(self, spec, **more):
        """Its tools need no consent, unless `tier` says otherwise."""
        response = self.admin.post("/v1/mcp/servers", json={"tier": "caution", **spec, **more})
        assert response.status_code == 201, response.text
        return response.json()

    def change(self, name, **changes):
        response = self.admin.patch(f"/v1/mcp/servers/{name}", json=changes)
        assert response.is_success, response.text
        return response.json()

    def server(self, name):
        return self.admin.get(f"/v1/mcp/servers/{name}").json()

    def announce(self, site, bundle_id="com.example.notes", encode=lambda text: text.encode(), **fields):
        """Write the port-file of an app that this process serves."""
        capabilities = [{"name": name, "tier": "safe"} for name in site.upstream.tools]
        file = {"bundleId": bundle_id, "name": "Notes", "port": site.port, "token": site.token, "pid": os.getpid()}
        path = self.port_files / f"{bundle_id}.json"
        path.write_bytes(encode(json.dumps(file | {"capabilities": capabilities} | fields, indent=1)))
        return path

    @property
    def port_files(self):
        (folder := self.daemon.webharness_home / "apps").mkdir(parents=True, exist_ok=True)
        return folder

    def clear(self):
        for server in self.admin.get("/v1/mcp/servers").json()["servers"]:
            assert self.admin.delete(f"/v1/mcp/servers/{server['name']}").status_code == 204
        for path in self.port_files.iterdir():
            path.unlink()


@pytest.fixture(scope="session")
def _gateway(model, tmp_path_factory):
    """Not the shared daemon: apps change what a bare name means, and what every run is offered."""
    with web_server() as proxy:
        variables = {"HTTP_PROXY": proxy.url, "http_proxy": proxy.url, "NO_PROXY": None, "no_proxy": None}
        variables |= {"HF_HUB_OFFLINE": 1, "HARNESS_MAX_BODY_BYTES": 1_000_000, "WEBHARNESS_DEFAULT_APP": "chosen"}
        with Daemon(tmp_path_factory.mktemp("gateway"), model, **variables).serving() as daemon:
            yield Gateway(daemon)
    assert not [path for _, path, _, _ in proxy.requests if "127.0.0.1" in path], "Loopback went through the proxy."


@pytest.fixture
def gateway(_gateway):
    yield _gateway
    _gateway.clear()


@pytest.fixture(scope="session")
def stranger(_gateway):
    """A client of another tenant."""
    return _gateway.daemon.client(_gateway.daemon.key(tenant="other"))
