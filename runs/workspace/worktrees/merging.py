"""Merge a run's branch into the user's checkout, or change nothing.

The merge is computed and tested in a scratch folder before any of the user's files is written. All of it runs in the
sandbox and with no hooks, since the branch can bring hooks, attributes and the scripts that filters run.
"""

import os
import secrets
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from harness_site.errors import Conflict, Unavailable
from harness_site.text import clean
from runs.workspace.worktrees.checkout import Checkout
from runs.workspace.worktrees.commits import unfinished_operation
from runs.workspace.worktrees.folders import scratch_folder
from runs.workspace.worktrees.git import GITLINK, Change, Git, listing, some
from runs.workspace.worktrees.messages import UNCOMMITTED_TRAILER
from runs.workspace.worktrees.settings import filter_failure

MAX_EARLIER_APPLIES = 20


@dataclass
class Plan:
    steps: list[tuple[Git, tuple[str, ...]]] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    """From the top of the repository."""


async def branch_merge(users: Checkout, branch: str) -> Plan:
    """Returns what was done. Raises `Conflict` if the branch cannot be merged."""
    if not (tip := await users.git.commit_of(f"refs/heads/{branch}")):
        raise Conflict(f"The branch {branch} is no longer in {users.top}.", code="branch_gone")
    plan = Plan()
    async with scratch_folder() as scratch:
        await _Merge(users, users.top, branch, scratch, plan).prepare(tip)
        for git, arguments in plan.steps:
            await git(*arguments)
    return plan


