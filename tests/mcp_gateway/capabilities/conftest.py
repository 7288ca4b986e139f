"""A daemon of these tests' own, since they change the canary's data, with a display if Xvfb is installed."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.daemon import Daemon
from tests.support.gateway import PlainGateway
from tests.support.needs import need


class Gateway(PlainGateway):
    """A host on `/mcp/gateway`, and a person who allows all that it asks."""

    def __init__(self, daemon, http, approver):
        super().__init__(daemon, http)
        self.approver = approver

    def ask(self, tool, /, **args):
        return self.tool("wh_call", tool=tool, args=args, consent="prompt")

    def call(self, tool, /, **args):
        answer = self.ask(tool, **args)
        if answer.get("status") == "requires_consent":
            self.approver.post(f"/v1/approvals/{answer['requires']['approvalId']}/approve", json={}).raise_for_status()
        elif not answer.get("truncated"):
            return answer
        job = self.tool("wh_cortex", op="job.wait", args={"id": answer["jobId"], "maxBytes": 1_000_000})["data"]
        return {"ok": job["status"] == "completed", "value": job.get("result"), "error": job.get("error")}


@pytest.fixture(scope="package")
def display():
    if not shutil.which("Xvfb"):
        yield None
        return
    ours, theirs = os.pipe()
    command = ["Xvfb", "-displayfd", str(theirs), "-screen", "0", "320x200x24", "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(command, pass_fds=[theirs], stderr=subprocess.DEVNULL) as server, open(ours) as number:
        os.close(theirs)
        yield f":{int(number.readline())}"
        server.terminate()


@pytest.fixture(scope="package")
def gateway(model, display, tmp_path_factory):
    root = tmp_path_factory.mktemp("canary")
    (notifier := root / "bin" / "notify-send").parent.mkdir()
    notifier.write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" >> {root / "notified"}\n')
    notifier.chmod(0o755)
    with Daemon(
        root,
        model,
        DISPLAY=display,
        HARNESS_DESKTOP_NOTIFICATIONS=sys.platform == "linux",  # There the notifier is the script above.
        PATH=f"{notifier.parent}:{os.environ['PATH']}",
        ANTHROPIC_BASE_URL=model.anthropic_url,
        HARNESS_ALLOWED_PRIVATE_HOSTS="127.0.0.1",
    ).serving() as daemon:
        yield Gateway(daemon, daemon.http, daemon.client(daemon.key("approve")))


@pytest.fixture(scope="package")
def embeddings(gateway):
    answer = gateway.call("canary.ane.embed", input="ready")
    need(answer["ok"], f"the embedding model: {answer.get('error')}")
