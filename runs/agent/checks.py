"""When the model says that it is done, the check decides."""

import re

from conversations.messages import Turn
from harness_site import home
from harness_site.config import config
from harness_site.db import db
from harness_site.text import short_id, shorten
from runs import shapes
from runs.agent.commands import command_run, how_it_ended
from runs.agent.packages import undeclared_packages_note
from runs.agent.session import RunSession
from runs.agent.workspace import workspace_checking, workspace_commit
from runs.models import Run
from runs.notify.notices import notice_add
from runs.services.lifecycle import Ending, StopReason
from runs.workspace.sandbox.shells import Outcome
from runs.workspace.worktrees import has_clone
from runs.workspace.worktrees.clones import Clone

NOT_FOUND = 127
_SHELL_LACKS = re.compile(r"^\S*sh: (?:line )?\d+: (\S+): (?:command )?not found\Z", re.MULTILINE)
_LACKS_PACKAGES = re.compile(
    r"(\.?venv|node_modules)/.*No such file|No module named|Cannot find (module|package)|: not found"
)


async def answer_judge(session: RunSession, answer: str) -> Ending | None:
    """How the run ends, or None if the check failed and the model has been told to continue."""
    run = session.run
    has_passed_before_restart = run.checked and run.checked.passed and run.progress.checked_step == run.steps
    if has_passed_before_restart or not run.check_command:
        return Ending(StopReason.FINISHED, output=answer)
    await session.exits.aclose()  # A background shell could change files during the check, or hold its port.
    if not await db(_is_due, run):
        return Ending(StopReason.FINISHED, output=answer)

    was_stopped_before = bool(run.checked and run.checked.exit_code is None)
    checked, outcome = await _check(session, answer)
    if checked.passed:
        await undeclared_packages_note(run)
        await session.journal.commit()
        return Ending(StopReason.FINISHED, output=answer)
    if problem := _reason_to_stop(run, checked, outcome, was_stopped_before):
        return Ending(StopReason.CHECK_FAILED, output=answer, error=problem)
    run.progress.unfinished.clear()
    session.add(Turn(role="note", content=f"{_report(checked, outcome)}\n{_advice(checked)}", step=run.steps))
    await session.commit_step()
    return None


async def recheck(session: RunSession) -> Ending:
    """One round, with no model. The result goes into the history, for the conversation's next run."""
    run = session.run
    if not (checked := run.checked):  # Otherwise it ended before a restart.
        checked, outcome = await _check(session, "")
        session.add(Turn(role="note", content=_report(checked, outcome)))
        await session.journal.commit()
    if checked.passed:
        return Ending(StopReason.FINISHED)
    problem = f"The check `{shorten(checked.command, 200)}` failed. Continue the run to have the agent fix that."
    return Ending(StopReason.CHECK_FAILED, error=problem)


def _is_due(run: Run) -> bool:
    """The project's check is skipped only if there are no unchecked changes, and nothing is to be pushed."""
    if run.request.check or run.request.deliver or run.parent_id or run.checked:
        return True
    if has_clone(run) and Clone.of(run).state.is_changed_since_check():
        return True
    # An earlier run of the conversation, or of a fork's original, may have left work that has not passed.
    each = Run.objects.filter(id=run.id).first()
    while each and each.workspace == run.workspace and not each.has_passed:
        if (each.files_changed or each.checked) and each.verdict != Run.Verdict.DISCARDED:
            return True
        each = Run.objects.filter(id=each.progress.follows).first() if each.progress.follows else None
    return False


async def _check(session: RunSession, answer: str) -> tuple[shapes.Check, Outcome]:
    run, command = session.run, session.run.check_command
    number = run.checked.rounds + 1 if run.checked else 1
    call_id = f"check_{number}"
    await workspace_commit(session, answer)
    session.emit_once("check.started", call_id=call_id, command=command, round=number)
    async with workspace_checking(session) as changed:
        outcome = await command_run(session, "check", command, call_id=call_id, at_top=run.request.check is None)
    if changed:
        names = shorten(", ".join(changed), 300)
        await notice_add(run.caller, f"The check itself changed {names}. Those changes are not on the branch.")
    exit_code = None if outcome.stopped_because else outcome.exit_code
    run.checked = checked = shapes.Check(command, outcome.ok, exit_code, number, outcome.output)
    run.progress.checked_step = run.steps
    session.journal.changed("checked", "progress")
    session.journal.emit(
        "check.completed", call_id=call_id, passed=outcome.ok, exit_code=exit_code, round=number, output=outcome.output
    )
    return checked, outcome


def _reason_to_stop(run: Run, checked: shapes.Check, outcome: Outcome, was_stopped_before: bool) -> str:
    """Empty while another round could help."""
    command, missing = shorten(checked.command, 200), _SHELL_LACKS.search(outcome.output.rstrip())
    if checked.exit_code == NOT_FOUND and missing and missing[1] in checked.command.split():
        return (
            f"The check cannot run: there is no command {missing[1]!r} in the sandbox. Correct the check, or install "
            "that program on Harness's PATH. A program in a virtualenv needs its path, such as .venv/bin/pytest. "
            + _how_to_replace(run)
        )
    is_last = checked.rounds >= config.max_check_rounds
    if outcome.stopped_because.startswith("timed out") and (is_last or was_stopped_before):
        return (
            f"The check `{command}` {outcome.stopped_because}. Give one that ends by itself, with no watch mode, "
            f"or raise HARNESS_MAX_CHECK_SECONDS. {_how_to_replace(run)}"
        )
    if is_last:
        return (
            f"The check `{command}` still failed in round {checked.rounds} (HARNESS_MAX_CHECK_ROUNDS). "
            "Read its output, and continue the run to let it try again." + _setup_advice(run, outcome)
        )
    return ""


def _setup_advice(run: Run, outcome: Outcome) -> str:
    if not run.caller.origin or (run.project and run.project.setup) or not _LACKS_PACKAGES.search(outcome.output):
        return ""
    return (
        " A worktree lacks your ignored files, such as .venv and node_modules. "
        "To have them installed, put a setup in .harness.toml and start a new run."
    )


def _how_to_replace(run: Run) -> str:
    """How to change the check. A follow-up keeps the same check, even if `.harness.toml` has been corrected."""
    name = short_id(run.id)
    words = ("recheck", name, "CMD") if has_clone(run) else ("continue", name, "--check", "CMD", "PROMPT")
    return f"To keep this work and use another check: {home.command(*words)}"


def _report(checked: shapes.Check, outcome: Outcome) -> str:
    start = f"[Harness ran the check `{checked.command}`, and it {how_it_ended(outcome)}. The end of its output:]"
    return "\n".join([start, outcome.output.rstrip() or "(no output)", *(f"[{note}]" for note in outcome.notes)])


def _advice(checked: shapes.Check) -> str:
    left = config.max_check_rounds - checked.rounds
    return (
        f"[Fix the cause without weakening the tests, then answer again: {left} more "
        f"{'try' if left == 1 else 'tries'}. If it cannot be done, call give_up. Background shells have ended.]"
    )
