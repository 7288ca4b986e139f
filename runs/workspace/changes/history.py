"""A run's own commits, and what its git commands brought in from other commits, which is not its work.

The reflog says which commits the run made. The others that HEAD builds on are its base. When a checkout, merge, pull,
rebase or reset moves the base, the same change is merged into each file's recorded old content. What is left between
old and new is then the run's own.
"""

import os
import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest
from typing import NamedTuple

from harness_site.auth.caller import Caller
from harness_site.db import db, lock_rows, transaction
from harness_site.text import clean, shorten
from runs.models import ChangeNote, Run
from runs.workspace.changes import rebasing, records
from runs.workspace.changes.checkout import Checkout
from runs.workspace.changes.work import family
from runs.workspace.sandbox.keeper.ignores import GIT_FOLDER, Tree

Kind = ChangeNote.Kind

CLONED = "the run cloned a repository there"

_LINE = re.compile(r"([0-9a-f]{40,64}) ([0-9a-f]{40,64}) [^\t]*\t([^:]*):?(.*)")
_MADE = re.compile(r"(commit|cherry-pick|revert|am)\b.*")
_COPIED = re.compile(r"(rebase|pull).*\((pick|reword|edit|squash|fixup|continue|merge)\)|rebase")


class Move(NamedTuple):
    old: str
    """Empty before the first commit."""
    new: str
    action: str
    is_merge: bool


class Commit(NamedTuple):
    parents: list[str]
    authored: str
    """The author and date, which a rebase preserves."""
    subject: str


@dataclass
class Own:
    """The commits of a run's whole family, with the run that made each."""

    runs: dict[str, str]
    commits: dict[str, Commit] = field(default_factory=dict)

    def base(self, head: str) -> set[str]:
        found, seen, waiting = set(), set(), [head] if head else []
        while waiting:
            if (commit := waiting.pop()) not in self.runs or commit not in self.commits:
                found.add(commit)
            elif commit not in seen:
                seen.add(commit)
                waiting += self.commits[commit].parents
        return found

    def maker(self, move: Move, run_id: str) -> str:
        """The run that made the move's commit. Empty if the move made no commit, or copied someone else's."""
        if not (commit := self.commits.get(move.new)) or move.old == move.new:
            return ""
        if _MADE.fullmatch(move.action) or move.is_merge:
            return run_id
        if not (copied := _COPIED.fullmatch(move.action)):
            return ""
        # Only a pick is sure to keep the subject.
        parts = slice(1, 3 if copied[2] in ("pick", "continue", None) else 2)
        own = (each for each in self.runs if each in self.commits and self.commits[each][parts] == commit[parts])
        return self.runs.get(next(own, ""), "")


def _moves(lines: list[str]) -> Iterator[Move]:
    for found in filter(None, map(_LINE.match, lines)):
        yield Move(found[1] if found[1].strip("0") else "", found[2], found[3], found[4].startswith(" Merge made by"))


def _stored(caller: Caller) -> tuple[list[str], dict[str, str]]:
    run_ids = family(list(caller.lineage))
    notes = ChangeNote.objects.filter(run_id__in=run_ids, kind__in=(Kind.COMMIT, Kind.REPLACED_COMMIT))
    return run_ids, dict(notes.values_list("subject", "run_id"))


async def follow(caller: Caller, git_dir: str, lines: list[str]) -> bool:
    """Process the lines that the run added to a reflog. Returns whether that changed the record of any file."""
    moves, (run_ids, made) = list(_moves(lines)), await db(_stored, caller)
    if not (moves or made) or not (checkout := await Checkout.of(caller, git_dir)):
        return False
    if any(move.action == "clone" for move in moves):
        await db(records.store, caller.run_id, [], [records.missed(caller.run_id, f"{checkout.top}/", CLONED)])
    own = Own(made, await _commits(checkout, {*made, *(move.new for move in moves)}))
    steps: list[tuple[str, str, bool]] = []
    may_join = False
    for move in moves:
        if maker := own.maker(move, caller.run_id):
            own.runs[move.new] = maker
        if "(amend)" in move.action:  # Amending someone else's commit moves the base, but brings in no changes.
            may_join = False
        elif may_join and move.action != "reset" and steps[-1][1] == move.old:
            steps[-1] = steps[-1][0], move.new, False
        else:
            steps.append((move.old, move.new, move.action == "reset"))
            may_join = move.action != "reset"

    known = [commit for commit in own.runs if commit in own.commits]
    if known:
        refs = ("--not", "--branches", "--tags", "HEAD", "--")
        unreachable = await checkout.git(
            "rev-list", "--ignore-missing", "--stdin", *refs, stdin="\n".join([*known, ""])
        )
        await db(_store_commits, own, known, set(unreachable.split()))
    has_changed = False
    for old, new, is_reset in steps:
        async for start, end in _base_changes(checkout, own.base(old), own.base(new)):
            # A soft or mixed reset moves HEAD and no file.
            has_changed |= await rebasing.rebase(checkout, run_ids, start, end, if_present=is_reset)
    return has_changed


