import os
from argparse import ArgumentParser
from pathlib import PurePath
from typing import Any

from harness_site.auth.caller import DEFAULT_TENANT, Caller, owner
from harness_site.commands import HarnessCommand, command
from harness_site.text import json_text, printable
from runs.models import Workspace
from runs.policy.hosts import entry_parse, host_allow, host_list, host_revoke
from runs.workspace.workspaces import workspace_resolve

BY = "command line"
HOST_HELP = "example.com, *.example.com, example.com:22, or a local port such as localhost:5432."


class Command(HarnessCommand):
    help = "Choose the hosts and local ports that commands and fetch reach without asking."

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        allow = actions.add_parser("allow", help="Let runs reach a host.")
        revoke = actions.add_parser("revoke", help="Make runs ask for it again.")
        listing = actions.add_parser("list", help="List what is allowed.")
        allow.add_argument("host", help=HOST_HELP)
        revoke.add_argument("host")
        listing.add_argument("host", nargs="?", help="Only this one.")
        listing.add_argument("--json", action="store_true", help="Print the list as JSON.")
        for action in (allow, revoke, listing):
            action.add_argument("--workspace", metavar="W", help="A workspace's name, or a folder. Default: all.")
            action.add_argument("--tenant", default=DEFAULT_TENANT, help="The tenant whose runs it applies to.")

    def handle(self, *, action: str, host: str, workspace: str | None, tenant: str, **options: Any) -> None:
        caller = owner(tenant)
        folder = _folder(caller, workspace, must_exist=action == "allow") if workspace else None
        if action == "allow":
            allowed = host_allow(caller=caller, host=host, workspace=folder or "", by=BY)
            self.stdout.write(f"Runs {_where(allowed.workspace)} may now reach {allowed.host}.")
        elif action == "revoke":
            for revoked in host_revoke(caller=caller, host=host, workspace=folder, by=BY):
                self.stdout.write(f"Revoked {revoked.host} for runs {_where(revoked.workspace)}.")
        else:
            self._list(caller, host and entry_parse(host), folder, as_json=options["json"])

    def _list(self, caller: Caller, entry: str | None, folder: str | None, *, as_json: bool) -> None:
        rows = [
            row
            for row in host_list(caller=caller)
            if entry in (None, row.host) and (not folder or PurePath(folder).is_relative_to(row.workspace or "/"))
        ]
        if as_json:
            shown = [{"host": row.host, "workspace": row.workspace or None, "given_by": row.given_by} for row in rows]
            self.stdout.write(json_text(shown))
            return
        self.write_table(
            ("HOST", "WORKSPACE", "GIVEN BY"),
            [(row.host, printable(row.workspace) or "(all)", printable(row.given_by)) for row in rows],
            if_empty="None. Runs reach their own servers and your package indexes, and ask for the rest. "
            f"Allow a host with: {command('network', 'allow', 'HOST')}",
        )


def _folder(caller: Caller, wanted: str, *, must_exist: bool) -> str:
    if wanted.startswith(("/", ".", "~")) or (os.path.isdir(wanted) and not Workspace.objects.filter(name=wanted)):
        wanted = os.path.realpath(os.path.expanduser(wanted))
        if not must_exist:
            return wanted
    return str(workspace_resolve(caller=caller, wanted=wanted)[0])


def _where(workspace: str) -> str:
    return f"in and under {printable(workspace)}" if workspace else "in every workspace"
