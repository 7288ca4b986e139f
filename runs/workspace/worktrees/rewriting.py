"""Take undone changes out of a branch's history, where they would otherwise be pushed or applied with the rest."""

import re

from harness_site.db import db
from runs.workspace.worktrees.clones import kept_commit, last_delivered
from runs.workspace.worktrees.commits import commit_rest
from runs.workspace.worktrees.folders import scratch_folder
from runs.workspace.worktrees.git import Change, Git, listing
from runs.workspace.worktrees.parts import Part

_REPLACED_HEADERS = re.compile(rb"^(tree|parent|gpgsig\S*|mergetag) .*\n( .*\n)*", re.MULTILINE)
"""A signature would not match the rewritten commit."""


async def undo_commit(top: Part, message: str, restored: list[str], *, since: str) -> None:
    """The undo gets a commit of its own only if the commits that it undoes cannot be rewritten.

    The commits of the runs before `since`, a run's id, are not rewritten.
    """
    before = await top.git("rev-parse", "HEAD")
    changes = await top.git.changes("diff-tree", before, await commit_rest(top, message))
    undone = {*restored, *(each.path for each in changes)}
    top.clone.state.is_undone_in_history = await _history_clean(top, undone, await _rewritable(top, since))


async def _history_clean(top: Part, undone: set[str], commits: list[str]) -> bool:
    """Returns whether undone content stays in a commit that is not rewritten.

    From the first commit that has a file as it is now, every commit gets that version. So the versions of earlier runs
    stay, and the last commit's files do not change.
    """
    git, state, tip = top.git, top.clone.state, top.clone.state.commit
    if not commits:
        return not state.kept
    base = await git.commit_of(f"{commits[0]}^") or commits[0]
    differing = {
        commit: [change for change in await git.changes("diff-tree", commit, tip) if change.path in undone]
        for commit in (base, *commits)
    }
    paths = {commit: {change.path for change in changes} for commit, changes in differing.items()}
    # No commit has these as they are now, so what was undone began before the first of them.
    older = undone.intersection(*(paths[commit] for commit in (base, *commits[:-1])))
    settled, rewritten, dropped = older | (undone - paths[base]), dict[str, str](), set[str]()
    async with scratch_folder() as scratch:
        for commit in commits:
            changes = [change for change in differing[commit] if change.path in settled]
            rewritten[commit], is_dropped = await _rewrite(git.with_index_in(scratch), commit, changes, rewritten)
            dropped |= {commit} if is_dropped else set()
            settled |= undone - paths[commit]
    # The agent's other branches move too, or their old commits would be delivered as unmerged work.
    branches = await git("for-each-ref", "--format=%(objectname) %(refname)", "refs/heads")
    for commit, _, name in (line.partition(" ") for line in branches.split("\n")):
        if commit in rewritten:
            await git("update-ref", name, rewritten[commit])
    await git("update-ref", "HEAD", rewritten[tip])
    state.commit = rewritten[tip]
    state.rewritten = {old: "" if old in dropped else new for old, new in rewritten.items() if new != old}
    state.run_starts = {run_id: rewritten.get(commit, commit) for run_id, commit in state.run_starts.items()}
    return bool(older)


async def _rewritable(top: Part, since: str) -> list[str]:
    """The agent's commits that are only on the run's branch, oldest first."""
    assert top.users
    state = top.clone.state
    # For a clone that 1.0.0 made, it is not known which commits are the user's.
    if not (state.kept and (latest := await db(last_delivered, top.clone.run))):
        return []
    state.kept = await db(kept_commit, latest, state.delivered)
    others = await top.users.git("rev-parse", f"--exclude={state.branch}", "--branches", "--remotes", "--tags")
    fixed = (state.kept, state.run_starts.get(since), *others.split())
    excluded = "".join(f"^{commit}\n" for commit in fixed if commit).encode()
    order = ("--reverse", "--topo-order", "--ignore-missing")
    return (await top.git("rev-list", *order, state.commit, "--stdin", stdin=excluded)).split()


async def _rewrite(git: Git, commit: str, changes: list[Change], rewritten: dict[str, str]) -> tuple[str, bool]:
    """The commit with those changes, on its rewritten parents. If it then changes nothing: its parent, and True."""
    tree, *old_parents = (await git("rev-parse", f"{commit}^{{tree}}", f"{commit}^@")).split()
    parents = list(dict.fromkeys(rewritten.get(parent, parent) for parent in old_parents))
    if parents == old_parents and not changes:
        return commit, False
    if changes:
        await git("read-tree", commit)
        entries = listing(f"{change.mode} {change.object_id}\t{change.path}" for change in changes)
        await git("update-index", "--replace", "-z", "--index-info", stdin=entries)
        tree = await git("write-tree", "--missing-ok")
    if len(parents) == 1 and tree == await git("rev-parse", f"{parents[0]}^{{tree}}"):
        return parents[0], True
    headers, _, message = (await git.attempt("cat-file", "commit", commit)).stdout.partition(b"\n\n")
    rest = _REPLACED_HEADERS.sub(b"", headers + b"\n") + b"\n" + message
    start = "".join([f"tree {tree}\n", *(f"parent {parent}\n" for parent in parents)])
    return await git("hash-object", "-w", "-t", "commit", "--stdin", stdin=start.encode() + rest), False
