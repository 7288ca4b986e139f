"""What a command's `RUN` argument means."""

from argparse import ArgumentParser
from contextlib import suppress
from pathlib import Path

from django.db.models import QuerySet

from harness_site import home
from harness_site.auth.caller import Caller, owner
from harness_site.errors import Conflict, NotFound
from harness_site.text import clean, gist, printable
from runs.models import Run
from runs.policy.approvals import owner_of

LAST = "last"
SHORT_ID_CHARACTERS = 8
SHOWN_MATCHES = 5
RECENT_RUNS = 1000


def short_id(run_id: str) -> str:
    """An id starts with its time, so its end is the part that differs."""
    return run_id[-SHORT_ID_CHARACTERS:]


def command(*arguments: str) -> str:
    """As `home.command`, but without the script's folder if this shell finds it."""
    return home.for_this_shell(home.command(*arguments))


def run_argument_add(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=f"A run's id, any unique part of one, or {LAST}.")


def top_level_runs() -> QuerySet[Run]:
    """Runs that a person or a schedule started, newest first. Subagents and attempts have a parent."""
    return Run.objects.filter(parent=None).order_by("-id")


def _latest_here() -> list[Run]:
    """The latest run in this folder or one above it, so that a run of another project is never chosen."""
    with suppress(OSError):
        folders = [clean(str(folder)) for folder in (Path.cwd(), *Path.cwd().parents)]
        recent = top_level_runs().values("id")[:RECENT_RUNS]
        return list(top_level_runs().filter(id__in=recent, workspace__in=folders)[:1])
    return []


def run_named(name: str) -> tuple[Run, Caller]:
    """The run, and the machine's owner as a member of its tenant."""
    part = clean(name).strip().lower()
    if part == LAST:
        found = _latest_here() or list(top_level_runs()[:1])
    elif not (found := list(Run.objects.filter(id=part))) and part:
        # As a subquery, so that only the index of ids is searched.
        matching = Run.objects.filter(id__contains=part).order_by("-id").values("id")[: SHOWN_MATCHES + 1]
        found = list(Run.objects.filter(id__in=matching).order_by("-id"))

    if not found and part == LAST:
        raise NotFound(f"There are no runs yet. Start one with: {command('run', 'TASK')}")
    if not found:
        raise NotFound(f"No run has {gist(part, 80)!r} in its id. List the runs with: {command('runs')}")
    if len(found) > 1:
        lines = [f"  {run.id}  {printable(gist(run.prompt, 48))}" for run in found[:SHOWN_MATCHES]]
        more = ["  and more"] * (len(found) > SHOWN_MATCHES)
        raise Conflict("\n".join([f"Several runs have {part!r} in their ids. Give more of one:", *lines, *more]))
    return found[0], owner(found[0].tenant)


def approval_named(name: str) -> tuple[str, Caller]:
    """An id for `approval_get`, and who answers. The name is a `RUN`, or the id of an approval or a job."""
    try:
        run, caller = run_named(name)
    except NotFound:
        return clean(name), owner_of(clean(name))
    return run.id, caller
