"""The settings of the user's package managers, as a sandbox gets them: without their logins. All of this blocks."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from os.path import expanduser

from runs.workspace.sandbox.environment import for_sandbox, without_secrets

_IN_HOME = (
    *(f".config/{name}" for name in ("pip/pip.conf", "uv/uv.toml", "pypoetry/config.toml", "go/env")),
    *(f".config/pnpm/{name}" for name in ("rc", "config.yaml")),
    *(".pip/pip.conf", ".condarc", ".npmrc", ".yarnrc", ".yarnrc.yml", ".bunfig.toml", ".gemrc"),
    *(".cargo/config.toml", ".cargo/config", ".m2/settings.xml", ".m2/toolchains.xml", "Library/Preferences/pnpm/rc"),
    *(f"Library/Application Support/{name}" for name in ("pip/pip.conf", "pypoetry/config.toml", "go/env")),
)
_MOVED_BY = {
    ".config/pip/pip.conf": "PIP_CONFIG_FILE",
    ".config/uv/uv.toml": "UV_CONFIG_FILE",
    ".npmrc": "NPM_CONFIG_USERCONFIG",
    ".config": "XDG_CONFIG_HOME",
    ".local/share": "XDG_DATA_HOME",
    ".cargo": "CARGO_HOME",
}
# Each with the place of its copy in a sandbox's home, and the variable that makes the tool look there.
_SHARED = {
    "pip.conf": (".system/pip/pip.conf", "XDG_CONFIG_DIRS", ".system"),
    "xdg/pip/pip.conf": (".system/pip/pip.conf", "XDG_CONFIG_DIRS", ".system"),
    "uv/uv.toml": (".system/uv/uv.toml", "XDG_CONFIG_DIRS", ".system"),
    "npmrc": (".system/npmrc", "NPM_CONFIG_GLOBALCONFIG", ".system/npmrc"),
    "etc/npmrc": (".system/npmrc", "NPM_CONFIG_GLOBALCONFIG", ".system/npmrc"),
    ".condarc": (".system/condarc", "CONDARC", ".system/condarc"),
}
_SHARED_WITHOUT_COPY = ("gitconfig", "environment")
_NAMED_PATH = re.compile(
    r"""(?:^\s*(?:cert|cafile|cainfo|sslcainfo|ssl_verify|httpsCaFilePath|constraint|find-links|directory"""
    r"""|local-registry|nodedir)\s*[=:]\s*"?([~/][^"\r\n]+))|file://(/[^\s"'<]+)""",
    re.MULTILINE,
)


def read_text(path: str) -> str:
    """A small settings file, or nothing. A sandbox may have put a pipe in its place."""
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return os.fsdecode(file.read(1024 * 1024) or b"").removeprefix("\ufeff")
    return ""


def users_path(name: str) -> str:
    """The user's actual path for a file whose usual place in a home is `name`."""
    for place, variable in _MOVED_BY.items():
        if f"{name}/".startswith(f"{place}/") and (moved := os.environ.get(variable)):
            return expanduser(moved) + name.removeprefix(place)
    return expanduser(f"~/{name}")


def users_settings() -> dict[str, str]:
    """The path of each, by its place in a home."""
    return {name: path for name in _IN_HOME if os.path.exists(path := users_path(name))}


def copy_of(path: str) -> str:
    return for_sandbox(read_text(path))


def shared_with_secrets(folder: str) -> Iterator[str]:
    """The names of the settings that hold a login, in a system folder or a toolchain's."""
    for name in (*_SHARED, *_SHARED_WITHOUT_COPY):
        if os.path.exists(path := f"{folder}/{name}") and without_secrets(text := read_text(path)) != text:
            yield name


def replacement(name: str) -> tuple[str, str, str] | None:
    """For a shared file that is hidden: the place of its copy, and a variable with the place that it must name."""
    return _SHARED.get(name)


def paths_in(settings: str) -> list[str]:
    """The certificates and local package sources that a settings file names."""
    return [expanduser((path or url).strip()) for path, url in _NAMED_PATH.findall(settings)]
