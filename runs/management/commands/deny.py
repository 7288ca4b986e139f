from argparse import ArgumentParser
from typing import Any

from harness_site.commands import HarnessCommand
from harness_site.text import clean, printable
from runs.management.naming import approval_named
from runs.policy.approvals import approval_deny


class Command(HarnessCommand):
    help = "Deny a call that waits for you."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("id", help="An approval's id, or a RUN or a job with one pending.")
        parser.add_argument("--reason", default="", help="The model is told this.")

    def handle(self, *, id: str, reason: str, **options: Any) -> None:
        approval_id, caller = approval_named(id)
        approval = approval_deny(caller=caller, approval_id=approval_id, reason=clean(reason), by="command line")
        self.stdout.write(f"Denied {approval.id}: {printable(approval.tool)}")
