"""Make a conversation's clone, and bring it up to date for each later run."""

import asyncio
import os
import secrets
from pathlib import Path

from harness_site.auth.caller import Caller
from harness_site.db import db
from harness_site.errors import Invalid
from harness_site.text import short_id
from runs.models import Run
from runs.notify.notices import notice_add
from runs.workspace import paths, project
from runs.workspace.sandbox.keeper.temporary import tree_remove
from runs.workspace.sandbox.layout import shared_cache_folder
from runs.workspace.secrets import masked
from runs.workspace.worktrees import commits, files, settings
from runs.workspace.worktrees.checkout import Checkout, no_repository
from runs.workspace.worktrees.clones import Clone, kept_commit, last_delivered, task_of
from runs.workspace.worktrees.folders import folder_of
from runs.workspace.worktrees.git import some
from runs.workspace.worktrees.messages import UNCOMMITTED_MESSAGE, slug_of
from runs.workspace.worktrees.parts import BASE_REF, Part
from runs.workspace.worktrees.state import State


async def clone_enter(run: Run) -> Caller:
    """The run's caller, moved into the clone, which is made if this is the first time."""
    clone, users, earlier = Clone.of(run), await Checkout.of(run), await db(last_delivered, run)
    top = Part(clone, clone.path, users)
    # After a failed setup no agent has worked there, and the user may have committed a fix.
    if clone.state.is_incomplete or clone.state.needs_setup or not clone.path.exists():
        await _make(top, users, earlier)
    else:
        await clone_upgrade(clone)
        await commits.check_clean_up(clone)
        await _update_from_user(top, users, earlier)
    clone.state.run_starts[run.id] = clone.state.delivered
    clone.save()
    if run.request.include_uncommitted and not (clone.state.has_uncommitted or earlier):
        await notice_add(run.caller, "include_uncommitted had no effect, since this conversation's worktree exists.")
    inside = Path(run.workspace).relative_to(users.top)
    if (workspace := clone.path / inside) != workspace.resolve():
        raise Invalid(f"{inside} is a link in the repository's commit. Start the run at {users.top}.")
    workspace.mkdir(parents=True, exist_ok=True)
    return run.caller.replace(workspace=str(workspace), origin=run.workspace)


async def new_branch_name(run: Run, users: Checkout) -> str:
    """It ends in the run's short id, which the commands accept."""
    slug = slug_of(await masked(run.caller, await db(task_of, run)))
    name = f"{slug}-{short_id(run.id)}".removeprefix("-")
    taken = await users.git("for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads/harness")
    # A branch named `harness` prevents all branch names that start with `harness/`.
    if not {"harness", f"harness/{name}"} & set(taken.split("\n")):
        return f"harness/{name}"
    return f"harness-{name}-{secrets.token_hex(2)}"


async def _make(top: Part, users: Checkout, earlier: Run | None) -> None:
    clone, run = top.clone, top.clone.run
    if not (head := await users.git.commit_of("HEAD")):
        raise no_repository(run)
    tip = await users.git.commit_of(f"refs/heads/{earlier.branch}") if earlier else ""
    if earlier and not tip:
        await notice_add(run.caller, f"The branch {earlier.branch} is gone, so this run began at your current commit.")
    is_own = (
        earlier and earlier.conversation_id == run.conversation_id and not await users.is_checked_out(earlier.branch)
    )
    kept = await db(kept_commit, earlier, tip) if earlier and tip else ""
    state = clone.state = State(
        is_incomplete=True,
        is_configured=True,
        shared_cache=str(await asyncio.to_thread(shared_cache_folder, run.workspace)),
        branch=earlier.branch if earlier and is_own else await new_branch_name(run, users),
        onto=await users.git.current_branch(),
        is_users_start=not tip,
        has_uncommitted=run.request.include_uncommitted and not tip,
        needs_setup=bool(run.project and run.project.setup),
        delivered=tip if is_own else "",
    )
    await asyncio.to_thread(folder_of, run.conversation_id)
    clone.save()
    await asyncio.to_thread(tree_remove, clone.path)
    clone.path.mkdir()
    parts = await _check_out(top, users, tip or head)
    await _copy_wanted(parts, users)
    if state.is_users_start:
        await _commit_or_report_uncommitted(parts)
    state.start = await top.git("rev-parse", "HEAD")
    state.kept, state.is_incomplete = kept or state.start, False
    clone.save()


