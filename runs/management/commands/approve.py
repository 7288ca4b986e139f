from argparse import ArgumentParser
from typing import Any

from harness_site.commands import HarnessCommand, command
from runs.management.naming import approval_named
from runs.models import Approval
from runs.policy.approvals import Remember, approval_approve, approval_describe


class Command(HarnessCommand):
    help = "Approve a call that waits for you. With no id, list those that wait."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("id", nargs="?", help="An approval's id, or a RUN or a job with one pending.")
        lasting = parser.add_mutually_exclusive_group()
        remember: dict[str, Any] = {"dest": "remember", "action": "store_const", "default": Remember.ONCE}
        lasting.add_argument(
            "--always", const=Remember.ALWAYS, help="Allow the tool or the host from now on.", **remember
        )
        lasting.add_argument("--for-run", const=Remember.RUN, help="Allow it until the run or job ends.", **remember)
        lasting.add_argument("--for-workspace", const=Remember.WORKSPACE, help="Allow a host there.", **remember)
        parser.add_argument(
            "--answer", action="append", default=[], metavar="FIELD=VALUE", help="For an MCP server's question."
        )

    def handle(self, *, id: str | None, remember: str, answer: list[str], **options: Any) -> None:
        if id:
            approval_id, caller = approval_named(id)
            answers = {name: value for name, _, value in (pair.partition("=") for pair in answer)}
            approval = approval_approve(
                caller=caller, approval_id=approval_id, remember=remember, by="command line", answers=answers
            )
            self.stdout.write(f"Approved {approval_describe(approval)}")
        elif pending := Approval.objects.filter(status=Approval.Status.PENDING).order_by("id"):
            self.stdout.write("\n\n".join(map(approval_describe, pending)))
            self.stdout.write(f"\nAnswer with: {command('approve', 'ID')}\n         or: {command('deny', 'ID')}")
        else:
            self.stdout.write("Nothing waits for approval.")
