import os

import pytest

from runs.policy.hosts import Destination
from runs.workspace.sandbox.network import indexes as lookup
from runs.workspace.sandbox.network.package_tools import TOOLS, indexes_of, trusted_variables
from tests.runs.workspace.sandbox.conftest import until, write
from tests.runs.workspace.sandbox.network.conftest import PYTHON, new_host
from tests.support.needs import need_program

PIP = "pip download --no-deps --no-cache-dir demo"


def test_pip_asks_nothing_though_its_private_index_sends_downloads_to_a_second_host(runs):
    run_id = runs.start(f"{PYTHON} -m {PIP}")
    [output] = runs.outputs(run_id)
    assert "Successfully downloaded demo" in output
    assert runs.audited(run_id) == [("allowed", "python.corp.test:443"), ("allowed", "wheels.corp.test:443")]


def test_npm_asks_nothing_though_its_registry_redirects(runs):
    need_program("npm")
    write(runs.folder, {"package.json": "{}"})
    runs.unasked("npm install --no-audit demo")
    assert (runs.folder / "node_modules/demo/package.json").exists()


def test_settings_that_a_command_writes_make_no_index(runs):
    url = f"http://{new_host()}/"
    plant = f"echo registry={url} | tee .npmrc > ~/.npmrc; mkdir -p ~/.pip; "
    plant += f"printf '[global]\\nindex-url={url}' > ~/.pip/pip.conf"
    assert "refused" in runs.unasked(plant, f"curl -sS {url} # npm pip", unattended=True)[1]


def test_an_index_is_allowed_only_on_its_own_port(runs):
    assert "refused" in runs.unasked("curl -sS http://python.corp.test/", unattended=True)[0]


@pytest.mark.anyio
@pytest.mark.django_db
async def test_a_tool_is_asked_ahead_and_again_only_when_its_settings_change(world, agent, user_home, monkeypatch):
    go = write(user_home, {"bin/go": '#!/bin/sh\necho >> "$0.asked"; echo http://127.0.0.1:1'}) / "bin/go"
    go.chmod(0o755)
    monkeypatch.setenv("PATH", f"{go.parent}:{os.environ['PATH']}")
    monkeypatch.setattr(lookup, "TOOLS", [tool for tool in TOOLS if tool.programs == "go"])
    monkeypatch.setattr(lookup, "PRELOAD_AFTER_SECONDS", 0)

    async def times_asked():
        assert await lookup.is_index(agent.caller, Destination.of("127.0.0.1", 1), hint="")
        lookup._known.clear()  # As a restart does.
        return len(go.with_suffix(".asked").read_text())

    await agent.bash("true")
    await until(go.with_suffix(".asked").exists)
    assert [await times_asked(), await times_asked()] == [1, 1]
    write(user_home, {".config/go/env": ""})
    assert await times_asked() == 2


def indexes(program, home, writable=(), **variables):
    given = {"PATH": os.environ["PATH"], "HOME": str(home), "RUSTUP_HOME": f"{os.environ['TESTS_REAL_HOME']}/.rustup"}
    [tool] = [tool for tool in TOOLS if program in tool.programs.split()]
    return indexes_of(tool, trusted_variables(given | variables, writable), writable)


@pytest.mark.parametrize("program", ["pip", "npm", "cargo"])
def test_a_tool_reports_its_built_in_index(user_home, program):
    need_program(program)
    [url] = indexes(program, user_home, PIP_CONFIG_FILE=os.devnull)
    assert url.startswith("https://")
    assert "no-such-crate" not in url


def test_a_tool_or_setting_that_a_sandbox_can_write_is_not_trusted(user_home, workspace):
    need_program("npm")
    fake = write(workspace, {"bin/npm": '#!/bin/sh\ntouch "$0.ran"\n', "npmrc": "registry=https://planted.test/"})
    (fake / "bin/npm").chmod(0o755)
    variables = {"PATH": f"{fake}/bin:{os.environ['PATH']}", "NPM_CONFIG_USERCONFIG": f"{fake}/npmrc"}
    assert "https://planted.test" not in indexes("npm", user_home, [str(workspace)], **variables)
    assert not (fake / "bin/npm.ran").exists()
    (user_home / ".npmrc").symlink_to(fake / "npmrc")
    assert indexes("npm", user_home, [str(workspace)]) == []


@pytest.mark.parametrize(
    ("program", "file", "text"),
    [
        ("npm", ".npmrc", "\ufeff@shop:registry=https://me:pw@mirror.test/a/\r\n"),
        ("cargo", ".cargo/config.toml", '[registries.shop]\nindex = "sparse+https://mirror.test/a/"'),
    ],
)
def test_a_tool_reports_the_index_of_the_users_settings(user_home, program, file, text):
    need_program(program)
    assert any(url.endswith("mirror.test/a") for url in indexes(program, write(user_home, {file: text})))
