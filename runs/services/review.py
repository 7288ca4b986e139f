"""What a person decides about an ended run's work, besides applying, undoing and pushing it."""

from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from django.db.models import Exists, OuterRef, Q, QuerySet
from msgspec import Meta, Struct, structs

from conversations.history import history_append
from conversations.messages import Turn
from conversations.models import Conversation
from harness_site.auth.caller import Caller
from harness_site.db import bus, db, lock_rows, now, transaction
from harness_site.errors import Conflict, HarnessError, Invalid
from harness_site.text import gist, new_id, shorten
from runs.models import Notice, Run, Steer
from runs.notify.events import ENDED_RUNS_TOPIC, status_topic
from runs.notify.notices import notices_of
from runs.services.runs import run_continue, run_get_to_direct
from runs.worker.folders import folder_check
from runs.workspace.changes.storage import folder_remove_if
from runs.workspace.changes.work import files_changed_of
from runs.workspace.worktrees.checkout import Checkout
from runs.workspace.worktrees.clones import Clone, author_of, task_of
from runs.workspace.worktrees.folders import holds_undelivered_work, path_of
from runs.workspace.worktrees.git import Git

REVIEW_DAYS = 14
REVIEWED_RUNS = 1000
UNCHECKED = "The branch has changed since it passed the check."

_BEFORE_IT_ENDS: dict[str, str] = {
    Run.Status.WAITING_FOR_USER: "Answer its question first",
    Run.Status.WAITING_FOR_APPROVAL: "Approve or deny its request first",
}


class Comment(Struct):
    path: str
    line: Annotated[int, Meta(ge=1)]
    code: str
    text: str
    is_removed: bool = False
    """The line is one that the run removed, numbered as in the old file."""


def top_level(runs: QuerySet[Run]) -> QuerySet[Run]:
    """Without subagents and attempts. For `parent=None`, SQLite would use that index and sort every run."""
    return runs.exclude(parent_id__gt="")


def runs_to_review(runs: QuerySet[Run]) -> QuerySet[Run]:
    """The latest runs whose work nobody has taken, discarded or continued."""
    latest = Run.objects.filter(id__gte=new_id("run", now() - timedelta(days=REVIEW_DAYS))).order_by("-id")
    same = Run.objects.filter(conversation_id=OuterRef("conversation_id"))
    undecided = {"verdict": "", "pushed_to": ""}
    # A follow-up that changed nothing is listed for the undecided work before it.
    work = same.filter(**undecided).exclude(files_changed=[])
    decided = same.filter(id__gt=OuterRef("id")).exclude(**undecided)
    return top_level(runs).filter(
        Exists(work.exclude(Exists(decided))),
        ~Exists(same.filter(id__gt=OuterRef("id"))),
        id__in=latest.values("id")[:REVIEWED_RUNS],
        ended_at__isnull=False,
        **undecided,
    )


def earlier_work(run: Run, *, after: tuple[str, ...] = (Run.Verdict.DISCARDED,)) -> list[Run]:
    """The earlier runs whose changes are on this run's branch, since the latest with one of those verdicts."""
    earlier = Run.objects.filter(conversation_id=run.conversation_id, workspace=run.workspace, id__lt=run.id)
    on_branch = earlier.exclude(branch="").order_by("id")
    decided = on_branch.filter(verdict__in=after).values_list("id", flat=True).last()
    return list(on_branch.filter(id__gt=decided or "").exclude(files_changed=[]))


def has_earlier_work_to_review(run: Run) -> bool:
    """Apply and push take the whole branch, so the review of such a run covers its conversation. A recheck's does."""
    decided = (Run.Verdict.APPLIED, Run.Verdict.DISCARDED)
    return bool(run.branch and not run.progress.is_recheck and earlier_work(run, after=decided))


def latest_check(run: Run) -> None:
    if later := Run.objects.filter(conversation_id=run.conversation_id, id__gt=run.id).only("id").first():
        raise Conflict(f"This run has been continued in {later.id}. Use that run.", code="run_continued")


def ended_check(run: Run) -> None:
    if not run.has_ended:
        first = _BEFORE_IT_ENDS.get(run.status, "Wait for it to end")
        raise Conflict(f"Run {run.id} is {run.status}. {first}, or cancel it.", code="run_not_completed")


