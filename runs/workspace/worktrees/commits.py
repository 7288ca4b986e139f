"""Commit what the agent left in a clone, and remove what a check left there."""

import asyncio
import hashlib
import os
from contextlib import suppress
from io import BufferedReader
from pathlib import Path, PurePosixPath
from typing import cast

from harness_site.errors import Conflict, HarnessError, Unavailable
from runs.notify.notices import notice_add
from runs.workspace import paths
from runs.workspace.sandbox.borrowed import declared_submodules
from runs.workspace.sandbox.keeper.ignores import DEPENDENCY_FOLDERS
from runs.workspace.worktrees.clones import Clone
from runs.workspace.worktrees.git import Change, Git, listing, some
from runs.workspace.worktrees.parts import NOT_USERS, Part
from runs.workspace.worktrees.settings import filter_failure

_OPERATIONS = {
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
}
_GIT_CRYPT_HEADER = b"\0GITCRYPT\0"
_COMPILED_HEADERS = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"!<arch>\n")
"""Programs, object files and libraries of Linux and macOS."""


async def new_files(git: Git) -> list[str]:
    """Untracked and not ignored, outside folders of installed packages. A nested repository ends in a slash."""
    untracked = ("ls-files", "--others", "--exclude-standard")
    found = await git.names(*untracked, *(f"--exclude={name}/" for name in DEPENDENCY_FOLDERS))
    # Git lists a folder's contents only if it tracks something there. Such a folder is source, whatever its name.
    source = [
        f":(literal){path}"
        for path in await git.names(*untracked, "--directory")
        if PurePosixPath(path).name not in DEPENDENCY_FOLDERS and set(path.split("/")) & DEPENDENCY_FOLDERS
    ]
    return found + (await git.names(*untracked, "--", *source) if source else [])


def digest_of(file: Path) -> str:
    """Empty for anything but a regular file."""
    with suppress(HarnessError), paths.opened(file) as stream:
        return hashlib.file_digest(cast(BufferedReader, stream), "sha256").hexdigest()
    return ""


def _compiled(part: Part, names: list[str]) -> list[str]:
    found = []
    for name in names:
        with suppress(HarnessError), paths.opened(part.path / name) as stream:
            if stream.read(8).startswith(_COMPILED_HEADERS):
                found.append(name)
    return found


def _changed_leftovers(part: Part) -> list[str]:
    """A file that setup left becomes the agent's work when the agent changes it."""
    left = {name: digest for name, digest in part.clone.state.leftovers.items() if digest}
    changed = [name for name, digest in left.items() if digest_of(part.clone.path / name) not in ("", digest)]
    return part.own(changed)


def _unlock(part: Part) -> None:
    """The run's commands have ended, so any remaining lock was left by a killed git process."""
    with suppress(HarnessError):
        paths.remove(part.git_dir / "index.lock")


