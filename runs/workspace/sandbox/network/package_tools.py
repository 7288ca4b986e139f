"""Ask the user's package tools which indexes they use. Only they know their settings and their built-in default."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os.path import expanduser, realpath
from pathlib import Path

from harness_site.errors import Unavailable
from harness_site.writable import is_trusted, record_of
from runs.workspace.sandbox.tool_settings import read_text, users_path

ANSWER_SECONDS = 60

_URL = r"""https?://[^\s"'`<>(),|\\]+"""
_NO_CRATE = "no-such-crate"
_MANIFEST = f'[package]\nname = "a"\nversion = "0.1.0"\n[lib]\npath = "a.rs"\n[dependencies]\n{_NO_CRATE} = "1"\n'
_OFFLINE = {
    "COREPACK_ENABLE_NETWORK": "0",
    "RUSTUP_AUTO_INSTALL": "0",
    "GOTOOLCHAIN": "local",
    "UV_PYTHON_DOWNLOADS": "never",
    "npm_config_logs_max": "0",
    # No command prints cargo's index. With a proxy that it cannot use, its error names what it would have fetched.
    "CARGO_HTTP_PROXY": "none://none",
    "CARGO_NET_RETRY": "0",
    "MAVEN_OPTS": "-XX:TieredStopAtLevel=1",
    "COLUMNS": "1000",
}
_PROXY_SETTING = re.compile(r"""^\s*(?:https?-)?proxy\s*=\s*["']?([^\s"']+)""", re.MULTILINE | re.IGNORECASE)


@dataclass(frozen=True)
class PackageTool:
    programs: str
    """The first that is found is asked."""
    kind: str
    """The protocol of its indexes."""
    commands: tuple[str, ...]
    """Arguments. None of them uses the network. {scratch} is a temporary folder, and {settings} the first file."""
    answer: str
    """Matches the parts of their output in which each URL is an index."""
    settings: str
    """The files that it reads, by their usual place in a home, with commas between."""
    machines_settings: str = ""
    """The settings files for all users, separated by spaces."""
    only_for: str = ""
    """A tool that is slow to start is asked only if a command names it, or the workspace has one of these files."""

    def is_named_in(self, command: str) -> bool:
        return any(re.search(rf"\b{name}[wx]?\b", command) for name in self.programs.split())

    def is_used_in(self, workspace: str) -> bool:
        found = (Path(workspace).glob(f"{folder}{name}") for name in self.only_for.split() for folder in ("", "*/"))
        return not self.only_for or any(map(any, found))

    @property
    def files(self) -> list[str]:
        return [realpath(users_path(name)) for name in self.settings.split(", ")]


_PIP_FILES = ".config/pip/pip.conf, .pip/pip.conf, Library/Application Support/pip/pip.conf"
_NPM_ANSWER = r'^\s*"?(@[^"\n]+:)?registry"?\s*[:=].*'
TOOLS = (
    PackageTool(
        "pip pip3",
        "python",
        ("download --help", "config list"),
        rf"Package Index \(default\s+{_URL}|^\S*(index-url|find-links)=.*",
        _PIP_FILES,
        "/etc/pip.conf /etc/xdg/pip/pip.conf",
    ),
    PackageTool("npm", "npm", ("config list --json",), _NPM_ANSWER, ".npmrc", "/etc/npmrc /usr/local/etc/npmrc"),
    PackageTool(
        "uv",
        "python",
        ("pip compile - --emit-index-url --emit-find-links --offline --no-cache",),
        r"^--(\S*index-url|find-links) .*",
        ".config/uv/uv.toml",
        "/etc/uv/uv.toml",
    ),
    PackageTool(
        "pnpm", "npm", ("config list --json",), _NPM_ANSWER, ".npmrc, .config/pnpm/rc, .config/pnpm/config.yaml"
    ),
    PackageTool(
        "yarn",
        "npm",
        ("config get registry", "config get npmRegistryServer"),
        rf"^{_URL}",
        ".npmrc, .yarnrc, .yarnrc.yml",
    ),
    PackageTool(
        "cargo",
        "cargo",
        ("fetch --manifest-path {scratch}/Cargo.toml",),
        rf"failed to download from `{_URL}|sparse\+{_URL}",
        ".cargo/config.toml, .cargo/config",
    ),
    PackageTool("go", "go", ("env GOPROXY GOSUMDB",), r"^.*", ".config/go/env, Library/Application Support/go/env"),
    PackageTool(
        "mvn",
        "maven",
        ("--offline --batch-mode --quiet --settings={settings} -Dmaven.repo.local={scratch} none:none:1:none",),
        rf"Cannot access \S+ \({_URL}",
        ".m2/settings.xml, .mavenrc",
        "/etc/maven/settings.xml",
        only_for="pom.xml build.gradle build.gradle.kts build.sbt",
    ),
    PackageTool(
        "conda mamba micromamba",
        "conda",
        ("info --json",),
        r'"channels": \[[^\]]*',
        ".condarc, .mambarc",
        "/etc/conda/.condarc",
    ),
)


