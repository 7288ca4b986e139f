"""The pages and actions with which a person reviews a run's work."""

from typing import Any

from django.http import HttpRequest, HttpResponse

from harness_site.db import on_loop
from harness_site.errors import Conflict, HarnessError, Unavailable
from harness_site.schemas import parser_for
from harness_site.text import json_decode, shorten
from harness_site.ui.base import RecordAdmin, subpage, verb
from harness_site.ui.callers import caller_of
from harness_site.ui.fields import posted
from harness_site.ui.markup import counted, url_of
from runs.admin.diffs import changes_page
from runs.admin.labels import attempt_number
from runs.models import Run
from runs.notify.events import status_topic
from runs.services.apply import run_apply
from runs.services.publishing import push_prepare, push_refusal, run_push
from runs.services.review import (
    Comment,
    attempt_take,
    check_compare_with_branch,
    discard_describe,
    has_earlier_work_to_review,
    needs_check,
    run_discard,
    run_follow_up,
    run_keep,
    run_recheck,
)
from runs.services.undo import UndoRequest, run_undo
from runs.toolkit.tool import Args
from runs.workspace.changes.work import Work
from runs.workspace.worktrees.pull_requests import Forge, host_of, program_for
from runs.workspace.worktrees.remotes import Remote

APPLIED = {
    "merged": "Merged {files} into your checkout.",
    "uncommitted": "Added its changes to {files} to your uncommitted ones.",
    "already_applied": "Your checkout already had all of it.",
}


def review_context(run: Run) -> dict[str, Any]:
    """What the heading of each of a run's pages needs."""
    on_loop(check_compare_with_branch(run))
    others = Run.objects.only("prompt", "progress")
    following = others.filter(conversation_id=run.conversation_id, id__gt=run.id).order_by("id").first()
    can_undo = run.has_ended and not (run.branch and run.verdict == Run.Verdict.DISCARDED)
    is_open = can_undo and not following
    # A subagent's branch is its parent's.
    has_branch = is_open and run.branch and run.request.workspace_type
    can_push, is_unchecked = has_branch and not push_refusal(run, run.stop_reason), has_branch and needs_check(run)
    number = attempt_number(run)
    # Once there is a winner, the work is applied, pushed or discarded on the parent's page.
    chooser = run.parent if number and run.parent and run.parent.winner else None
    scope = "conversation" if has_branch and has_earlier_work_to_review(run) else "run"
    return {
        "run": run,
        "scope": scope,
        "changed": run.files_changed if scope == "run" else Work.of(run, with_conversation=True).names(),
        "previous": run.progress.follows and others.filter(id=run.progress.follows).first(),
        "following": following,
        "can_undo": can_undo,
        "is_open": is_open,
        "has_branch": has_branch,
        "can_push": can_push,
        "needs_check": is_unchecked,
        "is_ready": can_push and not is_unchecked,
        "attempt_number": number,
        "chooser": chooser,
        "can_take": is_open and _can_take(chooser or run),
    }


def _can_take(run: Run) -> bool:
    """Whether another attempt can still become the winner."""
    return bool(run.winner) and not run.pushed_to and run.verdict in ("", Run.Verdict.KEPT)