async def reftable_length(caller: Caller, git_dir: str) -> int | None:
    """The length of HEAD's reflog in a reftable repository, which has no plain reflog file. None for other formats."""
    if not (git_dir and os.path.exists(f"{git_dir}/reftable")):
        return None
    return int(await Checkout(caller, caller.workspace).git("rev-list", "-g", "--count", "HEAD", may_fail=True) or 0)


async def reftable_lines(caller: Caller, git_dir: str, length: int) -> tuple[list[str], int]:
    """The lines that such a reflog has gained since it had that length, and its length now."""
    now = await reftable_length(caller, git_dir) or 0
    if now <= length:
        return [], now
    options = ("-g", "--no-show-signature", f"-n{now - length + 1}", "--format=%H \t%gs")
    entries = (await Checkout(caller, caller.workspace).git("log", *options, "HEAD")).split("\n")[-2::-1]
    entries = ["0" * 40] * (length == 0) + entries
    return [f"{earlier.split()[0]} {entry}" for earlier, entry in pairwise(entries)], now


async def follow_open_merge(caller: Caller, tree: Tree) -> bool:
    """Call it at a run's end, since an uncommitted merge has also brought in files."""
    checkout, git_dir = Checkout(caller, tree["top"]), tree["git_dir"]
    is_linked = not os.path.isdir(f"{checkout.top}/{GIT_FOLDER}")  # Its MERGE_HEAD is in another folder.
    if not git_dir or not (is_linked or os.path.exists(f"{git_dir}/MERGE_HEAD")):
        return False
    if not (start := (await checkout.git("merge-base", "HEAD", "MERGE_HEAD", may_fail=True)).strip()):
        return False
    return await rebasing.rebase(checkout, (await db(_stored, caller))[0], start, "MERGE_HEAD", if_present=True)


async def _commits(checkout: Checkout, wanted: set[str]) -> dict[str, Commit]:
    options = ("--no-walk", "--ignore-missing", "--format=%H%x00%P%x00%ae %at%x00%s", "--stdin")
    listing = await checkout.git("rev-list", *options, stdin="\n".join([*wanted, ""]))
    rows = (line.split("\0") for line in listing.split("\n") if "\0" in line)
    return {name: Commit(parents.split(), authored, subject) for name, parents, authored, subject in rows}


async def _base_changes(checkout: Checkout, old: set[str], new: set[str]) -> AsyncIterator[tuple[str, str]]:
    """Pairs of commits whose differences add up to that of the two bases. A base has several after a merge."""

    async def newest(commits: set[str]) -> set[str]:
        return (
            set((await checkout.git("merge-base", "--independent", *commits)).split()) if len(commits) > 1 else commits
        )

    async def shared(commit: str, others: set[str]) -> str:
        return (await checkout.git("merge-base", commit, *others, may_fail=True)).strip() if others else ""

    if old == new:
        return
    old, new = await newest(old), await newest(new)
    for start, end in zip_longest(sorted(old - new), sorted(new - old)):
        yield start or await shared(end, old), end or await shared(start, new)


@transaction()
def _store_commits(own: Own, commits: list[str], unreachable: set[str]) -> None:
    lock_rows(Run, [own.runs[commit] for commit in commits])
    notes = [
        ChangeNote(
            run_id=own.runs[commit],
            kind=Kind.REPLACED_COMMIT if commit in unreachable else Kind.COMMIT,
            subject=commit,
            text=shorten(clean(own.commits[commit].subject), 200),
        )
        for commit in commits
    ]
    ChangeNote.objects.bulk_create(
        notes, update_conflicts=True, update_fields=["kind"], unique_fields=["run", "subject"]
    )
