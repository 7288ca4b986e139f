"""OAuth, against an authorization server on loopback."""

import subprocess

import httpx2

from tests.support.daemon import BIN
from tests.support.upstream_http import upstream_http


def test_the_owner_signs_in_once_and_tokens_are_renewed_and_revoked(gateway):
    daemon = gateway.daemon
    with upstream_http(oauth=True) as site:
        assert gateway.add({"name": "web", "url": site.url})["status"] == "needs_sign_in"
        error = gateway.error("web.echo", text="hi")
        assert error["code"] == "unauthorized"
        assert "server sign-in web" in error["message"]

        command, pipe = [BIN / "harness", "server", "sign-in", "web"], subprocess.PIPE
        with subprocess.Popen(
            command, env=daemon.env | {"BROWSER": "true"}, stdout=pipe, stderr=pipe, text=True
        ) as cli:
            page = cli.stderr.readline().split()[-1]
            httpx2.get(page, follow_redirects=True, trust_env=False, verify=False).raise_for_status()
            assert "web has 9 tools" in cli.communicate(timeout=30)[0]
        assert gateway.value("web.echo", text="hi") == {"text": "hi"}

        first, site.token = site.token, "expired"
        assert gateway.value("web.echo", text="hi") == {"text": "hi"}
        stored = daemon.stored()
        assert not [token for token in (first, site.token, site.refresh_token) if token.encode() in stored]

        gateway.clear()
        assert site.refresh_token is None
        assert gateway.add({"name": "web", "url": site.url})["status"] == "needs_sign_in"
