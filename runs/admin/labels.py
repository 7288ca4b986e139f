"""A run's name, and its status as pills. Only a run that finished is green."""

from django.utils.html import format_html
from django.utils.safestring import SafeString

from harness_site.templatetags.harness import register
from harness_site.text import gist
from harness_site.ui.markup import pill
from runs.models import Run
from runs.notify.outcome import check_label, status_label

register.filter(status_label)


@register.filter
def task(run: Run, characters: int = 140) -> str:
    """The start of the prompt's first paragraph."""
    return gist(run.prompt.lstrip().partition("\n\n")[0], characters)


@register.filter
def attempt_number(run: Run) -> int:
    """From 1, or 0 for a run that is not an attempt."""
    attempts = run.parent.attempts if run.parent else []
    return attempts.index(run.id) + 1 if run.id in attempts else 0


@register.filter
def run_pill(run: Run) -> SafeString:
    if run.stop_reason == Run.StopReason.CHECK_FAILED:
        return pill(run.status, "check failed")
    return pill("pending" if run.stop_reason == Run.StopReason.COST_LIMIT else run.status, status_label(run))


@register.filter
def check_pill(run: Run) -> SafeString:
    if not run.checked:
        return pill(check_label(run))
    state = "pending" if run.checked.is_outdated else "completed" if run.checked.passed else "failed"
    return pill(state, f"check {check_label(run)}")


@register.filter
def run_pills(run: Run) -> SafeString:
    """A finished run gets a second pill, for its check."""
    if run.stop_reason != Run.StopReason.FINISHED:
        return run_pill(run)
    return format_html("{} {}", run_pill(run), check_pill(run))
