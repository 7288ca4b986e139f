"""One workspace's sandbox: its rules, its home, and the variables that point there."""

import hashlib
import os
from dataclasses import dataclass
from os.path import dirname, expanduser, realpath
from pathlib import Path
from threading import Lock

from cachetools import TTLCache, cached

from harness_site import home
from runs.workspace.own_code import import_nothing_from
from runs.workspace.sandbox.above import Above, above
from runs.workspace.sandbox.borrowed import borrowed_paths
from runs.workspace.sandbox.environment import command_environment
from runs.workspace.sandbox.machine import Machine, Rule, carve, credentials_in, is_under, machine
from runs.workspace.sandbox.repository import (
    Repository,
    included_by,
    object_stores,
    parts_elsewhere,
    repositories_in,
    repository_of,
    settings_text,
    user_settings,
)
from runs.workspace.sandbox.tool_settings import read_text, users_path

# npm finds these files by their hash and checks it, so no run can change what another installs. Its index is private.
_NPM_CONTENT = ".npm/_cacache/content-v2"
_SIGNING = ("commit.gpgSign", "tag.gpgSign", "tag.forceSignAnnotated", "push.gpgSign")
_SETUP_CACHES = ("PIP_CACHE_DIR", "UV_CACHE_DIR", "POETRY_CACHE_DIR", "COMPOSER_CACHE_DIR")


@dataclass(frozen=True)
class Layout:
    repository: Repository | None
    outer_git: list[str]
    """The git folders outside the workspace, and the parts of them, that its commands can write."""
    rules: list[Rule]
    hidden: frozenset[str]
    variables: dict[str, str]
    files: dict[str, str]
    links: dict[str, str]
    above: Above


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
    os.utime(cache)  # Retention deletes the caches that are unused.
    return str(cache / part)


# Computing this takes longer than most commands do, and commands come in bursts.
@cached(TTLCache(256, ttl=5), lock=Lock())
def layout(workspace: str, origin: str) -> Layout:
    import_nothing_from(workspace)
    given, repository = machine(workspace), repository_of(workspace)
    # A clone has one home, since its setup runs at the top and its agent perhaps in a subfolder.
    cache = _in_use(cache_folder(repository.top if origin and repository else workspace))
    rules = [*given.rules, (cache, "write"), *carve(workspace, "write", given.hidden)]
    # In a clone only a command can have pointed git elsewhere.
    repositories = [*filter(None, [repository]), *([] if origin else repositories_in(workspace))]
    git_parts = [(each.git_dir, "write") for each in repositories]
    if not origin:
        git_parts += (part for each in repositories for part in parts_elsewhere(each.git_dir))
        git_parts += ((path, "read") for each in repositories for path in included_by(each.git_dir, given.hidden))
    git_parts = [(path, access) for path, access in git_parts if not is_under(path, workspace)]
    rules += (rule for path, access in git_parts for rule in carve(path, access, given.hidden))
    if repository and repository.top != workspace:
        # Git compares the whole tree, and test runners read their settings from the folders above.
        parents = [str(folder) for folder in Path(workspace).parents if folder.is_relative_to(repository.top)]
        rules += carve(repository.top, "read", given.hidden.union(*map(credentials_in, parents)))
    if origin and (borrowed := repository_of(origin)):
        rules += ((path, "read") for path in (*borrowed_paths(borrowed), *object_stores(borrowed.git_dir)))
    links = dict(given.links)
    if origin:
        links[_NPM_CONTENT] = _in_use(shared_cache_folder(origin), "npm")
        rules.append((links[_NPM_CONTENT], "write"))

    nearby = above(workspace, given.hidden)
    rules += ((path, "read") for path in nearby.readable)

    settings = user_settings(origin or workspace)
    if authority := settings.get("http.sslcainfo"):
        settings["http.sslcainfo"] = realpath(expanduser(authority))
        rules.append((settings["http.sslcainfo"], "read"))
    ignored = read_text(expanduser(settings.pop("core.excludesfile", users_path(".config/git/ignore"))))
    files = {".config/git/user": settings_text(settings.items()), ".config/git/ignore": ignored, "tmp/.keep": ""}
    return Layout(
        repository=repository,
        outer_git=[path for path, access in git_parts if access == "write"],
        rules=rules,
        hidden=given.hidden,
        variables=_variables(cache, given),
        files={f"{cache}/{name}": text for name, text in (given.files | files).items()},
        links={f"{cache}/{name}": target for name, target in links.items()},
        above=nearby,
    )


def _variables(cache: str, given: Machine) -> dict[str, str]:
    users_java = command_environment(confined=True).get("JAVA_TOOL_OPTIONS", "")
    variables = {
        "HOME": cache,
        "TMPDIR": f"{cache}/tmp",
        "GIT_CONFIG_SYSTEM": f"{cache}/.config/git/user",
        # Java reads neither HOME nor TMPDIR.
        "JAVA_TOOL_OPTIONS": f'{users_java} -Duser.home="{cache}" -Djava.io.tmpdir="{cache}/tmp"'.lstrip(),
        # Chromium's own sandbox cannot start inside another, and it then exits.
        "CHROME_EXTRA_FLAGS": "--no-sandbox",
        "ELECTRON_DISABLE_SANDBOX": "1",
        "PUPPETEER_DANGEROUS_NO_SANDBOX": "true",
        **{name: f"{cache}/{place}" for name, place in given.variables.items()},
    }
    # The sandbox has no signing key. Only these variables override a repository's own settings.
    for number, key in enumerate(_SIGNING):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": "false"}
    variables["GIT_CONFIG_COUNT"] = str(len(_SIGNING))
    return variables


def git_ceiling(workspace: str, repository: Repository | None) -> str:
    """Keeps git from finding a repository further up, which it could not read or which ignores the workspace."""
    return dirname(repository.top if repository else workspace)