async def _stage(part: Part) -> None:
    git = part.git
    _unlock(part)
    await git("add", "--update", *(["--sparse"] if (part.git_dir / "info/sparse-checkout").exists() else []))
    # For a repository that the agent created in the clone, git would deliver only a gitlink and none of the files.
    declared = await asyncio.to_thread(declared_submodules, str(part.path))
    if undeclared := [
        path for path in await git.gitlinks() if path not in declared and (part.path / path / ".git").exists()
    ]:
        await git("update-index", "--force-remove", "-z", "--stdin", stdin=listing(undeclared))
    entered: list[str] = []
    new = await new_files(git)
    while nested := [path for path in new if path.endswith("/")]:
        # Git enters a nested repository only if the index has an entry inside it.
        entered += (placeholders := [f"{path}.harness-placeholder" for path in nested])
        empty = await git("hash-object", "--stdin")
        entries = listing(f"100644 {empty}\t{path}" for path in placeholders)
        await git("update-index", "--replace", "-z", "--index-info", stdin=entries)
        new = await new_files(git)
    # Running the tests builds these, and not every project has a .gitignore.
    if compiled := await asyncio.to_thread(_compiled, part, new):
        new = sorted(set(new) - set(compiled))
        text = f"Compiled files were left out of the branch: {some(map(part.name_of, compiled))}."
        await notice_add(part.clone.run.caller, f"{text} To keep one, have the agent `git add` it.")
    if new := [*new, *entered, *await asyncio.to_thread(_changed_leftovers, part)]:
        await git("update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=listing(new))
    if copied := part.own(part.clone.state.copied):
        await git("update-index", "--force-remove", "-z", "--stdin", stdin=listing(copied))


async def new_changes(git: Git, commit: str) -> list[Change]:
    """What the commits that the user's repository lacks add or change, in any of their versions."""
    return await git.changes("log", "--format=", "-m", "--root", "--diff-filter=d", commit, *NOT_USERS)


async def secrets_in(part: Part, commit: str) -> list[str]:
    """Files in new commits that must not reach the user's repository as they are."""
    changes = [each for each in await new_changes(part.git, commit) if each.mode.startswith("100")]
    names = {each.path for each in changes}
    found = names & set(part.own(part.clone.state.copied))
    if not (part.users and names):
        return sorted(found)
    ours, theirs = await part.git.filters_of(names), await part.users.git.filters_of(names)
    # The agent may have dropped the attribute. For LFS that is an ordinary change.
    found |= {path for path, name in theirs.items() if name in part.users.filter_names - {"lfs", ours.get(path)}}
    # A locked repository has the attribute and no filter.
    encrypted = {path for path, name in (*ours.items(), *theirs.items()) if name.startswith("git-crypt")}
    for path, _, blob in {each for each in changes if each.path in encrypted}:
        start = await part.git.attempt("cat-file", "blob", blob, max_output_bytes=len(_GIT_CRYPT_HEADER))
        if start.stdout not in (_GIT_CRYPT_HEADER, b""):
            found.add(path)
    return sorted(found)


async def _commit(part: Part, message: str, *options: str) -> None:
    try:
        await _stage(part)
    except Unavailable as error:
        raise filter_failure(error) from None
    if await part.git("diff", "--cached", "--name-only", "--no-renames", "--ignore-submodules=none"):
        plain_options = ("--quiet", "--no-gpg-sign", "--cleanup=whitespace", "--file=-")
        await part.git("commit", *plain_options, *options, stdin=message.encode())


async def part_commit(part: Part, message: str, *, amend: bool = False) -> None:
    """Commit what is left. Raises `Conflict` if the commits hold a secret that cannot be taken out."""
    git = part.git
    await _commit(part, message, *(["--amend", "--allow-empty"] if amend else []))
    if not (secrets := await secrets_in(part, "HEAD")):
        return
    oldest = (await git("rev-list", "--first-parent", "HEAD", *NOT_USERS)).rpartition("\n")[2]
    if base := await git.commit_of(f"{oldest}^"):
        before = await git("rev-parse", "HEAD")
        await git("reset", "--quiet", "--soft", base)
        # Without their entries, git reads the files again, through their filters.
        await git("update-index", "--force-remove", "-z", "--stdin", stdin=listing(secrets))
        await _commit(part, message)
        if not await secrets_in(part, "HEAD"):
            shown = some(map(part.name_of, secrets))
            await notice_add(
                part.clone.run.caller, f"The agent's commits were joined into one, to keep {shown} secret."
            )
            return
        await git("reset", "--quiet", before)
    raise Conflict(
        f"{some(map(part.name_of, secrets))} would be committed without the filter that your checkout's attributes "
        "name. Unlock the repository, or have the agent restore .gitattributes, and continue the run."
    )


async def commit_rest(top: Part, message: str) -> str:
    """Commit the remaining changes, also in each submodule. Returns the commit."""
    clone = top.clone
    if operation := unfinished_operation(top.git_dir):
        text = f"The agent left a {operation} unfinished, and its files were committed as they were."
        await notice_add(clone.run.caller, text)
    before = await top.git.commit_of("HEAD")
    is_on_draft = bool(before) and before == clone.state.draft and not operation
    for part in await top.with_submodules():
        await part_commit(part, message, amend=is_on_draft and part is top)
    clone.state.commit = await top.git("rev-parse", "HEAD")
    if clone.state.commit != before:
        clone.state.draft = clone.state.commit
    clone.save()
    return clone.state.commit


def unfinished_operation(git_dir: Path) -> str:
    return next((name for file, name in _OPERATIONS.items() if os.path.lexists(git_dir / file)), "")


async def tracked_restore(part: Part, commit: str) -> list[str]:
    """Restore the tracked files from that commit, in submodules too. Returns those that differed."""
    differing = ("diff", "--name-only", "--no-renames", "--diff-filter=a", "--ignore-submodules=all", commit, "--")
    changed = [part.name_of(path) for path in await part.git.names(*differing)]
    _unlock(part)
    await part.git("reset", "--quiet", "--hard", commit)
    for submodule in await part.submodules():
        if submodule.is_checked_out:
            linked = await part.git.linked_commit(commit, str(submodule.path.relative_to(part.path)))
            changed += await tracked_restore(submodule, linked)
    return changed


def check_begin(clone: Clone) -> None:
    clone.state.is_checking = True
    clone.save()


async def check_clean_up(clone: Clone) -> list[str]:
    """Go back to the commit on which a check began, if one did. Returns the tracked files that it changed."""
    if not clone.state.is_checking:
        return []
    top = await Part.top_of(clone)
    changed = await tracked_restore(top, clone.state.commit)
    for part in await top.with_submodules():
        await part.git("clean", "--quiet", "-ffd", *(f"--exclude={name}" for name in DEPENDENCY_FOLDERS))
    # The check's changes to these files are not the agent's work either.
    for name in [name for name, digest in clone.state.leftovers.items() if digest]:
        clone.state.leftovers[name] = await asyncio.to_thread(digest_of, clone.path / name)
    clone.state.is_checking = False
    clone.save()
    return changed
