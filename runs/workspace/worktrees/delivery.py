"""Bring a clone's commits into the user's repository, as a branch."""

import asyncio
import os
from collections.abc import Collection
from pathlib import Path

from harness_site.errors import Conflict, HarnessError
from harness_site.text import clean
from runs.models import Run
from runs.notify.notices import notice_add
from runs.workspace.worktrees import commits
from runs.workspace.worktrees.checkout import Checkout
from runs.workspace.worktrees.clones import Clone
from runs.workspace.worktrees.folders import scratch_folder
from runs.workspace.worktrees.git import Git
from runs.workspace.worktrees.lfs import lfs_deliver
from runs.workspace.worktrees.making import clone_upgrade, new_branch_name
from runs.workspace.worktrees.parts import NOT_USERS, Part
from runs.workspace.worktrees.rewriting import undo_commit
from runs.workspace.worktrees.settings import formats_of, view_write


async def deliver(
    run: Run, message: str, *, as_checked: bool = False, undone: Collection[str] = (), undone_since: str = ""
) -> str:
    """Commit what is left, unless `as_checked`, and make it the user's `run.branch`. Returns what went wrong.

    `undone` has the absolute paths of the files that an undo has just restored. `undone_since` is the first run
    whose changes it covers, or empty for all.
    """
    clone, run.branch = Clone.of(run), ""
    if clone.state.needs_setup:  # No agent has worked there.
        return ""
    try:
        await clone_upgrade(clone)
        await commits.check_clean_up(clone)
        top = await Part.top_of(clone)
        if as_checked and clone.state.commit:
            clone.state.passed = clone.state.commit
        elif undone:
            await undo_commit(top, message, top.own(list(undone)), since=undone_since)
        else:
            await commits.commit_rest(top, message)
        clone.state.draft = ""
        await _deliver_all(top, clone.state.commit, is_undo=bool(undone))
    except HarnessError as error:
        problem = clean(f"The work is in {clone.path}, and not all of it reached {run.workspace}: {error.message}")
    else:
        problem = ""
    clone.state.has_undelivered = bool(problem)
    if clone.path.parent.exists():
        clone.save()
    return problem


async def _deliver_all(top: Part, commit: str, *, is_undo: bool) -> None:
    assert top.users
    run, state = top.clone.run, top.clone.state
    on_branch = await top.git.current_branch()
    await lfs_deliver(top, top.users, commit)
    if not await _update(top, top.users, commit, may_replace=on_branch == state.branch, is_undo=is_undo):
        taken, state.branch = state.branch, await new_branch_name(run, top.users)
        await _fetch(top, top.users, commit, state.branch)
        await notice_add(run.caller, f"The work is on {state.branch}, since it could not be added to {taken}.")
    elif on_branch not in ("", state.branch):
        await notice_add(run.caller, f"The work on the agent's branch {on_branch} arrived as {state.branch}.")
    run.branch, state.delivered = state.branch, commit
    top.clone.save()
    await _deliver_other_branches(top, top.users)
    if problems := await _deliver_submodules(top, commit):
        raise Conflict(" ".join(problems))


async def _update(top: Part, users: Checkout, commit: str, *, may_replace: bool, is_undo: bool) -> bool:
    """Put the user's branch at that commit. False if that would undo something of the user's."""
    state = top.clone.state
    tip = await users.git.commit_of(f"refs/heads/{state.branch}")
    if tip == commit:
        return True
    if tip and await users.is_checked_out(state.branch):
        return False
    is_rewritten = tip and not await top.git.contains(commit, tip)
    # What has been pushed could not be pushed again under that name.
    is_replaceable = (may_replace or is_undo) and tip == state.delivered
    if is_rewritten and (not is_replaceable or await users.git("branch", "--remotes", f"--contains={tip}")):
        return False
    try:
        await _fetch(top, users, commit, state.branch, replaces=tip)
    except Conflict:
        return False
    if is_rewritten and not is_undo:
        await notice_add(top.clone.run.caller, f"The agent rewrote {state.branch}. It was at {tip[:12]} before.")
    return True


