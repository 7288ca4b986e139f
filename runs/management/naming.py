"""What a command's `RUN` argument means."""

from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

from django.db.models import Model, QuerySet

from harness_site.auth.caller import Caller, owner
from harness_site.commands import command
from harness_site.errors import Conflict, NotFound
from harness_site.text import clean, gist, printable, short_id
from runs.models import Run
from runs.policy.approvals import owner_of
from runs.services.review import top_level

Row = TypeVar("Row", bound=Model)

LAST = "last"
SHOWN_MATCHES = 5
RECENT_RUNS = 1000


def run_argument_add(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=f"A run's id, any unique part of one, or {LAST}.")


def top_level_runs() -> QuerySet[Run]:
    """Runs that a person or a schedule started, newest first."""
    return top_level(Run.objects.order_by("-id"))


def _latest_here() -> Run | None:
    """The latest run in this folder or one above it."""
    with suppress(OSError):
        folders = [clean(str(folder)) for folder in (Path.cwd(), *Path.cwd().parents)]
        recent = top_level_runs().values("id")[:RECENT_RUNS]
        return top_level_runs().filter(id__in=recent, workspace__in=folders).first()
    return None


def _last(*, only_reads: bool) -> Run:
    """A command that changes something must not act on another project's run unasked."""
    if here := _latest_here():
        return here
    if not (latest := top_level_runs().first()):
        raise NotFound(f"There are no runs yet. Start one with: {command('run', 'TASK')}")
    if only_reads:
        return latest
    raise Conflict(
        f"This folder has no recent run. The latest run is in {latest.workspace}. "
        f"To use that one, give its id: {short_id(latest.id)}"
    )


def row_named(rows: QuerySet[Row], name: str, *, title: Callable[[Row], str], listed_by: str) -> Row:
    """The row with that id, or with that in its id."""
    part, noun = clean(name).strip().lower(), rows.model._meta.verbose_name
    if not (found := list(rows.filter(pk=part))) and part:
        # As a subquery, so that only the index of ids is searched.
        matching = rows.filter(pk__contains=part).order_by("-pk").values("pk")[: SHOWN_MATCHES + 1]
        found = list(rows.filter(pk__in=matching).order_by("-pk"))
    if not found:
        raise NotFound(f"No {noun} has {gist(part, 80)!r} in its id. List the {noun}s with: {listed_by}")
    if len(found) > 1:
        lines = [f"  {row.pk}  {printable(gist(title(row), 48))}" for row in found[:SHOWN_MATCHES]]
        more = ["  and more"] * (len(found) > SHOWN_MATCHES)
        raise Conflict("\n".join([f"Several {noun}s have {part!r} in their ids. Give more of one:", *lines, *more]))
    return found[0]


def run_named(name: str, *, only_reads: bool = False) -> tuple[Run, Caller]:
    """The run, and the machine's owner as a member of its tenant."""
    if name.strip().lower() == LAST:
        run = _last(only_reads=only_reads)
    else:
        run = row_named(Run.objects.all(), name, title=attrgetter("prompt"), listed_by=command("runs"))
    return run, owner(run.tenant)


def approval_named(name: str) -> tuple[str, Caller]:
    """An id for `approval_get`, and who answers. The name is a `RUN`, or the id of an approval or a job."""
    try:
        run, caller = run_named(name)
    except NotFound:
        return clean(name), owner_of(clean(name))
    return run.id, caller