def run_get_to_review(*, caller: Caller, run_id: str) -> Run:
    """A run that has ended, and is the latest of its conversation."""
    run = run_get_to_direct(caller=caller, run_id=run_id)
    ended_check(run)
    latest_check(run)
    return run


def _run_get_locked(caller: Caller, run_id: str) -> Run:
    """As `run_get_to_review`. Until the transaction ends, nobody else continues the run or decides about it."""
    run = run_get_to_direct(caller=caller, run_id=run_id)
    lock_rows(Run, run.caller.lineage)
    lock_rows(Conversation, [run.conversation_id])
    return run_get_to_review(caller=caller, run_id=run_id)


def _undecided_check(run: Run) -> None:
    if run.pushed_to or run.verdict in (Run.Verdict.APPLIED, Run.Verdict.DISCARDED):
        raise Conflict(f"This run's work has already been {'pushed' if run.pushed_to else run.verdict}.")


@transaction()
def run_update(run: Run, **values: Any) -> None:
    """For an ended run, which no worker writes and whose status is cached."""
    Run.objects.filter(id=run.id).update(**values)
    bus.publish(ENDED_RUNS_TOPIC, status_topic(run.id))


@transaction()
def run_keep(*, caller: Caller, run_id: str) -> None:
    """Leave the work where it is, and no longer list it as ready for review."""
    if not (run := _run_get_locked(caller, run_id)).verdict:
        run_update(run, verdict=Run.Verdict.KEPT)


@transaction()
def run_follow_up(*, caller: Caller, run_id: str, text: str, comments: list[Comment]) -> Run:
    """Continue the run, once: a form that is sent again, or from an older tab, is refused."""
    _run_get_locked(caller, run_id)
    parts = [text, "Address these review comments on your changes." * bool(comments)]
    for comment in sorted(comments, key=lambda each: (each.path, each.line)):
        place = f"{comment.path}:{comment.line}{' (a removed line)' * comment.is_removed}"
        parts.append(f"{place}\n> {shorten(comment.code.strip(), 200)}\n{comment.text.strip()}")
    if not (prompt := "\n\n".join(filter(None, parts))):
        raise Invalid("Write a message, or comment on a line.")
    return run_continue(caller=caller, run_id=run_id, prompt=prompt)


def is_changed_since_check(run: Run, tip: str = "") -> bool:
    return bool(run.branch and run.check_command) and Clone.of(author_of(run)).state.is_changed_since_check(tip)


async def check_compare_with_branch(run: Run) -> None:
    """Mark the run's check as out of date if the user has moved its branch. Not stored, since they may move it back."""
    if not (run.branch and run.checked and run.has_passed):
        return
    with suppress(HarnessError):  # The run has been continued, or its folder is gone.
        await db(latest_check, run)
        folder_check(run)
        tip = await Git.confined(run, Path(run.workspace)).commit_of(f"refs/heads/{run.branch}")
        is_changed = await db(is_changed_since_check, run, tip)
        if tip and is_changed:
            run.checked = structs.replace(run.checked, is_outdated=True)


def needs_check(run: Run) -> bool:
    is_current = run.has_passed and not (run.checked and run.checked.is_outdated)
    return bool(run.branch and run.check_command) and (not is_current or is_changed_since_check(run))


@transaction()
def run_recheck(*, caller: Caller, run_id: str, check: str | None = None) -> Run:
    """Start the conversation's next run, which only checks the branch, with no model. `check` replaces its check."""
    run = _run_get_locked(caller, run_id)
    if not run.branch or run.verdict == Run.Verdict.DISCARDED:
        raise Conflict(f"Run {run.id} has no branch to check.", code="no_branch")
    if not (run.check_command if check is None else check.strip()):
        raise Invalid(f"Run {run.id} has no check. Give the command to run.", code="check_required")
    prompt = f"Check the work on: {gist(task_of(run), 200)}"
    recheck = run_continue(caller=caller, run_id=run_id, prompt=prompt, check=check)
    recheck.progress.is_recheck = True
    recheck.files_changed = files_changed_of(recheck)
    recheck.save(update_fields=["progress", "files_changed"])
    return recheck


