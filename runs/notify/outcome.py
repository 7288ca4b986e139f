"""Short labels for a run's status and check, for lists and notifications."""

from harness_site.ui.markup import LABELS
from runs.models import Run

NOT_CHECKED = "not checked"
STOP_LABELS: dict[str, str] = {
    Run.StopReason.COST_LIMIT: "cost limit",
    Run.StopReason.MAX_STEPS_REACHED: "step limit",
    Run.StopReason.GAVE_UP: "gave up",
}


def status_label(run: Run) -> str:
    """A run that stopped at its cost limit has the status `completed`, which would look like a success."""
    return STOP_LABELS.get(run.stop_reason) or LABELS.get(run.status, run.status)


def check_label(run: Run) -> str:
    if run.checked and run.checked.is_outdated:
        return "out of date"
    if run.checked:
        return "passed" if run.checked.passed else "failed"
    return NOT_CHECKED if run.has_ended else ""