@dataclass
class _Merge:
    users: Checkout
    root: Path
    """The top of the outermost repository."""
    branch: str
    scratch: Path
    plan: Plan
    own_dir: str = ""
    """Git's folder for this working tree."""

    def _shown(self, paths: list[str]) -> list[str]:
        return sorted({clean(str((self.users.top / path).relative_to(self.root))) for path in paths})

    def _refusal(self, problem: str, paths: list[str], fix: str) -> Conflict:
        shown = self._shown(paths)
        return Conflict(
            f"Nothing was changed. {problem} {some(shown)}. {fix}", code="merge_conflict", paths=shown[:200]
        )

    async def prepare(self, tip: str) -> None:
        git = self.users.git
        self.own_dir = await git("rev-parse", "--absolute-git-dir")
        if operation := unfinished_operation(Path(self.own_dir)):
            raise Conflict(f"A {operation} is in progress in {self.users.top}. Finish or abort it first.")
        head = await git("rev-parse", "HEAD")
        if await git.contains(head, tip):
            return
        saved = await git("log", "-1", "--format=%H", f"--grep=^{UNCOMMITTED_TRAILER}$", f"{head}..{tip}")
        touched = await git.changes("diff-tree", f"{saved}^", tip) if saved else []
        if await self._dirty(touched):
            changes = await self._prepare_uncommitted(head, saved, tip)
        else:
            changes = await self._prepare_commit(head, saved, tip)
        submodules = await self.users.submodules()
        for change in changes:
            if change.mode != GITLINK:
                self.plan.files += self._shown([change.path])
            elif (inner := submodules.get(change.path)) and await inner.git.commit_of(change.object_id):
                await _Merge(inner, self.root, self.branch, self.scratch, self.plan).prepare(change.object_id)

    async def _prepare_commit(self, head: str, saved: str, tip: str) -> list[Change]:
        git, result = self.users.git, tip
        if not await git.contains(tip, head):
            if not (bases := (await git.attempt("merge-base", "--all", head, tip)).text.split()):
                raise Conflict(f"{self.branch} has no history in common with what is checked out in {self.users.top}.")
            tree, conflicts = await self._merged(bases, head, tip)
            if conflicts and saved:  # The user has since committed those changes, in another form.
                tree, conflicts = await self._merged([saved], head, tip)
            if conflicts:
                fix = f"To resolve that yourself: git merge {self.branch}"
                raise self._refusal(f"{self.branch} conflicts with your commits in", conflicts, fix)
            message = f"Merge branch '{self.branch}'"
            result = await git("commit-tree", "--no-gpg-sign", "-m", message, "-p", head, "-p", tip, tree)
        changes = await git.changes("diff-tree", head, result)
        if dirty := await self._dirty(changes):
            problem = f"{self.branch} would overwrite your uncommitted changes to"
            raise self._refusal(problem, dirty, "Commit or stash them, and apply again.")
        git = git.with_settings(*await self._try(changes, result))
        merge = ("merge", "--quiet", "--ff-only", "--no-autostash", "--no-overwrite-ignore", "--no-verify-signatures")
        # The branch's own options could turn this into another kind of merge.
        plain = git.with_settings(f"branch.{await git.current_branch()}.mergeOptions=")
        plain = plain.with_options(read_paths=[self.scratch])
        self.plan.steps.append((plain, (*merge, result)))
        return changes

    async def _prepare_uncommitted(self, head: str, saved: str, tip: str) -> list[Change]:
        """The run began with changes that are still uncommitted. The agent's are added to them, also uncommitted."""
        commits = (await self.users.git("rev-list", f"-{MAX_EARLIER_APPLIES}", f"{saved}..{tip}")).split()
        works = {commit: await self.users.git.changes("diff-tree", saved, commit) for commit in (tip, *commits[1:])}
        links = [change for change in works[tip] if change.mode == GITLINK]
        files = sorted({change.path for work in works.values() for change in work if change.mode != GITLINK})
        git = await self._with_index_of(head, needed=files)
        await git("update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=listing(files))
        entries = listing(f"{GITLINK} {link.object_id}\t{link.path}" for link in links)
        await git("update-index", "-z", "--index-info", stdin=entries)
        current = await git("write-tree", "--missing-ok")
        base = await self._applied_before(saved, commits, current, set(files))
        tree, conflicts = await self._merged([base], current, tip)
        if conflicts:
            fix = f"To see the agent's changes: git diff {saved[:12]} {self.branch}"
            raise self._refusal(f"{self.branch} conflicts with what you have changed since in", conflicts, fix)
        if changes := await git.changes("diff-tree", current, tree):
            git = git.with_settings(*await self._try(changes, tree))
            self.plan.steps.append((git, ("read-tree", "-m", "-u", current, tree)))
        return changes + links

    async def _applied_before(self, saved: str, commits: list[str], current: str, files: set[str]) -> str:
        """Of the commits whose changes the tree `current` has, the one that is most like it in those files."""
        differences = {
            commit: sum(change.path in files for change in await self.users.git.changes("diff-tree", commit, current))
            for commit in (*commits, saved)
        }
        for commit in sorted(differences, key=differences.__getitem__):
            if commit == saved or (await self._merged([saved], current, commit))[0] == current:
                break
        return commit

    async def _with_index_of(self, tree: str, *, needed: Iterable[str] = ()) -> Git:
        git = self.users.git.with_index_in(self.scratch)
        await git("read-tree", tree)
        if self.users.is_on("core.sparsecheckout"):  # Or git would try to download the files that are left out.
            left_out = {entry[2:] for entry in await self.users.git.names("ls-files", "-t") if entry.startswith("S ")}
            skipped = left_out.intersection(await git.names("ls-files")).difference(needed)
            await git("update-index", "--skip-worktree", "-z", "--stdin", stdin=listing(skipped))
        return git

    async def _merged(self, bases: list[str], ours: str, theirs: str) -> tuple[str, list[str]]:
        """The tree, or the files that conflict. `merge-tree` does this only from git 2.40 on."""
        (tree := self.scratch / f"tree-{secrets.token_hex(4)}").mkdir()
        git = (await self._with_index_of(ours)).with_settings(*self.users.no_filters, *self._no_merge_drivers)
        git = git.with_options(folder=tree, variables={"GIT_DIR": self.own_dir, "GIT_WORK_TREE": str(tree)})
        done = await git.attempt("merge-recursive", *bases, "--", ours, theirs)
        await git.attempt("update-ref", "-d", "AUTO_MERGE")  # Newer gits leave this.
        if done.ok:
            return await git("write-tree", "--missing-ok"), []
        if not (unmerged := await git.names("ls-files", "--unmerged")):
            raise Conflict(f"Nothing was changed. git could not merge {self.branch}: {done.error or done.text}")
        return "", [entry.partition("\t")[2] for entry in unmerged]

    @property
    def _no_merge_drivers(self) -> list[str]:
        """A merge driver could run a script that the branch has changed. Its files count as conflicts instead."""
        drivers = (key for key in self.users.settings if key.startswith("merge.") and key.endswith(".driver"))
        return [f"{key}=false" for key in drivers if self.users.settings[key] != "true"]

    async def _dirty(self, changes: list[Change]) -> list[str]:
        """The user's files that are not as committed, ignored ones too, at, above or under those paths."""
        if not changes:
            return []
        touched = {change.path for change in changes if change.mode != GITLINK}
        folders = {str(folder) for path in touched for folder in Path(path).parents}
        status = ("status", "--porcelain", "--no-renames", "--ignore-submodules=all", "--untracked-files=all")
        found = []
        for entry in await self.users.git.names(*status, "--ignored=matching"):
            path = entry[3:]
            if path.endswith("/"):  # An ignored folder, or another repository.
                found += [each for each in touched if f"{each}/".startswith(path) and self._exists(each)]
            elif path in touched or path in folders or touched.intersection(map(str, Path(path).parents)):
                found.append(path)
        return found

    def _exists(self, path: str) -> bool:
        return os.path.lexists(self.users.top / path)

    async def _try(self, changes: list[Change], result: str) -> list[str]:
        """Run the filters in advance, and return the settings that make a checkout use their results.

        During the checkout, a failing filter would leave some files changed, and its script could already be the
        agent's version.
        """
        workspace = self.users.run.workspace
        if outside := [each.path for each in changes if not (self.users.top / each.path).is_relative_to(workspace)]:
            fix = f"If you want that: git merge {self.branch}"
            raise self._refusal(f"{self.branch} changes files outside the run's folder:", outside, fix)
        written = [each.path for each in changes if each.mode.startswith("100")]
        git = await self._with_index_of(result, needed=written)
        filters = await git.filters_of(written, "--cached")
        tried = self.scratch / f"tried-{secrets.token_hex(4)}"
        if filtered := [path for path, name in filters.items() if name in self.users.filter_names]:
            try:
                await git("checkout-index", f"--prefix={tried}/", "-z", "--stdin", stdin=listing(filtered))
            except Unavailable as error:
                text = f"Nothing was changed. {filter_failure(error).message}\nOr use: git merge {self.branch}"
                raise Conflict(text) from None
        take = f"cat >/dev/null; cat {shlex.quote(str(tried)).replace('%', '%%')}/%f"
        return [f"filter.{name}.smudge={take}" for name in self.users.filter_names]
