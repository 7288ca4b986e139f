"""What a clone's sandbox may read of the user's repository: its history, and never its settings, which hold logins."""

import re
from collections.abc import Iterator
from os.path import realpath

from runs.workspace.sandbox.machine import is_under
from runs.workspace.sandbox.repository import Repository, repository_of
from runs.workspace.sandbox.tool_settings import read_text

BORROWED = ("objects", "refs", "packed-refs", "reftable", "shallow", "lfs/objects", "git-crypt/keys")


def declared_submodules(top: str) -> list[str]:
    return re.findall(r'^\s*path\s*=\s*"?(.+?)"?\s*$', read_text(f"{top}/.gitmodules"), re.MULTILINE)


def submodules_of(top: str) -> dict[str, Repository]:
    """The submodules that are checked out directly in that working tree, by their paths there."""
    found = {}
    for path in declared_submodules(top):
        folder = f"{top}/{path}"
        is_inside = "\0" not in path and folder == realpath(folder) and is_under(folder, top)
        if is_inside and (repository := repository_of(folder)) and repository.top == folder:
            found[path] = repository
    return found


def borrowed_paths(repository: Repository) -> Iterator[str]:
    yield from (f"{repository.git_dir}/{name}" for name in BORROWED)
    for submodule in submodules_of(repository.top).values():
        yield from borrowed_paths(submodule)