@transaction()
def attempt_take(*, caller: Caller, run_id: str, attempt_id: str) -> None:
    """Make another attempt, which must have passed, the winner."""
    run = _run_get_locked(caller, run_id)
    if attempt_id == run.winner:
        return
    _undecided_check(run)
    attempt = Run.objects.filter(id=attempt_id, id__in=run.attempts).first()
    if not (run.winner and attempt and attempt.has_passed):
        raise Conflict("Only an attempt of this run that passed the check can be taken.")
    latest_check(attempt)
    run.notices.filter(Q(text__in=notices_of(run.winner)) | Q(text__startswith=UNCHECKED)).delete()
    Steer.objects.filter(run=run).delete()  # They name files that were undone in the other attempt.
    for text in notices_of(attempt.id):
        Notice.objects.get_or_create(run=run, text=text)
    # A follow-up starts from this attempt's branch, so its model must read this answer last.
    switch = Turn(role="user", content="Another attempt was taken in place of that one. Its answer follows.")
    history_append(run.conversation_id, run.id, [switch, Turn(role="assistant", content=attempt.output)])
    run.winner = attempt.id
    taken = {name: getattr(attempt, name) for name in ("branch", "checked", "output")}
    run_update(run, winner=attempt.id, files_changed=files_changed_of(run), **taken)


def delivery_record(caller: Caller, run: Run, **values: Any) -> None:
    """Store that the work was applied or pushed. An attempt is then taken as the winner, if that is still possible."""
    run_update(run, **values)
    if run.parent and run.id in run.parent.attempts:
        with suppress(HarnessError):
            attempt_take(caller=caller, run_id=run.parent.id, attempt_id=run.id)
            run_update(run.parent, **values)


async def run_discard(*, caller: Caller, run_id: str) -> dict[str, str]:
    """Delete the branches and clones of the run and of its attempts.

    Returns the commit that each deleted branch was on, and "" for an attempt's branch that could not be deleted.
    """
    run = await db(run_get_to_review, caller=caller, run_id=run_id)
    if not run.branch:
        raise Conflict(f"Run {run.id} has no branch. Undo its changes instead.", code="no_branch")
    _undecided_check(run)
    users, attempts = await Checkout.of(run), await db(_attempts_not_continued, run)
    tips = await _branch_delete(users, run.branch, await db(author_of, run))
    await db(run_update, run, verdict=Run.Verdict.DISCARDED)
    for each in [run, *attempts]:
        try:
            if each.branch not in ("", run.branch):
                tips |= await _branch_delete(users, each.branch, each)
        except Conflict:
            tips[each.branch] = ""
        else:
            await folder_remove_if(partial(_is_clone_unused, each), each.conversation_id, path_of(each.conversation_id))
    return tips


def discard_describe(branch: str, tip: str) -> str:
    """For a person, about an item that `run_discard` returned."""
    if tip:
        return f"Deleted a branch. To get it back: git branch {branch} {tip}"
    return f"Kept {branch}, which you have checked out or added to."


def _is_clone_unused(run: Run) -> bool:
    later = Run.objects.filter(conversation_id=run.conversation_id, id__gt=run.id)
    return not (later.exists() or holds_undelivered_work(run))


def _attempts_not_continued(run: Run) -> list[Run]:
    """Those of the run, and of the runs that it continues."""
    ids = chain(*Run.objects.filter(conversation_id=run.conversation_id).values_list("attempts", flat=True))
    later = Run.objects.filter(conversation_id=OuterRef("conversation_id"), id__gt=OuterRef("id"))
    return list(Run.objects.filter(~Exists(later), id__in=list(ids), ended_at__isnull=False, pushed_to=""))


async def _branch_delete(users: Checkout, branch: str, author: Run) -> dict[str, str]:
    """Returns the branch with the commit that it was on, or nothing if it was already gone."""
    if not (tip := await users.git.commit_of(ref := f"refs/heads/{branch}")):
        return {}
    if await users.is_checked_out(branch):
        raise Conflict(f"You have {branch} checked out. Switch to another branch first.")
    if tip != Clone.of(author).state.delivered:
        raise Conflict(f"{branch} may hold commits that are not this run's. Delete it with git.")
    await users.git("update-ref", "-d", ref, tip)
    return {branch: tip}