async def _fetch(part: Part, users: Checkout, commit: str, branch: str, *, replaces: str = "") -> None:
    """Raises `Conflict` unless the branch is still at `replaces` or, without `replaces`, is new."""
    async with scratch_folder() as view:
        # Do not fetch from the clone itself: git would read its settings while it can write the user's repository.
        formats = formats_of(users, "objectformat")
        names = ("objects", "shallow")
        await asyncio.to_thread(view_write, view, part.git_dir, names=names, head=commit, formats=formats)
        (view / "refs").mkdir()
        fetch_options = ("--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules")
        await users.git("fetch", *fetch_options, str(view), "HEAD", read_paths=[view, part.git_dir])
    done = await users.git.attempt("update-ref", "-m", part.clone.run.id, f"refs/heads/{branch}", commit, replaces)
    if not done.ok:
        raise Conflict(f"git could not write the branch {branch}: {done.error}")


async def _is_on_a_branch(users: Checkout, commit: str) -> bool:
    return bool((await users.git.attempt("branch", "--all", f"--contains={commit}")).stdout)


async def _deliver_other_branches(top: Part, users: Checkout) -> None:
    run = top.clone.run
    unmerged = await top.git("branch", "--no-merged=HEAD", "--format=%(objectname) %(refname:lstrip=2)")
    for tip, _, name in (line.partition(" ") for line in unmerged.split("\n") if line):
        if not await top.git("rev-list", "-1", tip, *NOT_USERS) or await _is_on_a_branch(users, tip):
            continue
        if await commits.secrets_in(top, tip):
            raise Conflict(f"Its branch {name} holds a file that must stay secret.")
        branch = f"harness-{run.id}/{name}"
        await lfs_deliver(top, users, tip)
        await _fetch(top, users, tip, branch, replaces=await users.git.commit_of(f"refs/heads/{branch}"))
        await notice_add(run.caller, f"The agent also left commits on {name}. They arrived as {branch}.")


async def _deliver_submodules(parent: Part, parent_commit: str) -> list[str]:
    """Deliver each submodule's new commits to the user's checkout of it. Returns what could not be delivered."""
    run, problems = parent.clone.run, []
    for part in await parent.submodules():
        name = part.name_of()
        if not part.is_checked_out:
            if part.path.is_dir() and any(part.path.iterdir()):
                problems.append(f"The files in {part.path} are in a submodule that is not checked out.")
            continue
        commit = await parent.git.linked_commit(parent_commit, str(part.path.relative_to(parent.path)))
        if commit and await part.git("rev-list", "-1", commit, *NOT_USERS):
            if not part.users:
                problems.append(f"The commits in {part.path} are of a submodule that you have not checked out.")
            elif not await _is_on_a_branch(part.users, commit):
                branch = run.branch
                tip = await part.users.git.commit_of(f"refs/heads/{branch}")
                if tip and (await part.users.is_checked_out(branch) or not await part.git.contains(commit, tip)):
                    branch, tip = await new_branch_name(run, part.users), ""
                await lfs_deliver(part, part.users, commit)
                await _fetch(part, part.users, commit, branch, replaces=tip)
                await notice_add(run.caller, f"The changes to the submodule {name} are on its branch {branch}.")
        problems += await _deliver_submodules(part, commit) if commit else []
    return problems


async def branch_size(run: Run) -> int:
    """The lines that an ended run's conversation added or removed on its branch. A binary file counts as one."""
    start, users = Clone.of(run).state.start or "HEAD", await Checkout.of(run)
    rows = await users.git("diff-tree", "-r", "-M", "--numstat", start, f"refs/heads/{run.branch}")
    counts = (row.split("\t")[:2] for row in rows.split("\n") if row)
    return sum(1 if added == "-" else int(added) + int(removed) for added, removed in counts)


async def branch_lacks(run: Run, names: list[str]) -> list[str]:
    """The named files (relative to the run's folder) that its branch does not contain."""
    git = Git.confined(run, Path(run.workspace))
    listed = await git.attempt("ls-tree", "-r", "-z", "--name-only", f"refs/heads/{run.branch}")
    held = set(os.fsdecode(listed.stdout).split("\0"))
    # A submodule is listed without its files.
    return [name for name in names if listed.ok and held.isdisjoint(map(str, (name, *Path(name).parents)))]
