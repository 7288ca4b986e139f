"""The git repository to which a workspace belongs, and the user's git settings for it."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from os.path import basename, dirname, expanduser, realpath
from pathlib import Path

from harness_site.errors import Unavailable
from runs.workspace.sandbox.environment import child_environment, without_secrets
from runs.workspace.sandbox.machine import is_under, read_text

# The user's PATH often starts with a virtualenv in the workspace, where a sandbox could put a git of its own.
_SYSTEM_PATH = "/opt/homebrew/bin:/usr/local/bin:/usr/bin:/run/current-system/sw/bin"
_CARRIED_SETTINGS = re.compile(
    r"(user|author|committer)\.(name|email)|core\.(autocrlf|eol|excludesfile)|init\.defaultbranch|pull\.(rebase|ff)"
    r"|safe\.directory|http\.(proxy|sslcainfo)|filter\.lfs\.\w+"
)


@dataclass(frozen=True)
class Repository:
    top: str
    """The top of the working tree: the workspace, or a folder above it."""
    git_dir: str
    """Holds the objects, hooks and settings. A linked worktree shares it with the others."""


def system_git() -> str:
    """The git to run outside the sandbox."""
    return shutil.which("git", path=_SYSTEM_PATH) or "git"


def repository_of(folder: str) -> Repository | None:
    home = realpath(expanduser("~"))
    for top in map(str, (Path(folder), *Path(folder).parents)):
        if is_under(home, top):  # A repository of dotfiles is not the project's.
            return None
        if os.path.lexists(f"{top}/.git"):
            git_dir = _git_dir(top)
            if not git_dir or (top != folder and _ask_git(folder, "check-ignore", "--no-index", ".")):
                return None
            return Repository(top, git_dir)
    return None


def _git_dir(top: str) -> str | None:
    marker = f"{top}/.git"
    if os.path.islink(marker):
        return None
    if os.path.isdir(marker):
        return marker if os.path.exists(f"{marker}/HEAD") else None
    # A sandbox can write this file, so it counts only if the folder that it names points back.
    named = realpath(os.path.join(top, read_text(marker).removeprefix("gitdir:").replace("\0", "").strip()))
    if is_under(named, top):
        return None
    if basename(dirname(named)) == "worktrees":
        git_dir, back, expected = dirname(dirname(named)), read_text(f"{named}/gitdir"), marker
    else:
        setting = re.search(r"^\s*worktree = (.+)$", read_text(f"{named}/config"), re.MULTILINE)
        git_dir, back, expected = named, setting[1] if setting else "", top
    points_back = os.path.normpath(os.path.join(named, back.strip())) == expected
    return git_dir if points_back and os.path.isdir(f"{git_dir}/objects") else None


def embedded_in(top: Path, index: Path) -> list[Path]:
    """The repositories that an index records, declared as submodules or not. `git status` runs git in each."""
    try:
        return _embedded_in(top, os.stat(index).st_ctime_ns)
    except (OSError, Unavailable):  # Git hangs on a pipe that the settings include, which must not stop their check.
        return []


@functools.lru_cache(1024)
def _embedded_in(top: Path, _index_changed: int) -> list[Path]:
    names = re.findall(r"\x00160000 \w+ \d\t([^\0]+)", "\0" + _ask_git(str(top), "ls-files", "--stage", "-z"))
    return [path for name in names if (path := Path(realpath(top / name))).is_relative_to(top)]


def user_settings(folder: str) -> dict[str, str]:
    """Who the user is in that folder, and those of their settings that hold no secret and need no key."""
    fields = _ask_git(folder, "config", "--list", "--show-scope", "-z").split("\0")
    settings = {"user.name": "Harness", "user.email": "harness@localhost"}
    for scope, entry in zip(fields[::2], fields[1::2], strict=False):
        key, _, value = entry.partition("\n")
        # A clone lacks the repository's own settings, which may say who the user is there.
        if (scope in ("system", "global") or key.startswith("user.")) and _CARRIED_SETTINGS.fullmatch(key):
            settings[key] = without_secrets(value) if key == "http.proxy" else value
    return settings


def settings_in(data: bytes) -> list[tuple[str, str]]:
    """A settings file's keys and values, in order. Empty if git would refuse the file."""
    entries = _ask_git("/", "config", "--file", "-", "--no-includes", "--list", "-z", stdin=data).split("\0")[:-1]
    return [(key, value if has_value else "true") for key, has_value, value in (e.partition("\n") for e in entries)]


def settings_text(settings: Iterable[tuple[str, str]]) -> str:
    def quoted(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

    lines = []
    for group, members in groupby(settings, key=lambda setting: setting[0].rpartition(".")[0]):
        section, dot, subsection = group.partition(".")
        lines.append(f"[{section} {quoted(subsection)}]\n" if dot else f"[{section}]\n")
        lines += (f"\t{key.rpartition('.')[2]} = {quoted(value)}\n" for key, value in members)
    return "".join(lines)


def _ask_git(folder: str, *arguments: str, stdin: bytes = b"") -> str:
    """Outside the sandbox, whose shape depends on the answer. Only for commands that start no other program."""
    # With no protocol allowed, a partial clone cannot fetch what it lacks.
    variables = {"XDG_CONFIG_HOME": os.environ.get("XDG_CONFIG_HOME", ""), "GIT_ALLOW_PROTOCOL": ""}
    try:
        answer = subprocess.run(
            [system_git(), "-C", folder, "-c", "core.fsmonitor=false", *arguments],
            env=child_environment() | variables,
            input=stdin,
            capture_output=True,
            timeout=10,
        )
    except FileNotFoundError:
        raise Unavailable("Harness needs git, and it is not on PATH. Install it.") from None
    except subprocess.TimeoutExpired:
        raise Unavailable(f"git hangs on the settings of {folder}. Check what its .git/config includes.") from None
    return os.fsdecode(answer.stdout) if answer.returncode == 0 else ""
