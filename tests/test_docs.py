"""The manual's examples run, and its links lead somewhere."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from harness_site.caller import HOME_CALLER
from runs import gate, registry
from runs.tool import Call, Session
from tests.support.daemon import BIN
from tests.support.needs import need_program

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh example")], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, new_daemon):
    need_program("curl")
    daemon = new_daemon().start()
    env = daemon.env | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    command = ["bash", "-euo", "pipefail", "-c", "\n".join(blocks(page, "sh example"))]
    done = subprocess.run(command, env=env, cwd=daemon.workspace, input="", capture_output=True, text=True, timeout=60)

    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_json_parses_and_its_links_resolve(page):
    for block in blocks(page, "json"):
        json.loads(block)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.anyio
async def test_the_example_tool_works(monkeypatch, tmp_path):
    tools = dict(registry.built_in())
    monkeypatch.setattr(registry, "_built_in", tools)
    [source] = blocks(ROOT / "docs/contributing.md", "python example")
    exec(source, {"__name__": __name__})
    (tmp_path / "a").write_text("one\ntwo\n")
    call = Call(HOME_CALLER.replace(workspace=str(tmp_path), workspace_granted=True), Session())

    assert (await gate.call(call, tools["harness", "count_lines"], {"path": "a"})).text == "2 lines"
