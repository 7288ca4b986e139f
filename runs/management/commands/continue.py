# ruff: noqa: N999 (Django names a command after its file.)

from argparse import ArgumentParser
from typing import Any

from harness_site.commands import HarnessCommand, command
from harness_site.errors import Invalid
from harness_site.text import clean, gist, short_id
from runs.management import handover, report, terminal
from runs.management.foreground import Start, next_caller, run_launch, start_arguments_add, text_given
from runs.management.naming import run_argument_add, run_named
from runs.models import Run
from runs.services.questions import question_answer
from runs.services.runs import run_continue
from runs.workspace.worktrees.clones import FINISH_PREFIX, task_of


class Command(HarnessCommand):
    help = "Follow up on a run, in its conversation and with its settings; or answer its question."

    def add_arguments(self, parser: ArgumentParser) -> None:
        run_argument_add(parser)
        parser.add_argument(
            "prompt", nargs="?", help="What to do next, or - to read it from stdin. Default: finish the task."
        )
        start_arguments_add(parser)
        parser.add_argument("--check", metavar="CMD", help="The check from now on. '' turns it off.")

    def handle(self, *, prompt: str | None, detach: bool, json: bool, check: str | None, **options: Any) -> None:
        run, caller = run_named(options["run"])
        if prompt is None and (not run.has_ended or run.stop_reason == Run.StopReason.FINISHED):
            raise Invalid("Give a prompt or an answer. It can be left out only for a run that ended unfinished.")
        text = FINISH_PREFIX + gist(task_of(run), 200) if prompt is None else text_given(prompt)
        check = check and clean(check)
        if run.status == Run.Status.WAITING_FOR_USER:
            if check is not None:
                raise Invalid("The run waits for an answer, and keeps its check. Answer it without --check.")
            question_answer(caller=caller, run_id=run.id, answers=text)
            run.refresh_from_db()
            if report.has_no_worker(run):
                handover.daemon_ensure(run.model)
            self.stdout.write(report.as_json(run) if json else run.id)
            terminal.show_line(f"Answered. To follow it: {command('attach', short_id(run.id))}", dim=True)
            return
        caller = next_caller(caller, run, detach=detach)
        start = Start(
            caller=caller,
            model=run.model,
            here=lambda: run_continue(caller=caller, run_id=run.id, prompt=text, queue=True, check=check),
            path=f"/v1/runs/{run.id}/continue",
            body={"prompt": text, "queue": True, "check": check},
        )
        run_launch(start, detach=detach, json=json)
