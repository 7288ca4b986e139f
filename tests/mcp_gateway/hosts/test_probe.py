"""What the doctor says of an entry that launches but does not work."""

import shlex

import pytest

from harness_site.errors import Unavailable
from mcp_gateway.doctor import probe
from mcp_gateway.hosts.entry import Entry
from tests.support.daemon import BIN
from tests.support.upstream import stdio

pytestmark = pytest.mark.anyio


async def test_text_on_stdout_is_a_failure():
    server = stdio("up")
    script = f"echo Welcome; exec {shlex.join([server['command'], *server['args']])}"
    with pytest.raises(Unavailable, match="other text on stdout"):
        await probe.entry_probe(Entry("sh", ["-c", script]), call=False)


async def test_an_entry_that_never_answers_is_a_failure(monkeypatch):
    monkeypatch.setattr(probe, "ANSWER_SECONDS", 0.05)
    # It starts no child: asyncio would wait for one forever, if the timeout came before the pipes were connected.
    silent = Entry("sh", ["-c", "while read -r line; do :; done"])
    with pytest.raises(Unavailable, match="did not answer within"):
        await probe.entry_probe(silent, call=False)


async def test_a_bridge_whose_call_fails_is_reported_with_that_error(daemon, tmp_path):
    another_home = {"HARNESS_HOME": str(tmp_path), "HARNESS_ADDR": daemon.url}
    with pytest.raises(Unavailable, match="HARNESS_API_KEY") as raised:
        await probe.entry_probe(Entry(str(BIN / "harness-mcp"), env=another_home), call=True)
    assert raised.value.code == "call_failed"
