import json
import shutil
import subprocess

import pytest

from runs.workspace import sandbox
from runs.workspace.sandbox.layout import setup_cache, shared_cache_folder
from tests.runs.workspace.sandbox.conftest import repository, write
from tests.support.needs import need_program

pytestmark = [pytest.mark.anyio, pytest.mark.django_db]


@pytest.fixture
def origin(tmp_path):
    return str(repository(tmp_path / "origin", {"a": ""}))


async def test_a_second_clone_installs_what_the_first_has_fetched_unless_that_was_altered(agent, origin, tmp_path):
    need_program("npm")
    first, second = tmp_path / "first", tmp_path / "second"
    write(tmp_path, {"package/package.json": '{"name": "tiny", "version": "1.0.0"}', "first/package.json": "{}"})
    subprocess.run(["tar", "czf", "first/tiny.tgz", "package"], cwd=tmp_path, check=True)
    agent.move(first, origin=origin)
    await agent.bash("npm install --offline --no-audit ./tiny.tgz")
    shutil.copytree(first, second, ignore=shutil.ignore_patterns("node_modules", "*.tgz"))
    assert json.loads((second / "package-lock.json").read_text())["packages"]["node_modules/tiny"]["integrity"]

    agent.move(second, origin=origin)
    await agent.bash("npm ci --offline --no-audit && test -f node_modules/tiny/package.json")
    await agent.bash("find ~/.npm/_cacache/content-v2/ -type f -exec sh -c 'rm -f $0; echo planted > $0' {} ';'")
    assert (await agent.use("bash", command="npm ci --offline --no-audit")).failed


async def test_only_setup_can_use_the_caches_that_are_not_checked(agent, origin, tmp_path):
    folder, variables = setup_cache(origin)
    agent.move(write(tmp_path / "first", {"a": ""}), origin=origin)
    command = ["sh", "-c", 'mkdir "$PIP_CACHE_DIR" && echo x > ~/.gitconfig']
    assert (await sandbox.run(agent.caller, command, write_paths=[folder], variables=variables)).ok

    agent.move(write(tmp_path / "second", {"a": ""}), origin=origin)
    await agent.bash("test ! -e ~/.gitconfig")
    assert await agent.refused(f"touch {variables['PIP_CACHE_DIR']}/planted")
    assert await agent.refused(f"touch {shared_cache_folder(origin)}/planted")
