"""What a run changed, as a patch that `git apply` takes, a page at a time."""

import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Annotated, Literal

from msgspec import Meta, Struct

from harness_site.auth.caller import Caller
from harness_site.config import MIB
from harness_site.errors import Invalid
from runs import shapes
from runs.models import ChangeNote, Run
from runs.services.runs import run_get
from runs.toolkit import truncate
from runs.toolkit.tool import Args
from runs.workspace.changes import records
from runs.workspace.changes.versions import Version, unpack

MAX_ENTRIES = 1_000
MAX_PAGE_BYTES = 4 * MIB

Side = tuple[str, Version | None, bytes]


class DiffQuery(Args):
    path: Annotated[str, Meta(description="Only this file or folder.")] = ""
    scope: Literal["run", "conversation"] = "run"
    cursor: Annotated[str, Meta(description="The last page's next_cursor.", pattern=r"^(\d{1,9}-\d{1,12})?$")] = ""


class ChangedFile(Struct, omit_defaults=True):
    path: str
    status: Literal["added", "modified", "deleted"]
    uncertain: bool = False
    """Something else that was running may have made the change."""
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
    """Each page goes on with the lists and the text where the last one stopped."""


class Gathered(Struct):
    """A page, with its files' contents still to be compared."""

    page: Diff
    sides: list[list[tuple[Side, Side]]]
    skip: int
    offset: int
    room: int


def diff_gather(*, caller: Caller, run_id: str, query: DiffQuery, max_bytes: int = MAX_PAGE_BYTES) -> Gathered:
    """The part of a diff that needs the database. `diff_finish` does the rest."""
    run = run_get(caller=caller, run_id=run_id)
    of_conversation = Run.objects.filter(conversation_id=run.conversation_id).values_list("id", flat=True)
    run_ids = records.family(list(of_conversation) if query.scope == "conversation" else [run.id])
    prefix, wanted = records.prefix(run), os.path.normpath(os.path.join(run.caller.workspace, query.path))

    def is_wanted(path: str) -> bool:
        return not query.path or f"{path}/".startswith(f"{wanted}/")

    rows = records.changes_of(run, run_ids).filter(path__startswith=wanted)
    changed = [(path.removeprefix(prefix), each) for path, each in records.stretches(rows).items() if is_wanted(path)]
    notes = list(ChangeNote.objects.filter(run_id__in=run_ids).order_by("id").values_list("kind", "subject", "text"))
    commits = [Commit(subject, text) for kind, subject, text in notes if kind == ChangeNote.Kind.COMMIT]
    missed = [each for each in not_captured(run, run_ids) if is_wanted(os.path.join(prefix, each.path))]

    skip, offset = map(int, (query.cursor or "0-0").split("-"))
    files = [_described(*each) for each in changed[skip : skip + MAX_ENTRIES]]
    rest: tuple[Sequence[object], ...] = (files, commits[skip:], missed[skip:])
    entries = [[each[index : index + 1] for each in rest] for index in range(min(MAX_ENTRIES, max(map(len, rest))))]
    taken = max(1, shapes.fitting(entries, max_bytes // 3))
    listed = 0 if offset else taken
    page = Diff(
        files=files[:listed],
        commits=commits[skip : skip + listed],
        not_captured=missed[skip : skip + listed],
        diff="",
        total_files=len(changed),
        next_cursor=f"{skip + taken}-0" if max(len(changed), len(commits), len(missed)) > skip + taken else None,
    )
    shown = changed[skip : skip + taken]
    data = iter(records.contents([stretch for _, of_file in shown for stretch in of_file]))
    sides = [
        [
            ((name, first.before, before), (name, last.after, after))
            for (first, last), (before, after) in zip(of_file, data, strict=False)
        ]
        for name, of_file in shown
    ]
    return Gathered(page, sides, skip, offset, room=max_bytes - shapes.size(page) - 40)


def not_captured(run: Run, run_ids: list[str]) -> list[LeftOut]:
    notes = ChangeNote.objects.filter(run_id__in=run_ids, kind=ChangeNote.Kind.NOT_CAPTURED)
    # Every Python package has one, and together they would crowd the changes off the page.
    reasons = dict(notes.exclude(subject__endswith="/__pycache__/").values_list("subject", "text"))
    names = {path: f"{path}/".removeprefix(records.prefix(run)).removesuffix("/") or "." for path in reasons}
    return [LeftOut(names[path], reasons[path]) for path in sorted(reasons)]


def _described(name: str, stretches: list[records.Stretch]) -> ChangedFile:
    first, last = stretches[0][0], stretches[-1][1]
    status: Literal["added", "modified", "deleted"]
    status = "deleted" if not last.after else "modified" if first.before else "added"
    return ChangedFile(name, status, uncertain=any(each.doubt for _, each in stretches), undone=last.undone)


def diff_finish(gathered: Gathered) -> Diff:
    """Blocks, and needs no database."""
    page, text = gathered.page, "".join(_patches(gathered.sides))
    if gathered.offset > len(text):
        raise Invalid("That cursor is past the end, as the changes are no longer the same. Start again without it.")
    page.diff = shapes.head(text[gathered.offset :], max(gathered.room, 100))
    if gathered.offset + len(page.diff) < len(text):
        page.diff = page.diff[: page.diff.rfind("\n") + 1] or page.diff
        page.next_cursor = f"{gathered.skip}-{gathered.offset + len(page.diff)}"
    return page


def _patches(files: list[list[tuple[Side, Side]]]) -> Iterator[str]:
    """Git compares, in a repository made for the purpose. A file with several stretches is in several rounds."""
    if not files:
        return
    with tempfile.TemporaryDirectory(prefix="harness-diff-") as folder:
        variables = {"PATH": os.environ.get("PATH", os.defpath), "GIT_DIR": folder, "GIT_CONFIG_NOSYSTEM": "1"}

        def git(*arguments: str, stdin: bytes = b"") -> bytes:
            command = ["git", "-c", "core.quotePath=false", "-c", "core.fsync=none", "-c", "core.compression=0"]
            done = subprocess.run([*command, *arguments], input=stdin, env=variables, capture_output=True, check=True)
            return done.stdout

        git("init", "--bare", "--template=")
        for turn in count():
            if not (pairs := [of_file[turn] for of_file in files if turn < len(of_file)]):
                break
            old, new = f"refs/old/{turn}", f"refs/new/{turn}"
            commits = _commit(old, [pair[0] for pair in pairs]) + _commit(new, [pair[1] for pair in pairs])
            # Or a small pack would be spread into files, by one more process.
            git("-c", "fastimport.unpackLimit=0", "fast-import", "--quiet", stdin=commits)
            yield truncate.decode(git("diff-tree", "--patch", "--no-renames", old, new))


def _commit(ref: str, sides: list[Side]) -> bytes:
    parts = [b"commit %b\ncommitter Harness <> 0 +0000\ndata 0\n" % ref.encode()]
    for name, version, packed in sides:
        if version:
            quoted, data = name.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n"), unpack(packed)
            parts += [f'M {version.mode} inline "{quoted}"\ndata {len(data)}\n'.encode(), data, b"\n"]
    return b"".join(parts)


def run_diff(*, caller: Caller, run_id: str, query: DiffQuery) -> Diff:
    """For a view or the admin, which have a thread of their own."""
    return diff_finish(diff_gather(caller=caller, run_id=run_id, query=query))