class ReviewAdmin(RecordAdmin):
    @subpage
    def changes(self, request: HttpRequest, run: Run) -> HttpResponse:
        topics = [] if run.has_ended else [status_topic(run.id)]
        context = review_context(run)
        if request.GET.get("scope") in ("run", "conversation"):
            context["scope"] = request.GET["scope"]
        context |= changes_page(request, run, context["scope"])
        return self.page(request, run, "runs/changes.html", topics, tab="changes", **context)

    @subpage
    def delivery(self, request: HttpRequest, run: Run) -> HttpResponse:
        context = review_context(run)
        try:
            context["push"] = push = on_loop(push_prepare(caller=caller_of(request, run.tenant), run_id=run.id))
            context["description"] = push.description(with_pull_request=False)
            context["pull_request"] = {} if run.pull_request_url else _pull_request_offer(push.remote)
        except HarnessError as error:
            context["refusal"] = error.message
        return self.page(request, run, "runs/run_push.html", tab="push", **context)

    @verb("change", "Pushed its branch.")
    def push(self, request: HttpRequest, run: Run) -> str:
        wanted: dict[str, Any] = {"version": posted(request, "version"), "with_pull_request": "open" in request.POST}
        on_loop(run_push(caller=caller_of(request, run.tenant), run_id=run.id, **wanted))
        return url_of(run)

    @verb("change", "Applied its branch.")
    def apply(self, request: HttpRequest, run: Run) -> str:
        _winner_check(request, run)
        applied = on_loop(run_apply(caller=caller_of(request, run.tenant), run_id=run.id))
        self.message_user(request, APPLIED[applied.result].format(files=counted(len(applied.files), "file")), "success")
        if applied.next:
            self.message_user(request, applied.next, "warning")
        return url_of(run)

    @verb("change", "Discarded its branch.")
    def discard(self, request: HttpRequest, run: Run) -> str:
        _winner_check(request, run)
        for branch, tip in on_loop(run_discard(caller=caller_of(request, run.tenant), run_id=run.id)).items():
            self.message_user(request, discard_describe(branch, tip), "success" if tip else "warning")
        return url_of(run)

    @verb("change", "Kept its work.")
    def keep(self, request: HttpRequest, run: Run) -> None:
        run_keep(caller=caller_of(request, run.tenant), run_id=run.id)

    @verb("change", "Took another attempt.")
    def take(self, request: HttpRequest, run: Run) -> str:
        attempt_take(caller=caller_of(request, run.tenant), run_id=run.id, attempt_id=posted(request, "attempt"))
        return url_of(run)

    @verb("change", "Undid its changes.")
    def undo(self, request: HttpRequest, run: Run) -> str | None:
        _winner_check(request, run)
        paths = request.POST.getlist("path") or None
        scope, is_uncertain = request.POST.get("scope", "run"), "uncertain" in request.POST
        wanted = parser_for(UndoRequest)({"paths": paths, "scope": scope, "include_uncertain": is_uncertain})
        undone = on_loop(run_undo(caller=caller_of(request, run.tenant), run_id=run.id, request=wanted))
        reasons = shorten("; ".join(f"{each.path} ({each.reason})" for each in undone.skipped), 2000)
        left = f"Left {len(undone.skipped)} untouched: {reasons}" if reasons else ""
        if paths:  # The page stays where it is, and shows the file as undone.
            if left or (undone.incomplete and undone.next):
                raise Conflict(left or undone.next)
            return None
        counts = {"Restored": len(undone.restored) - len(undone.removed), "Removed": len(undone.removed)}
        done = "".join(f"{action} {counted(count, 'file')}. " for action, count in counts.items() if count)
        self.message_user(request, done + undone.next, "success" if done else "warning")
        if left:
            self.message_user(request, left, "warning")
        return url_of(run, "changes")

    @verb("add", "Started its check again.")
    def recheck(self, request: HttpRequest, run: Run) -> str:
        _winner_check(request, run)
        return url_of(run_recheck(caller=caller_of(request, run.tenant), run_id=run.id))

    @verb("add", "Continued.")
    def follow_up(self, request: HttpRequest, run: Run) -> str:
        _winner_check(request, run)
        written = parser_for(_Review)({"comments": json_decode(request.POST.get("comments") or "[]")})
        caller, text = caller_of(request, run.tenant), posted(request, "text")
        return url_of(run_follow_up(caller=caller, run_id=run.id, text=text, comments=written.comments))


def _pull_request_offer(remote: Remote) -> dict[str, Any]:
    if not (host := host_of(remote)):
        return {}
    try:
        on_loop(Forge.of(remote))
    except Unavailable as missing:
        return {"problem": missing.message}
    return {"is_possible": True, "is_first": bool(program_for(host))}


class _Review(Args):
    comments: list[Comment]


def _winner_check(request: HttpRequest, run: Run) -> None:
    if request.POST.get("winner", run.winner) != run.winner:
        raise Conflict("Another attempt has been taken since this page was loaded. Load it again.")
