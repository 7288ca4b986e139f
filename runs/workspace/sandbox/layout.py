"""One workspace's sandbox: its rules, its home, and the variables that point there."""

import hashlib
import os
from dataclasses import dataclass
from os.path import dirname, expanduser, realpath
from pathlib import Path
from threading import Lock

from cachetools import TTLCache, cached

from harness_site import home
from runs.workspace.sandbox.machine import Rule, carve, credentials_in, machine, read_text
from runs.workspace.sandbox.repository import Repository, repository_of, settings_text, user_settings

# npm finds these files by their hash and checks it, so no run can change what another installs. Its index is private.
_NPM_CONTENT = ".npm/_cacache/content-v2"
_SETUP_CACHES = ("PIP_CACHE_DIR", "UV_CACHE_DIR", "POETRY_CACHE_DIR", "COMPOSER_CACHE_DIR")


@dataclass(frozen=True)
class Layout:
    repository: Repository | None
    rules: list[Rule]
    hidden: frozenset[str]
    variables: dict[str, str]
    files: dict[str, str]
    links: dict[str, str]


def cache_folder(workspace: str) -> Path:
    """A sandbox's home, where package managers keep their caches. Only that workspace's programs can reach it."""
    return home.path("cache") / hashlib.sha256(os.fsencode(workspace)).hexdigest()[:16]


def shared_cache_folder(origin: str) -> Path:
    """The downloads that the clones of one repository share. It holds no settings."""
    repository = repository_of(origin)
    return cache_folder(f"{repository.git_dir if repository else origin}\0shared")


def setup_cache(origin: str) -> tuple[Path, dict[str, str]]:
    """A folder to write, and the variables that make installers use it, for a command that no model has influenced.

    These installers run what is in their caches unchecked, so a model's commands must not be given this.
    """
    folder = _in_use(shared_cache_folder(origin), "setup")
    variables = {name: f"{folder}/{name.lower()}" for name in _SETUP_CACHES}
    # Through a hard link, a later edit of an installed file would change the cache.
    return Path(folder), variables | {"UV_LINK_MODE": "copy"}


def _in_use(cache: Path, part: str = "") -> str:
    (cache / part).mkdir(parents=True, exist_ok=True)
    os.utime(cache)  # Retention deletes the caches that lie idle.
    return str(cache / part)


# Working this out takes longer than most commands do, and they come in bursts.
@cached(TTLCache(256, ttl=5), lock=Lock())
def layout(workspace: str, origin: str) -> Layout:
    given, repository, cache = machine(workspace), repository_of(workspace), _in_use(cache_folder(workspace))
    rules = [*given.rules, (cache, "write"), *carve(workspace, "write", given.hidden)]
    if repository and repository.git_dir != f"{workspace}/.git":
        rules += carve(repository.git_dir, "write", given.hidden)
    if repository and repository.top != workspace:
        # Git compares the whole tree, and test runners read their settings from the folders above.
        above = [str(folder) for folder in Path(workspace).parents if folder.is_relative_to(repository.top)]
        rules += carve(repository.top, "read", given.hidden.union(*map(credentials_in, above)))
    if origin and (borrowed := repository_of(origin)):
        rules.append((f"{borrowed.git_dir}/objects", "read"))
    links = dict(given.links)
    if origin:
        links[_NPM_CONTENT] = _in_use(shared_cache_folder(origin), "npm")
        rules.append((links[_NPM_CONTENT], "write"))

    settings = user_settings(origin or workspace)
    if authority := settings.get("http.sslcainfo"):
        settings["http.sslcainfo"] = realpath(expanduser(authority))
        rules.append((settings["http.sslcainfo"], "read"))
    ignored = read_text(expanduser(settings.pop("core.excludesfile", "~/.config/git/ignore")))
    files = {".config/git/user": settings_text(settings.items()), ".config/git/ignore": ignored, "tmp/.keep": ""}
    return Layout(
        repository=repository,
        rules=rules,
        hidden=given.hidden,
        variables={
            "HOME": cache,
            "TMPDIR": f"{cache}/tmp",
            "GIT_CONFIG_SYSTEM": f"{cache}/.config/git/user",
            # Java reads neither HOME nor TMPDIR.
            "JAVA_TOOL_OPTIONS": f'-Duser.home="{cache}" -Djava.io.tmpdir="{cache}/tmp"',
        },
        files={f"{cache}/{name}": text for name, text in (given.files | files).items()},
        links={f"{cache}/{name}": target for name, target in links.items()},
    )


def git_ceiling(workspace: str, repository: Repository | None) -> str:
    """Keeps git from finding a repository further up, which it could not read or which ignores the workspace."""
    return dirname(repository.top if repository else workspace)
