"""The entry by which a host launches Harness: its contents, and adding it to a config or removing it."""

import codecs
import os
import pwd
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from harness_site import home
from harness_site.config import Config, config
from harness_site.errors import Conflict, Invalid
from harness_site.text import Json
from mcp_gateway.hosts import jsonc, toml
from mcp_gateway.hosts.files import config_bytes, config_parse, config_save, is_toml, newline_of, servers_in
from mcp_gateway.hosts.table import SCRIPTS, Host

NAME = "harness"
WSL = "wsl.exe"
_ENV = "/usr/bin/env"
OUR_VARIABLES = frozenset({"HARNESS_HOME", "WEBHARNESS_HOME", "HARNESS_ADDR"})


class Entry(msgspec.Struct, frozen=True):
    command: str
    args: list[str] = []
    env: dict[str, str] = {}


class Change(NamedTuple):
    kind: Literal["add", "update", "remove", "none"]
    backup: Path | None = None


def entry_wanted(distribution: str = "") -> Entry:
    """It finds this home from any folder, with nothing in its environment. With `distribution`, from Windows too."""
    script, defaults = home.script("harness-mcp"), Config()
    command = [str(script)] if script.exists() else [sys.executable, "-P", "-m", "harness_site", "mcp_stdio"]
    settings = {
        "HOME": (Path.home(), _account_home()),
        "HARNESS_HOME": (config.home, defaults.home.expanduser().resolve()),
        "WEBHARNESS_HOME": (config.webharness_home, defaults.webharness_home.expanduser().resolve()),
        "HARNESS_ADDR": (config.addr, defaults.addr),
    }
    variables = {name: str(value) for name, (value, default) in settings.items() if value != default}
    for value in (command[0], *variables.values()):
        if re.search(r"\$[\w{]", value):
            raise Invalid(f"Some hosts would read the $ in {value} as a variable. Use a folder without one.")
    command += ["--all", "--start"]
    if distribution:
        # Windows passes on no variables, and the host's Windows folder is not a workspace.
        where = ["--distribution", distribution, "--user", pwd.getpwuid(os.getuid()).pw_name, "--cd", "/"]
        return Entry(WSL, [*where, "--exec", _ENV, *map("=".join, variables.items()), *command])
    return Entry(command[0], command[1:], variables)


def entry_inside_wsl(entry: Entry) -> Entry:
    """What an entry that was written for Windows launches in WSL. Any other entry is returned as it is."""
    if entry.command != WSL or _ENV not in entry.args[:-1]:
        return entry
    words = entry.args[entry.args.index(_ENV) + 1 :]
    variables = dict(word.split("=", 1) for word in takewhile(re.compile(r"\w+=").match, words[:-1]))
    return Entry(words[len(variables)], words[len(variables) + 1 :], variables)


def _account_home() -> Path | None:
    """What `~` means to a program that is given no HOME."""
    with suppress(KeyError):
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    return None


def is_foreign(entry: Any, distribution: str = "") -> bool:
    """Another product is called Harness too. An entry that launches nothing counts as our old entry."""
    if not isinstance(entry, dict):
        return False
    if not isinstance(command := entry.get("command"), str):
        return any(name.lower().endswith("url") for name in entry)
    arguments = str(entry.get("args"))
    is_ours = Path(command).name in SCRIPTS or "mcp_stdio" in arguments
    if distribution:  # We cannot check from here whether a program exists on Windows.
        return not (is_ours or ("wsl" in command.lower() and any(f"/{name}" in arguments for name in SCRIPTS)))
    return not is_ours and bool(shutil.which(command))


def entry_register(*, host: Host, path: Path, distribution: str = "", dry_run: bool = False) -> Change:
    file = _File(host, path)
    if is_foreign(file.entry, distribution):
        raise Conflict(f'{path} has a server named "{NAME}" that is another program. Rename or remove that one first.')
    merged = _merged(host, file.entry if isinstance(file.entry, dict) else {}, entry_wanted(distribution))
    if merged == file.entry:
        return Change("none")
    return Change("update" if NAME in file.servers else "add", file.change(merged, dry_run=dry_run))


def entry_unregister(*, host: Host, path: Path, distribution: str = "", dry_run: bool = False) -> Change:
    file = _File(host, path)
    if NAME not in file.servers or is_foreign(file.entry, distribution):
        return Change("none")
    return Change("remove", file.change(None, dry_run=dry_run))


def _merged(host: Host, old: Json, wanted: Entry) -> Json:
    """Keep the user's additions to the entry, and keep the address if the user has set their own key."""
    variables = old["env"] if isinstance(old.get("env"), dict) else {}
    ours = OUR_VARIABLES - {"HARNESS_ADDR"} if "HARNESS_API_KEY" in variables else OUR_VARIABLES
    kind = {"type": "stdio"} if host.typed else {}
    env = {name: value for name, value in variables.items() if name not in ours} | wanted.env
    merged = old | kind | {"command": wanted.command, "args": wanted.args, "env": env}
    if not env and old.get("env") != {}:
        del merged["env"]
    return merged


def _differences(old: Json, new: Json, at: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The smallest changes from one to the other: each path with its new value, or with None to remove it."""
    for name, value in new.items():
        if name not in old or (old[name] is not value and old[name] != value):
            if isinstance(value, dict) and isinstance(old.get(name), dict):
                yield from _differences(old[name], value, (*at, name))
            else:
                yield (*at, name), value
    # Last, since a TOML table is removed with its only key.
    yield from (((*at, name), None) for name in old if name not in new)


class _File:
    def __init__(self, host: Host, path: Path) -> None:
        self.path, self.key = path, host.key
        self.data = config_bytes(path=path)
        self.document = config_parse(path=path, data=self.data)
        self.servers = servers_in(path=path, document=self.document, key=self.key)
        self.entry = self.servers.get(NAME)

    def change(self, entry: Json | None, *, dry_run: bool) -> Path | None:
        others = {name: each for name, each in self.servers.items() if name != NAME}
        wanted = self.document | {self.key: others if entry is None else others | {NAME: entry}}
        put, remove = (toml.put, toml.remove) if is_toml(self.path) else (jsonc.put, jsonc.remove)
        # In TOML a table need not be declared before its members.
        implied: Json = {self.key: {}} if is_toml(self.path) else {}
        text = self.data.decode("utf-8-sig")
        newline = newline_of(text)
        for at, value in _differences(implied | self.document, wanted):
            text = remove(text, at) if value is None else put(text, at, value, newline)
        text = "\ufeff" * self.data.startswith(codecs.BOM_UTF8) + text
        try:
            is_right = implied | config_parse(path=self.path, data=text.encode()) == wanted
        except (Invalid, UnicodeError):
            is_right = False
        if not is_right:
            raise Invalid(f'{self.path} could not be edited safely. Change its "{NAME}" entry by hand.')
        return None if dry_run else config_save(path=self.path, old=self.data, text=text)