async def _check_out(part: Part, users: Checkout, commit: str) -> list[Part]:
    """Returns the part, after its submodules."""
    git, state = part.git, part.clone.state
    object_format = users.settings.get("extensions.objectformat", "sha1")
    variables = {"GIT_DEFAULT_REF_FORMAT": "files"}
    await git("init", "--quiet", "--template=", f"--object-format={object_format}", variables=variables)
    await settings.configure(part, users)
    await _write_refs(part, users, commit)
    # Without filters at first, since one may run a script of the repository that is not yet there.
    unfiltered = git.with_settings(*users.no_filters, "checkout.workers=0")
    await unfiltered("checkout", "--quiet", "--force", "-B", state.branch, commit)
    await settings.refilter(part, users, but=[])

    parts, submodules = [], [each for each in await part.submodules() if each.users and each.path.is_dir()]
    links = await git.gitlinks() if submodules else {}
    for submodule in submodules:
        assert submodule.users
        path = str(submodule.path.relative_to(part.path))
        if start := await submodule.users.git.commit_of("HEAD" if state.has_uncommitted else links[path]):
            parts += await _check_out(submodule, submodule.users, start)
            await git("submodule", "--quiet", "init", "--", path)
        else:
            text = f"The submodule {submodule.name_of()} is empty in the worktree. You need: git submodule update"
            await notice_add(part.clone.run.caller, text)
    return [*parts, part]


async def _write_refs(part: Part, users: Checkout, base: str) -> None:
    """As one file. A fetch would write one for each branch and tag."""
    refs = await users.git("for-each-ref", "--format=%(objectname) %(refname)", "refs/heads", "refs/tags")
    lines = [line.replace(" refs/heads/", " refs/remotes/origin/") for line in refs.split("\n") if line]
    lines += [line for line in refs.split("\n") if line.endswith(f" refs/heads/{part.clone.state.onto}")]
    lines += [f"{base} {BASE_REF}", ""]
    await asyncio.to_thread(paths.write_bytes, part.git_dir / "packed-refs", os.fsencode("\n".join(lines)))


async def _copy_wanted(parts: list[Part], users: Checkout) -> None:
    clone = parts[-1].clone
    if not (clone.run.project and clone.run.project.copy):
        return
    clone.state.copied, notices = await asyncio.to_thread(
        files.wanted_copy, users.top, clone.path, clone.run.project.copy
    )
    for part in parts:
        await asyncio.to_thread(files.exclude, part.git_dir, part.own(clone.state.copied))
    for text in notices:
        await notice_add(clone.run.caller, text)


async def _commit_or_report_uncommitted(parts: list[Part]) -> None:
    """Commit the user's uncommitted changes, or report that they were left out."""
    clone, left_out = parts[-1].clone, []
    for part in parts:
        assert part.users
        # A filter that cannot run there only makes a file look changed.
        git = part.users.git.with_settings(*(f"filter.{name}.required=false" for name in part.users.filter_names))
        changed = await git.names("diff", "--name-only", "--no-renames", "--ignore-submodules", "HEAD", "--")
        changed += await commits.new_files(git)
        names = sorted(set(changed) - set(part.own(clone.state.copied)))
        if clone.state.has_uncommitted:
            await asyncio.to_thread(files.uncommitted_copy, part.users.top, part.path, names)
            await commits.part_commit(part, UNCOMMITTED_MESSAGE)
        else:
            left_out += [name for name in map(part.name_of, names) if name != project.FILE_NAME]
    if left_out:
        await notice_add(
            clone.run.caller,
            f"The worktree lacks your uncommitted changes to {some(left_out)}. "
            "To start with them, use include_uncommitted (--include-uncommitted).",
        )


async def clone_upgrade(clone: Clone) -> None:
    """A clone that 1.0.0 made has none of the user's settings, and its files are as git stores them."""
    if clone.state.is_configured:
        return
    top, users = await Part.top_of(clone), await Checkout.of(clone.run)
    modified = await top.git.with_settings(*users.no_filters).names("diff", "--name-only", "--no-renames")
    earlier = await db(last_delivered, clone.run)
    clone.state.branch = earlier.branch if earlier else f"harness/{clone.run.id}"  # The name that it was given then.
    clone.state.onto = await users.git.current_branch()
    clone.state.shared_cache = str(await asyncio.to_thread(shared_cache_folder, clone.run.workspace))
    await settings.configure(top, users)
    clone.state.is_configured = True
    await settings.refilter(top, users, but=modified)
    clone.save()


async def _update_from_user(top: Part, users: Checkout, earlier: Run | None) -> None:
    """Fetch the user's new commits, and choose the branch's name before the model is told it."""
    git, state = top.git, top.clone.state
    for part in await top.with_submodules():
        await part.git.attempt("fetch", "--quiet", "--prune", "--no-recurse-submodules", "origin")
    await git.attempt("fetch", "--quiet", ".", f"refs/remotes/origin/{state.onto}:refs/heads/{state.onto}")
    if state.has_undelivered or not earlier or commits.unfinished_operation(top.git_dir):
        return
    tip, start = await users.git.commit_of(f"refs/heads/{earlier.branch}"), "HEAD"
    state.kept = await db(kept_commit, earlier, tip) or state.delivered
    if tip:  # An attempt may have won since, or the user may have changed the branch.
        start = state.delivered = tip
        state.branch = earlier.branch
    if await users.is_checked_out(state.branch):
        state.branch, state.delivered = await new_branch_name(top.clone.run, users), ""
    await git("checkout", "--quiet", "--recurse-submodules", "-B", state.branch, start)
