"""What a run changed, as a patch that `git apply` takes, a page at a time."""

import asyncio
import os
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from harness_site.auth.caller import Caller
from harness_site.config import MIB
from harness_site.errors import Invalid
from runs import shapes
from runs.models import ChangeNote
from runs.services.runs import run_get
from runs.toolkit.tool import Args
from runs.worker.folders import folder_check
from runs.workspace.changes import files, patches
from runs.workspace.changes.work import Status, Stretch, Work, is_under, status_of
from runs.workspace.sandbox.keeper.ignores import Ignores
from runs.workspace.secrets import Masker, masker_for, masker_with
from runs.workspace.secrets.files import is_secret_file

DiffScope = Literal["run", "conversation"]

MAX_ENTRIES = 1_000
MAX_PAGE_BYTES = 4 * MIB
MAX_COMPARED_BYTES = 8 * MIB
"""No more files are added to a page once its files' contents reach this size."""

_SMALLEST_ENTRY_BYTES = 60


class DiffQuery(Args):
    path: Annotated[str, Meta(description="Only this file or folder.")] = ""
    scope: DiffScope = "run"
    cursor: Annotated[str, Meta(description="The last page's next_cursor.", pattern=r"^(\d{1,9}-\d{1,12})?$")] = ""


class ChangedFile(Struct, omit_defaults=True):
    path: str
    status: Status
    uncertain: bool = False
    """Someone else may have made the change."""
    undone: bool = False


class Commit(Struct):
    sha: str
    subject: str


class LeftOut(Struct):
    path: str
    reason: str


class Diff(Struct, kw_only=True):
    files: list[ChangedFile]
    commits: list[Commit]
    not_captured: list[LeftOut]
    diff: str
    total_files: int
    next_cursor: str | None
    """Each page continues the lists and the text where the last one stopped."""


class Gathered(Struct):
    """A page, with its files' contents still to be compared."""

    page: Diff
    pairs: list[patches.Pair]
    caller: Caller
    """Of the run that made the changes."""
    skip: int
    offset: int
    room: int


def diff_gather(
    *,
    caller: Caller,
    run_id: str,
    query: DiffQuery,
    max_bytes: int = MAX_PAGE_BYTES,
    max_entries: int = MAX_ENTRIES,
    with_undone: bool = True,
) -> Gathered:
    """The part of a diff that needs the database. `diff_finish` does the rest."""
    work = Work.of(run_get(caller=caller, run_id=run_id), with_conversation=query.scope == "conversation")
    folder_check(work.run)
    wanted = work.relative(query.path)
    names = [name for name in work.names() if is_under(name, wanted)]
    commits = [Commit(*each) for each in work.notes(ChangeNote.Kind.COMMIT).items()]
    missed = not_captured(work, [wanted])

    skip, offset = map(int, (query.cursor or "0-0").split("-"))
    changed = list(work.stretches(names[skip : skip + min(max_entries, max_bytes // _SMALLEST_ENTRY_BYTES)]))
    described = [_described(*each) for each in changed]
    rest: tuple[Sequence[object], ...] = (described, commits[skip:], missed[skip:])
    entries = [[each[index : index + 1] for each in rest] for index in range(min(max_entries, max(map(len, rest))))]
    taken, pairs, size = max(1, shapes.fitting(entries, max_bytes // 3)), list[patches.Pair](), 0
    for number, (name, stretches) in enumerate(changed[:taken], 1):
        pairs += (
            added := [patches.pair_of(name, stretch) for stretch in stretches if with_undone or not stretch.last.undone]
        )
        if (size := size + sum(pair.size for pair in added)) > MAX_COMPARED_BYTES:
            taken = number
            break
    listed = 0 if offset else taken
    page = Diff(
        files=described[:listed],
        commits=commits[skip : skip + listed],
        not_captured=missed[skip : skip + listed],
        diff="",
        total_files=len(names),
        next_cursor=f"{skip + taken}-0" if max(len(names), len(commits), len(missed)) > skip + taken else None,
    )
    return Gathered(page, pairs, work.run.caller, skip, offset, room=max_bytes - shapes.size(page) - 40)


def not_captured(work: Work, wanted: list[str]) -> list[LeftOut]:
    """At, under or above any of those paths."""
    return [
        LeftOut(name, reason)
        for name, reason in work.not_captured().items()
        if name == "." or any(is_under(name, each) or is_under(each, name.removesuffix("/")) for each in wanted)
    ]


def _described(name: str, stretches: list[Stretch]) -> ChangedFile:
    uncertain = any(each.doubt for each in stretches)
    return ChangedFile(name, status_of(stretches), uncertain=uncertain, undone=stretches[-1].last.undone)


def diff_finish(gathered: Gathered, masker: Masker | None = None) -> Diff:
    """Blocks, and needs no database."""
    page, room = gathered.page, max(gathered.room, 100)
    if masker is None:
        text = _patch_without_secret_files(gathered.caller, gathered.pairs)
    else:
        text = patches.patch_of(gathered.pairs)
        text = masker.mask(text.decode()).encode() if masker else text
    if gathered.offset > len(text):
        raise Invalid("That cursor is past the end, as the changes are no longer the same. Start again without it.")
    page.diff = shapes.head(text[gathered.offset : gathered.offset + room].decode(errors="ignore"), room)
    if gathered.offset + len(page.diff.encode()) < len(text):
        page.diff = page.diff[: page.diff.rfind("\n") + 1] or page.diff
        page.next_cursor = f"{gathered.skip}-{gathered.offset + len(page.diff.encode())}"
    return page


def _patch_without_secret_files(caller: Caller, pairs: list[patches.Pair]) -> bytes:
    """A patch that will be applied cannot be masked, so leave out secret files that would never be committed."""
    hidden = [pair.name for pair in pairs if is_secret_file(*os.path.split(f"/{pair.name}"))]
    if hidden and (tree := files.tree_of(caller))["git_dir"]:
        ignores = Ignores(tree)
        hidden = [name for name in hidden if ignores.left_out(f"{caller.workspace}/{name}", False)]
    notes = (f"{patches.COMMENT}{name!r} may hold secrets, so its text is left out.\n" for name in hidden)
    return "".join(notes).encode() + patches.patch_of([pair for pair in pairs if pair.name not in hidden])


async def diff_finish_masked(gathered: Gathered) -> Diff:
    """The diff with secrets masked, for a model or a page. It cannot be applied as a patch."""
    versions = [(pair.name, side.load) for pair in gathered.pairs for side in (pair.old, pair.new) if side]
    masker = await asyncio.to_thread(masker_with, await masker_for(gathered.caller), versions)
    return await asyncio.to_thread(diff_finish, gathered, masker)


def run_diff(*, caller: Caller, run_id: str, query: DiffQuery, with_undone: bool = True) -> Diff:
    """For a view or the admin, which have a thread of their own."""
    return diff_finish(diff_gather(caller=caller, run_id=run_id, query=query, with_undone=with_undone))
