"""Notify the user of questions, approvals and ended runs: on the desktop, and at `HARNESS_NOTIFY_URLS`.

Each is announced in the transaction that stores it, so a restart neither loses nor repeats the announcement.
"""

# ruff: noqa: RUF001 (The look-alike characters are intended.)
import re
from pathlib import Path

from harness_site import logs
from harness_site.auth.caller import Caller
from harness_site.config import config
from harness_site.text import gist, printable
from harness_site.ui.markup import usd
from runs.models import Approval, Question, Run
from runs.notify import channels
from runs.notify.outcome import check_label, status_label

# Chat apps find mentions and markup even in plain text, each by its own rules. These look-alikes have no effect.
_LOOK_ALIKES = str.maketrans("@<>[]*`~|\\#", "＠‹›［］∗ˋ∼∣＼＃")
_EMPHASIS = re.compile(r"(?<![^\W_])_|_(?![^\W_])")


def _without_markup(text: str, characters: int) -> str:
    text = printable(gist(logs.redacted(text[: 20 * characters]), characters)).replace(logs.HIDDEN, "(hidden)")
    return _EMPHASIS.sub("＿", text.translate(_LOOK_ALIKES)).replace("://", ":∕∕")


def _announce(caller: Caller, title: str, *, detail: str, summary: str, link: str) -> None:
    """`detail` may quote commands and their output, so only the desktop gets it."""
    lines = [summary]
    if config.notify_urls and (first := Run.objects.filter(id__in=caller.lineage[:1]).first()):
        lines.append(f"Task in {_without_markup(Path(first.workspace).name, 40)}: {_without_markup(first.prompt, 100)}")
    channels.send(caller, title, on_desktop=detail, at_urls="\n".join([*lines, link]))


def question_announce(run: Run, question: Question) -> None:
    if channels.are_any():
        text = question.questions[0].question
        summary = f"It asks: {_without_markup(text, 200)}"
        _announce(run.caller, "Harness has a question", detail=text, summary=summary, link=run.admin_url)


def approval_announce(caller: Caller, approval: Approval) -> None:
    if channels.are_any():
        summary = f"It asks to use {_without_markup(approval.tool, 100)}."
        _announce(
            caller, "Harness needs your approval", detail=approval.reason, summary=summary, link=approval.admin_url
        )


def end_announce(run: Run) -> None:
    """Skips a cancelled run, whose user already knows, and a subagent or attempt, which is part of another run."""
    if run.parent_id or run.status == Run.Status.CANCELLED or not channels.are_any():
        return
    label, files = status_label(run), len(run.files_changed)
    title = f"Harness run {label}" if label == run.status else f"Harness run stopped: {label}"
    facts = [
        f"Check {check_label(run)}" if run.checked else "Not checked",
        f"{files} file{'s' * (files != 1)} changed",
        "pull request opened" if run.pull_request_url else "pushed" if run.pushed_to else "",
        "cost unknown" if run.cost_usd is None else usd(run.cost_usd).replace("<", "under "),
    ]
    summary = ", ".join(filter(None, facts)) + "."
    _announce(run.caller, title, detail=f"{summary} {run.error or run.output}", summary=summary, link=run.admin_url)
