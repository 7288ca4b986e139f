"""The manual's examples run, and its links lead somewhere."""

import json
import os
import re
import subprocess
from pathlib import Path

import msgspec
import pytest
import yaml

from harness_site.auth.caller import HOME_CALLER
from mcp_gateway.apps.announcement import PortFile
from mcp_gateway.manifests.manifest import manifest_read
from recipes.checks import plan_check
from recipes.files import file_read
from recipes.plans import Plan, Step
from recipes.services import recipe_plan
from runs.toolkit import registry
from tests.support.daemon import BIN
from tests.support.needs import need_program
from tests.support.node import node, node_modules

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh example")], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, new_daemon):
    need_program("curl")
    daemon = new_daemon().start()
    env = daemon.env | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    examples = "\n".join(blocks(page, "sh example"))
    if "npx " in examples:  # It runs the package that the tests have pinned, and fetches nothing.
        (npx := daemon.root / "npx").write_text(
            f'#!/bin/sh\npackage=$2\nshift 2\nexec "{node()}" "{node_modules()}/$package/dist/index.js" "$@"\n'
        )
        npx.chmod(0o755)
        env["PATH"] = f"{daemon.root}:{env['PATH']}"
    command = ["bash", "-euo", "pipefail", "-c", examples]
    done = subprocess.run(command, env=env, cwd=daemon.workspace, input="", capture_output=True, text=True, timeout=60)

    assert done.returncode == 0, done.stdout + done.stderr
    assert '"isError":true' not in done.stdout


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
@pytest.mark.django_db(transaction=True)
async def test_the_example_recipe_and_calls_would_run(tmp_path):
    [text] = blocks(ROOT / "docs/recipes.md", "json recipe")
    (file := tmp_path / "recipe.json").write_text(text)
    recipe, _ = file_read(file)
    scripts = re.sub("//.*", "", "".join(block for page in PAGES for block in blocks(page, "js example")))
    # YAML reads JavaScript's object literals.
    calls = [registry.get("wh_call").parse(yaml.safe_load(each)) for each in re.findall(r"(?s)\(({.*?})\)", scripts)]

    assert [call.recipe for call in calls if call.recipe] == [recipe.name]
    for call in calls:
        steps = call.steps or [Step(tool=call.tool, args=call.args)]
        plan = recipe_plan(definition=recipe, params=call.params) if call.recipe else Plan(steps=steps)
        assert await plan_check(caller=HOME_CALLER, plan=plan)


def test_the_example_manifest_and_port_file_load(tmp_path):
    [manifest], [port_file] = (blocks(ROOT / "docs/apps.md", kind) for kind in ("yaml example", "json port-file"))
    (tmp_path / "webharness.yml").write_text(manifest)

    assert manifest_read(tmp_path / "webharness.yml").tiers["vector.query"] == "sensitive"
    assert msgspec.json.decode(port_file, type=PortFile).bundle_id == "com.example.notes"
