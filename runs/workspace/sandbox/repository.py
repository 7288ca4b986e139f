"""The git repository to which a workspace belongs, and the user's git settings for it."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from os.path import basename, dirname, expanduser, realpath
from pathlib import Path

from harness_site.errors import Unavailable
from runs.workspace.links import followed, is_users
from runs.workspace.sandbox.environment import child_environment, without_secrets
from runs.workspace.sandbox.machine import Rule, harness_files, is_under
from runs.workspace.sandbox.tool_settings import read_text

# The user's PATH often starts with a virtualenv in the workspace, where a sandbox could put a git of its own.
_SYSTEM_PATH = "/opt/homebrew/bin:/usr/local/bin:/usr/bin:/run/current-system/sw/bin"
_COPIED_SETTINGS = re.compile(
    r"(user|author|committer)\.(name|email)|core\.(autocrlf|eol|excludesfile)|init\.defaultbranch|pull\.(rebase|ff)"
    r"|safe\.directory|http\.(proxy|sslcainfo)|filter\.lfs\.\w+"
)
_INCLUDED = re.compile(r'^\s*path\s*=\s*"?([^"\0\n]+?)"?\s*$', re.MULTILINE)
_SECTION = re.compile(r"(\s|[#;].*\n)*\[\w+[] ]")
_LINKED_PARTS = {
    **dict.fromkeys(("objects", "refs", "logs", "lfs", "rr-cache", "packed-refs", "shallow"), "write"),
    **dict.fromkeys(("config", "hooks", "info"), "read"),
}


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
    if os.path.isdir(marker) and not os.path.islink(marker):
        return marker if os.path.exists(f"{marker}/HEAD") else None
    pointer = "" if os.path.isdir(marker) else read_text(marker).removeprefix("gitdir:").replace("\0", "").strip()
    written = os.path.join(top, pointer) if pointer else marker
    named = realpath(written)
    if is_linked := basename(dirname(named)) == "worktrees":
        git_dir, back = dirname(dirname(named)), read_text(f"{named}/gitdir").strip().removesuffix("/.git")
    else:
        setting = re.search(r"^\s*worktree = (.+)$", read_text(f"{named}/config"), re.MULTILINE)
        git_dir, back = named, setting[1].strip() if setting else ""
    if not (os.path.isdir(f"{git_dir}/objects") and os.path.isfile(f"{git_dir}/HEAD")):
        return None
    its_tree = os.path.normpath(os.path.join(named, back)) if back else ""
    if is_under(git_dir, top) or its_tree == top:
        return git_dir
    # A command can write `.git`, and so can an archive that the user unpacks. Neither may point to another project's
    # repository.
    is_beside_files = basename(git_dir) == ".git" and not is_linked and len(os.listdir(dirname(git_dir))) > 1
    is_anothers = os.path.exists(its_tree) or is_beside_files
    return git_dir if not is_anothers and _may_be_given(git_dir) and is_users(marker) and followed(written) else None


def _may_be_given(path: str) -> bool:
    return not is_under(realpath(expanduser("~")), path) and not any(is_under(path, own) for own in harness_files())


def repositories_in(folder: str) -> list[Repository]:
    """The repositories whose working tree is a direct subfolder."""
    with suppress(OSError), os.scandir(folder) as entries:
        tops = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
        return [Repository(top, found) for top in tops if os.path.lexists(f"{top}/.git") and (found := _git_dir(top))]
    return []


def parts_elsewhere(git_dir: str) -> list[Rule]:
    """What the user has linked into a git folder, and the objects that it borrows."""
    rules = []
    for name, access in _LINKED_PARTS.items():
        if os.path.islink(path := f"{git_dir}/{name}") and (real := followed(path)) and basename(real) == name:
            rules.append((real, access))
    rules += ((store, "read") for store in object_stores(git_dir)[1:])
    return [rule for rule in rules if _may_be_given(rule[0])]


def included_by(git_dir: str, hidden: Iterable[str]) -> list[str]:
    """The files that its settings include, without which git does not start.

    A command can add an include, so a file is given only if it is named like git's settings and has no login.
    """
    files = [f"{git_dir}/config"]
    for file in files:
        for named in _INCLUDED.findall(read_text(file)):
            real = followed(os.path.join(dirname(file), named))
            if not real or real in files or any(is_under(real, path) for path in hidden) or not os.path.isfile(real):
                continue
            is_settings = "git" in basename(real).lower() or "git" in basename(dirname(real)).lower()
            if is_settings and without_secrets(text := read_text(real)) == text and _SECTION.match(text):
                files.append(real)
    return files[1:]


def object_stores(git_dir: str) -> list[str]:
    """Its own `objects` folder, and then those that git follows from there."""
    stores = [own] if (own := followed(f"{git_dir}/objects")) and basename(own) == "objects" else []
    for store in stores:
        if (listing := followed(f"{store}/info/alternates")) and is_users(listing):
            for line in read_text(listing).replace("\0", "").splitlines():
                other = followed(os.path.join(store, line))
                if other and basename(other) == "objects" and other not in stores and _may_be_given(other):
                    stores.append(other)
    return stores


def embedded_in(top: Path, index: Path) -> list[Path]:
    """The repositories that an index records, declared as submodules or not. `git status` runs git in each."""
    try:
        return _embedded_in(top, os.stat(index).st_ctime_ns)
    except (OSError, Unavailable):  # Git hangs on a pipe that the settings include, and the check must continue.
        return []


@functools.lru_cache(1024)
def _embedded_in(top: Path, _index_changed: int) -> list[Path]:
    names = re.findall(r"\x00160000 \w+ \d\t([^\0]+)", "\0" + _ask_git(str(top), "ls-files", "--stage", "-z"))
    return [path for name in names if (path := Path(realpath(top / name))).is_relative_to(top)]


def user_settings(folder: str) -> dict[str, str]:
    """The user's git identity in that folder, and those of their settings that hold no secret and need no key."""
    fields = _ask_git(folder, "config", "--list", "--show-scope", "-z").split("\0")
    settings = {"user.name": "Harness", "user.email": "harness@localhost"}
    for scope, entry in zip(fields[::2], fields[1::2], strict=False):
        key, _, value = entry.partition("\n")
        # A clone lacks the repository's own settings, which may say who the user is there.
        if (scope in ("system", "global") or key.startswith("user.")) and _COPIED_SETTINGS.fullmatch(key):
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
    """Runs outside the sandbox, whose rules depend on the answer. Only for commands that start no other program."""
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