def can_be_written(path: str, writable: Sequence[str]) -> bool:
    """By this run's sandbox, which has `writable`, or by any earlier run's."""
    places = {str(each) for spelling in (Path(path), Path(realpath(path))) for each in (spelling, *spelling.parents)}
    return any(place in writable or record_of(place).exists() for place in places)


def trusted_variables(variables: Mapping[str, str], writable: Sequence[str]) -> dict[str, str]:
    """Without paths into a folder that a sandbox can write, or into any project's own environment."""
    folders = filter(is_trusted, variables.get("PATH", "").split(os.pathsep))
    kept = {
        name: value
        for name, value in variables.items()
        if not any(can_be_written(expanduser(path), writable) for path in re.findall(r"~?/[^\s:=\"']*", value))
    }
    return kept | _OFFLINE | {"PATH": os.pathsep.join(each for each in folders if not can_be_written(each, writable))}


def indexes_of(tool: PackageTool, variables: Mapping[str, str], writable: Sequence[str]) -> list[str]:
    """URLs. There are none if the tool is missing, or if a sandbox could have changed it or its settings."""
    program = _program(tool, variables)
    if not program or any(can_be_written(path, writable) for path in (program[0], *tool.files)):
        return []
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "Cargo.toml").write_text(_MANIFEST)
        Path(scratch, "none.xml").write_text("<settings/>")
        places = {"scratch": scratch, "settings": next(filter(os.path.exists, [tool.files[0], f"{scratch}/none.xml"]))}
        output = "\n".join(
            _output([*program, *(word.format(**places) for word in command.split())], variables)
            for command in tool.commands
        )
    if tool.kind == "cargo":  # Its other registries are only in its settings.
        output = re.sub(rf"config\.json|../../{_NO_CRATE}", "", output) + "\n".join(map(read_text, tool.files))
    elif tool.kind == "go":  # The checksum database is named by its host.
        output = re.sub(r"^([a-z0-9-]+(\.[a-z0-9-]+)+)", r"https://\1 ", output, flags=re.MULTILINE)
    elif tool.programs == "npm":  # It does not print a URL that holds a login.
        given = (f"registry={value}" for name, value in variables.items() if name.upper().endswith("_REGISTRY"))
        output = "\n".join([output, *map(read_text, tool.files), *given])
    parts = (part[0] for part in re.finditer(tool.answer, output, re.MULTILINE))
    return list(dict.fromkeys(url.rstrip("/") for part in parts for url in re.findall(_URL, part)))


def answer_key(tool: PackageTool, variables: Mapping[str, str], writable: Sequence[str]) -> str:
    """Changes when `indexes_of` may give another answer."""
    states = []
    for file in (*_program(tool, variables)[:1], *tool.files, *tool.machines_settings.split()):
        with suppress(OSError):
            states.append((realpath(file), os.stat(file).st_ctime_ns))
        states.append((file, can_be_written(file, writable)))
    return hashlib.sha256(repr((tool, sorted(variables.items()), states)).encode()).hexdigest()


def _program(tool: PackageTool, variables: Mapping[str, str]) -> list[str]:
    found = (shutil.which(name, path=variables["PATH"]) for name in tool.programs.split())
    return [each] if (each := next(filter(None, found), None)) else _bundled_pip(tool)


def _bundled_pip(tool: PackageTool) -> list[str]:
    """With no pip on PATH, `python -m venv` still installs one."""
    folder = sysconfig.get_config_var("WHEEL_PKG_DIR") or f"{sysconfig.get_path('stdlib')}/ensurepip/_bundled"
    wheels = Path(folder).glob("pip-*.whl") if tool is TOOLS[0] else ()
    return next(([realpath(sys.executable), "-I", f"{wheel}/pip"] for wheel in wheels), [])


def _output(argv: list[str], variables: Mapping[str, str]) -> str:
    try:
        # In /, since tools also read settings from the current folder and those above it.
        done = subprocess.run(
            argv, cwd="/", env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=ANSWER_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"{argv[0]} gave no answer: {error}") from None
    return (done.stdout + done.stderr).decode(errors="replace")


def proxies_in_settings(writable: Sequence[str]) -> list[str]:
    """The proxies that the user's tools are set to use, with their logins."""
    files = {realpath(expanduser("~/.gitconfig")), *(file for tool in TOOLS for file in tool.files)}
    safe = (file for file in sorted(files) if not can_be_written(file, writable))
    return [url for file in safe for url in _PROXY_SETTING.findall(read_text(file))]
